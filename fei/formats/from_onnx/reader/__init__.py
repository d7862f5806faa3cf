"""Parses ONNX protobufs into the plain values of `ir`, checking them as untrusted input."""
