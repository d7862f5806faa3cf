"""Imports ONNX models as differentiable symbols.

At load time, `load.py` opens the file and `pipeline.py` runs these stages:

1. `reader/` parses the protobuf into the plain nodes and arrays of `ir.py`.
2. `parameters/` decides which arrays train, and which are shared.
3. `validation.py` finds the nodes that cannot run.
4. `symbol_builder.py` makes an `OnnxNode` (`node.py`) for each node. `signature.py` records the file's interface.

At trace time, when shapes are known, each `OnnxNode` expands into fei's operators:

5. `batching/` vectorizes the node over the batch, if the file was exported with a batch of 1.
6. `dispatch.py` chooses its converter from `converters/`.

`import fei` loads only `load.py`, `node.py` and their top-level imports, none of which imports the `onnx` package.
"""

from fei.formats.from_onnx.load import load_onnx

__all__ = ["load_onnx"]
