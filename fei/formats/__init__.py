"""File formats: fei's checkpoints, import from ONNX and MXNet, and export to ONNX."""
