"""Repeating, reversing and rotating a tensor's elements."""

from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.op import Op, function, lift, require
from fei.graph.symbolic_dim import differ
from fei.graph.types import one_axis, some_axes
from fei.graph.validation import whole, wholes
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import Length, as_lengths, length, lengths
from fei.ops.bounds import as_length
from fei.ops.tensor.gather_scatter import flat_or_axis, gather_rows
from fei.ops.tensor.slicing import concatenate, flip_axis, slice_axis


def _copies(x: Symbol, axis: int, count: Length, *, whole_axis: bool) -> Symbol:
    """An axis made `count` times as long, with copies of all of it or of each element."""
    shape, place = lengths(x), axis if whole_axis else axis + 1
    spread = broadcast_to(reshape(x, [*shape[:place], 1, *shape[place:]]), [*shape[:place], count, *shape[place:]])
    return reshape(spread, [*shape[:axis], shape[axis] * count, *shape[axis + 1 :]])


class Tile(Op, kind="tile"):
    rearranges = True

    def expand(self, x: Symbol, *reps: Symbol) -> Symbol:
        x = reshape(x, [*[1] * (len(reps) - x.ndim), *lengths(x)])
        for axis, count in enumerate(reps, x.ndim - len(reps)):
            x = _copies(x, axis, as_length(count), whole_axis=True)
        return x


class Repeat(Op, kind="repeat"):
    axis: int | None = None
    rearranges = True

    def expand(self, x: Symbol, repeats: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        if repeats.shape in ((), (1,)):
            return _copies(x, axis, as_length(reshape(repeats, ())), whole_axis=False)
        counts = repeats.value
        if counts is None or counts.ndim != 1 or counts.dtype.kind != "i" or differ(len(counts), x.shape[axis]):
            raise ShapeNotAgree(f"repeats must be one whole number, or a list of {x.shape[axis]}")
        return gather_rows(x, lift(np.arange(len(counts)).repeat(counts)), axis)


class Flip(Op, kind="flip"):
    axis: int | tuple[int, ...] | None = None
    rearranges = True

    def expand(self, x: Symbol) -> Symbol:
        for axis in some_axes(self.axis, x.ndim):
            x = flip_axis(x, axis)
        return x


class Roll(Op, kind="roll"):
    shifts: tuple[int, ...]
    axes: tuple[int, ...] | None = None
    rearranges = True

    def expand(self, x: Symbol) -> Symbol:
        if 0 in x.shape:
            return x
        if self.axes is None:
            return reshape(_rotate(flat_or_axis(x, None)[0], sum(self.shifts), 0), lengths(x))
        for shift, axis in zip(self.shifts, self.axes, strict=True):
            x = _rotate(x, shift, one_axis(axis, x.ndim))
        return x


def _rotate(x: Symbol, shift: int, axis: int) -> Symbol:
    size = length(x, axis)
    moved = shift % size
    if isinstance(moved, int) and moved == 0:
        return x
    return concatenate([slice_axis(x, axis, size - moved, moved), slice_axis(x, axis, 0, size - moved)], axis)


@function
def tile(x: Operand, reps: Length | Sequence[Length], *, name: str | None = None) -> Symbol:
    """Copies of all of x side by side, as many along each of the last axes as `reps` says."""
    return Tile()(x, *as_lengths(reps, "reps"), name=name)


@function
def repeat(x: Operand, repeats: Length | Sequence[int], axis: int | None = None, *, name: str | None = None) -> Symbol:
    """Each slice along an axis, or each element, several times in a row. A list gives a count for each."""
    counts = repeats if isinstance(repeats, Symbol) else wholes(repeats, "repeats", 0)
    return Repeat(None if axis is None else whole(axis, "axis"))(x, counts, name=name)


@function
def flip(x: Operand, axis: int | Sequence[int] | None = None, *, name: str | None = None) -> Symbol:
    """x reversed along some axes, or all."""
    return Flip(None if axis is None else wholes(axis, "axis"))(x, name=name)


@function
def roll(
    x: Operand, shift: int | Sequence[int], axis: int | Sequence[int] | None = None, *, name: str | None = None
) -> Symbol:
    """x shifted along some axes, or in flat order. What falls off one end comes back at the other."""
    shifts, axes = np.atleast_1d(wholes(shift, "shift")), np.atleast_1d(0 if axis is None else wholes(axis, "axis"))
    require(len(shifts) == len(axes) or 1 in (len(shifts), len(axes)), "roll needs one shift, or one for each axis.")
    each_shift, each_axis = (tuple(each.tolist()) for each in np.broadcast_arrays(shifts, axes))
    return Roll(each_shift, None if axis is None else each_axis)(x, name=name)
