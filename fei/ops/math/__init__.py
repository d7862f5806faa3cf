"""Arithmetic, elementary functions, reductions and matrix multiplication."""
