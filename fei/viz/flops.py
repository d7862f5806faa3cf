"""Counts multiply-adds on traced primitives, so that a new layer needs no counting rule."""

from collections.abc import Iterable

from fei.graph.core import Node, walk
from fei.graph.subgraph import ControlFlow
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.tracer import Tracer, as_tuple
from fei.graph.types import TensorType, element_count
from fei.ops.base.size import dim_of
from fei.ops.control.scan import Scan
from fei.ops.math.matmul import Gemm
from fei.ops.nn.convolution import Conv, ConvInputGrad, ConvWeightGrad
from fei.ops.nn.rnn import FusedRNN, RNNGrad, RNNScan


def multiply_adds(primitives: Iterable[Node]) -> int | None:
    """Returns the total, with a symbolic batch size taken as 1, or None if it depends on another symbolic size."""
    total: Dim = sum(map(_count, primitives), start=0)
    if not isinstance(total, SymbolicDim):
        return total
    return sum(total.terms.values()) if all(name == "N" for names in total.terms for name in names) else None


def _count(node: Node) -> Dim:
    op, shapes, output = node.op, [x.shape for x in node.inputs], node.outputs[0].shape
    match op:
        case ControlFlow():  # the first branch of a conditional, and one step of a while loop
            steps = dim_of(node.inputs[0]) if isinstance(op, Scan) else 1
            return steps * sum(map(_count, walk(op.bodies[0].results)), start=0)
        case Gemm():
            return element_count(output) * shapes[0][-2 if op.transpose_a else -1]
        case Conv():
            return element_count((*output, *shapes[1][1:]))
        case ConvInputGrad():
            return element_count((*shapes[0], *shapes[1][1:]))
        case ConvWeightGrad():
            return element_count((*shapes[1], *output[1:]))
        case RNNScan():
            return element_count(output[:2]) * (element_count(shapes[2]) + element_count(shapes[3]))
        case FusedRNN():
            return element_count((*output[:2], *shapes[1]))
        case RNNGrad():
            return element_count((*output[:2], *shapes[0]))
    if not op.has("expand") or type(op).__module__.startswith(("fei.ops.", "fei.graph.")):
        return 0
    # A user's operator with a gradient rule is not decomposed in tracing, but its decomposition may hold matmuls.
    with Tracer(float_type=node.outputs[0].dtype).active() as tracer:
        inputs = [tracer.input("", TensorType(x.shape, x.dtype, x.value)) if x.node.inputs else x for x in node.inputs]
        return sum(map(_count, walk(as_tuple(op.expand(*inputs)))), start=0)
