"""NumPy-style indexing, as four steps: slice, reshape, transpose and one gather. Updates invert those steps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fei.errors import BadArgument, ShapeError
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
from fei.ops.tensor.gather_scatter import INDICES, LastOccurrence, ScatterRows, checked_ids, gather_rows
from fei.ops.tensor.slicing import slice_axis, unslice_axis

Item: TypeAlias = Any  # an int, a slice, a symbol, None or Ellipsis

_BOOLEAN_INDEX_ERROR = (
    "a boolean symbol cannot be an index, because the result's shape would depend on its values. "
    "Use sym.where(mask, a, b) instead."
)


_OPEN_END = 2**62  # ONNX writes an open end as the largest int64


def encode_key(key: Any) -> tuple[tuple[str, ...], list[Symbol]]:
    """Serialize an index key as one string for each item, with "?" for each symbol. Also return those symbols."""
    inputs: list[Symbol] = []

    def placeholder(symbol: Symbol) -> str:
        inputs.append(symbol)
        return "?"

    def bound(value: Any) -> str:
        if isinstance(value, Symbol):
            return placeholder(value)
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
        return placeholder(_as_symbol(item))

    items = tuple(map(text, key if isinstance(key, tuple) else (key,)))
    require(items.count("...") < 2, "an index can have only one ellipsis (...).")
    return items, inputs


def _as_symbol(item: Item) -> Symbol:
    if isinstance(item, Symbol):
        require(not isinstance(item.node.op, Comparison), _BOOLEAN_INDEX_ERROR)
        return item
    array = as_constant_array(item)
    if array.dtype.kind == "f":
        is_integral = array.size == 0 or (array.ndim and np.isfinite(array).all() and (array % 1 == 0).all())
        require(is_integral, f"an index must hold integers, not {item!r:.80}.")
        array = array.astype(INT64)
    return lift(array)


def decode_key(items: Iterable[str], inputs: Iterable[Symbol]) -> list[Item]:
    """The inverse of `encode_key`."""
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
        raise BadArgument(_BOOLEAN_INDEX_ERROR)
    return slice(*parts) if len(parts) > 1 else parts[0]


def is_mask(item: Item) -> bool:
    """Whether a decoded item is an array of booleans."""
    return isinstance(item, Symbol) and item.dtype == BOOL


def slice_range(item: slice, size: DimSize) -> tuple[DimSize, DimSize, int]:
    """The start, count and step of a Python slice, on an axis whose size may be symbolic."""
    step = item.step or 1
    # With a negative step, a slice starts at the last element at most, and may stop just before the first.
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: DimSize | None, default: DimSize) -> DimSize:
        if bound is None:
            return default
        bound = as_length(bound)
        if isinstance(bound, int) and abs(bound) > _OPEN_END:
            return high if bound > 0 else low
        if is_nonnegative(bound):
            return min_dim(bound, high)
        if is_nonnegative(-1 - bound):
            return max_dim(bound + size, low)
        return where(bound < 0, max_dim(bound + size, low), min_dim(bound, high))

    start, stop = clipped(item.start, low if step > 0 else high), clipped(item.stop, high if step > 0 else low)
    return max_dim(start, 0), range_length(start, stop, step), step


class IndexPlan:
    """The steps that select the elements of x[key], for both reading and updating."""

    def __init__(self, x: Symbol, key: list[Item]) -> None:
        self.x = x
        self.ranges: dict[int, tuple[DimSize, DimSize, int]] = {}  # by axis of x
        self.shape: list[DimSize] = []  # after slicing, with new axes added and those of ints dropped
        self.arrays: dict[int, Symbol] = {}  # by axis of that shape
        axis = 0
        for item in key:
            axis += self._add(item, axis, x.ndim - sum(map(_axes_used, key)))
        self.shape += lengths(x)[axis:]

        # NumPy's rule: the advanced indices' axes stay in place if they are adjacent, and otherwise come first.
        positions = [i for i, item in enumerate(key) if isinstance(item, int | Symbol)]
        self.axis = min(self.arrays) if self.arrays and positions[-1] - positions[0] < len(positions) else 0
        others = [axis for axis in range(len(self.shape)) if axis not in self.arrays]
        self.order = [*others[: self.axis], *self.arrays, *others[self.axis :]]
        self.count = product([self.shape[axis] for axis in self.arrays])
        self.before = [self.shape[axis] for axis in others[: self.axis]]
        self.after = [self.shape[axis] for axis in others[self.axis :]]
        self.ids = self._flat_ids() if self.arrays else None

    def _add(self, item: Item, axis: int, ellipsis_rank: int) -> int:
        """Process one item of the key, and return the number of axes of x that it consumes."""
        if ellipsis_rank < 0:
            raise ShapeError(f"it has {self.x.ndim} axes, but the index has {self.x.ndim - ellipsis_rank}")
        if item is Ellipsis:
            self.shape += lengths(self.x)[axis : axis + ellipsis_rank]
            return ellipsis_rank
        if item is None:
            self.shape.append(1)
        elif isinstance(item, slice):
            self.ranges[axis] = slice_range(item, length(self.x, axis))
            self.shape.append(self.ranges[axis][1])
        elif isinstance(item, int):
            size = length(self.x, axis)
            if isinstance(size, int) and not -size <= item < size:
                raise ShapeError(f"the index {item} is out of range for axis {axis}, whose length is {size}")
            # In an export, an out-of-range index becomes -1: an empty slice, and so an error. -2 would wrap again.
            self.ranges[axis] = (max_dim(item + size, -1) if item < 0 else item, 1, 1)
        elif is_mask(item):
            if not agree(item.shape, expected := self.x.shape[axis : axis + item.ndim]):
                raise ShapeError(f"the mask would need the shape {expected}")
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
        """Combine the index arrays into one that indexes their merged axes."""
        if len(self.arrays) == 1:
            return next(iter(self.arrays.values()))
        try:
            broadcast_shapes(*(ids.shape for ids in self.arrays.values()))
        except ShapeError:
            raise ShapeError("the index arrays do not broadcast to one shape") from None
        flat = lift(0)
        for axis, ids in self.arrays.items():
            flat = flat * self.shape[axis] + (ids if tracer().checked else ids % self.shape[axis])
        return flat

    @property
    def result_shape(self) -> list[DimSize]:
        """The shape of x[key]."""
        return self.shape if self.ids is None else [*self.before, *lengths(self.ids), *self.after]

    def gather(self) -> Symbol:
        """x[key]."""
        x = self.x
        for axis, bounds in self.ranges.items():
            x = slice_axis(x, axis, *bounds)
        x = reshape(x, self.shape)
        if self.ids is None:
            return x
        merged = reshape(transpose(x, self.order), [*self.before, self.count, *self.after])
        return gather_rows(merged, self.ids, self.axis)

    def scatter(self, values: Symbol, *, keep_last: bool) -> Symbol:
        """Zeros in the shape of x, with `values` at the key. Repeated indices add up, unless `keep_last`."""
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
        """An overwriting scatter, written as a gather so that only the last row for each id gets a gradient."""
        total = product(lengths(ids))
        last = LastOccurrence()(reshape(ids, [total]), self.count)
        rows = gather_rows(reshape(values, [*self.before, total, *self.after]), maximum(last, 0), self.axis)
        return where(reshape(last >= 0, [self.count] + [1] * len(self.after)), rows, 0)


def _axes_used(item: Item) -> int:
    return int(item.ndim) if is_mask(item) else int(item is not None and item is not Ellipsis)


class IndexBase(Op):
    """Base class for operators with an encoded index key. The key's symbols are their last inputs."""

    key: tuple[str, ...]
    operand_count: ClassVar[int] = 1  # the number of inputs before the key's symbols

    @property
    def slots(self) -> Sequence[Slot | None]:
        roles = [INDICES if item == "?" else None for item in self.key for _ in range(item.count("?"))]
        return [None] * self.operand_count + roles

    def accepts(self, count: int) -> bool:
        return count == len(self.slots)


class Index(IndexBase, kind="index"):
    rearranges = True

    def expand(self, x: Symbol, *inputs: Symbol) -> Symbol:
        return IndexPlan(x, decode_key(self.key, inputs)).gather()


class IndexUpdate(IndexBase):
    """Base class for functional updates of x[key]. The result has the dtype of x + values."""

    operand_count = 2
    operands, promoted = "same", slice(2)

    def expand(self, x: Symbol, values: Symbol, *inputs: Symbol) -> Symbol:
        if x.dtype == BOOL:
            return self.expand(cast(x, FLOAT32), cast(values, FLOAT32), *inputs) > 0
        plan = IndexPlan(x, decode_key(self.key, inputs))
        shape = plan.result_shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = reshape(values, lengths(values)[1:])
        try:
            values = broadcast_to(values, shape)
        except ShapeError:
            static = tuple(dim if isinstance(dim, int) else None for dim in shape)
            raise ShapeError(f"the values do not broadcast to {static}, the shape that the index picks") from None
        return x if 0 in values.shape else self.combine(x, plan, values)

    def combine(self, x: Symbol, plan: IndexPlan, values: Symbol) -> Symbol:
        """The updated x, given values in the shape of x[key]."""
        raise NotImplementedError


class IndexSet(IndexUpdate, kind="index_set"):
    def combine(self, x: Symbol, plan: IndexPlan, values: Symbol) -> Symbol:
        is_updated = plan.scatter(broadcast_to(cast(1, x.dtype), lengths(values)), keep_last=True) > 0
        return where(is_updated, plan.scatter(values, keep_last=True), x)


class IndexAdd(IndexUpdate, kind="index_add"):
    def combine(self, x: Symbol, plan: IndexPlan, values: Symbol) -> Symbol:
        return x + plan.scatter(values, keep_last=False)


@dataclass(frozen=True, eq=False)
class IndexUpdateRef:
    """The result of `x.at[key]`. Its methods return an updated copy of x."""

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
class IndexUpdateHelper:
    """The result of `x.at`. Indexing it gives an `IndexUpdateRef`."""

    x: Operand

    def __getitem__(self, key: Any) -> IndexUpdateRef:
        return IndexUpdateRef(self.x, *encode_key(key))


@function
def index(x: Operand, key: Any, *, name: str | None = None) -> Symbol:
    """x[key], as in NumPy. Slice bounds and index arrays may be symbols, but a boolean mask must be constant.

    Example:
        >>> sym.index(sym.variable("x", shape=(4, 3)), np.s_[1:, 0]).shape
        (3,)
    """
    items, inputs = encode_key(key)
    return Index(items)(x, *inputs, name=name)


@function
def at(x: Operand) -> IndexUpdateHelper:
    """Functional updates: `at(x)[key].set(values)` and `.add(values)` return an updated copy of x. Also `x.at`.

    Example:
        >>> fei.evaluate(lambda x: x.at[[0, 0, 2]].add(1.0))(np.zeros(3))
        array([2., 0., 1.])
    """
    return IndexUpdateHelper(x)
