"""`cond`: runs one of two functions."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fei.errors import ShapeError
from fei.graph.core import ACTIVE_TRACER, Operand, Symbol, lift, require
from fei.graph.functions import FlatFunction, HigherOrderOp, as_callable, define
from fei.graph.host_values import constant_value
from fei.graph.onnx.emitter import Emitter
from fei.graph.pytree import flatten
from fei.graph.subgraph import ControlFlow, close, made_since, parameter_like
from fei.graph.symbolic_dim import simpler
from fei.graph.tracer import tracer
from fei.graph.types import TensorType, agree
from fei.keywords import suggests_keywords
from fei.ops.base.elementwise import cast
from fei.ops.control.arguments import Structure, as_predicate, check_callable
from fei.ops.control.carry import wider
from fei.ops.control.effects import State, as_states, commit
from fei.ops.math.logic import where


class Cond(ControlFlow):
    """Runs the first body if the first input is true, and otherwise the second."""

    def infer(self, condition: Symbol, *arguments: Symbol) -> tuple[TensorType, ...]:
        pairs = zip(*(body.results for body in self.bodies), strict=True)
        return tuple(TensorType(tuple(map(simpler, a.shape, b.shape)), a.dtype) for a, b in pairs)

    def emit(self, onnx: Emitter, condition: Symbol, *arguments: Symbol) -> list[str]:
        yes, no = (
            onnx.subgraph((), body.results, zip(body.parameters, arguments, strict=True)) for body in self.bodies
        )
        return onnx.node_with_outputs(self.output_count, "If", condition, then_branch=yes, else_branch=no)

    def unrolled(self, condition: Symbol, *arguments: Symbol) -> list[Symbol]:
        """The outputs with no branch: both bodies run, and the condition chooses among their results."""
        yes, no = (tracer().inline(body, arguments) for body in self.bodies)
        return [cast(where(condition, a, b), a.dtype) for a, b in zip(yes, no, strict=True)]


def trace_cond(
    condition: Symbol, if_true: FlatFunction, if_false: FlatFunction, names: Sequence[str] = ()
) -> list[Symbol]:
    """A conditional under a tracer. Nothing is moved out of a branch, since it may be invalid when it is not taken."""
    context, condition = tracer(), as_predicate(condition)
    if (value := constant_value(condition)) is not None:
        return list((if_true if value else if_false)())
    start = parameter_like(condition).node  # the branches' nodes are those that are newer
    states: dict[Hashable, State] = {}
    branches, advanced, all_effects = [], [], []
    for function in (if_true, if_false):
        with context.nested(context.key) as effects:
            branches.append([context.resolve_weak(x) for x in function()])
            states |= (own := as_states(effects))
            advanced.append({key: state.advance(state.initial) for key, state in own.items()})
        all_effects.append(effects)
    for name, a, b in zip(names or ["a result"] * len(branches[0]), *branches, strict=True):
        if not agree(a.shape, b.shape):
            raise ShapeError(f"{name} has the shape {a.shape} if the condition is true, but {b.shape} if it is false")
    dtypes = list(map(wider, *branches))
    with context.nested(context.key):
        results = [
            [*map(cast, branch, dtypes), *(new.get(key, state.initial) for key, state in states.items())]
            for branch, new in zip(branches, advanced, strict=True)
        ]
    bodies, captured = close((), results, set(made_since(start, [*results[0], *results[1]])))
    outputs = Cond(bodies).apply(condition, *captured) if results[0] else ()
    for effects in all_effects:
        commit(effects, dict(zip(states, outputs[len(dtypes) :], strict=True)))
    return list(outputs[: len(dtypes)])


class CondFunction(HigherOrderOp, kind="cond"):
    """`cond` in the user's graph. The inputs are the condition and the two functions, which take no arguments."""

    results: tuple[str, ...] = ()

    @property
    def output_count(self) -> int:
        return len(self.results)

    def expand(self, condition: Symbol, if_true: Symbol, if_false: Symbol) -> tuple[Symbol, ...]:
        return tuple(trace_cond(condition, as_callable(if_true), as_callable(if_false), self.results))


@suggests_keywords
def cond(
    condition: Operand,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
    name: str | None = None,
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Only the chosen function runs, and only it gets a gradient.

    Args:
        condition: One value, which is true unless it is 0. To choose element by element, use `where`.
        if_true: It returns a symbol, or tuples, lists and dicts of symbols.
        if_false: It returns the same structure and shapes.
        operands: The functions' arguments. They may also read other symbols.

    Example:
        >>> safe_root = lambda x: sym.cond(x > 0, sym.sqrt, sym.zeros_like, x)
        >>> fei.value_and_grad(safe_root)(-4.0)[1][0].item()
        0.0
    """
    check_callable(if_true=if_true, if_false=if_false)
    leaves, build_operands = flatten(operands)
    operands = build_operands([x if isinstance(x, str) else lift(x) for x in leaves])
    result = Structure(
        "the result", "both functions must return the same structure, but one gives {} and the other {}."
    )

    def flat(function: Callable[..., Any]) -> FlatFunction:
        return lambda: result.flatten(function(*operands))

    if ACTIVE_TRACER.get():
        outputs: Sequence[Symbol] = trace_cond(lift(condition), flat(if_true), flat(if_false))
    else:
        functions = [define(flat(function), ()) for function in (if_true, if_false)]
        require(result.names, "the functions return nothing.")
        outputs = CondFunction(result.names).apply(condition, *functions, name=name)
    return result.unflatten(outputs)
