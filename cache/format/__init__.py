"""A cache's files, byte by byte. docs/cache-format.md specifies them."""
