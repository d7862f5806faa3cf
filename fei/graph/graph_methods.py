"""The methods that a symbol and a group of symbols have in common.

They are the public face of modules that themselves build symbols, so each imports its module when called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fei.errors import BadArgument, suggest
from fei.graph.naming import user_line
from fei.graph.types import PartialShape, TensorType, as_shape, public_shape

if TYPE_CHECKING:
    import networkx

    from fei.graph.core import Operand, Symbol
    from fei.graph.graph import Graph

# Drawing lives in a higher layer, so `fei/__init__.py` puts its function here.
HOOKS: dict[str, Callable[[Any], str | None]] = {}


class Shapes(NamedTuple):
    """The result of `infer_shape`: shapes by name, with None for a length that stays unknown."""

    arguments: dict[str, PartialShape]
    outputs: dict[str, PartialShape]
    auxiliary: dict[str, PartialShape]


class GraphMethods:
    """Questions about everything that some outputs depend on."""

    __slots__ = ()

    def _outputs(self) -> Mapping[str, Symbol]:
        raise NotImplementedError

    def _like(self, outputs: Mapping[str, Symbol]) -> Any:
        raise NotImplementedError

    def _graph(self) -> Graph:
        from fei.graph.graph import Graph

        return Graph(self._outputs().values())

    def _infer_type(self) -> TensorType:
        from fei.graph.shape_inference import infer_types

        return infer_types(self._graph(), {})[next(iter(self._outputs().values()))]

    def _repr_svg_(self) -> str | None:
        return HOOKS["svg"](self) if "svg" in HOOKS else None

    def list_arguments(self) -> list[str]:
        """The names of the inputs and parameters, in creation order."""
        graph = self._graph()
        return [name for name in graph.variables if not graph.is_auxiliary(name)]

    def list_auxiliary_states(self) -> list[str]:
        """The names of the variables that the forward pass updates, such as running statistics."""
        graph = self._graph()
        return [name for name in graph.variables if graph.is_auxiliary(name)]

    def list_outputs(self) -> list[str]:
        """The names that results are keyed by."""
        return list(self._outputs())

    def get_internals(self) -> Group:
        """Every variable and layer output, by name."""
        graph = self._graph()
        symbols = (each for node in graph.nodes for each in node.outputs if node.op.kind != "constant" or each.name)
        return Group({graph.name(symbol): symbol for symbol in symbols})

    def attr(self, key: str) -> str | None:
        """An attribute of a variable, or a setting of a layer, as text. None if there is no such thing."""
        first, *others = self._outputs().values()
        return None if others else first.node.op.text_settings().get(key)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every variable and the settings of every layer that has any, by name."""
        graph = self._graph()
        return {graph.names[node]: text for node in graph.nodes if (text := node.op.text_settings())}

    def infer_shape(
        self, mapping: Mapping[str, Sequence[int | None]] | None = None, /, **shapes: Sequence[int | None]
    ) -> Shapes:
        """All shapes, from those of some variables."""
        from fei.graph.shape_inference import infer_types

        graph = self._graph()
        given = {name: as_shape(shape, name) for name, shape in {**(mapping or {}), **shapes}.items()}
        for name in given.keys() - graph.variables.keys():
            message = f"there is no variable named {name!r}. {suggest(name, graph.variables)}"
            raise BadArgument(message, location=user_line())
        types = infer_types(graph, given)
        result = Shapes({}, {name: public_shape(types[each].shape) for name, each in self._outputs().items()}, {})
        for name, node in graph.variables.items():
            table = result.auxiliary if graph.is_auxiliary(name) else result.arguments
            table[name] = public_shape(types[node.outputs[0]].shape)
        return result

    def substitute(self, replacements: Mapping[str, Operand]) -> Self:
        """A copy in which the named variables or layer outputs are replaced. The other variables stay shared."""
        from fei.graph.substitute import substitute

        result: Self = self._like(substitute(self._outputs(), replacements))
        return result

    def to_json(self) -> str:
        """The graph as text for `sym.from_json`. Automatic names are pinned."""
        from fei.graph.serialize import to_json

        return to_json(self if isinstance(self, Group) else next(iter(self._outputs().values())))

    def to_networkx(self) -> networkx.MultiDiGraph[str]:
        """Nodes by name, with their `op` and `attrs`, and one edge for each input, keyed by its position."""
        import networkx

        graph = self._graph()
        result: networkx.MultiDiGraph[str] = networkx.MultiDiGraph()
        for node in graph.nodes:
            result.add_node(graph.names[node], op=node.op.kind, attrs=node.op.text_settings())
            for position, each in enumerate(node.inputs):
                result.add_edge(graph.names[each.node], graph.names[node], key=position, output=each.index)
        return result


class _NoSuchOutput(BadArgument, KeyError):
    """Still a KeyError, as a mapping promises."""


class Group(GraphMethods, Mapping[str, "Symbol"]):
    """Several named outputs."""

    def __init__(self, outputs: Mapping[str, Symbol]) -> None:
        self._symbols = dict(outputs)

    def __getitem__(self, name: str) -> Symbol:
        if name not in self._symbols:
            # An imported model's names are long, and one part of them is what a person remembers.
            alike = [each for each in self._symbols if str(name).lower() in each.lower()]
            message = f"nothing is named {name!r}. {suggest(name, alike or self._symbols)}"
            raise _NoSuchOutput(message, location=user_line())
        return self._symbols[name]

    def __contains__(self, name: object) -> bool:
        return name in self._symbols

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def __len__(self) -> int:
        return len(self._symbols)

    def __repr__(self) -> str:
        return f"<Group {', '.join(self._symbols)}>"

    def _outputs(self) -> Mapping[str, Symbol]:
        return self._symbols

    def _like(self, outputs: Mapping[str, Symbol]) -> Group:
        return Group(outputs)
