"""Choosing variables by name, by glob, or by a symbol that they lead to."""

from collections.abc import Collection, Iterable
from typing import Any, TypeAlias

from fei.errors import BadArgument
from fei.graph.core import Group, Symbol, walk
from fei.graph.graph import Graph
from fei.graph.naming import user_line
from fei.name_patterns import match

Patterns: TypeAlias = str | Symbol | Iterable[str | Symbol]


def as_list(value: Any) -> list[Any]:
    """An argument that takes several names, given one or several."""
    if value is None:
        return []
    return [value] if isinstance(value, str | Symbol) or not isinstance(value, Iterable) else list(value)


def select(patterns: Patterns, names: Collection[str], graph: Graph, argument: str) -> set[str]:
    """Those of `names` that some patterns choose. A symbol chooses everything upstream of it."""
    chosen: set[str] = set()
    listed = [patterns] if isinstance(patterns, Group) else as_list(patterns)
    for pattern in (x for item in listed for x in (item.values() if isinstance(item, Group) else [item])):
        if not isinstance(pattern, Symbol):
            if _is_bare_tensor(pattern, names, graph):
                message = f"{pattern!r} in {argument} is a tensor. For all that leads to it, pass its symbol:"
                ways = f"outputs.get_internals()[{pattern!r}], or in a config {{up_to: {pattern}}}"
                raise BadArgument(f"{message} {ways}.", location=user_line())
            chosen.update(match(pattern, names, argument))
            continue
        upstream = [graph.names[node] for node in walk([pattern]) if graph.names.get(node) in names]
        if not upstream:
            raise BadArgument(f"{pattern!r} in {argument} depends on none of the parameters.", location=user_line())
        chosen.update(upstream)
    return chosen


def _is_bare_tensor(pattern: str, names: Collection[str], graph: Graph) -> bool:
    """Whether it names the result of a layer, but no parameter."""
    if pattern in names or not any(node.inputs and name == pattern for node, name in graph.names.items()):
        return False
    return not any(name.startswith(f"{pattern}.") for name in names)
