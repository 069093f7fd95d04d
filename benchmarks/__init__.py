"""Speed, size and quality, each measured beside its baseline in the same run."""
