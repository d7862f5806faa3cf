"""NumPy's indexing as four steps: slice, reshape, transpose and one gather. Undoing them writes to the same places."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fei.errors import BadArgument, ShapeNotAgree
from fei.graph.core import ConstantOp, Op, Operand, Slot, Symbol, as_constant_array, function, lift, require
from fei.graph.tracer import tracer
from fei.graph.types import BOOL, FLOAT32, INT64, agree, broadcast_shapes
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, inverse, reshape, transpose
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math.arithmetic import maximum
from fei.ops.math.logic import Comparison, where
from fei.ops.tensor.dims import as_length, is_nonnegative, max_dim, min_dim, range_length
from fei.ops.tensor.gather_scatter import INDICES, LastUse, ScatterRows, checked_ids, gather_rows
from fei.ops.tensor.slicing import slice_axis, unslice_axis

Item: TypeAlias = Any  # an int, a slice, a symbol, None or Ellipsis

_BOOLEAN = (
    "a boolean symbol cannot be an index, because the result's shape would depend on its values. "
    "Use sym.where(mask, a, b) instead."
)


_ENDLESS = 2**62  # ONNX writes an open end as the largest int64


def encode(key: Any) -> tuple[tuple[str, ...], list[Symbol]]:
    """A key's items as text, and the inputs that they refer to."""
    inputs: list[Symbol] = []

    def refer(symbol: Symbol) -> str:
        inputs.append(symbol)
        return "?"

    def bound(value: Any) -> str:
        if isinstance(value, Symbol):
            return refer(value)
        return "" if value is None else str(check_int(value, "a slice's bound"))

    def text(item: Item) -> str:
        if item is None or item is Ellipsis:
            return "None" if item is None else "..."
        if isinstance(item, slice):
            step = 1 if item.step is None else check_int(item.step, "a slice's step")
            require(step, "a slice's step cannot be 0.")
            return f"{bound(item.start)}:{bound(item.stop)}" + (f":{step}" if step != 1 else "")
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            return str(item)
        return refer(_as_symbol(item))

    items = tuple(map(text, key if isinstance(key, tuple) else (key,)))
    require(items.count("...") < 2, "an index can have only one ellipsis (...).")
    return items, inputs


def _as_symbol(item: Item) -> Symbol:
    if isinstance(item, Symbol):
        require(not isinstance(item.node.op, Comparison), _BOOLEAN)
        return item
    array = as_constant_array(item)
    if array.dtype.kind == "f":
        is_whole = array.size == 0 or (array.ndim and np.isfinite(array).all() and (array % 1 == 0).all())
        require(is_whole, f"an index must hold integers, not {item!r:.80}.")
        array = array.astype(INT64)
    return lift(array)


def decode(items: Iterable[str], inputs: Iterable[Symbol]) -> list[Item]:
    """For rules: the key that `encode` was given."""
    remaining = iter(inputs)
    try:
        return [_decode_item(text, remaining) for text in items]
    except (ValueError, TypeError, StopIteration):
        raise BadArgument(f"{list(items)} is not an index") from None


def _decode_item(text: str, inputs: Iterator[Symbol]) -> Item:
    if text in ("None", "..."):
        return None if text == "None" else Ellipsis
    parts = [next(inputs) if part == "?" else int(part) if part else None for part in text.split(":")]
    if is_mask(parts[0]) and not isinstance(parts[0].node.op, ConstantOp):  # type: ignore[union-attr]
        raise BadArgument(_BOOLEAN)
    return slice(*parts) if len(parts) > 1 else parts[0]


def is_mask(item: Item) -> bool:
    """Whether a decoded item is an array of booleans."""
    return isinstance(item, Symbol) and item.dtype == BOOL


def slice_range(item: slice, size: DimSize) -> tuple[DimSize, DimSize, int]:
    """For rules: the start, count and step of a Python slice, on an axis whose length may be unknown."""
    step = item.step or 1
    # Going backwards, a slice starts at the last element at most, and may stop just before the first.
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: DimSize | None, default: DimSize) -> DimSize:
        if bound is None:
            return default
        bound = as_length(bound)
        if isinstance(bound, int) and abs(bound) > _ENDLESS:
            return high if bound > 0 else low
        if is_nonnegative(bound):
            return min_dim(bound, high)
        if is_nonnegative(-1 - bound):
            return max_dim(bound + size, low)
        return where(bound < 0, max_dim(bound + size, low), min_dim(bound, high))

    start, stop = clipped(item.start, low if step > 0 else high), clipped(item.stop, high if step > 0 else low)
    return max_dim(start, 0), range_length(start, stop, step), step


class Selection:
    """The elements of x that a key picks."""

    def __init__(self, x: Symbol, key: list[Item]) -> None:
        self.x = x
        self.ranges: dict[int, tuple[DimSize, DimSize, int]] = {}  # by axis of x
        self.shape: list[DimSize] = []  # after slicing, with new axes added and those of ints dropped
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
            self.ranges[axis] = (max_dim(item + size, -1) if item < 0 else item, 1, 1)
        elif is_mask(item):
            if not agree(item.shape, wanted := self.x.shape[axis : axis + item.ndim]):
                raise ShapeNotAgree(f"the mask would need the shape {wanted}")
            mask = np.atleast_1d(item.value)
            for ids, size in zip(mask.nonzero(), mask.shape, strict=True):
                self._add_array(lift(ids), size)
        else:
            self._add_array(item, length(self.x, axis))
        return _axes_used(item)

    def _add_array(self, ids: Symbol, size: DimSize) -> None:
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
    def result_shape(self) -> list[DimSize]:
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


class Keyed(Op):
    """An operator whose last inputs are the symbols in its key."""

    key: tuple[str, ...]
    leading: ClassVar[int] = 1  # how many inputs come before those

    @property
    def slots(self) -> Sequence[Slot | None]:
        roles = [INDICES if item == "?" else None for item in self.key for _ in range(item.count("?"))]
        return [None] * self.leading + roles

    def accepts(self, count: int) -> bool:
        return count == len(self.slots)


class Index(Keyed, kind="index"):
    rearranges = True

    def expand(self, x: Symbol, *inputs: Symbol) -> Symbol:
        return Selection(x, decode(self.key, inputs)).read()


class Update(Keyed):
    """x with new values at a key. The result has the dtype that x + values would have."""

    leading = 2
    operands, promoted = "same", slice(2)

    def expand(self, x: Symbol, values: Symbol, *inputs: Symbol) -> Symbol:
        if x.dtype == BOOL:
            return self.expand(cast(x, FLOAT32), cast(values, FLOAT32), *inputs) > 0
        selection = Selection(x, decode(self.key, inputs))
        shape = selection.result_shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = reshape(values, lengths(values)[1:])
        try:
            values = broadcast_to(values, shape)
        except ShapeNotAgree:
            shown = tuple(each if isinstance(each, int) else None for each in shape)
            raise ShapeNotAgree(f"the values do not broadcast to {shown}, the shape that the index picks") from None
        return x if 0 in values.shape else self.combine(x, selection, values)

    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        """The result, given values in the shape of the selection."""
        raise NotImplementedError


class IndexSet(Update, kind="index_set"):
    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        picked = selection.place(broadcast_to(cast(1, x.dtype), lengths(values)), keep_last=True) > 0
        return where(picked, selection.place(values, keep_last=True), x)


class IndexAdd(Update, kind="index_add"):
    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        return x + selection.place(values, keep_last=False)


@dataclass(frozen=True, eq=False)
class Part:
    """What `x.at[key]` gives. Its methods give a changed copy of x."""

    x: Operand
    key: tuple[str, ...]
    inputs: Sequence[Symbol]

    def set(self, values: Operand, *, name: str | None = None) -> Symbol:
        """x with `values` at the key. Where an index repeats, the last value stays."""
        return IndexSet(self.key)(self.x, values, *self.inputs, name=name)

    def add(self, values: Operand, *, name: str | None = None) -> Symbol:
        """x with `values` added at the key. Where an index repeats, all its values are added."""
        return IndexAdd(self.key)(self.x, values, *self.inputs, name=name)


@dataclass(frozen=True, eq=False)
class At:
    """What `x.at` gives, waiting for its square brackets."""

    x: Operand

    def __getitem__(self, key: Any) -> Part:
        return Part(self.x, *encode(key))


@function
def index(x: Operand, key: Any, *, name: str | None = None) -> Symbol:
    """x[key], as in NumPy. Bounds may be `sym.size` symbols and arrays may be symbols, but a mask must be constant."""
    items, inputs = encode(key)
    return Index(items)(x, *inputs, name=name)


@function
def at(x: Operand) -> At:
    """`at(x)[key].set(values)` and `at(x)[key].add(values)` give a copy of x with a part changed. Also `x.at`."""
    return At(x)
