"""Exporting a module to ONNX."""
