"""Follows the training loop: its loss scale, its optimizers, and what it does with results."""
