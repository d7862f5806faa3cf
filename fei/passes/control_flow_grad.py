"""The vector-Jacobian products (VJPs) of `Scan`, `Cond` and `While`. Each is made of scans and conditionals again."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fei.errors import NoGradient
from fei.graph.core import ConstantOp, Node, Symbol, walk
from fei.graph.host_values import HostValue
from fei.graph.subgraph import Subgraph, nodes_between, parameter_like
from fei.graph.tracer import tracer
from fei.graph.variable import IdentityBarrier
from fei.ops.base.reshape import BroadcastTo, Reshape, Transpose, filled_like, reshape
from fei.ops.base.size import dim_of, length, lengths
from fei.ops.control.cond import Cond, trace_cond
from fei.ops.control.scan import Scan, trace_scan
from fei.ops.control.while_loop import UNBOUNDED, While
from fei.ops.math.arithmetic import Add
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceSum
from fei.ops.tensor.gather_scatter import ScatterRows
from fei.ops.tensor.slicing import Slice, SplitAxis

Cotangents: TypeAlias = Sequence[Symbol | None]
Stacks: TypeAlias = Mapping[Symbol, Symbol]  # a body's symbols, each with its values in all steps

# The backward loop repeats these, since storing them would save nothing.
_VIEWS = (Reshape, Transpose, BroadcastTo, Slice, SplitAxis, IdentityBarrier)


class Autodiff(NamedTuple):
    """What differentiates a body. `vjp` leaves out each symbol whose gradient is zero."""

    vjp: Callable[[Iterable[tuple[Symbol, Symbol]], Sequence[Symbol]], dict[Symbol, Symbol]]
    active: Callable[[list[Node], Sequence[Symbol]], set[Symbol]]


def control_flow_vjp(
    node: Node, inputs: Sequence[Symbol], cotangents: Cotangents, is_active: Sequence[bool], autodiff: Autodiff
) -> Cotangents:
    """The cotangents of a node's inputs, which have the values `inputs`."""
    op, (control, *arguments) = node.op, inputs
    wanted = [i for i, active in enumerate(is_active[1:]) if active]
    if isinstance(op, Scan):
        found = _scan_vjp(op, control, arguments, cotangents, wanted, autodiff)
    elif isinstance(op, Cond):
        branches = [functools.partial(tracer().inline, body) for body in op.bodies]
        if_true, if_false = (
            functools.partial(_recomputed_vjp, branch, arguments, cotangents, wanted, autodiff) for branch in branches
        )
        found = dict(zip(wanted, trace_cond(control, if_true, if_false), strict=True))
    else:
        assert isinstance(op, While)
        if dim_of(control) == UNBOUNDED:
            raise NoGradient("while_loop has a gradient only if it is given max_steps.", location=node.location)
        as_scan = functools.partial(_as_scan, op, op.apply(control, *arguments)[1])
        found = dict(zip(wanted, _recomputed_vjp(as_scan, arguments, cotangents, wanted, autodiff), strict=True))
    return [None, *map(found.get, range(len(arguments)))]


def _recomputed_vjp(
    function: Callable[[Sequence[Symbol]], Sequence[Symbol]],
    arguments: Sequence[Symbol],
    cotangents: Cotangents,
    wanted: Sequence[int],
    autodiff: Autodiff,
) -> list[Symbol]:
    """Compute a function again, and give the cotangents of the `wanted` arguments."""
    marks = {i: IdentityBarrier()(arguments[i]) for i in wanted}
    results = function([marks.get(i, x) for i, x in enumerate(arguments)])
    seeds = [(y, dy) for y, dy in zip(results, cotangents, strict=True) if dy is not None]
    found = autodiff.vjp(seeds, list(marks.values()))
    return [found[x] if x in found else filled_like(x, 0) for x in marks.values()]


def _as_scan(op: While, steps: Symbol, arguments: Sequence[Symbol]) -> list[Symbol]:
    """A while loop's outputs, from a scan with as many steps as it took."""
    initial, captured = arguments[: op.carried], arguments[op.carried :]
    return trace_scan(lambda *carries: tracer().inline(op.bodies[0], [*carries, *captured]), steps, initial, ())


def _scan_vjp(
    op: Scan,
    count: Symbol,
    arguments: Sequence[Symbol],
    cotangents: Cotangents,
    wanted: Sequence[int],
    autodiff: Autodiff,
) -> dict[int, Symbol]:
    """Backpropagation through time: a scan in the other direction over the VJP of the body."""
    (body,), passed = op.bodies, op.carried + op.scanned
    carries = _differentiated_carries(op, cotangents, wanted, autodiff)
    dys = {i: dy for i, dy in enumerate(cotangents) if i >= op.carried and dy is not None}

    # The VJP of one step, from placeholders for the cotangents of its results.
    seeds = {i: parameter_like(body.results[i]) for i in (*carries, *dys)}
    wrt = {i: body.parameters[i] for i in (*carries, *wanted) if i >= op.carried or i in carries}
    with tracer().nested(tracer().key):  # drops the rules' checks, which the forward pass has made
        found = autodiff.vjp([(body.results[i], seed) for i, seed in seeds.items()], list(wrt.values()))
    grads = {i: found[x] for i, x in wrt.items() if x in found}

    # A carry's gradient goes on to the step before, a row's is stacked, and a captured tensor's is summed.
    per_carry = [grads[i] if i in grads else filled_like(seeds[i], 0) for i in carries]
    per_row = {i: grad for i, grad in grads.items() if op.carried <= i < passed}
    sums = {i: _SumOverSteps(grad) for i, grad in grads.items() if i >= passed}
    accumulated = [x for total in sums.values() for x in total.accumulated]
    stacked = list(dict.fromkeys([*per_row.values(), *(x for total in sums.values() for x in total.stacked)]))
    results = [*per_carry, *accumulated, *stacked]

    # The backward scan carries the carries' cotangents, and then the running totals.
    first_total, first_row = len(carries), len(carries) + len(accumulated)
    initial = [filled_like(arguments[i], 0) if (dy := cotangents[i]) is None else dy for i in carries]
    initial += [filled_like(arguments[i], 0) for i, total in sums.items() for _ in total.accumulated]
    rows = _residuals(op, count, arguments, results) | {seeds[i]: dy for i, dy in dys.items()}
    captured = dict(zip(body.parameters[passed:], arguments[passed:], strict=True))

    def step(*values: Symbol) -> list[Symbol]:
        given = zip([*(seeds[i] for i in carries), *rows], [*values[:first_total], *values[first_row:]], strict=True)
        new = tracer().reapply(results, captured | dict(given))
        for i in range(first_total, first_row):
            new[i] = values[i] + new[i]
        return new

    outputs = trace_scan(step, count, initial, list(rows.values()), not op.reverse)
    totals, stacks = iter(outputs[first_total:first_row]), dict(zip(stacked, outputs[first_row:], strict=True))
    return {
        **dict(zip(carries, outputs[:first_total], strict=True)),
        **{i: stacks[grad] for i, grad in per_row.items()},
        **{i: total.finish(stacks, totals, arguments[i]) for i, total in sums.items()},
    }


def _differentiated_carries(op: Scan, cotangents: Cotangents, wanted: Sequence[int], autodiff: Autodiff) -> list[int]:
    """The carries that change with a wanted argument in some step, and that affect an output with a cotangent."""
    (body,), carries = op.bodies, range(op.carried)
    nodes = walk(body.results)

    def changed_by(positions: set[int]) -> set[int]:
        active = autodiff.active(nodes, [body.parameters[i] for i in positions])
        return {i for i in carries if body.results[i] in active}

    def read_by(positions: set[int]) -> set[int]:
        read = set(walk(body.results[i] for i in positions))
        return {i for i in carries if body.parameters[i].node in read}

    used = {i for i, cotangent in enumerate(cotangents) if cotangent is not None}
    return sorted(_fixed_point(set(wanted), changed_by) & _fixed_point(used, read_by) & set(carries))


def _fixed_point(found: set[int], more: Callable[[set[int]], set[int]]) -> set[int]:
    while not (new := more(found)) <= found:
        found |= new
    return found


def _residuals(op: Scan, count: Symbol, arguments: Sequence[Symbol], results: Sequence[Symbol]) -> dict[Symbol, Symbol]:
    """The values of the forward steps that the backward steps read. `pruning.py` merges this scan with the original."""
    (body,), passed = op.bodies, op.carried + op.scanned
    forward = {node for node in walk(body.results) if not isinstance(node.op, (*_VIEWS, ConstantOp, HostValue))}
    stored = {y for node in forward for y in node.outputs if y.value is None}.union(body.parameters)
    nodes = nodes_between(results, stored.__contains__)
    read = dict.fromkeys(x for x in (*(x for node in nodes for x in node.inputs), *results) if x in stored)
    given = dict(zip(body.parameters[op.carried :], arguments[op.carried :], strict=True))
    extra = [x for x in read if x not in given]
    extended = dataclasses.replace(op, bodies=(Subgraph(body.parameters, (*body.results, *extra)),))
    stacks = dict(zip(extra, extended.apply(count, *arguments)[op.output_count :], strict=True))
    return stacks | {x: given[x] for x in body.parameters[op.carried : passed] if x in read}


class _SumOverSteps:
    """The sum of one of a body's values over all steps.

    A term that is itself a sum over rows, as a weight's gradient is, is computed after the loop from its `stacked`
    operands: one tall product in place of many flat ones. The loop carries the total of each `accumulated` term.
    """

    def __init__(self, value: Symbol) -> None:
        self.accumulated: list[Symbol] = []
        self.stacked: list[Symbol] = []
        self._deferred: list[Node] = []
        terms = [value]
        while terms:
            node = (x := terms.pop()).node
            is_reshaped = isinstance(node.op, Reshape) and not isinstance(node.inputs[0].node.op, ScatterRows)
            inner = node.inputs[0].node if is_reshaped else node
            if type(node.op) is Add and all(y.shape == x.shape for y in node.inputs):
                terms += node.inputs
            elif count := self._operand_count(inner):
                self._deferred.append(inner)
                self.stacked += inner.inputs[:count]
            else:
                self.accumulated.append(x)

    @staticmethod
    def _operand_count(node: Node) -> int:
        """How many leading inputs a sum over rows needs from every step. It is 0 for any other node."""
        is_product = node.op == Gemm(transpose_a=True) and all(x.ndim == 2 for x in node.inputs)
        if is_product or node.op == ScatterRows(0):
            return 2
        return 1 if type(node.op) is ReduceSum else 0

    def finish(self, stacks: Stacks, totals: Iterator[Symbol], like: Symbol) -> Symbol:
        """The sum, which has the shape of `like`. It takes its own from the loop's `totals`."""
        terms = [next(totals) for _ in self.accumulated]
        for node in self._deferred:
            op, operands = node.op, [stacks[x] for x in node.inputs[: self._operand_count(node)]]
            if isinstance(op, ReduceSum):
                term = ReduceSum((0, *(axis + 1 for axis in op.axes(node.inputs[0]))))(*operands)
            elif isinstance(op, Gemm):
                term = op(*(reshape(x, [length(x, 0) * length(x, 1), length(x, 2)]) for x in operands))
            else:
                term = op(*operands, length(like, 0))
            terms.append(reshape(term, lengths(like)))
        return functools.reduce(operator.add, terms)
