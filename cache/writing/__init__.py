"""How `extract` and `recode` plan, compute, encode and commit shards."""
