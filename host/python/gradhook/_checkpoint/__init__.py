"""A hook's state in the checkpoints of training frameworks."""
