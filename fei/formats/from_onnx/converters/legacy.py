"""Broadcasting before opset 7, which aligns an operand at an axis and not at the end."""

from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import one_axis
from fei.ops.base.reshape import reshape
from fei.ops.base.size import lengths


def aligned(node: NodeDef, x: Symbol, operand: Symbol) -> Symbol:
    """The second operand of an elementwise node, shaped for NumPy's broadcasting against the first."""
    if node.op_type == "PRelu":
        axis = 1 if operand.ndim == 1 and x.ndim > 1 else None  # a slope for each channel
    else:
        axis = node.get("axis") if node.get("broadcast") else None
    if node.opset >= 7 or axis is None or operand.ndim == 0:
        return operand
    return reshape(operand, [*lengths(operand), *[1] * (x.ndim - one_axis(axis, x.ndim) - operand.ndim)])
