"""NumPy's indexing as four steps: slice, reshape, transpose and one gather. Undoing them writes to the same places."""

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Symbol
from fei.graph.op import lift, tracer
from fei.graph.types import agree, broadcast_shapes
from fei.ops.base.reshape import inverse, reshape, transpose
from fei.ops.base.size import Length, length, lengths, product
from fei.ops.bounds import as_length, larger, never_negative, smaller, steps_between
from fei.ops.keys import Item, is_mask
from fei.ops.math.arithmetic import maximum
from fei.ops.math.logic import where
from fei.ops.scattering import LastUse, ScatterRows
from fei.ops.tensor.gather_scatter import checked_ids, gather_rows
from fei.ops.tensor.slicing import slice_axis, unslice_axis

_ENDLESS = 2**62  # ONNX writes an open end as the largest int64


def slice_range(item: slice, size: Length) -> tuple[Length, Length, int]:
    """For rules: the start, count and step of a Python slice, on an axis whose length may be unknown."""
    step = item.step or 1
    # Going backwards, a slice starts at the last element at most, and may stop just before the first.
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: Length | None, default: Length) -> Length:
        if bound is None:
            return default
        bound = as_length(bound)
        if isinstance(bound, int) and abs(bound) > _ENDLESS:
            return high if bound > 0 else low
        if never_negative(bound):
            return smaller(bound, high)
        if never_negative(-1 - bound):
            return larger(bound + size, low)
        return where(bound < 0, larger(bound + size, low), smaller(bound, high))

    start, stop = clipped(item.start, low if step > 0 else high), clipped(item.stop, high if step > 0 else low)
    return larger(start, 0), steps_between(start, stop, step), step


class Selection:
    """The elements of x that a key picks."""

    def __init__(self, x: Symbol, key: list[Item]) -> None:
        self.x = x
        self.ranges: dict[int, tuple[Length, Length, int]] = {}  # by axis of x
        self.shape: list[Length] = []  # after slicing, with new axes added and those of ints dropped
        self.arrays: dict[int, Symbol] = {}  # by axis of that shape
        axis = 0
        for item in key:
            axis += self._add(item, axis, x.ndim - sum(map(_axes_used, key)))
        self.shape += lengths(x)[axis:]

        # The arrays' axes stay where they are if they, and the ints, stand side by side. Otherwise they come first.
        places = [i for i, item in enumerate(key) if isinstance(item, int | Symbol)]
        self.axis = min(self.arrays) if self.arrays and places[-1] - places[0] < len(places) else 0
        others = [axis for axis in range(len(self.shape)) if axis not in self.arrays]
        self.order = [*others[: self.axis], *self.arrays, *others[self.axis :]]
        self.count = product([self.shape[axis] for axis in self.arrays])
        self.before = [self.shape[axis] for axis in others[: self.axis]]
        self.after = [self.shape[axis] for axis in others[self.axis :]]
        self.ids = self._flat_ids() if self.arrays else None

    def _add(self, item: Item, axis: int, spare: int) -> int:
        """Take in one item of the key, and give the number of axes of x that it stands for."""
        if spare < 0:
            raise ShapeNotAgree(f"it has {self.x.ndim} axes, but the index has {self.x.ndim - spare}")
        if item is Ellipsis:
            self.shape += lengths(self.x)[axis : axis + spare]
            return spare
        if item is None:
            self.shape.append(1)
        elif isinstance(item, slice):
            self.ranges[axis] = slice_range(item, length(self.x, axis))
            self.shape.append(self.ranges[axis][1])
        elif isinstance(item, int):
            size = length(self.x, axis)
            if isinstance(size, int) and not -size <= item < size:
                raise ShapeNotAgree(f"the index {item} is out of range for axis {axis}, whose length is {size}")
            # Out of range in an export, -1 gives an empty slice and so an error, where -2 would wrap round again.
            self.ranges[axis] = (larger(item + size, -1) if item < 0 else item, 1, 1)
        elif is_mask(item):
            if not agree(item.shape, wanted := self.x.shape[axis : axis + item.ndim]):
                raise ShapeNotAgree(f"the mask would need the shape {wanted}")
            mask = np.atleast_1d(item.value)
            for ids, size in zip(mask.nonzero(), mask.shape, strict=True):
                self._add_array(lift(ids), size)
        else:
            self._add_array(item, length(self.x, axis))
        return _axes_used(item)

    def _add_array(self, ids: Symbol, size: Length) -> None:
        self.arrays[len(self.shape)] = checked_ids(ids, size, wrap=True)
        self.shape.append(size)

    def _flat_ids(self) -> Symbol:
        """The arrays as one, which indexes their axes merged into one."""
        if len(self.arrays) == 1:
            return next(iter(self.arrays.values()))
        try:
            broadcast_shapes(*(ids.shape for ids in self.arrays.values()))
        except ShapeNotAgree:
            raise ShapeNotAgree("the index arrays do not broadcast to one shape") from None
        flat = lift(0)
        for axis, ids in self.arrays.items():
            flat = flat * self.shape[axis] + (ids if tracer().checked else ids % self.shape[axis])
        return flat

    @property
    def result_shape(self) -> list[Length]:
        """The shape of what is picked."""
        return self.shape if self.ids is None else [*self.before, *lengths(self.ids), *self.after]

    def read(self) -> Symbol:
        """x[key]."""
        x = self.x
        for axis, cut in self.ranges.items():
            x = slice_axis(x, axis, *cut)
        x = reshape(x, self.shape)
        if self.ids is None:
            return x
        merged = reshape(transpose(x, self.order), [*self.before, self.count, *self.after])
        return gather_rows(merged, self.ids, self.axis)

    def place(self, values: Symbol, *, keep_last: bool) -> Symbol:
        """Zeros in the shape of x, with `values` where `read` looks. Those with the same place add up, or overwrite."""
        if self.ids is not None:
            if keep_last:
                merged = self._last_rows(values, self.ids)
            else:
                merged = ScatterRows(self.axis)(values, self.ids, self.count)
            values = transpose(reshape(merged, [self.shape[axis] for axis in self.order]), inverse(self.order))
        sliced = [self.ranges[axis][1] if axis in self.ranges else size for axis, size in enumerate(lengths(self.x))]
        values = reshape(values, sliced)
        for axis, (start, _, step) in self.ranges.items():
            values = unslice_axis(values, axis, start, length(self.x, axis), step)
        return values

    def _last_rows(self, values: Symbol, ids: Symbol) -> Symbol:
        """Each place gathers the last row sent to it, so that only that row gets a gradient."""
        total = product(lengths(ids))
        last = LastUse()(reshape(ids, [total]), self.count)
        rows = gather_rows(reshape(values, [*self.before, total, *self.after]), maximum(last, 0), self.axis)
        return where(reshape(last >= 0, [self.count] + [1] * len(self.after)), rows, 0)


def _axes_used(item: Item) -> int:
    return int(item.ndim) if is_mask(item) else int(item is not None and item is not Ellipsis)
