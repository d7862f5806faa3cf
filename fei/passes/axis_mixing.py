"""Finds the primitives that are not pointwise along a symbolic axis, such as the positions of a sequence."""

from fei.graph.core import Node, walk
from fei.graph.subgraph import ControlFlow
from fei.graph.types import Shape, is_static
from fei.ops.base.size import dim_of
from fei.ops.control.scan import Scan
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import Reduction
from fei.ops.nn.activation import SoftmaxBase
from fei.ops.nn.convolution import ConvBase
from fei.ops.nn.normalization import Standardize
from fei.ops.nn.pooling import PoolBase
from fei.ops.nn.rnn import RNNBase
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.cumulative import Cumsum
from fei.ops.tensor.gather_scatter import GatherElements, GatherRows
from fei.ops.tensor.slicing import Slice


def mixes_symbolic_axis(node: Node) -> bool:
    """Whether a primitive works along an axis of symbolic length, or numbers its elements."""
    op, shapes = node.op, [x.shape for x in node.inputs]
    if isinstance(op, ControlFlow) and any(
        map(mixes_symbolic_axis, walk(y for body in op.bodies for y in body.results))
    ):
        return True
    if isinstance(op, Iota | Scan):
        sizes: Shape = (dim_of(node.inputs[0]),)
    elif isinstance(op, Gemm):
        sizes = (shapes[0][-2 if op.transpose_a else -1],)
    elif isinstance(op, Reduction | Standardize):
        sizes = tuple(shapes[0][axis] for axis in (op.axes(node.inputs[0]) if isinstance(op, Reduction) else op.axes))
    elif isinstance(op, Slice | GatherRows | GatherElements | Cumsum | SoftmaxBase):
        sizes = (shapes[0][op.axis or 0],)
    elif isinstance(op, ConvBase | PoolBase):
        sizes = shapes[0][1:]
    else:
        sizes = node.outputs[0].shape if isinstance(op, RNNBase) else ()
    return not is_static(sizes)
