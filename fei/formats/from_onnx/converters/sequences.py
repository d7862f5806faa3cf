"""Sequences of tensors. Their lengths are known when the graph is traced, so none is left in a traced graph."""

from typing import NoReturn

from fei.errors import ShapeNotAgree
from fei.formats.from_onnx.converters.registry import Call, converts, known, sizes
from fei.graph.core import Op, Symbol, lift
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, TensorType, one_axis, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.tensor.manipulation import squeeze, stack
from fei.ops.tensor.slicing import concatenate, split_axis


class Packed(Op):
    """Stands for the sequence of its inputs, which whatever reads it takes from here."""

    def infer(self, *items: Symbol) -> TensorType:
        return TensorType((len(items),), BOOL)

    def emit(self, onnx: Emitter, *items: Symbol) -> NoReturn:
        raise ShapeNotAgree("a sequence of tensors cannot be an output.")


def _items(sequence: Symbol) -> list[Symbol]:
    if not isinstance(sequence.node.op, Packed):
        raise ShapeNotAgree("it needs a sequence whose length does not depend on the values of an input")
    return list(sequence.node.inputs)


def _position(position: Symbol, count: int, last: int) -> int:
    (index,) = known(position, "position")
    if not -count <= index <= last:
        raise ShapeNotAgree(f"a sequence of {count} has no position {index}")
    return int(index)


@converts("SequenceEmpty", "SequenceConstruct")
def _construct(call: Call, *items: Symbol) -> Symbol:
    return Packed()(*items)


@converts("SequenceLength")
def _length(call: Call, sequence: Symbol) -> Symbol:
    return lift(len(_items(sequence)))


@converts("SequenceAt")
def _at(call: Call, sequence: Symbol, position: Symbol) -> Symbol:
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@converts("SequenceInsert")
def _insert(call: Call, sequence: Symbol, item: Symbol, position: Symbol | None = None) -> Symbol:
    items = _items(sequence)
    items.insert(len(items) if position is None else _position(position, len(items), len(items)), item)
    return Packed()(*items)


@converts("SequenceErase")
def _erase(call: Call, sequence: Symbol, position: Symbol | None = None) -> Symbol:
    items = _items(sequence)
    del items[-1 if position is None else _position(position, len(items), len(items) - 1)]
    return Packed()(*items)


@converts("ConcatFromSequence")
def _concat(call: Call, sequence: Symbol) -> Symbol:
    items = _items(sequence)
    return cast((stack if call.get("new_axis") else concatenate)(items, call.get("axis")), items[0].dtype)


@converts("SplitToSequence")
def _split(call: Call, x: Symbol, split: Symbol | None = None) -> Symbol:
    axis = one_axis(call.get("axis", 0), x.ndim)
    if split is not None and split.ndim:
        return Packed()(*split_axis(x, axis, sizes(split)))
    (total,), (size,) = static_shape(x.shape[axis : axis + 1]), [1] if split is None else known(split, "split")
    parts = split_axis(x, axis, [min(size, total - start) for start in range(0, total, size)])
    return Packed()(*(squeeze(each, axis) if split is None and not call.get("keepdims", 1) else each for each in parts))
