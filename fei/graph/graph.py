"""The whole graph behind some outputs, with unique names and the role of each variable."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, cast

from fei.errors import BadArgument, FeiError, GraphError
from fei.graph.core import Group, Node, Op, Role, Slot, Symbol, walk
from fei.graph.naming import Label, user_line
from fei.graph.types import FLOAT32, FLOAT64, DType, PartialShape
from fei.graph.variable import Variable

Outputs: TypeAlias = Symbol | Mapping[str, Symbol]


def as_outputs(outputs: Outputs) -> dict[str, Symbol]:
    """One symbol or several, by name."""
    if isinstance(outputs, Symbol):
        return dict(outputs._outputs())
    is_named = isinstance(outputs, Mapping) and len(outputs) > 0
    if is_named and all(isinstance(name, str) and isinstance(symbol, Symbol) for name, symbol in outputs.items()):
        return dict(outputs)
    raise BadArgument(
        f"outputs must be a symbol or a mapping of names to symbols, not {outputs!r:.80}.", location=user_line()
    )


def with_loss(outputs: Iterable[Symbol], loss: Symbol | None) -> list[Symbol]:
    """The roots of a model's graph: its outputs, and then its loss if it has one."""
    return [*outputs, *([] if loss is None else [loss])]


def replace_ops(outputs: Mapping[str, Symbol], ops: Mapping[Node, Op]) -> Group:
    """A copy of a graph in which some nodes have other operators. All nodes are copied, which keeps their order."""
    new: dict[Symbol, Symbol] = {}
    for node in walk(outputs.values()):
        new.update(zip(node.outputs, node.copy([new[x] for x in node.inputs], ops.get(node)).outputs, strict=True))
    return Group({name: new[y] for name, y in outputs.items()})


class Graph:
    """The nodes that some symbols depend on, in topological order, with a unique name for each.

    `variables` are in creation order. `slots` gives each variable's first use by a layer.
    """

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self.outputs = list(symbols)
        self.nodes = walk(self.outputs)
        self.names = _name_nodes(self.nodes)
        self.variables = {self.names[node]: node for node in self.nodes if isinstance(node.op, Variable)}
        self.slots: dict[str, Slot] = {}
        for node in self.nodes:
            for slot, symbol in zip(node.op.slots, node.inputs, strict=False):
                # Ids are still ids after being sliced or reshaped.
                while slot and slot.role is Role.INDEX and symbol.node.op.rearranges:
                    symbol = symbol.node.inputs[0]
                if slot and isinstance(symbol.node.op, Variable):
                    self.slots.setdefault(self.names[symbol.node], slot)

    def name(self, symbol: Symbol) -> str:
        """The name of one output of a node."""
        return self.names[symbol.node] + (f":{symbol.index}" if symbol.index else "")

    def variable(self, name: str) -> Variable:
        """The operator of a variable, which holds its attributes."""
        return cast(Variable, self.variables[name].op)

    def declared_shape(self, name: str) -> PartialShape | None:
        """A variable's own shape, if it has one."""
        with self.blaming(name):
            return self.variable(name).shape(name)

    def declared_dtype(self, name: str) -> DType | None:
        """A variable's own dtype, if it has one."""
        with self.blaming(name):
            return self.variable(name).dtype(name)

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Give errors raised inside the location of a variable's definition."""
        try:
            yield
        except FeiError as error:
            error.location = error.location or self.variables[name].location
            raise

    def role(self, name: str) -> Role | None:
        """What a variable is used for."""
        return self.slots[name].role if name in self.slots else None

    def is_auxiliary(self, name: str) -> bool:
        """Whether the forward pass updates a variable."""
        return self.role(name) is Role.STATISTIC

    def float_type(self) -> DType:
        """The dtype of variables that declare none: float64 if any variable declares it, and otherwise float32."""
        declared = (self.declared_dtype(name) for name in self.variables)
        return FLOAT64 if any(dtype is not None and dtype == FLOAT64 for dtype in declared) else FLOAT32


def _name_nodes(nodes: list[Node]) -> dict[Node, str]:
    """A distinct name for every node."""
    labels = {node: node.label or Label(node.op.kind, automatic=True) for node in nodes}
    taken = {label.name for label in labels.values()}
    counts: Counter[str] = Counter()
    stems: dict[Label, str] = {}
    for label in sorted(set(labels.values()), key=lambda label: label.serial):
        name, prefix = label.name, label.scope + label.kind
        while name is None or (label.name is None and name in taken):
            name = f"{prefix}{counts[prefix]}"
            counts[prefix] += 1
        stems[label] = name
        taken.add(name)

    owners: dict[str, Node] = {}
    copies: Counter[str] = Counter()
    # Variables and explicit names are assigned first, so that only generated names ever get a suffix.
    for node in sorted(nodes, key=lambda node: (not isinstance(node.op, Variable), labels[node].automatic)):
        name = wanted = stems[labels[node]] + node.op.suffix
        if (other := owners.get(name)) is not None:
            is_copy = labels[other] is labels[node] or labels[node].automatic
            if isinstance(node.op, Variable) or not is_copy:
                raise GraphError(
                    f"two different things are named {name!r}; the first is at {other.location}\n"
                    "Rename one. To share weights, pass the same variable to both layers, or use sym.shared.",
                    location=node.location,
                )
        while name in owners:
            copies[wanted] += 1
            name = f"{wanted}#{copies[wanted] + 1}"
        owners[name] = node
    return {node: name for name, node in owners.items()}
