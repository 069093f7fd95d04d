"""Which samples a run trains on, and which it is scored on."""
