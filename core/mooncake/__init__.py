"""`mooncake://HOST:PORT/NAME`: a folder in the memory of a Mooncake cluster."""
