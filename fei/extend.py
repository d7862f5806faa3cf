"""The public API for custom operators, layers and losses. See docs/custom-operators.md.

The built-in operators subclass the same `Op`, and also use internal helpers that are not exported here.
"""

from fei.graph.core import Op, Role, Slot, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import TensorType, broadcast_shapes
from fei.ops.base.numpy_op import NumpyOp
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import layer
from fei.ops.nn.losses import Loss

__all__ = [
    "Emitter",
    "Loss",
    "NumpyOp",
    "Op",
    "Role",
    "Slot",
    "TensorType",
    "broadcast_shapes",
    "function",
    "layer",
    "length",
    "lengths",
]
