"""Functions in the user's graph: the bodies of loops and conditionals.

A body is ordinary nodes between a `BodyStart` and a `Function`, so naming, saving and parameters need nothing special.
A node is in the body if it depends on the start. When it is traced, a `Function` becomes a Python function again.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from fei.errors import GraphError, ShapeError
from fei.graph.core import Node, Op, Symbol, lift
from fei.graph.graph import Graph
from fei.graph.subgraph import made_since, parameter_like
from fei.graph.types import BOOL, Shape, TensorType

FlatFunction: TypeAlias = Callable[..., Sequence[Symbol]]


class BodyStart(Op, kind="body_start"):
    """The node that all of a body depends on. Its value means nothing."""

    def expand(self) -> Symbol:
        return lift(False)


class BodyInput(Op):
    """Base class for the ways in which a value enters a body. The second input is the body's start."""

    rearranges = True


class BodyArgument(BodyInput, kind="body_argument"):
    """An argument with the type of x. The expansion serves only shape inference."""

    def expand(self, x: Symbol, start: Symbol) -> Symbol:
        return parameter_like(x)


class BodyRow(BodyInput, kind="body_row"):
    """An argument with the type of one row of x."""

    def expand(self, x: Symbol, start: Symbol) -> Symbol:
        if not x.ndim:
            raise ShapeError("a scalar has no axis to scan")
        return parameter_like(x, 1)


class BodyCapture(BodyInput, kind="body_capture"):
    """The value of x. It keeps a node inside a body although that node reads no argument."""

    def infer_back(self, output: Shape, x: Symbol | None, start: Symbol | None) -> Shape:
        return output

    def expand(self, x: Symbol, start: Symbol) -> Symbol:
        return x


class Function(Op, kind="function"):
    """The end of a body. The inputs are its start, its `arity` arguments, and its results."""

    arity: int = 0

    def accepts(self, count: int) -> bool:
        return count > self.arity >= 0


class FunctionParts(NamedTuple):
    """The inputs of a `Function` node."""

    start: Node
    arguments: Sequence[Symbol]
    results: Sequence[Symbol]


def parts_of(function: Node) -> FunctionParts:
    """The start, the arguments and the results of a `Function` node."""
    assert isinstance(function.op, Function)
    (start, *others), arity = function.inputs, function.op.arity
    return FunctionParts(start.node, others[:arity], others[arity:])


class HigherOrderOp(Op):
    """Base class for the operators that take functions: a loop or a conditional in the user's graph."""


def functions_of(node: Node) -> list[FunctionParts]:
    """The bodies of a loop or a conditional. Any other node has none."""
    inputs = node.inputs if isinstance(node.op, HigherOrderOp) else ()
    return [parts_of(x.node) for x in inputs if isinstance(x.node.op, Function)]


class Closure(Op, eq=False):
    """A traced `Function`, which an operator's `expand` may call."""

    call: FlatFunction

    def infer(self) -> TensorType:
        return TensorType((), BOOL)


def as_callable(function: Symbol) -> FlatFunction:
    """The Python function behind a traced `Function`."""
    if not isinstance(function.node.op, Closure):
        raise GraphError("it needs a function")
    return function.node.op.call


def define(function: FlatFunction, values: Sequence[Symbol], scanned: Sequence[Symbol] = ()) -> Symbol:
    """Call a function on arguments like `values` and like the rows of `scanned`, and give its `Function`."""
    start = BodyStart()()
    arguments = [*(BodyArgument()(x, start) for x in values), *(BodyRow()(x, start) for x in scanned)]
    results = function(*arguments)
    inside, new = {start}, dict[Symbol, Symbol]()
    for node in made_since(start.node, results):
        inputs = [new.get(x, x) for x in node.inputs]
        if not any(x in inside for x in inputs):
            inputs[0] = BodyCapture()(inputs[0], start)
        if any(x is not old for x, old in zip(inputs, node.inputs, strict=True)):
            new.update(zip(node.outputs, node.copy(inputs).outputs, strict=True))
        inside.update(new.get(y, y) for y in node.outputs)
    return Function(len(arguments))(start, *arguments, *(new.get(x, x) for x in results))


def enclosing_bodies(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node that is in a body, the starts of the bodies around it, from the outermost."""
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        if isinstance(node.op, BodyStart):
            found[node] = [node]
        elif found:
            starts = {start for x in node.inputs for start in found.get(x.node, ())}
            if isinstance(node.op, Function):
                starts.discard(parts_of(node).start)
            if starts:
                found[node] = sorted(starts, key=lambda start: start.serial)
    return found


def outside_bodies(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that have one value in a run of the graph: not those in a body, and no function."""
    inside = enclosing_bodies(nodes)
    return [node for node in nodes if node not in inside and not isinstance(node.op, Function)]


def check_outside_bodies(graph: Graph) -> None:
    """Raise if an output reads a symbol that has escaped from a body, where it has a value in each run or in none."""
    inside = enclosing_bodies(graph.nodes)
    for x in graph.outputs:
        if x.node in inside:
            raise GraphError(
                f"{graph.name(x)} depends on a value from inside a function of scan, cond or while_loop. "
                "Return that value from the function, and use the result.",
                location=inside[x.node][-1].location,
            )
