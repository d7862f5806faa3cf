"""A body's side effects as state. A subgraph is pure, so its checks and running statistics become further results."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from fei.graph.core import Symbol, lift
from fei.graph.tracer import Check, Effects, tracer
from fei.graph.types import FLOAT32, FLOAT64
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to
from fei.ops.base.size import lengths
from fei.ops.math.logic import where


class State(NamedTuple):
    """A value before the first run of a body, and the function that gives it after each run."""

    initial: Symbol
    advance: Callable[[Symbol], Symbol]


def as_states(effects: Effects) -> dict[Hashable, State]:
    """Each running statistic, and for each check whether it has failed and a value that made it fail."""
    context = tracer()

    def update(running: Symbol, latest: Symbol) -> Symbol:
        return context.reapply([effects.updates[running]], {running: latest})[0]

    states: dict[Hashable, State] = {
        running: State(effects.outer_updates.get(running, running), functools.partial(update, running))
        for running in effects.updates
    }
    for check in _checks(effects):
        states["failed", id(check)] = State(lift(False), functools.partial(_has_failed, check))
        states["value", id(check)] = State(cast(0, FLOAT64), functools.partial(_bad_value, check))
    return states


def commit(effects: Effects, finals: Mapping[Hashable, Symbol]) -> None:
    """Make the states' final values the effects of the enclosing graph."""
    context = tracer()
    context.updates.update({running: finals[running] for running in effects.updates})
    for check in _checks(effects):
        context.checks.append(check._replace(bad=finals["failed", id(check)], values=finals["value", id(check)]))


def failures(effects: Effects, states: Mapping[Hashable, Symbol]) -> list[Symbol]:
    """Whether each check has failed."""
    return [states["failed", id(check)] for check in _checks(effects)]


def _checks(effects: Effects) -> Iterable[Check]:
    return [check for check in effects.checks if tracer().checked and 0 not in check.bad.shape]


def _has_failed(check: Check, earlier: Symbol) -> Symbol:
    return earlier | (cast(check.bad, FLOAT32).sum() > 0)


def _bad_value(check: Check, earlier: Symbol) -> Symbol:
    values = broadcast_to(cast(stop_gradient(check.values), FLOAT64), lengths(check.bad))
    return where(_has_failed(check, lift(False)), where(check.bad, values, -float("inf")).max(), earlier)
