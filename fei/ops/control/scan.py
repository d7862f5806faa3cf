"""`scan`: a loop over the rows of some tensors, with values carried from each step to the next."""

from collections.abc import Callable, Sequence
from typing import Any

from fei.errors import ShapeError
from fei.graph.core import ACTIVE_TRACER, Symbol, lift, require
from fei.graph.functions import FlatFunction, HigherOrderOp, as_callable, define
from fei.graph.onnx.emitter import Emitter
from fei.graph.subgraph import ControlFlow, close, parameter, parameter_like, varying
from fei.graph.symbolic_dim import differ, exceeds, is_known
from fei.graph.tracer import tracer
from fei.graph.types import INT64, TensorType, static_shape
from fei.keywords import suggests_keywords
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.rng_key import FoldIn
from fei.ops.base.size import DimSize, as_lengths, dim_of, lengths, size
from fei.ops.control.arguments import CHANGED_CARRY, Structure, check_callable
from fei.ops.control.carry import trace_body
from fei.ops.control.cond import trace_cond
from fei.ops.control.effects import commit
from fei.ops.control.hoisting import hoist_rows
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.slicing import concatenate, split_axis


class Scan(ControlFlow):
    """Runs its body as often as the first input says. The results that are not carried are stacked."""

    reverse: bool = False

    def infer(self, count: Symbol, *arguments: Symbol) -> tuple[TensorType, ...]:
        stacked = [TensorType((dim_of(count), *y.shape), y.dtype) for y in self.bodies[0].results[self.carried :]]
        return *(TensorType(x.shape, x.dtype) for x in arguments[: self.carried]), *stacked

    def emit(self, onnx: Emitter, count: Symbol, *arguments: Symbol) -> list[str]:
        (body,), passed = self.bodies, self.carried + self.scanned
        inputs: list[Symbol | str] = list(arguments[:passed])
        formal = list(body.parameters[:passed])
        if not self.scanned:  # ONNX takes the number of steps from a scanned input
            inputs.append(Iota().emit(onnx, count))
            formal.append(parameter(TensorType((), INT64)))
        scanned, stacked = len(inputs) - self.carried, self.output_count - self.carried
        return onnx.node_with_outputs(
            self.output_count,
            "Scan",
            *inputs,
            body=onnx.subgraph(formal, body.results, zip(body.parameters[passed:], arguments[passed:], strict=True)),
            num_scan_inputs=scanned,
            scan_input_directions=[1] * scanned if self.reverse else None,
            scan_output_directions=[1] * stacked if self.reverse and stacked else None,
        )

    def unrolled(self, count: Symbol, *arguments: Symbol) -> list[Symbol]:
        """The outputs with no loop, for a static number of steps."""
        (steps,), passed = static_shape((dim_of(count),)), self.carried + self.scanned
        carries = arguments[: self.carried]
        rows = [split_axis(x, 0, [1] * steps) for x in arguments[self.carried : passed]]
        stacked: list[Sequence[Symbol]] = [()] * steps
        for i in range(steps)[:: -1 if self.reverse else 1]:
            current = [reshape(x[i], lengths(x[i])[1:]) for x in rows]
            results = tracer().inline(self.bodies[0], [*carries, *current, *arguments[passed:]])
            carries, stacked[i] = tuple(results[: self.carried]), results[self.carried :]
        return [
            *carries,
            *(concatenate([reshape(y, [1, *lengths(y)]) for y in ys]) for ys in zip(*stacked, strict=True)),
        ]


def trace_scan(
    step: FlatFunction,
    count: DimSize,
    initial: Sequence[Symbol],
    xs: Sequence[Symbol],
    reverse: bool = False,
    names: Sequence[str] = (),
) -> list[Symbol]:
    """A scan under a tracer. `step(*carries, *rows)` gives the next carries and then the values to stack."""
    context, steps = tracer(), dim_of(lift(count))
    if steps != 0 and exceeds(1, steps):  # a run-time size is assumed to be positive
        raise ShapeError(f"it cannot take {steps} steps")
    for x in xs:
        if not x.ndim or differ(x.shape[0], steps):
            raise ShapeError(f"each scanned tensor needs {steps} rows, but one has the shape {x.shape}")
    rows = {parameter_like(x, 1): x for x in map(context.resolve_weak, xs)}
    body = trace_body(step, initial, names or ["a carry"] * len(initial), *rows)
    if any(x is body.key for node in body.nodes for x in node.inputs):
        rows[body.key] = FoldIn()(context.key, Iota()(count))
    inside = varying(body.nodes, [*body.before, *rows])
    rows |= hoist_rows([node for node in body.nodes if node in inside], rows, body.before)
    stacked = [y for y in body.others if y not in rows]
    bodies, captured = close([*body.before, *rows], [[*body.after, *stacked]], inside)
    op = Scan(bodies, len(body.before), len(rows), reverse)
    outputs = _apply(op, lift(count), [*body.initial, *rows.values(), *captured])
    commit(body.effects, body.by_state(outputs[: op.carried]))
    rows.update(zip(stacked, outputs[op.carried :], strict=True))
    return [*outputs[: len(initial)], *(rows[y] for y in body.others)]


def _apply(op: Scan, count: Symbol, arguments: list[Symbol]) -> Sequence[Symbol]:
    """A scan's outputs. ONNX Runtime cannot take no steps, so that case is set apart."""

    def without_steps() -> list[Symbol]:
        stacked = op.bodies[0].results[op.carried :]
        shapes = [[count, *(lift(dim if is_known(dim) else 0) for dim in y.shape)] for y in stacked]
        zeros = [broadcast_to(cast(0, y.dtype), shape) for y, shape in zip(stacked, shapes, strict=True)]
        return [*arguments[: op.carried], *zeros]

    if dim_of(count) == 0 or not op.output_count:
        return without_steps()
    if count.value is None or isinstance(count.node.op, ControlFlow):  # a tensor's value, or a while loop's count
        return trace_cond(count > 0, lambda: op.apply(count, *arguments), without_steps)
    return op.apply(count, *arguments)


class ScanFunction(HigherOrderOp, kind="scan"):
    """`scan` in the user's graph. The inputs are the step, the number of steps, the carries and the scanned tensors."""

    carries: tuple[str, ...] = ()
    stacked: int = 0
    reverse: bool = False

    @property
    def output_count(self) -> int:
        return len(self.carries) + self.stacked

    def expand(self, step: Symbol, count: Symbol, *operands: Symbol) -> tuple[Symbol, ...]:
        initial, xs = operands[: len(self.carries)], operands[len(self.carries) :]
        return tuple(trace_scan(as_callable(step), count, initial, xs, self.reverse, self.carries))


@suggests_keywords
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    reverse: bool = False,
    length: DimSize | None = None,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Run `step` on each row of `xs`, carrying a value from one step to the next, as `jax.lax.scan` does.

    `step` is called once, to build the loop's body, so the layers that it makes have one set of parameters. The number
    of steps may vary between batches. Random numbers are drawn anew in each step.

    Args:
        step: `step(carry, x)` gives `(carry, y)`. The carry must keep its structure and shapes.
        init: The first carry. Like `xs` and y, it is a symbol, or tuples, lists and dicts of symbols, or None.
        xs: (steps, ...). Each step gets one row of each.
        reverse: Whether to start at the last row. The ys keep the order of the rows.
        length: The number of steps, if `xs` is None.

    Returns:
        The last carry, and the ys stacked along a new axis 0.

    Example:
        >>> running_sum = lambda xs: sym.scan(lambda total, x: (total + x, total + x), 0.0, xs)[1]
        >>> fei.evaluate(running_sum)(np.array([1.0, 2.0, 3.0]))
        array([1., 3., 6.])
    """
    check_callable(step=step)
    carry, x, y = Structure("carry", CHANGED_CARRY), Structure("xs"), Structure("y")
    initial, rows = carry.flatten(init), x.flatten(xs)
    require(rows or length is not None, "scan needs xs, or else a length.")

    def flat_step(*arguments: Symbol) -> list[Symbol]:
        returned = step(carry.unflatten(arguments[: len(initial)]), x.unflatten(arguments[len(initial) :]))
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        require(is_pair, f"the step must return a pair (carry, y), not {returned!r:.80}. Either may be None.")
        return [*carry.flatten(returned[0]), *y.flatten(returned[1])]

    count = size(rows[0], 0) if length is None else as_lengths(length, "length")[0]
    if ACTIVE_TRACER.get():
        outputs: Sequence[Symbol] = trace_scan(flat_step, count, initial, rows, reverse, carry.names)
    else:
        function = define(flat_step, initial, rows)
        op = ScanFunction(carry.names, len(y.names), bool(reverse))
        require(op.output_count, "the step returns nothing.")
        outputs = op.apply(function, count, *initial, *rows, name=name)
    return carry.unflatten(outputs[: len(initial)]), y.unflatten(outputs[len(initial) :])
