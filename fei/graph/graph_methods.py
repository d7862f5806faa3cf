"""The methods that a symbol and a group of symbols have in common: questions about the whole graph behind them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, cast

from fei.graph.types import PartialShape
from fei.keywords import suggests_keywords

if TYPE_CHECKING:
    import networkx

GroupT = TypeVar("GroupT")

# The implementations are built on symbols, so they live in higher modules, which `fei.graph` and `fei` register here.
GRAPH_FUNCTIONS: dict[str, Callable[..., Any]] = {}


class InferredShapes(NamedTuple):
    """The result of `infer_shape`: shapes by name, with None for a dimension that stays unknown."""

    arguments: dict[str, PartialShape]
    outputs: dict[str, PartialShape]
    auxiliary: dict[str, PartialShape]


class GraphMethods(Generic[GroupT]):
    """Base class of `Symbol` and `Group`."""

    __slots__ = ()

    def _outputs(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def _like(self, outputs: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _repr_svg_(self) -> str | None:
        return cast("str | None", GRAPH_FUNCTIONS["notebook_svg"](self))

    def list_arguments(self) -> list[str]:
        """The names of the inputs and parameters, in creation order."""
        return list(GRAPH_FUNCTIONS["list_variables"](self._outputs(), auxiliary=False))

    def list_auxiliary_states(self) -> list[str]:
        """The names of the variables that the forward pass updates, such as running statistics."""
        return list(GRAPH_FUNCTIONS["list_variables"](self._outputs(), auxiliary=True))

    def list_outputs(self) -> list[str]:
        """The names that results are keyed by."""
        return list(self._outputs())

    def get_internals(self) -> GroupT:
        """A group of every variable and layer output, by name. What is inside a loop or a branch is left out."""
        return cast(GroupT, GRAPH_FUNCTIONS["get_internals"](self._outputs()))

    def attr(self, key: str) -> str | None:
        """An attribute of a variable or an operator, as text. None if there is no such attribute."""
        first, *others = self._outputs().values()
        return None if others else first.node.op.text_settings().get(key)

    def attr_dict(self) -> dict[str, dict[str, str]]:
        """The attributes of every variable and operator that has any, by name."""
        return dict(GRAPH_FUNCTIONS["attr_dict"](self._outputs()))

    @suggests_keywords
    def infer_shape(
        self, mapping: Mapping[str, Sequence[int | None]] | None = None, /, **shapes: Sequence[int | None]
    ) -> InferredShapes:
        """The shapes of all variables and outputs, inferred from those of some variables."""
        return InferredShapes(*GRAPH_FUNCTIONS["infer_shape"](self._outputs(), {**(mapping or {}), **shapes}))

    def substitute(self, replacements: Mapping[str, Any]) -> Self:
        """A copy in which the named variables or layer outputs are replaced. The other variables stay shared."""
        return cast(Self, self._like(GRAPH_FUNCTIONS["substitute"](self._outputs(), replacements)))

    def to_json(self) -> str:
        """The graph as text for `sym.from_json`. Automatic names are pinned."""
        return str(GRAPH_FUNCTIONS["to_json"](self))

    def to_networkx(self) -> networkx.MultiDiGraph[str]:
        """Nodes by name, with their `op` and `attrs`, and one edge for each input, keyed by its position."""
        return cast("networkx.MultiDiGraph[str]", GRAPH_FUNCTIONS["to_networkx"](self._outputs()))
