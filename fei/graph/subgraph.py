"""Subgraphs: the closed, typed graphs that loops and conditionals hold in a trace."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import ClassVar, Self

from fei.graph.core import ConstantOp, Node, Op, Symbol
from fei.graph.host_values import HostValue
from fei.graph.types import TensorType


class Parameter(Op, eq=False):
    """A leaf that stands for an argument of a subgraph."""

    type: TensorType

    def infer(self) -> TensorType:
        return self.type


def parameter(type: TensorType) -> Symbol:
    """A new parameter."""
    return Node(Parameter(type), (), types=[type]).outputs[0]


def parameter_like(x: Symbol, skip: int = 0) -> Symbol:
    """A new parameter with the dtype of x, and its shape without the first `skip` axes."""
    return parameter(TensorType(x.shape[skip:], x.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class Subgraph:
    """A pure function. Its `results` depend only on its `parameters`, on constants and on run-time sizes."""

    parameters: tuple[Symbol, ...]
    results: tuple[Symbol, ...]


class ControlFlow(Op):
    """Base class for operators that run subgraphs, which all have the same parameters.

    The first input is a scalar that controls the runs, and each other is a parameter's argument. There is an output
    for each result. The first `carried` results are the first parameters of the next run. The next `scanned`
    parameters get one row of their argument in each run.
    """

    bodies: tuple[Subgraph, ...]
    carried: int = 0
    scanned: int = 0
    own_results: ClassVar[int] = 0  # the leading results that the operator itself reads

    @property
    def output_count(self) -> int:
        return len(self.bodies[0].results)

    def restricted(self, positions: Sequence[int], results: Iterable[Sequence[Symbol]]) -> Self:
        """The operator with only the parameters at some positions, and with other results for each body."""
        parameters = tuple(self.bodies[0].parameters[i] for i in positions)
        return dataclasses.replace(
            self,
            bodies=tuple(Subgraph(parameters, tuple(own)) for own in results),
            carried=sum(i < self.carried for i in positions),
            scanned=sum(0 <= i - self.carried < self.scanned for i in positions),
        )


def nodes_between(results: Iterable[Symbol], is_boundary: Callable[[Symbol], bool]) -> list[Node]:
    """The nodes that compute some results from the symbols on a boundary, in topological order."""
    found: set[Node] = set()
    stack = list(results)
    while stack:
        if (x := stack.pop()).node not in found and not is_boundary(x):
            found.add(x.node)
            stack += x.node.inputs
    return sorted(found, key=lambda node: node.serial)


def close(
    arguments: Sequence[Symbol], results: Sequence[Sequence[Symbol]], inside: Container[Node]
) -> tuple[tuple[Subgraph, ...], list[Symbol]]:
    """Closure conversion: a subgraph of the nodes `inside` for each list of results, and the symbols that they capture.

    The parameters stand for the `arguments`, and then for the captured symbols.
    """
    new = {x: parameter_like(x) for x in arguments}
    parameters, captured = [new[x] for x in arguments], []

    def copy(x: Symbol) -> Symbol:
        if x not in new and not isinstance(x.node.op, ConstantOp | HostValue):
            captured.append(x)
            parameters.append(new.setdefault(x, parameter(x.type)))
        return new.get(x, x)

    for node in nodes_between((x for own in results for x in own), lambda x: x in new or x.node not in inside):
        types = [y.type for y in node.outputs]
        twin = Node(node.op, [*map(copy, node.inputs)], types=types, origin=node.origin, phase=node.phase)
        for old, y in zip(node.outputs, twin.outputs, strict=True):
            new.setdefault(old, y)
    copies = [tuple(map(copy, own)) for own in results]
    return tuple(Subgraph(tuple(parameters), own) for own in copies), captured


def made_since(first: Node, results: Iterable[Symbol]) -> list[Node]:
    """The nodes behind some results that are newer than `first`, without the leaves."""
    return nodes_between(results, lambda x: x.node.serial <= first.serial or not x.node.inputs)


def varying(nodes: Iterable[Node], arguments: Collection[Symbol]) -> set[Node]:
    """Those of a loop's nodes that must run in each iteration. The others are loop invariants.

    A node that cannot be merged marks a place in the graph, so it cannot be moved either.
    """
    found, changing = set[Node](), set(arguments)
    for node in nodes:
        if not node.op.mergeable or any(x in changing for x in node.inputs):
            found.add(node)
            changing.update(node.outputs)
    return found
