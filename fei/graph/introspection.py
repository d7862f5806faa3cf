"""Implements the whole-graph methods of `Symbol` and `Group`. Each function takes the outputs by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fei.errors import BadArgument, suggest
from fei.graph.core import Group, Node, Operand, Symbol, lift
from fei.graph.functions import outside_bodies
from fei.graph.graph import Graph
from fei.graph.graph_methods import InferredShapes
from fei.graph.naming import user_line
from fei.graph.shape_inference import infer_types
from fei.graph.types import TensorType, as_shape, public_shape

if TYPE_CHECKING:
    import networkx


def list_variables(outputs: Mapping[str, Symbol], auxiliary: bool) -> list[str]:
    """The names of the auxiliary variables, or of all the others."""
    graph = Graph(outputs.values())
    return [name for name in graph.variables if graph.is_auxiliary(name) == auxiliary]


def get_internals(outputs: Mapping[str, Symbol]) -> Group:
    """Every symbol by name, except unnamed constants and those inside a loop or a branch."""
    graph = Graph(outputs.values())
    return _by_name(graph, outside_bodies(graph.nodes))


def _by_name(graph: Graph, nodes: Sequence[Node]) -> Group:
    symbols = (y for node in nodes for y in node.outputs if node.op.kind != "constant" or y.name)
    return Group({graph.name(symbol): symbol for symbol in symbols})


def attr_dict(outputs: Mapping[str, Symbol]) -> dict[str, dict[str, str]]:
    """Each node's attributes as text."""
    graph = Graph(outputs.values())
    return {graph.names[node]: text for node in graph.nodes if (text := node.op.text_settings())}


def infer_type(symbol: Symbol) -> TensorType:
    """The type of an untraced symbol, from the shapes that its variables declare."""
    return infer_types(Graph([symbol]), {})[symbol]


def infer_shape(outputs: Mapping[str, Symbol], shapes: Mapping[str, Sequence[int | None]]) -> InferredShapes:
    """All shapes, from those of some variables."""
    graph = Graph(outputs.values())
    given = {name: as_shape(shape, name) for name, shape in shapes.items()}
    if unknown := [name for name in given if name not in graph.variables]:
        message = f"there is no variable named {unknown[0]!r}. {suggest(unknown[0], graph.variables)}"
        raise BadArgument(message, location=user_line())
    types = infer_types(graph, given)
    result = InferredShapes({}, {name: public_shape(types[y].shape) for name, y in outputs.items()}, {})
    for name, node in graph.variables.items():
        table = result.auxiliary if graph.is_auxiliary(name) else result.arguments
        table[name] = public_shape(types[node.outputs[0]].shape)
    return result


def substitute(outputs: Mapping[str, Symbol], replacements: Mapping[str, Operand]) -> dict[str, Symbol]:
    """The outputs with some named symbols replaced. Only dependent nodes are copied, and a copy keeps its name."""
    graph = Graph(outputs.values())
    internals = _by_name(graph, graph.nodes)
    new = {internals[name]: lift(value) for name, value in replacements.items()}
    for node in graph.nodes:
        if any(x in new for x in node.inputs):
            copy = node.copy([new.get(x, x) for x in node.inputs])
            for old, symbol in zip(node.outputs, copy.outputs, strict=True):
                new.setdefault(old, symbol)
    return {name: new.get(symbol, symbol) for name, symbol in outputs.items()}


def to_networkx(outputs: Mapping[str, Symbol]) -> networkx.MultiDiGraph[str]:
    """The graph as a networkx multigraph."""
    import networkx

    graph = Graph(outputs.values())
    result: networkx.MultiDiGraph[str] = networkx.MultiDiGraph()
    for node in graph.nodes:
        result.add_node(graph.names[node], op=node.op.kind, attrs=node.op.text_settings())
        for position, x in enumerate(node.inputs):
            result.add_edge(graph.names[x.node], graph.names[node], key=position, output=x.index)
    return result
