"""Follows the batch axis through a model that was exported with a batch of 1, while that model is traced."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from fei.errors import ShapeNotAgree
from fei.formats.from_onnx.batching.batched_tensor import Rows, dims
from fei.formats.from_onnx.batching.rules import Value, run_rows
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.dispatch import blaming_step, run_step
from fei.formats.from_onnx.ir import Step
from fei.formats.from_onnx.node import OPEN, OnnxNode
from fei.formats.from_onnx.signature import signature_of
from fei.graph.core import Node, Symbol, walk
from fei.graph.tracer import Tracer, tracer
from fei.graph.types import element_count
from fei.graph.variable import Input
from fei.ops.base.size import length, lengths

# For each trace, the rows in the user's symbols. None marks a symbol that is the same for every sample.
_FOLLOWED: WeakKeyDictionary[Tracer, dict[Symbol, Rows | None]] = WeakKeyDictionary()


def run_node(op: OnnxNode, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]:
    """The outputs of an imported node."""
    node, found = tracer().origin, list[Rows | None]([None] * len(inputs))
    followed = _FOLLOWED.setdefault(tracer(), {})
    own_outputs = node.outputs if op.batch_axes and node else ()
    if op.batch_axes and node:
        for i, (own, x, axis) in enumerate(zip(node.inputs, inputs, op.batch_axes, strict=True)):
            if 0 <= axis < x.ndim:
                followed[own] = _one_each(x, axis)
            found[i] = followed[own] if own in followed else _through_layers(own, x, followed)
    single = next(filter(None, found), None)
    values: list[Value] = [
        rows if rows and dims([rows.count]) != (1,) else x for rows, x in zip(found, inputs, strict=True)
    ]
    with blaming_step(op.step):
        if op.literal and op.op_type == "Reshape" and node:
            _check_fixed_batch(node, *inputs)
        if not (single or op.literal) and _stores_batch(op.step, op.arranged(inputs)):
            values[0] = _one_each(inputs[0], 0)
        if any(isinstance(x, Rows) for x in values):
            outputs = _run_with_rows(op, values)
            followed.update(
                (own, y if isinstance(y, Rows) else None) for own, y in zip(own_outputs, outputs, strict=False)
            )
        else:
            outputs = run_step(op.step, op.arranged(inputs))
            followed.update(dict.fromkeys(own_outputs, None if op.op_type in ("Shape", "Size") else single))
    return tuple(y.tensor if isinstance(y, Rows) else y for y in outputs)


def _check_fixed_batch(node: Node, x: Symbol, stored: Symbol) -> None:
    """Refuse a Reshape to (4, -1, ...) in a file with a batch of 4, if its -1 would take up another batch's samples."""
    sizes = dims(lengths_in(stored))
    if x.ndim and isinstance(x.shape[0], int) and -1 in sizes[1:] and sizes[0] not in (0, 1, x.shape[0]):
        source = signature_of(walk(node.outputs))
        for name, (_, declared) in source.inputs.items():
            fed = (y for y in walk([x]) if isinstance(y.op, Input) and y.op.name == name)
            if declared and declared[0] == sizes[0] and any(y.outputs[0].shape[:1] == x.shape[:1] for y in fed):
                raise ShapeNotAgree(
                    f"the model was exported with a batch of {sizes[0]}, and would mix the samples of any other. "
                    "Export it with a dynamic batch, or a batch of 1"
                )


def _run_with_rows(op: OnnxNode, values: Sequence[Value]) -> Sequence[Value]:
    """An open input that is as long as the batch may have a row for each sample, so it meets the batch unchanged."""
    rows = [x for x in values if isinstance(x, Rows)]
    count, pairs = dims([rows[0].count]), zip(values, op.batch_axes, strict=False)
    if not any(axis == OPEN and isinstance(x, Symbol) and x.shape[:1] == count for x, axis in pairs):
        return run_rows(op.step, op.arranged(values))
    if all(x.tensor.shape[:1] == count and x.axis == 0 for x in rows):
        outputs = run_step(op.step, op.arranged([x.tensor if isinstance(x, Rows) else x for x in values]))
        if all(y.shape[:1] == count for y in outputs):
            return [_one_each(y, 0) for y in outputs]
    raise ShapeNotAgree(
        "the model was exported with a batch of 1, and it is not clear whether its dynamic input has a row for each "
        "sample. Give it one sample at a time"
    )


def _one_each(x: Symbol, axis: int) -> Rows:
    return Rows(x, length(x, axis), axis, [1 if i == axis else size for i, size in enumerate(lengths(x))])


def _through_layers(own: Symbol, x: Symbol, followed: dict[Symbol, Rows | None]) -> Rows | None:
    """The rows in the output of layers that the user put between two of the model's nodes."""
    pending, seen = deque([own]), {own}
    while pending:
        if (symbol := pending.popleft()) not in followed:
            pending.extend(earlier for earlier in symbol.node.inputs if earlier not in seen)
            seen.update(symbol.node.inputs)
        elif rows := followed[symbol]:
            if dims([rows.count]) == (1,) or x.shape == rows.tensor.shape:
                return replace(rows, tensor=x, parts=())
            if x.ndim == rows.ndim > 0 and x.shape[rows.axis] == rows.tensor.shape[rows.axis]:
                return Rows.along(x, rows.count, rows.axis)
            if x.shape[:1] == dims([rows.count]):
                return _one_each(x, 0)
            raise ShapeNotAgree("the model was exported with a batch of 1, and a layer before this one hides the batch")
    return None


def _stores_batch(step: Step, inputs: Sequence[Symbol | None]) -> bool:
    """Whether a stored shape starts with a 1 that stands for axis 0, in a graph where the batch cannot be followed."""
    place = {"Reshape": 1, "Resize": 3}.get(step.op_type, len(inputs))
    if (
        len(inputs) <= place
        or (x := inputs[0]) is None
        or (stored := inputs[place]) is None
        or x.shape[:1] in ((), (1,))
    ):
        return False
    sizes = dims(lengths_in(stored))
    if sizes[:1] != (1,):
        return False
    if step.op_type == "Resize":
        return x.ndim > 2 and step.attributes.get("axes", [0])[0] == 0
    return len(sizes) > 1 and element_count(sizes) == element_count(x.shape[1:])
