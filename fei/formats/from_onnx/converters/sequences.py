"""Sequences of tensors. Their lengths are known at trace time, so none remains in a traced graph."""

from typing import NoReturn

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.registry import converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Op, Symbol, lift
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, TensorType, one_axis, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.tensor.manipulation import squeeze, stack
from fei.ops.tensor.slicing import concatenate, split_axis


class TensorSequence(Op):
    """A trace-time placeholder for a sequence. Consumers read the items from its inputs."""

    def infer(self, *items: Symbol) -> TensorType:
        return TensorType((len(items),), BOOL)

    def emit(self, onnx: Emitter, *items: Symbol) -> NoReturn:
        raise ShapeError("a sequence of tensors cannot be an output.")


def _items(sequence: Symbol) -> list[Symbol]:
    if not isinstance(sequence.node.op, TensorSequence):
        raise ShapeError("it needs a sequence whose length does not depend on the values of an input")
    return list(sequence.node.inputs)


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
    return lift(len(_items(sequence)))


@converts("SequenceAt")
def _at(node: NodeDef, sequence: Symbol, position: Symbol) -> Symbol:
    items = _items(sequence)
    return items[_position(position, len(items), len(items) - 1)]


@converts("SequenceInsert")
def _insert(node: NodeDef, sequence: Symbol, item: Symbol, position: Symbol | None = None) -> Symbol:
    items = _items(sequence)
    items.insert(len(items) if position is None else _position(position, len(items), len(items)), item)
    return TensorSequence()(*items)


@converts("SequenceErase")
def _erase(node: NodeDef, sequence: Symbol, position: Symbol | None = None) -> Symbol:
    items = _items(sequence)
    del items[-1 if position is None else _position(position, len(items), len(items) - 1)]
    return TensorSequence()(*items)


@converts("ConcatFromSequence")
def _concat(node: NodeDef, sequence: Symbol) -> Symbol:
    items = _items(sequence)
    return cast((stack if node.get("new_axis") else concatenate)(items, node.get("axis")), items[0].dtype)


@converts("SplitToSequence")
def _split(node: NodeDef, x: Symbol, split: Symbol | None = None) -> Symbol:
    axis = one_axis(node.get("axis", 0), x.ndim)
    if split is not None and split.ndim:
        return TensorSequence()(*split_axis(x, axis, lengths_in(split)))
    (total,), (size,) = static_shape(x.shape[axis : axis + 1]), [1] if split is None else static_list(split, "split")
    parts = split_axis(x, axis, [min(size, total - start) for start in range(0, total, size)])
    keeps_axis = split is not None or node.get("keepdims", 1)
    return TensorSequence()(*(part if keeps_axis else squeeze(part, axis) for part in parts))
