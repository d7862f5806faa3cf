"""ONNX files as ordinary, differentiable symbols.

`tensors` and `reader` check a file and turn it into `steps`. `weights` decides which of its arrays train, and `load`
makes one `OnnxNode` of each step. When the graph is traced, `interpret` expands that node with a converter.
In a file with a batch of 1, `batching` follows the batch from node to node, and `row_rules` runs each on all its rows.
"""

from fei.formats.from_onnx.load import load_onnx

__all__ = ["load_onnx"]
