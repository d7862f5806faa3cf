"""The `model` section of a config."""
