"""`prepare`, and the format of what it writes: token ids and loss masks."""
