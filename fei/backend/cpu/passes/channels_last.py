"""Layout propagation: keeps images channels-last, so that SIMD lanes are channels, between convolutions.

Each convolution and pooling is wrapped in two transposes. The second is then pushed through the following operators
until it meets the next wrapper's first, and they cancel.
"""

import dataclasses
from collections.abc import Sequence

from fei.backend.cpu.passes.algebraic import simplify
from fei.backend.cpu.registry import has_elements
from fei.backend.program import Program
from fei.graph.core import Node, Op, Symbol, walk
from fei.graph.tracer import Keep, Tracer, as_tuple
from fei.graph.types import FLOAT32, Shape, TensorType
from fei.ops.base.elementwise import Cast, Elementwise, StopGradient
from fei.ops.base.reshape import Reshape, Transpose, reshape
from fei.ops.base.size import lengths
from fei.ops.math.logic import Greater, Where
from fei.ops.math.reduction import ReduceMax, ReduceSum
from fei.ops.nn.convolution import Conv, ConvBase, ConvInputGrad, ConvWeightGrad
from fei.ops.nn.normalization import ApplyStatistics, BatchNorm, Standardize
from fei.ops.nn.pooling import MaxPoolGrad, ReduceWindowMax, ReduceWindowSum, SumPoolGrad
from fei.ops.tensor.slicing import Concatenate, Pad, Slice, SplitAxis

# The number of leading inputs of each operator that are images. The rest are weights.
IMAGE_INPUTS: dict[type[Op], int] = {
    Conv: 1,
    ConvInputGrad: 1,
    ConvWeightGrad: 2,
    ReduceWindowMax: 1,
    MaxPoolGrad: 2,
    ReduceWindowSum: 1,
    SumPoolGrad: 1,
}
_BATCH_NORMS = (BatchNorm, ApplyStatistics)


class ChannelsLast(Op):
    """Wraps an operator on (batch, *spatial, channels) images. Pooling uses this class directly."""

    op: Op
    shape: Shape

    def infer(self, *inputs: Symbol) -> TensorType:
        return TensorType(self.shape, FLOAT32)

    def can_emit(self, *inputs: Symbol) -> bool:
        return True


class ChannelsLastConv(ChannelsLast):
    """A channels-last convolution, or one of its gradients."""

    direct: bool = False  # rules out Winograd's algorithm


class _ChannelsFirst(Transpose):
    """The transpose back to channels-first. It has its own class so that the user's transposes are not moved."""


def channels_last(program: Program, is_primitive: Keep) -> Program:
    """Rewrites a program to keep its images channels-last.

    A frozen filter may be meant exactly, as a box or a shift filter is, so it is marked for direct convolution,
    unless a batch norm follows.
    """
    tracer, trained = _LayoutTracer(is_primitive), set(program.trained)
    in_norms = (node for node in walk(program.roots()) if node.origin and isinstance(node.origin.op, _BATCH_NORMS))
    normalized = {x for node in in_norms for x in node.inputs}

    def note_filter(node: Node, inputs: list[Symbol]) -> None:
        if not isinstance(node.op, StopGradient) and not trained.isdisjoint(node.inputs):
            trained.update(node.outputs)
        tracer.direct = trained.isdisjoint(node.inputs[1:]) and normalized.isdisjoint(node.outputs)

    return program.translated(tracer.retrace(program.roots(), note_filter))


class _LayoutTracer(Tracer):
    """A tracer that propagates the transposes while it builds the graph."""

    direct = True  # for the node that is being traced

    def apply(self, op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]:
        if type(op) in IMAGE_INPUTS and inputs[0].dtype == FLOAT32 and all(map(has_elements, inputs)):
            return (self._wrap(op, inputs),)
        if type(op) in (Transpose, _ChannelsFirst, Reshape):  # the commonest, which no rule below changes
            return super().apply(op, inputs)
        ranks = {x.ndim for x in inputs if type(x.node.op) is _ChannelsFirst}
        if ranks and (moved := self._move(op, inputs, max(x.ndim for x in inputs), ranks)) is not None:
            return moved
        if isinstance(op, Where) and (masked := _mask_before_pool_grad(*inputs)) is not None:
            return (masked,)
        if inputs and has_elements(inputs[0]) and (simplified := simplify(op, inputs)) is not None:
            return simplified
        return super().apply(op, inputs)

    def _wrap(self, op: Op, inputs: Sequence[Symbol]) -> Symbol:
        (result,), count = as_tuple(op.infer(*inputs)), IMAGE_INPUTS[type(op)]
        inputs = [*(_to_last(x, x.ndim) for x in inputs[:count]), *inputs[count:]]
        if isinstance(op, ConvWeightGrad):
            return ChannelsLastConv(op, result.shape)(*inputs)
        shape = (result.shape[0], *result.shape[2:], result.shape[1])
        wrapper = ChannelsLastConv(op, shape, self.direct) if isinstance(op, ConvBase) else ChannelsLast(op, shape)
        return _to_first(wrapper(*inputs))

    def _move(self, op: Op, inputs: Sequence[Symbol], rank: int, ranks: set[int]) -> tuple[Symbol, ...] | None:
        """The operator applied channels last, if it can be."""
        if rank not in ranks or not all(map(has_elements, inputs)):
            return None
        new_axis = [0, rank - 1, *range(1, rank - 1)]
        if isinstance(op, ReduceSum | ReduceMax):
            (x,) = inputs
            reduced = type(op)(tuple(new_axis[axis] for axis in op.axes(x)), keepdims=True)(_to_last(x, rank))
            return (reshape(_to_first(reduced), op.infer(x).shape),)  # type: ignore[arg-type]
        if isinstance(op, Concatenate | SplitAxis | Slice):
            op = dataclasses.replace(op, axis=new_axis[op.axis])
        elif isinstance(op, Pad):
            op = Pad(tuple(new_axis[axis] for axis in op.axes))
        elif isinstance(op, Standardize):
            op = Standardize(tuple(sorted(new_axis[axis] for axis in op.axes)), op.eps)
        elif not isinstance(op, Elementwise | Cast):
            return None
        return tuple(map(_to_first, op.apply(*(_to_last(x, rank) if x.ndim else x for x in inputs))))


def _mask_before_pool_grad(mask: Symbol, dx: Symbol, other: Symbol) -> Symbol | None:
    """Applies a ReLU's gradient mask before max-pool backward, on the smaller tensor.

    A window's argmax is above the threshold exactly if its maximum is.
    """
    pool = dx.node.op
    if not (isinstance(pool, ChannelsLast) and isinstance(pool.op, MaxPoolGrad) and isinstance(mask.node.op, Greater)):
        return None
    (x, dy), (compared, threshold) = dx.node.inputs, mask.node.inputs
    if compared is not x or threshold.ndim or other.ndim or other.value is None or other.value != 0:
        return None
    return pool(x, Where()(ChannelsLast(ReduceWindowMax(pool.op.window), dy.shape)(x) > threshold, dy, other))


def _to_last(x: Symbol, rank: int) -> Symbol:
    if isinstance(x.node.op, _ChannelsFirst) and x.ndim == rank:
        return x.node.inputs[0]
    return Transpose((0, *range(2, rank), 1))(x if x.ndim == rank else reshape(x, [1] * (rank - x.ndim) + lengths(x)))


def _to_first(x: Symbol) -> Symbol:
    return _ChannelsFirst((0, x.ndim - 1, *range(1, x.ndim - 1)))(x)
