"""One training step: the objective, the optimizer state and the compiled steps."""
