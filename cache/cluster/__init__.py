"""`extract --ray`. Workers import this before torch, so it imports nothing."""
