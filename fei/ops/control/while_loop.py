"""`while_loop`: repeats a function while a condition holds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fei.graph.core import ACTIVE_TRACER, Operand, Symbol, lift, require
from fei.graph.functions import FlatFunction, HigherOrderOp, as_callable, define
from fei.graph.onnx.emitter import Emitter
from fei.graph.subgraph import ControlFlow, close, made_since, parameter, varying
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.tracer import tracer
from fei.graph.types import BOOL, INT64, TensorType, is_static
from fei.keywords import suggests_keywords
from fei.ops.base.rng_key import FoldIn
from fei.ops.base.size import DimSize, as_lengths
from fei.ops.control.arguments import CHANGED_CARRY, Structure, as_predicate, check_callable
from fei.ops.control.carry import trace_body
from fei.ops.control.effects import commit, failures
from fei.ops.tensor.slicing import pad_axes, slice_axis

UNBOUNDED = np.iinfo(INT64).max


class While(ControlFlow):
    """Runs its body while the first carry is true, and at most as often as the first input says.

    The second carry counts the runs. The results that are not carried are stacked, with a row for each run.
    """

    own_results = 2

    def infer(self, limit: Symbol, *arguments: Symbol) -> tuple[TensorType, ...]:
        (body,), n = self.bodies, self.carried
        sources = tuple((x.node.serial, x.index) for x in (limit, *arguments, *body.parameters))
        steps = SymbolicDim(f"steps{hash(sources) % (1 << 40)}")
        carries = [TensorType(x.shape, x.dtype) for x in arguments[:n]]
        carries[1] = carries[1]._replace(value=np.array(steps, object))
        return *carries, *(TensorType((steps, *y.shape), y.dtype) for y in body.results[n:])

    def emit(self, onnx: Emitter, limit: Symbol, *arguments: Symbol) -> list[str]:
        (body,), n = self.bodies, self.carried
        formal = [parameter(TensorType((), INT64)), parameter(TensorType((), BOOL)), *body.parameters[:n]]
        captured = zip(body.parameters[n:], arguments[n:], strict=True)
        graph = onnx.subgraph(formal, [body.results[0], *body.results], captured)
        outputs = onnx.node_with_outputs(self.output_count, "Loop", limit, arguments[0], *arguments[:n], body=graph)
        # After no run, ONNX Runtime gives 0 for each symbolic size of a row.
        places = {dim: (x, axis) for x in arguments for axis, dim in enumerate(x.shape)}
        for i, y in enumerate(body.results[n:], n):
            if not is_static(y.shape) and all(isinstance(dim, int) or dim in places for dim in y.shape):
                row = [onnx.lengths(places[dim][0])[places[dim][1]] if dim in places else dim for dim in y.shape]
                outputs[i] = onnx.node("Reshape", outputs[i], [outputs[1], *row], allowzero=1)
        return outputs


def trace_loop(
    step: FlatFunction, is_running: Symbol, initial: Sequence[Symbol], limit: DimSize, names: Sequence[str] = ()
) -> list[Symbol]:
    """A loop with an exit, under a tracer. It gives the last carries, and then the stacked values.

    `step(index, *carries)` gives whether to go on, the next carries, and then the values to stack.
    """
    context = tracer()

    def counted_step(is_running: Symbol, index: Symbol, *carries: Symbol) -> list[Symbol]:
        goes_on, *results = step(index, *carries)
        return [as_predicate(goes_on), index + 1, *results]

    start = [as_predicate(is_running), lift(0), *initial]
    body = trace_body(counted_step, start, ["", "", *(names or ["a carry"] * len(initial))])
    results = context.reapply([*body.after, *body.others], {body.key: FoldIn()(context.key, body.before[1])})
    n = len(body.after)
    for has_failed in failures(body.effects, body.by_state(results[:n])):
        results[0] &= ~has_failed  # with a bad index replaced, the loop might never end
    bodies, captured = close(body.before, [results], varying(made_since(body.key.node, results), body.before))
    outputs = While(bodies, n).apply(limit, *body.initial, *captured)
    commit(body.effects, body.by_state(outputs[:n]))
    return [*outputs[2 : len(start)], *outputs[n:]]


def trace_while(
    condition: FlatFunction, step: FlatFunction, initial: Sequence[Symbol], limit: DimSize, names: Sequence[str] = ()
) -> list[Symbol]:
    """A while loop under a tracer. Both functions take the carries, and `condition` gives a list of one value."""

    def checked_step(index: Symbol, *carries: Symbol) -> list[Symbol]:
        results = step(*carries)
        return [*condition(*results[: len(initial)]), *results]

    return trace_loop(checked_step, condition(*initial)[0], initial, limit, names)


class WhileFunction(HigherOrderOp, kind="while_loop"):
    """`while_loop` in the user's graph. The inputs are the condition, the body, the most steps, and the carries.

    The body of one from MXNet also gives `stacked` values. Rows of zeros stand for the steps that did not run.
    """

    carries: tuple[str, ...] = ()
    stacked: int = 0

    @property
    def output_count(self) -> int:
        return len(self.carries) + self.stacked

    def expand(self, condition: Symbol, body: Symbol, limit: Symbol, *initial: Symbol) -> tuple[Symbol, ...]:
        outputs = trace_while(as_callable(condition), as_callable(body), initial, limit, self.carries)
        return *outputs[: len(initial)], *(_padded(y, limit) for y in outputs[len(initial) :])


def _padded(rows: Symbol, count: Symbol) -> Symbol:
    """Zeros after the rows, up to a count. No amount depends on values, so that an export can be imported again."""
    return slice_axis(pad_axes(rows, {0: (0, count)}), 0, 0, count)


@suggests_keywords
def while_loop(
    condition: Callable[[Any], Operand],
    body: Callable[[Any], Any],
    init: Any,
    *,
    max_steps: DimSize | None = None,
    name: str | None = None,
) -> Any:
    """Replace a carry by `body(carry)` for as long as `condition(carry)` is true, and give the last one.

    Args:
        condition: It gives one value, which is true unless it is 0.
        body: It gives the next carry, of the same structure and shapes.
        init: The first carry: a symbol, or tuples, lists and dicts of symbols.
        max_steps: The loop also stops after this many steps. A gradient needs it, since it keeps each step's carry.

    Example:
        >>> halve = lambda x: sym.while_loop(lambda x: x > 1, lambda x: x / 2, x, max_steps=50)
        >>> value, (gradient,) = fei.value_and_grad(halve)(6.0)
        >>> float(value), float(gradient)
        (0.75, 0.125)
    """
    check_callable(condition=condition, body=body)
    carry = Structure("carry", CHANGED_CARRY)
    initial = carry.flatten(init)
    require(initial, "while_loop needs something to carry.")
    limit = UNBOUNDED if max_steps is None else as_lengths(max_steps, "max_steps")[0]

    def flat_condition(*carries: Symbol) -> list[Symbol]:
        return [lift(condition(carry.unflatten(carries)))]

    def flat_body(*carries: Symbol) -> list[Symbol]:
        return carry.flatten(body(carry.unflatten(carries)))

    if ACTIVE_TRACER.get():
        return carry.unflatten(trace_while(flat_condition, flat_body, initial, limit, carry.names))
    functions = [define(function, initial) for function in (flat_condition, flat_body)]
    return carry.unflatten(WhileFunction(carry.names).apply(*functions, limit, *initial, name=name))
