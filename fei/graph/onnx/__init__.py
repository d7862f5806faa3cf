"""Emitting ONNX graphs."""
