"""Copies of a graph with some of its symbols replaced."""

from collections.abc import Mapping

from fei.graph.core import Node, Operand, Symbol, walk
from fei.graph.graph_methods import Group
from fei.graph.op import lift


def substitute(outputs: Mapping[str, Symbol], replacements: Mapping[str, Operand]) -> dict[str, Symbol]:
    """Only nodes that depend on a replaced symbol are copied. A copy keeps its label, and so its name."""
    internals = Group(outputs).get_internals()
    new = {internals[name]: lift(value) for name, value in replacements.items()}
    for node in walk(outputs.values()):
        if any(each in new for each in node.inputs):
            inputs = [new.get(each, each) for each in node.inputs]
            copy = Node(node.op, inputs, label=node.label, location=node.location)
            for old, symbol in zip(node.outputs, copy.outputs, strict=True):
                new.setdefault(old, symbol)
    return {name: new.get(symbol, symbol) for name, symbol in outputs.items()}
