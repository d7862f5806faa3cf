"""The backend: lowers a traced program to ONNX and C kernels, and runs it in an ONNX Runtime session."""
