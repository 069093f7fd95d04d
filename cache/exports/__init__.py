"""A cache, written out in the layouts that other people's trainers read."""
