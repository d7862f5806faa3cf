"""If, Loop and Scan, as fei's conditionals, scans and while loops.

ONNX lets a loop's shapes differ from step to step, and fei does not. Only such a loop is unrolled.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from fei.errors import FeiError, ShapeError
from fei.formats.from_onnx.converters.loop_analysis import MAX_TRIPS, TrialStep, same_shapes
from fei.formats.from_onnx.converters.sequences import (
    EarlierItems,
    TensorSequence,
    appended_item,
    is_sequence,
    with_rows,
)
from fei.formats.from_onnx.ir import Body, NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.functions import FlatFunction
from fei.graph.host_values import constant_value, specialize_on
from fei.graph.symbolic_dim import is_known
from fei.graph.tracer import keep_typed, tracer
from fei.graph.types import INT64, agree, one_axis
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, dim_of, length, lengths
from fei.ops.control.cond import trace_cond
from fei.ops.control.scan import trace_scan
from fei.ops.control.while_loop import UNBOUNDED, trace_loop
from fei.ops.math.arithmetic import minimum
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import is_nonnegative, max_dim
from fei.ops.tensor.gather_scatter import gather_rows
from fei.ops.tensor.manipulation import moveaxis, stack
from fei.ops.tensor.slicing import flip_axis

Outer: TypeAlias = Mapping[str, Symbol]
RunBody: TypeAlias = Callable[[Body, Sequence[Symbol], Outer], list[Symbol]]

_MAX_SCAN = 1 << 24  # steps of a loop that has no exit
_NO_LIMIT = UNBOUNDED - 1  # a file cannot be given `max_steps`, so its loops have gradients without


class _Loop(NamedTuple):
    """A Loop or a Scan. Each method gives its last carries, and then its stacked values.

    `step(index, *carries, *rows)` gives whether to go on, the next carries, and then the values to stack.
    """

    step: FlatFunction
    limit: Symbol
    is_running: Symbol
    initial: Sequence[Symbol]
    xs: Sequence[Symbol] = ()
    stacks: bool = True  # whether it has values to stack

    def indexed_step(self, index: Symbol, *carries: Symbol) -> Sequence[Symbol]:
        return self.step(index, *carries, *(gather_rows(x, index, 0) for x in self.xs))

    def convert(self, outer: Outer) -> list[Symbol]:
        loop = self.with_sequences_stacked()
        try:
            trial = TrialStep(loop.indexed_step, loop.initial)
        except FeiError as error:
            specialize_on([self.limit, self.is_running, *self.initial, *self.xs, *outer.values()])
            return self.unrolled(error)
        outputs = loop.rolled(trial)
        carries, rows = iter(outputs), iter(outputs[len(loop.initial) :])
        return [*(with_rows(x, next(rows)) if is_sequence(x) else next(carries) for x in self.initial), *rows]

    def with_sequences_stacked(self) -> "_Loop":
        """The loop with a first stacked value in place of each carried sequence: the item that a step appends."""

        def step(index: Symbol, *values: Symbol) -> list[Symbol]:
            remaining = iter(values)
            before = [TensorSequence()(EarlierItems()()) if is_sequence(x) else next(remaining) for x in self.initial]
            goes_on, *results = self.step(index, *before, *remaining)
            pairs = list(zip(before, results, strict=False))
            items = [appended_item(old, new) for old, new in pairs if is_sequence(old)]
            return [goes_on, *(new for old, new in pairs if not is_sequence(old)), *items, *results[len(pairs) :]]

        return self._replace(step=step, initial=[x for x in self.initial if not is_sequence(x)])

    def rolled(self, trial: TrialStep) -> list[Symbol]:
        """A scan if the number of steps is known before a run, and otherwise a while loop."""
        count: DimSize | None = None
        if self.xs:
            count = length(self.xs[0], 0)
        elif not (_known(self.is_running) and _known(trial.goes_on)):
            count = trial.count(self.is_running, self.limit)
        elif is_known(trips := dim_of(self.limit)) or is_nonnegative(self.limit - 1):
            if isinstance(trips, int) and trips > _MAX_SCAN:
                raise ShapeError(f"it has no exit, and takes more than {_MAX_SCAN} steps")
            count = max(trips, 0) if isinstance(trips, int) else max_dim(self.limit, 0)
        if count is None:
            return trace_loop(self.step, self.is_running, self.initial, minimum(self.limit, _NO_LIMIT))

        def step(*values: Symbol) -> Sequence[Symbol]:
            return self.step(values[-1], *values[:-1])[1:]

        outputs, constants = trace_scan(step, count, self.initial, [*self.xs, Iota()(count)]), trial.constants(count)
        return [constants.get(i, y) for i, y in enumerate(outputs)]

    def unrolled(self, obstacle: FeiError) -> list[Symbol]:
        """Straight-line code, in which the index is a constant. `obstacle` says why a step has no single form."""
        carries, is_running, trips, n = list(self.initial), self.is_running, _known(self.limit), len(self.initial)
        reason = f"{obstacle.message.rstrip('.')}. Such a loop is unrolled, so it must take"
        columns: list[Sequence[Symbol]] = []
        while len(columns) < (1 if trips is None else trips) and _known(is_running) is not False:
            if trips is None or (_known(is_running) is None and (trips > MAX_TRIPS or self.stacks)):
                if tracer().keep is not keep_typed:
                    raise type(obstacle)(f"{reason} a number of steps that follows from constants and fixed lengths")
                return self.repeated(cast(is_running, INT64) * self.limit)  # each batch is traced again
            if len(columns) == MAX_TRIPS:
                raise type(obstacle)(f"{reason} at most {MAX_TRIPS} steps")
            run = functools.partial(self.indexed_step, lift(len(columns)), *carries)
            is_running, *results = _choose(is_running, run, functools.partial(list, [is_running, *carries]))
            carries = results[:n]
            columns.append(results[n:])
        if not columns:
            return [*carries, *self.repeated(0)[n:]]
        return [*carries, *(cast(stack(rows), rows[0].dtype) for rows in zip(*columns, strict=True))]

    def repeated(self, count: DimSize) -> list[Symbol]:
        """Outputs that have the right types, from the first step alone."""
        results, n = self.indexed_step(lift(0), *self.initial)[1:], len(self.initial)
        return [*results[:n], *(broadcast_to(y, [count, *lengths(y)]) for y in results[n:])]


def _loop(
    node: NodeDef,
    run: RunBody,
    outer: Outer,
    limit: Symbol | None = None,
    condition: Symbol | None = None,
    *start: Symbol,
) -> list[Symbol]:
    body = node.attributes["body"]

    def step(index: Symbol, *carries: Symbol) -> list[Symbol]:
        goes_on, *results = run(body, [index, lift(True), *carries], outer)
        return [lift(True) if condition is None else reshape(goes_on, ()), *results]

    trips = lift(_NO_LIMIT) if limit is None else cast(reshape(limit, ()), INT64)
    is_running = lift(True) if condition is None else reshape(condition, ())
    return _Loop(step, trips, is_running, start, stacks=len(body.outputs) > 1 + len(start)).convert(outer)


def _scan(node: NodeDef, run: RunBody, outer: Outer, *inputs: Symbol) -> list[Symbol]:
    def step(index: Symbol, *values: Symbol) -> list[Symbol]:
        return [lift(True), *run(node.attributes["body"], values, outer)]

    def with_settings(side: str, tensors: Sequence[Symbol]) -> list[tuple[Symbol, int, int]]:
        axes, backwards = (node.get(f"scan_{side}_{key}") or [0] * len(tensors) for key in ("axes", "directions"))
        return [(x, one_axis(axis, x.ndim), back) for x, axis, back in zip(tensors, axes, backwards, strict=True)]

    n = len(inputs) - node.attributes["num_scan_inputs"]
    xs = [moveaxis(flip_axis(x, axis) if back else x, axis, 0) for x, axis, back in with_settings("input", inputs[n:])]
    if not all(agree(x.shape[:1], xs[0].shape[:1]) for x in xs):
        raise ShapeError("the inputs that it scans have different lengths")
    outputs = _Loop(step, lift(length(xs[0], 0)), lift(True), inputs[:n], xs).convert(outer)
    stacked = with_settings("output", outputs[n:])
    return [*outputs[:n], *(moveaxis(flip_axis(y, 0) if back else y, 0, axis) for y, axis, back in stacked)]


def _branch(node: NodeDef, run: RunBody, outer: Outer, condition: Symbol) -> list[Symbol]:
    specialize_on([condition])  # the branches of a condition on sizes often differ in shape
    yes, no = (functools.partial(run, node.attributes[key], [], outer) for key in ("then_branch", "else_branch"))
    return _choose(reshape(condition, ()), yes, no)


def _choose(condition: Symbol, if_true: FlatFunction, if_false: FlatFunction) -> list[Symbol]:
    if (is_true := _known(condition)) is not None:  # the results may then be sequences
        return list((if_true if is_true else if_false)())
    first: list[Symbol] = []

    def checked(function: FlatFunction) -> Sequence[Symbol]:
        results = function()
        first[:] = first or results
        for a, b in zip(first, results, strict=True):
            if is_sequence(b):
                raise ShapeError("a sequence cannot depend on a condition on the values of an input")
            # In shape inference, a condition on sizes is still open, and each batch will settle it.
            if not (agree(a.shape, b.shape) if tracer().keep is keep_typed else same_shapes(a, b)):
                raise ShapeError(f"its shape would be {a.shape} or {b.shape}, depending on the values of an input")
        return results

    return trace_cond(condition, functools.partial(checked, if_true), functools.partial(checked, if_false))


def _known(x: Symbol) -> Any:
    return None if (value := constant_value(x)) is None else value.item()


CONTROL: dict[str, Callable[..., list[Symbol]]] = {"If": _branch, "Loop": _loop, "Scan": _scan}
