"""`extract --reuse`: finding samples in an older cache, and moving their states to the new one."""
