"""Counts multiply-adds on traced primitives, so that a new layer needs no counting rule."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

from fei.graph.core import Node, Symbol, walk
from fei.graph.functions import BodyArgument, BodyRow, enclosing_bodies, functions_of
from fei.graph.graph import Graph
from fei.graph.subgraph import ControlFlow, nodes_between
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.tracer import Tracer, as_tuple
from fei.graph.types import TensorType, element_count
from fei.ops.base.size import dim_of
from fei.ops.control.cond import Cond, CondFunction
from fei.ops.control.scan import Scan
from fei.ops.math.matmul import Gemm
from fei.ops.nn.convolution import Conv, ConvInputGrad, ConvWeightGrad
from fei.ops.nn.rnn import FusedRNN, RNNGrad, RNNScan
from fei.viz.bodies import steps_of

_UNKNOWN = SymbolicDim("steps")
_NO_LIMIT = 2**31 - 1  # exporters write the largest int32 or int64


def multiply_adds(primitives: Iterable[Node], *, at_most: bool = True) -> int | None:
    """Returns the total, with a symbolic batch size taken as 1, or None if it depends on another symbolic size.

    A conditional counts as its costlier branch, and a while loop takes all the steps that it may. Without `at_most`,
    neither counts at all.
    """
    return _as_number(_total(primitives, at_most))


def layer_multiply_adds(graph: Graph, traced: Mapping[Symbol, Symbol]) -> tuple[dict[Node, int | None], int | None]:
    """Returns the multiply-adds of each of the user's nodes in all its runs, and the most that a forward pass takes."""
    primitives, enclosing = primitives_by_layer(graph, traced), enclosing_bodies(graph.nodes)
    runs: dict[Node, Dim] = {}  # by a body's start
    for node in (node for node in graph.nodes if not isinstance(node.op, CondFunction)):
        for i, function in enumerate(reversed(functions_of(node))):  # a while loop's condition runs once more
            runs[function.start] = (_UNKNOWN if (steps := steps_of(node, traced)) is None else steps) + i
    counts: dict[Node, int | None] = {}
    totals: defaultdict[Node | None, Dim] = defaultdict(int)  # by a body's start
    changing: dict[Node, set[Node]] = {}  # what reads no argument of a loop runs only once in it
    for node in graph.nodes:
        starts = enclosing.get(node, [])
        changing[node] = set(starts) & {start for x in node.inputs for start in changing[x.node]}
        changing[node].update(starts[-1:] if isinstance(node.op, BodyArgument | BodyRow) else ())
        count = _total(primitives.get(node, ())) * element_count(runs.get(start, 1) for start in changing[node])
        inner = [totals[function.start] for function in functions_of(node)]
        nested = _most(inner) if isinstance(node.op, CondFunction) else sum(inner)
        totals[starts[-1] if starts else None] += count + nested
        counts[node] = _as_number(count)
    return counts, _as_number(totals[None])


def primitives_by_layer(graph: Graph, traced: Mapping[Symbol, Symbol]) -> dict[Node, list[Node]]:
    """Returns the traced primitives of each of the user's nodes. Inside a body, they are those of one run."""
    by_origin: dict[Node, list[Node]] = {}
    for node in walk(traced.values()):
        if node.origin and not functions_of(node.origin):
            by_origin.setdefault(node.origin, []).append(node)
    for node in enclosing_bodies(graph.nodes).keys() & by_origin.keys():  # its loop has traced it a second time
        inputs, outputs = ([traced[x] for x in own if x in traced] for own in (node.inputs, node.outputs))
        by_origin[node] = nodes_between(outputs, set(inputs).__contains__)
    return by_origin


def _as_number(total: Dim) -> int | None:
    if not isinstance(total, SymbolicDim):
        return total
    return sum(total.terms.values()) if all(name == "N" for names in total.terms for name in names) else None


def _most(totals: Iterable[Dim]) -> Dim:
    return max(totals, key=lambda total: math.inf if (number := _as_number(total)) is None else number)


def _total(primitives: Iterable[Node], at_most: bool = True) -> Dim:
    return sum((_count(node, at_most) for node in primitives), start=0)


def _count(node: Node, at_most: bool) -> Dim:
    op, shapes, output = node.op, [x.shape for x in node.inputs], node.outputs[0].shape
    match op:
        case ControlFlow():
            steps = 1 if isinstance(op, Cond) else dim_of(node.inputs[0])
            steps = _UNKNOWN if isinstance(steps, int) and steps >= _NO_LIMIT else steps
            per_step = _most(_total(walk(body.results), at_most) for body in op.bodies)
            return steps * per_step if at_most or isinstance(op, Scan) else 0
        case Gemm():
            return element_count(output) * shapes[0][-2 if op.transpose_a else -1]
        case Conv():
            return element_count((*output, *shapes[1][1:]))
        case ConvInputGrad():
            return element_count((*shapes[0], *shapes[1][1:]))
        case ConvWeightGrad():
            return element_count((*shapes[1], *output[1:]))
        case RNNScan():
            return element_count(output[:2]) * (element_count(shapes[2]) + element_count(shapes[3]))
        case FusedRNN():
            return element_count((*output[:2], *shapes[1]))
        case RNNGrad():
            return element_count((*output[:2], *shapes[0]))
    if not op.has("expand") or type(op).__module__.startswith(("fei.ops.", "fei.graph.")):
        return 0
    # A user's operator with a gradient rule is not decomposed in tracing, but its decomposition may hold matmuls.
    with Tracer(float_type=node.outputs[0].dtype).active() as tracer:
        inputs = [tracer.input("", TensorType(x.shape, x.dtype, x.value)) if x.node.inputs else x for x in node.inputs]
        return _total(walk(as_tuple(op.expand(*inputs))), at_most)
