"""Training under torchft, whose lighthouse decides who is in."""
