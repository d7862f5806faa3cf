"""A body's side effects as state. A subgraph is pure, so its checks and running statistics become further results."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import is_known
from fei.graph.tracer import Check, Effects, tracer
from fei.graph.types import FLOAT32, FLOAT64
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to
from fei.ops.math.logic import where


class State(NamedTuple):
    """A value before the first run of a body, and the function that gives it after each run."""

    initial: Symbol
    advance: Callable[[Symbol], Symbol]


def as_states(effects: Effects) -> dict[Hashable, State]:
    """Each running statistic, and for each check where it has failed and on what values."""
    context = tracer()

    def update(running: Symbol, latest: Symbol) -> Symbol:
        return context.reapply([effects.updates[running]], {running: latest})[0]

    states: dict[Hashable, State] = {
        running: State(effects.outer_updates.get(running, running), functools.partial(update, running))
        for running in effects.updates
    }
    for check in _checks(effects):
        # Element by element, so that the samples of a batch stay independent of each other.
        bad, values = check.bad, stop_gradient(check.values)
        if not all(map(is_known, bad.shape)):
            bad, values = _any(bad), where(bad, cast(values, FLOAT64), -math.inf).max()
        zeros = [broadcast_to(cast(0, x.dtype), list(map(lift, bad.shape))) for x in (bad, values)]
        states["bad", id(check)] = State(zeros[0], functools.partial(operator.or_, bad))
        states["values", id(check)] = State(zeros[1], functools.partial(where, bad, values))
    return states


def commit(effects: Effects, finals: Mapping[Hashable, Symbol]) -> None:
    """Make the states' final values the effects of the enclosing graph."""
    context = tracer()
    context.updates.update({running: finals[running] for running in effects.updates})
    for check in _checks(effects):
        context.checks.append(check._replace(bad=finals["bad", id(check)], values=finals["values", id(check)]))


def failures(effects: Effects, states: Mapping[Hashable, Symbol]) -> list[Symbol]:
    """Whether each check has failed."""
    return [_any(states["bad", id(check)]) for check in _checks(effects)]


def _checks(effects: Effects) -> Iterable[Check]:
    return [check for check in effects.checks if tracer().checked and 0 not in check.bad.shape]


def _any(bad: Symbol) -> Symbol:
    return cast(bad, FLOAT32).sum() > 0
