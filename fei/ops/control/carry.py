"""What `scan` and `while_loop` share: tracing a body whose results are its next arguments."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fei.errors import ShapeError
from fei.graph.core import Node, Symbol
from fei.graph.functions import FlatFunction
from fei.graph.subgraph import made_since, parameter_like
from fei.graph.tracer import Effects, tracer
from fei.graph.types import DType, agree
from fei.ops.base.elementwise import cast
from fei.ops.control.effects import as_states


class LoopBody(NamedTuple):
    """A traced body that is not closed yet. The carries end with the `states` of its effects."""

    initial: list[Symbol]
    before: list[Symbol]
    after: list[Symbol]
    others: list[Symbol]  # the results that are not carried
    key: Symbol  # stands for each run's key of the random number generator
    nodes: list[Node]
    effects: Effects
    states: list[Hashable]

    def by_state(self, carries: Sequence[Symbol]) -> dict[Hashable, Symbol]:
        """The part of the carries that holds the effects."""
        return dict(zip(self.states, carries[len(carries) - len(self.states) :], strict=True))


def trace_body(step: FlatFunction, initial: Sequence[Symbol], names: Sequence[str], *rows: Symbol) -> LoopBody:
    """Trace `step(*carries, *rows)`. A carry that it widens, such as a sum from 0, is widened at the start."""
    context = tracer()
    initial = [context.resolve_weak(x) for x in initial]
    while True:
        key, before = parameter_like(context.key), [parameter_like(x) for x in initial]
        with context.nested(key) as effects:
            results = [context.resolve_weak(x) for x in step(*before, *rows)]
            dtypes = [wider(old, new) for old, new in zip(before, results, strict=False)]
            after, states = list(map(cast, results, dtypes)), as_states(effects)
            before += [parameter_like(state.initial) for state in states.values()]
            after += [state.advance(x) for state, x in zip(states.values(), before[len(initial) :], strict=True)]
        for name, old, new in zip(names, before, results, strict=False):
            if not agree(old.shape, new.shape):
                raise ShapeError(f"{name} must keep its shape, but a step changes it from {old.shape} to {new.shape}")
        if dtypes == [x.dtype for x in initial]:
            others = results[len(initial) :]
            initial += [state.initial for state in states.values()]
            nodes = made_since(key.node, [*after, *others])
            return LoopBody(initial, before, after, others, key, nodes, effects, list(states))
        initial = list(map(cast, initial, dtypes))


def wider(a: Symbol, b: Symbol) -> DType:
    """The dtype that can stand for both: a float's before an integer's, and an integer's before a boolean's."""
    return max(a.dtype, b.dtype, key=lambda dtype: ("buif".index(dtype.kind), dtype.itemsize))
