"""Concatenation and zero padding along one axis: the dispatch rules for `csrc/concatenate.c`."""

from collections.abc import Sequence
from math import prod

from fei.backend.cpu.kernel import Kernel, float_kernel
from fei.backend.cpu.registry import Selection, TilingSpec, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim, exceeds, is_known
from fei.ops.base.size import dim_of
from fei.ops.tensor.slicing import Concatenate, Pad

_ZEROS = -1


@kernel_for(Concatenate)
def _concatenate(op: Concatenate, *inputs: Symbol) -> Selection:
    axis = op.axis % inputs[0].ndim
    return _select(axis, inputs, [(i, x.shape[axis]) for i, x in enumerate(inputs)])


@kernel_for(Pad)
def _pad(op: Pad, x: Symbol, *amounts: Symbol) -> Selection | None:
    sizes = [dim_of(amount) for amount in amounts]
    if len(op.axes) != 1 or not all(is_known(size) and not exceeds(0, size) for size in sizes):
        return None
    return _select(op.axes[0], [x], [(_ZEROS, sizes[0]), (0, x.shape[op.axes[0]]), (_ZEROS, sizes[1])])


def _select(axis: int, inputs: Sequence[Symbol], parts: Sequence[tuple[int, Dim]]) -> Selection:
    """Each part is an input's position and its length on the axis."""
    batch, *shape = inputs[0].shape
    after, total = tuple(shape[axis:]), sum(size for _, size in parts)

    def make(rows: Dim = batch) -> Kernel:
        before = (rows, *shape)[:axis]
        widths = [field for i, size in parts for field in (i, size * prod(after))]
        shapes = [(*before, size, *after) for i, size in parts if i != _ZEROS]
        params = (prod(before), total * prod(after), len(parts), *widths)
        return float_kernel("concatenate", params, shapes, (*before, total, *after))

    return Selection(make, inputs, tiling=TilingSpec(batch, len(inputs)) if axis else None)
