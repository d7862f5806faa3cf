"""Sequences of tensors. They are resolved at trace time, so none remains in a traced graph."""

from collections.abc import Sequence
from typing import NoReturn

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.registry import converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Op, Symbol, lift
from fei.graph.host_values import constant_value
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, TensorType, is_static, one_axis, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import length, lengths
from fei.ops.tensor.gather_scatter import take
from fei.ops.tensor.manipulation import expand_dims, moveaxis, squeeze, stack
from fei.ops.tensor.slicing import concatenate, slice_axis, split_axis


class _Placeholder(Op):
    """Base class for what stands for a sequence or a part of one. Consumers read its inputs, so it never runs."""

    def emit(self, onnx: Emitter, *parts: Symbol) -> NoReturn:
        raise ShapeError("a sequence of tensors cannot be an output.")


class TensorSequence(_Placeholder):
    """A sequence. Its inputs are its parts: each an item, `StackedItems`, or `EarlierItems`."""

    def infer(self, *parts: Symbol) -> TensorType:
        return TensorType((len(parts),), BOOL)


class StackedItems(_Placeholder):
    """An item for each row of a tensor, so that their number need not be static."""

    def infer(self, x: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)


class EarlierItems(_Placeholder, eq=False):
    """The items that a sequence holds when a loop's step begins. The step may append to them, but not read them."""

    def infer(self) -> TensorType:
        return TensorType((), BOOL)


def is_sequence(x: Symbol) -> bool:
    """Whether x stands for a sequence."""
    return isinstance(x.node.op, TensorSequence)


def appended_item(before: Symbol, after: Symbol) -> Symbol:
    """The one item that makes `after` from the sequence `before`."""
    parts = _parts(after)
    if len(parts) != 2 or parts[0] is not before.node.inputs[0] or isinstance(parts[1].node.op, StackedItems):
        raise ShapeError("a step changes a sequence in another way than by appending one item")
    return parts[1]


def with_rows(sequence: Symbol, rows: Symbol) -> Symbol:
    """A sequence with the rows of a tensor appended."""
    return TensorSequence()(*_parts(sequence), StackedItems()(rows))


def _parts(sequence: Symbol) -> Sequence[Symbol]:
    if not is_sequence(sequence):
        raise ShapeError("it needs a sequence whose length does not depend on the values of an input")
    return sequence.node.inputs


def _blocks(sequence: Symbol) -> list[Symbol]:
    """Each part as a tensor with a row for each item."""
    if any(isinstance(x.node.op, EarlierItems) for x in _parts(sequence)):
        raise ShapeError("a step reads a sequence that the loop carries")
    return [x.node.inputs[0] if isinstance(x.node.op, StackedItems) else expand_dims(x, 0) for x in _parts(sequence)]


def _items(sequence: Symbol) -> list[Symbol]:
    items = []
    for part, block in zip(_parts(sequence), _blocks(sequence), strict=True):
        is_rows = isinstance(part.node.op, StackedItems)
        rows = split_axis(block, 0, [1] * static_shape(block.shape[:1])[0]) if is_rows and block.shape[0] != 0 else ()
        items += [squeeze(row, 0) for row in rows] if is_rows else [part]
    return items


def _stacked(sequence: Symbol) -> Symbol:
    blocks = _blocks(sequence)
    return cast(concatenate(blocks), blocks[0].dtype)


def _is_counted(sequence: Symbol) -> bool:
    return is_static(tuple(block.shape[0] for block in _blocks(sequence)))


def _spliced(sequence: Symbol, position: Symbol, removed: int, *items: Symbol) -> Symbol:
    """A sequence of symbolic length, with some items in place of the `removed` ones at a position."""
    rows = _stacked(sequence)
    count, (index,) = length(rows, 0), static_list(position, "position")
    start = index + count if index < 0 else index
    before, after = slice_axis(rows, 0, 0, start), slice_axis(rows, 0, start + removed, count - start - removed)
    return TensorSequence()(StackedItems()(before), *items, StackedItems()(after))


def _position(position: Symbol, count: int, last: int) -> int:
    (index,) = static_list(position, "position")
    if not -count <= index <= last:
        raise ShapeError(f"a sequence of {count} has no position {index}")
    return int(index)


@converts("SequenceEmpty", "SequenceConstruct")
def _construct(node: NodeDef, *items: Symbol) -> Symbol:
    return TensorSequence()(*items)


@converts("SequenceLength")
def _length(node: NodeDef, sequence: Symbol) -> Symbol:
    return lift(sum(length(block, 0) for block in _blocks(sequence)))


@converts("SequenceAt")
def _at(node: NodeDef, sequence: Symbol, position: Symbol) -> Symbol:
    if constant_value(position) is None or not _is_counted(sequence):
        return take(_stacked(sequence), reshape(position, ()), 0)
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@converts("SequenceInsert")
def _insert(node: NodeDef, sequence: Symbol, item: Symbol, position: Symbol | None = None) -> Symbol:
    if position is None:
        return TensorSequence()(*_parts(sequence), item)
    if not _is_counted(sequence):
        return _spliced(sequence, position, 0, item)
    items = _items(sequence)
    items.insert(_position(position, len(items), len(items)), item)
    return TensorSequence()(*items)


@converts("SequenceErase")
def _erase(node: NodeDef, sequence: Symbol, position: Symbol | None = None) -> Symbol:
    if not _is_counted(sequence):
        return _spliced(sequence, lift(-1) if position is None else position, 1)
    items = _items(sequence)
    del items[-1 if position is None else _position(position, len(items), len(items) - 1)]
    return TensorSequence()(*items)


@converts("ConcatFromSequence")
def _concat(node: NodeDef, sequence: Symbol) -> Symbol:
    if not any(isinstance(x.node.op, StackedItems) for x in _parts(sequence)):
        items = _items(sequence)
        return cast((stack if node.get("new_axis") else concatenate)(items, node.get("axis")), items[0].dtype)
    if node.get("new_axis"):
        return moveaxis(_stacked(sequence), 0, node.get("axis"))
    blocks, joined = _blocks(sequence), []
    axis = one_axis(node.get("axis"), blocks[0].ndim - 1)
    for block in (moveaxis(block, 0, axis) for block in blocks):
        shape = lengths(block)
        joined.append(reshape(block, [*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]]))
    return cast(concatenate(joined, axis), blocks[0].dtype)


@converts("SplitToSequence")
def _split(node: NodeDef, x: Symbol, split: Symbol | None = None) -> Symbol:
    axis = one_axis(node.get("axis", 0), x.ndim)
    if split is not None and split.ndim:
        return TensorSequence()(*split_axis(x, axis, lengths_in(split)))
    (size,) = [1] if split is None else static_list(split, "split")
    if size == 1:  # ONNX ignores keepdims if a size is given, but ONNX Runtime does not, and PyTorch relies on that
        rows = moveaxis(x, axis, 0)
        return TensorSequence()(StackedItems()(expand_dims(rows, axis + 1) if node.get("keepdims", 1) else rows))
    (total,) = static_shape(x.shape[axis : axis + 1])
    return TensorSequence()(*split_axis(x, axis, [min(size, total - start) for start in range(0, total, size)]))
