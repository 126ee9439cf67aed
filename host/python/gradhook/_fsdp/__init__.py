"""The front end for `fully_shard` models."""
