"""Arguments, names and optimizers, as every front end sees them."""
