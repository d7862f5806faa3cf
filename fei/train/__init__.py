"""`Module`, and the training loop around it."""
