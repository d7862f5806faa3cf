"""Shape manipulation: adding and moving axes, stacking, splitting, tiling, flipping and rolling."""

import itertools
from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeError, UnknownShape
from fei.graph.core import Op, Operand, Symbol, function, lift, require
from fei.graph.naming import user_line
from fei.graph.symbolic_dim import differ
from fei.graph.types import agree, one_axis, some_axes
from fei.graph.validation import check_int, check_ints
from fei.ops.base.reshape import Rearrangement, broadcast_to, reshape, transpose
from fei.ops.base.size import DimSize, as_lengths, length, lengths
from fei.ops.tensor.dims import as_length
from fei.ops.tensor.gather_scatter import flat_or_axis, gather_rows
from fei.ops.tensor.indexing import slice_range
from fei.ops.tensor.slicing import concatenate, flip_axis, slice_axis, split_axis


class Squeeze(Rearrangement, kind="squeeze"):
    axis: int | tuple[int, ...] | None = None

    def expand(self, x: Symbol) -> Symbol:
        axes = [axis for axis in some_axes(self.axis, x.ndim) if self.axis is not None or x.shape[axis] == 1]
        for axis in axes:
            if differ(x.shape[axis], 1):
                raise ShapeError(f"axis {axis} has the length {x.shape[axis]}, and only 1 can be squeezed")
        return reshape(x, [length(x, axis) for axis in range(x.ndim) if axis not in axes])


class ExpandDims(Rearrangement, kind="expand_dims"):
    axis: int | tuple[int, ...]

    def expand(self, x: Symbol) -> Symbol:
        shape = lengths(x)
        for axis in sorted(some_axes(self.axis, x.ndim + (1 if isinstance(self.axis, int) else len(self.axis)))):
            shape.insert(axis, 1)
        return reshape(x, shape)


class SwapAxes(Rearrangement, kind="swapaxes"):
    axis1: int
    axis2: int

    def expand(self, x: Symbol) -> Symbol:
        a, b = one_axis(self.axis1, x.ndim), one_axis(self.axis2, x.ndim)
        return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


class MoveAxis(Rearrangement, kind="moveaxis"):
    source: int | tuple[int, ...]
    destination: int | tuple[int, ...]

    def expand(self, x: Symbol) -> Symbol:
        source, destination = some_axes(self.source, x.ndim), some_axes(self.destination, x.ndim)
        require(len(source) == len(destination), "source and destination must list as many axes")
        order = [axis for axis in range(x.ndim) if axis not in source]
        for position, axis in sorted(zip(destination, source, strict=True)):
            order.insert(position, axis)
        return transpose(x, order)


class Stack(Op, kind="stack"):
    axis: int = 0
    operands = "same"

    def expand(self, first: Symbol, *others: Symbol) -> Symbol:
        if not all(agree(first.shape, part.shape) for part in others):
            raise ShapeError("they must all have the same shape")
        return concatenate([expand_dims(part, self.axis) for part in (first, *others)], self.axis)


class SplitBase(Rearrangement):
    """Base class for operators that split an axis into `count` outputs."""

    count: int
    axis: int = 0

    @property
    def output_count(self) -> int:
        return self.count


class Split(SplitBase, kind="split"):
    def expand(self, x: Symbol, *cuts: Symbol) -> tuple[Symbol, ...]:
        axis = one_axis(self.axis, x.ndim)
        size = length(x, axis)
        if not cuts:
            if isinstance(size, int) and size % self.count:
                raise ShapeError(f"its length {size} on axis {axis} does not divide into {self.count} equal parts")
            return split_axis(x, axis, [size // self.count] * self.count)
        ranges = [slice_range(slice(*ends), size) for ends in itertools.pairwise([None, *cuts, None])]
        sizes = [count for _, count, _ in ranges]
        # Cuts that are out of order give parts that overlap.
        if all(isinstance(dim, int) and dim for dim in (size, *sizes)) and sum(sizes) == size:
            return split_axis(x, axis, sizes)
        return tuple(slice_axis(x, axis, *bounds) for bounds in ranges)


class Unstack(SplitBase, kind="unstack"):
    def expand(self, x: Symbol) -> tuple[Symbol, ...]:
        axis = one_axis(self.axis, x.ndim)
        if differ(x.shape[axis], self.count):
            raise ShapeError(f"axis {axis} has the length {x.shape[axis]}, but {self.count} parts were made of it")
        return tuple(squeeze(part, axis) for part in split_axis(x, axis, [1] * self.count))


def _declared_length(x: Symbol, axis: int) -> int:
    try:
        shape = x.shape
        require(-len(shape) <= axis < len(shape), f"there is no axis {axis} among {len(shape)}.")
        require(shape[axis] != 0, "an empty axis cannot be unstacked.")
        if isinstance(dim := shape[axis], int):
            return dim
    except UnknownShape:
        pass
    message = f"unstack must know the length of axis {axis} now. Give count=, or declare the variables' shapes."
    raise UnknownShape(message, location=user_line())


def repeat_axis(x: Symbol, axis: int, count: DimSize, *, tiled: bool) -> Symbol:
    """Make an axis `count` times as long, by tiling it or else by repeating each element.

    It is a broadcast, so it fuses with its consumers, and its VJP is a sum.
    """
    shape, index = lengths(x), axis if tiled else axis + 1
    broadcast = broadcast_to(reshape(x, [*shape[:index], 1, *shape[index:]]), [*shape[:index], count, *shape[index:]])
    return reshape(broadcast, [*shape[:axis], shape[axis] * count, *shape[axis + 1 :]])


class Tile(Rearrangement, kind="tile"):
    def expand(self, x: Symbol, *reps: Symbol) -> Symbol:
        x = reshape(x, [*[1] * (len(reps) - x.ndim), *lengths(x)])
        for axis, count in enumerate(reps, x.ndim - len(reps)):
            x = repeat_axis(x, axis, as_length(count), tiled=True)
        return x


class Repeat(Rearrangement, kind="repeat"):
    axis: int | None = None

    def expand(self, x: Symbol, repeats: Symbol) -> Symbol:
        x, axis = flat_or_axis(x, self.axis)
        if repeats.shape in ((), (1,)):
            return repeat_axis(x, axis, as_length(reshape(repeats, ())), tiled=False)
        counts = repeats.value
        if counts is None or counts.ndim != 1 or counts.dtype.kind != "i" or differ(len(counts), x.shape[axis]):
            raise ShapeError(f"repeats must be one whole number, or a list of {x.shape[axis]}")
        return gather_rows(x, lift(np.arange(len(counts)).repeat(counts)), axis)


class Flip(Rearrangement, kind="flip"):
    axis: int | tuple[int, ...] | None = None

    def expand(self, x: Symbol) -> Symbol:
        for axis in some_axes(self.axis, x.ndim):
            x = flip_axis(x, axis)
        return x


class Roll(Rearrangement, kind="roll"):
    shifts: tuple[int, ...]
    axes: tuple[int, ...] | None = None

    def expand(self, x: Symbol) -> Symbol:
        if 0 in x.shape:
            return x
        if self.axes is None:
            return reshape(_roll_axis(flat_or_axis(x, None)[0], sum(self.shifts), 0), lengths(x))
        for shift, axis in zip(self.shifts, self.axes, strict=True):
            x = _roll_axis(x, shift, one_axis(axis, x.ndim))
        return x


def _roll_axis(x: Symbol, shift: int, axis: int) -> Symbol:
    size = length(x, axis)
    offset = shift % size
    if isinstance(offset, int) and offset == 0:
        return x
    return concatenate([slice_axis(x, axis, size - offset, offset), slice_axis(x, axis, 0, size - offset)], axis)


@function
def squeeze(x: Operand, axis: int | Sequence[int] | None = None, *, name: str | None = None) -> Symbol:
    """Remove axes of size 1. Without `axis` all of them are removed, including a batch axis of size 1."""
    return Squeeze(None if axis is None else check_ints(axis, "axis"))(x, name=name)


@function
def expand_dims(x: Operand, axis: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """Insert axes of size 1, at these positions in the result."""
    return ExpandDims(check_ints(axis, "axis"))(x, name=name)


@function
def swapaxes(x: Operand, axis1: int, axis2: int, *, name: str | None = None) -> Symbol:
    """x with two axes exchanged."""
    return SwapAxes(check_int(axis1, "axis1"), check_int(axis2, "axis2"))(x, name=name)


@function
def moveaxis(
    x: Operand, source: int | Sequence[int], destination: int | Sequence[int], *, name: str | None = None
) -> Symbol:
    """Move some axes to new positions. The others keep their order."""
    return MoveAxis(check_ints(source, "source"), check_ints(destination, "destination"))(x, name=name)


@function
def stack(parts: Sequence[Operand], axis: int = 0, *, name: str | None = None) -> Symbol:
    """Tensors of one shape joined along a new axis."""
    require(isinstance(parts, list | tuple) and parts, "stack needs a list of at least one symbol.")
    return Stack(check_int(axis, "axis"))(*parts, name=name)


@function
def split(
    x: Operand, indices_or_sections: int | Sequence[DimSize], axis: int = 0, *, name: str | None = None
) -> list[Symbol]:
    """Split x along an axis, into a number of equal parts or before each of some indices."""
    axis = check_int(axis, "axis")
    if not isinstance(indices_or_sections, Sequence | np.ndarray):
        return list(Split(check_int(indices_or_sections, "the number of parts", 1), axis).apply(x, name=name))
    cuts = [cut if isinstance(cut, Symbol) else check_int(cut, "each index") for cut in indices_or_sections]
    return list(Split(len(cuts) + 1, axis).apply(x, *cuts, name=name))


@function
def unstack(x: Operand, axis: int = 0, *, count: int | None = None, name: str | None = None) -> tuple[Symbol, ...]:
    """The slices of x along an axis. Give their `count` unless it follows from the variables' declared shapes.

    Example:
        >>> [part.shape for part in sym.unstack(sym.variable("x", shape=(2, 5)))]
        [(5,), (5,)]
    """
    x, axis = lift(x), check_int(axis, "axis")
    count = _declared_length(x, axis) if count is None else check_int(count, "count", 1)
    return Unstack(count, axis).apply(x, name=name)


@function
def tile(x: Operand, reps: DimSize | Sequence[DimSize], *, name: str | None = None) -> Symbol:
    """Repeat all of x, `reps` times along each of its last axes."""
    return Tile()(x, *as_lengths(reps, "reps"), name=name)


@function
def repeat(x: Operand, repeats: DimSize | Sequence[int], axis: int | None = None, *, name: str | None = None) -> Symbol:
    """Repeat each slice along an axis, or each element of the flattened x. A list gives one count for each."""
    counts = repeats if isinstance(repeats, Symbol) else check_ints(repeats, "repeats", 0)
    return Repeat(None if axis is None else check_int(axis, "axis"))(x, counts, name=name)


@function
def flip(x: Operand, axis: int | Sequence[int] | None = None, *, name: str | None = None) -> Symbol:
    """x reversed along some axes, or all."""
    return Flip(None if axis is None else check_ints(axis, "axis"))(x, name=name)


@function
def roll(
    x: Operand, shift: int | Sequence[int], axis: int | Sequence[int] | None = None, *, name: str | None = None
) -> Symbol:
    """Shift x cyclically along some axes, or in flattened order."""
    shifts = np.atleast_1d(check_ints(shift, "shift"))
    axes = np.atleast_1d(0 if axis is None else check_ints(axis, "axis"))
    require(len(shifts) == len(axes) or 1 in (len(shifts), len(axes)), "roll needs one shift, or one for each axis.")
    shift_tuple, axis_tuple = (tuple(array.tolist()) for array in np.broadcast_arrays(shifts, axes))
    return Roll(shift_tuple, None if axis is None else axis_tuple)(x, name=name)
