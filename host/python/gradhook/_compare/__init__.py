"""`Hook.compare`, which tries hooks on the user's own model."""
