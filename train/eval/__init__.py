"""`eval`: speculative decoding with KV caches, and the check that it changes nothing."""
