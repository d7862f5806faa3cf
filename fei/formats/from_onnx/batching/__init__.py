"""Runs a model that was exported with a batch of 1 on larger batches, as vmap does."""
