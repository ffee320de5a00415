"""Weights in memory: their formats and tiles, how shards divide them, and the products on them."""
