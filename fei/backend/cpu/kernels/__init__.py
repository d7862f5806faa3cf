"""Selects and configures the hand-written C kernels."""
