"""Operator fusion and scheduling."""
