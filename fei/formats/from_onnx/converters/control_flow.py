"""If, Loop and Scan, unrolled into straight-line code so that they have gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from fei.errors import ShapeError
from fei.formats.from_onnx.ir import Body, NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.tracer import keep_typed, tracer
from fei.graph.types import agree, one_axis
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.math.logic import where
from fei.ops.tensor.manipulation import expand_dims, squeeze, stack
from fei.ops.tensor.slicing import slice_axis

Outer: TypeAlias = Mapping[str, Symbol]
RunBody: TypeAlias = Callable[[Body, Sequence[Symbol], Outer], list[Symbol]]

_MAX_TRIPS = 10_000
_UNKNOWN_TRIPS = "its number of steps must follow from constants and fixed lengths, not from the values of an input"


def _branch(node: NodeDef, run: RunBody, outer: Outer, condition: Symbol) -> list[Symbol]:
    bodies, condition = (node.attributes["then_branch"], node.attributes["else_branch"]), reshape(condition, ())
    if (taken := _known(condition)) is not None:
        return run(bodies[not taken], [], outer)
    yes, no = (
        run(body, [], {name: _guarded(outer[name], is_taken) for name in body.captured})
        for body, is_taken in zip(bodies, (condition, ~condition), strict=True)
    )
    return [_choose(condition, a, b) for a, b in zip(yes, no, strict=True)]


def _loop(
    node: NodeDef, run: RunBody, outer: Outer, limit: Symbol | None, condition: Symbol | None = None, *start: Symbol
) -> list[Symbol]:
    body, state, scan_outputs = node.attributes["body"], list(start), []
    active = lift(True) if condition is None else reshape(condition, ())
    trips = None if limit is None else _known(limit)
    if limit is not None and trips is None:
        _require_only_types()
        outputs = run(body, [lift(0), active, *state], outer)[1:]
        return outputs[: len(state)] + [_repeated(y, reshape(limit, ()), 0) for y in outputs[len(state) :]]
    for index in range(_MAX_TRIPS + 1):
        if (trips is not None and index >= trips) or _known(active) is False:
            break
        if _known(active) is None and (trips is None or trips > _MAX_TRIPS or len(body.outputs) > 1 + len(state)):
            raise ShapeError(_UNKNOWN_TRIPS)
        # After an early exit, the remaining iterations still run but leave the state unchanged.
        guarded = {name: _guarded(x, active) for name, x in outer.items()}
        proceed, *outputs = run(body, [lift(index), active, *(_guarded(x, active) for x in state)], guarded)
        scan_outputs.append(outputs[len(state) :])
        state = [new if _known(active) else _choose(active, new, old) for new, old in zip(outputs, state, strict=False)]
        active = active if condition is None else active & reshape(proceed, ())
    else:
        raise ShapeError(f"it takes more than {_MAX_TRIPS} steps")
    if not scan_outputs:
        return state + [_repeated(x, 0, 0) for x in run(body, [lift(0), active, *state], outer)[1 + len(state) :]]
    return state + [_stack(column, 0) for column in zip(*scan_outputs, strict=True)]


def _scan(node: NodeDef, run: RunBody, outer: Outer, *inputs: Symbol) -> list[Symbol]:
    body, carried = node.attributes["body"], len(inputs) - node.attributes["num_scan_inputs"]
    state, scanned, scan_outputs = list(inputs[:carried]), inputs[carried:], []

    def settings(side: str, count: int) -> list[tuple[int, int]]:
        axes, backwards = (node.get(f"scan_{side}_{key}") or [0] * count for key in ("axes", "directions"))
        return list(zip(axes, backwards, strict=True))

    reads = [
        (x, one_axis(axis, x.ndim), back)
        for x, (axis, back) in zip(scanned, settings("input", len(scanned)), strict=True)
    ]
    writes, trips = settings("output", len(body.outputs) - carried), length(*reads[0][:2])
    if not all(agree([x.shape[axis]], [scanned[0].shape[reads[0][1]]]) for x, axis, _ in reads):
        raise ShapeError("the inputs that it scans have different lengths")
    if not isinstance(trips, int):
        _require_only_types()
    count = trips if isinstance(trips, int) else 1
    for index in range(count):
        items = [squeeze(slice_axis(x, axis, count - 1 - index if back else index, 1), axis) for x, axis, back in reads]
        outputs = run(body, [*state, *items], outer)
        state = outputs[:carried]
        scan_outputs.append(outputs[carried:])
    return state + [
        _stack(column[:: -1 if back else 1], axis) if isinstance(trips, int) else _repeated(column[0], trips, axis)
        for column, (axis, back) in zip(zip(*scan_outputs, strict=True), writes, strict=True)
    ]


def _known(x: Symbol) -> Any:
    return None if x.value is None or x.value.dtype == object else x.value.item()


def _require_only_types() -> None:
    """Allow a symbolic trip count only in shape inference. Each batch is later traced at its own length."""
    if tracer().keep is not keep_typed:
        raise ShapeError(_UNKNOWN_TRIPS)


def _guarded(x: Symbol, is_taken: Symbol) -> Symbol:
    """Block the gradient of x where the branch is not taken, since that branch may compute NaN."""
    is_safe = x.dtype.kind != "f" or x.value is not None or _known(is_taken)
    return x if is_safe else where(is_taken, x, stop_gradient(x))


def _choose(condition: Symbol, yes: Symbol, no: Symbol) -> Symbol:
    if not agree(yes.shape, no.shape):
        raise ShapeError(f"its shape would be {yes.shape} or {no.shape}, depending on the values of an input")
    return cast(where(condition, yes, no), yes.dtype)


def _stack(items: Sequence[Symbol], axis: int) -> Symbol:
    return cast(stack(items, axis), items[0].dtype)


def _repeated(x: Symbol, count: DimSize, axis: int) -> Symbol:
    x, axis = expand_dims(x, axis), one_axis(axis, x.ndim + 1)
    return broadcast_to(x, [count if index == axis else size for index, size in enumerate(lengths(x))])


CONTROL: dict[str, Callable[..., list[Symbol]]] = {"If": _branch, "Loop": _loop, "Scan": _scan}
