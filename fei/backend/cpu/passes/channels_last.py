"""Keeps images channels last, where a vector holds neighbouring channels, from the first convolution to the last.

Each convolution and pooling is wrapped in two transposes. The second is then pushed through whatever follows,
until it meets the next one's first and they cancel.
"""

import dataclasses
from collections.abc import Sequence

from fei.backend.cpu.passes.algebraic import rewritten
from fei.backend.cpu.registry import has_elements
from fei.backend.program import Program
from fei.graph.core import Node, Op, Symbol
from fei.graph.tracer import Keep, Tracer, as_tuple
from fei.graph.types import FLOAT32, Shape, TensorType
from fei.ops.base.elementwise import Cast, Elementwise, StopGradient
from fei.ops.base.reshape import Reshape, Transpose, reshape
from fei.ops.base.size import lengths
from fei.ops.math.logic import Greater, Where
from fei.ops.math.reduction import ReduceMax, ReduceSum
from fei.ops.nn.convolution import Conv, ConvBase, ConvInputGrad, ConvWeightGrad
from fei.ops.nn.normalization import Standardize
from fei.ops.nn.pooling import MaxPoolGrad, ReduceWindowMax, ReduceWindowSum, SumPoolGrad
from fei.ops.tensor.slicing import Concatenate, Pad, Slice, SplitAxis

# How many of each operator's leading inputs are images. The rest are weights.
IMAGE_INPUTS: dict[type[Op], int] = {
    Conv: 1,
    ConvInputGrad: 1,
    ConvWeightGrad: 2,
    ReduceWindowMax: 1,
    MaxPoolGrad: 2,
    ReduceWindowSum: 1,
    SumPoolGrad: 1,
}


class ChannelsLast(Op):
    """A convolution or pooling operator whose images are (batch, *spatial, channels)."""

    op: Op
    shape: Shape
    direct: bool = False  # no Winograd's method

    def infer(self, *inputs: Symbol) -> TensorType:
        return TensorType(self.shape, FLOAT32)

    def can_emit(self, *inputs: Symbol) -> bool:
        return True


class _ChannelsFirst(Transpose):
    """The transpose back, as a class of its own so that the user's transposes stay where they are."""


def channels_last(program: Program, keep: Keep) -> Program:
    """The program with its images channels last.

    A filter that does not train may be meant exactly, as a box or a shift is, so it takes the direct method.
    """
    tracer, trained = _LayoutTracer(keep), set(program.trained)

    def note_filter(node: Node, inputs: list[Symbol]) -> None:
        if not isinstance(node.op, StopGradient) and not trained.isdisjoint(node.inputs):
            trained.update(node.outputs)
        tracer.direct = trained.isdisjoint(node.inputs[1:])

    return program.translated(tracer.retrace(program.roots(), note_filter))


class _LayoutTracer(Tracer):
    """A tracer that moves the transposes as it builds."""

    direct = True  # for the node that is being traced

    def apply(self, op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]:
        if type(op) in IMAGE_INPUTS and inputs[0].dtype == FLOAT32 and all(map(has_elements, inputs)):
            return (self._wrap(op, inputs),)
        if type(op) in (Transpose, _ChannelsFirst, Reshape):  # the commonest, which no rule below changes
            return super().apply(op, inputs)
        ranks = {x.ndim for x in inputs if type(x.node.op) is _ChannelsFirst}
        if ranks and (moved := self._move(op, inputs, max(x.ndim for x in inputs), ranks)) is not None:
            return moved
        if isinstance(op, Where) and (masked := _mask_before_spreading(*inputs)) is not None:
            return (masked,)
        if inputs and has_elements(inputs[0]) and (better := rewritten(op, inputs)) is not None:
            return better
        return super().apply(op, inputs)

    def _wrap(self, op: Op, inputs: Sequence[Symbol]) -> Symbol:
        (result,), count = as_tuple(op.infer(*inputs)), IMAGE_INPUTS[type(op)]
        inputs = [*(_to_last(x, x.ndim) for x in inputs[:count]), *inputs[count:]]
        if isinstance(op, ConvWeightGrad):
            return ChannelsLast(op, result.shape)(*inputs)
        shape = (result.shape[0], *result.shape[2:], result.shape[1])
        return _to_first(ChannelsLast(op, shape, self.direct and isinstance(op, ConvBase))(*inputs))

    def _move(self, op: Op, inputs: Sequence[Symbol], rank: int, ranks: set[int]) -> tuple[Symbol, ...] | None:
        """The operator applied channels last, if it can be."""
        if rank not in ranks or not all(map(has_elements, inputs)):
            return None
        place = [0, rank - 1, *range(1, rank - 1)]
        if isinstance(op, ReduceSum | ReduceMax):
            (x,) = inputs
            reduced = type(op)(tuple(place[axis] for axis in op.axes(x)), keepdims=True)(_to_last(x, rank))
            return (reshape(_to_first(reduced), op.infer(x).shape),)  # type: ignore[arg-type]
        if isinstance(op, Concatenate | SplitAxis | Slice):
            op = dataclasses.replace(op, axis=place[op.axis])
        elif isinstance(op, Pad):
            op = Pad(tuple(place[axis] for axis in op.axes))
        elif isinstance(op, Standardize):
            op = Standardize(tuple(sorted(place[axis] for axis in op.axes)), op.eps)
        elif not isinstance(op, Elementwise | Cast):
            return None
        return tuple(map(_to_first, op.apply(*(_to_last(x, rank) if x.ndim else x for x in inputs))))


def _mask_before_spreading(mask: Symbol, spread: Symbol, other: Symbol) -> Symbol | None:
    """The gradient of a ReLU before a max pool. A winner is above the floor if its window's maximum is."""
    pool = spread.node.op
    if not (isinstance(pool, ChannelsLast) and isinstance(pool.op, MaxPoolGrad) and isinstance(mask.node.op, Greater)):
        return None
    (x, heads), (compared, floor) = spread.node.inputs, mask.node.inputs
    if compared is not x or floor.ndim or other.ndim or other.value is None or other.value != 0:
        return None
    return pool(x, Where()(ChannelsLast(ReduceWindowMax(pool.op.window), heads.shape)(x) > floor, heads, other))


def _to_last(x: Symbol, rank: int) -> Symbol:
    if isinstance(x.node.op, _ChannelsFirst) and x.ndim == rank:
        return x.node.inputs[0]
    return Transpose((0, *range(2, rank), 1))(x if x.ndim == rank else reshape(x, [1] * (rank - x.ndim) + lengths(x)))


def _to_first(x: Symbol) -> Symbol:
    return _ChannelsFirst((0, x.ndim - 1, *range(1, x.ndim - 1)))(x)
