"""The state, files and display of a training run."""
