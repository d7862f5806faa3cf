"""Tracks the batch axis while a model that was exported with a batch of 1 is traced."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from fei.errors import ShapeError
from fei.formats.from_onnx.batching.batched_tensor import Batched, dims
from fei.formats.from_onnx.batching.rules import Value, run_batched
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.dispatch import expand_node, report_invalid
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.signature import OPEN, Signature
from fei.graph.core import Node, Symbol, walk
from fei.graph.host_values import specialize_on
from fei.graph.tracer import Tracer, tracer
from fei.graph.types import element_count
from fei.graph.variable import Input
from fei.ops.base.size import length, lengths

FindSignature = Callable[[Iterable[Node]], Signature]

# For each trace, the batched value of each user symbol. None marks an unbatched symbol.
_FOLLOWED: WeakKeyDictionary[Tracer, dict[Symbol, Batched | None]] = WeakKeyDictionary()


def expand_with_batch(
    node: NodeDef, inputs: Sequence[Symbol], batch_axes: Sequence[int], literal: bool, signature_of: FindSignature
) -> tuple[Symbol, ...]:
    """Expand an imported node, vectorized over the batch if any of its inputs is batched.

    `batch_axes` and `literal` are the fields of `OnnxNode`. `signature_of` finds the file's signature in a graph.
    """
    origin, tracked = tracer().origin, list[Batched | None]([None] * len(inputs))
    followed = _FOLLOWED.setdefault(tracer(), {})
    user_outputs = origin.outputs if batch_axes and origin else ()
    if batch_axes and origin:
        specialize_on(inputs)
        for i, (symbol, x, axis) in enumerate(zip(origin.inputs, inputs, batch_axes, strict=True)):
            if 0 <= axis < x.ndim:
                followed[symbol] = _batched_on(x, axis)
            tracked[i] = followed[symbol] if symbol in followed else _through_layers(symbol, x, followed)
    single = next(filter(None, tracked), None)
    values: list[Value] = [y if y and dims([y.count]) != (1,) else x for y, x in zip(tracked, inputs, strict=True)]
    with report_invalid(node):
        if literal and node.op_type == "Reshape" and origin:
            _check_fixed_batch(origin, signature_of, *inputs)
        if not (single or literal) and _stores_batch(node, node.arrange(inputs)):
            values[0] = _batched_on(inputs[0], 0)
        if any(isinstance(x, Batched) for x in values):
            outputs = _run_with_open_inputs(node, values, batch_axes)
            followed.update(zip(user_outputs, (y if isinstance(y, Batched) else None for y in outputs), strict=False))
        else:
            outputs = expand_node(node, node.arrange(inputs))
            followed.update(dict.fromkeys(user_outputs, None if node.op_type in ("Shape", "Size") else single))
    return tuple(y.tensor if isinstance(y, Batched) else y for y in outputs)


def _check_fixed_batch(origin: Node, signature_of: FindSignature, x: Symbol, stored: Symbol) -> None:
    """Reject a Reshape to (4, -1, ...) in a file with a batch of 4, if its -1 would absorb other samples."""
    sizes = dims(lengths_in(stored))
    if x.ndim and isinstance(x.shape[0], int) and -1 in sizes[1:] and sizes[0] not in (0, 1, x.shape[0]):
        source = signature_of(walk(origin.outputs))
        for name, (_, declared) in source.inputs.items():
            fed = (y for y in walk([x]) if isinstance(y.op, Input) and y.op.name == name)
            if declared and declared[0] == sizes[0] and any(y.outputs[0].shape[:1] == x.shape[:1] for y in fed):
                raise ShapeError(
                    f"the model was exported with a batch of {sizes[0]}, and would mix the samples of any other. "
                    "Export it with a dynamic batch, or a batch of 1"
                )


def _run_with_open_inputs(node: NodeDef, values: Sequence[Value], batch_axes: Sequence[int]) -> Sequence[Value]:
    """`run_batched`, unless an open input has the batch's size on axis 0.

    Such an input may hold one row per sample, so the node then runs unchanged on the whole batch.
    """
    batched = [x for x in values if isinstance(x, Batched)]
    count, pairs = dims([batched[0].count]), zip(values, batch_axes, strict=False)
    if not any(axis == OPEN and isinstance(x, Symbol) and x.shape[:1] == count for x, axis in pairs):
        return run_batched(node, node.arrange(values))
    if all(x.tensor.shape[:1] == count and x.axis == 0 for x in batched):
        outputs = expand_node(node, node.arrange([x.tensor if isinstance(x, Batched) else x for x in values]))
        if all(y.shape[:1] == count for y in outputs):
            return [_batched_on(y, 0) for y in outputs]
    raise ShapeError(
        "the model was exported with a batch of 1, and it is not clear whether its dynamic input has a row for each "
        "sample. Give it one sample at a time"
    )


def _batched_on(x: Symbol, axis: int) -> Batched:
    """Treat x as a batch of samples that each have size 1 on `axis`."""
    return Batched(x, length(x, axis), axis, [1 if i == axis else size for i, size in enumerate(lengths(x))])


def _through_layers(symbol: Symbol, x: Symbol, followed: dict[Symbol, Batched | None]) -> Batched | None:
    """Carry the batch axis across layers that the user inserted between two of the model's nodes."""
    pending, seen = deque([symbol]), {symbol}
    while pending:
        if (symbol := pending.popleft()) not in followed:
            pending.extend(earlier for earlier in symbol.node.inputs if earlier not in seen)
            seen.update(symbol.node.inputs)
        elif batched := followed[symbol]:
            if x is batched.tensor:
                return batched
            if dims([batched.count]) == (1,) or x.shape == batched.tensor.shape:
                return replace(batched, tensor=x, parts=())
            if x.ndim == batched.ndim > 0 and x.shape[batched.axis] == batched.tensor.shape[batched.axis]:
                return Batched.along(x, batched.count, batched.axis)
            if x.shape[:1] == dims([batched.count]):
                return _batched_on(x, 0)
            raise ShapeError("the model was exported with a batch of 1, and a layer before this one hides the batch")
    return None


def _stores_batch(node: NodeDef, inputs: Sequence[Symbol | None]) -> bool:
    """Whether the leading 1 of a stored shape means the batch, in a graph where the batch is not tracked."""
    place = {"Reshape": 1, "Resize": 3}.get(node.op_type, len(inputs))
    x, stored = (inputs[0], inputs[place]) if place < len(inputs) else (None, None)
    if x is None or stored is None or x.shape[:1] in ((), (1,)):
        return False
    sizes = dims(lengths_in(stored))
    if sizes[:1] != (1,):
        return False
    if node.op_type == "Resize":
        return x.ndim > 2 and node.get("axes", [0])[0] == 0
    return len(sizes) > 1 and element_count(sizes) == element_count(x.shape[1:])
