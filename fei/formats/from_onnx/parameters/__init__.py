"""Decides which arrays of a file train, and which layers share one."""
