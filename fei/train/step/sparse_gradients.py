"""The gradients of sparse embeddings: the rows that a batch uses, in place of a whole table."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fei.backend.buffers import Buffer
from fei.backend.program import Rows
from fei.errors import GraphError
from fei.graph.core import Node, Symbol, walk
from fei.graph.functions import HigherOrderOp
from fei.graph.symbolic_dim import is_known
from fei.graph.types import INT64, Array, static_shape
from fei.ops.base.elementwise import Identity
from fei.ops.base.reshape import filled_like
from fei.ops.math.arithmetic import Add
from fei.ops.math.logic import where
from fei.ops.nn.embedding import Embedding
from fei.ops.tensor.gather_scatter import ScatterRows
from fei.ops.tensor.slicing import concatenate
from fei.ops.tensor.sparse_rows import MergeRows
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder


class SparseGradient(Buffer):
    """A table's stored gradient, as `parts` that add up to it. Viewing it makes the dense table, which no step does."""

    def __init__(self, table: Buffer) -> None:
        self.type, self.gpu = table.type, None
        self.parts: list[Rows[Array]] = []

    def rows(self, padded: bool = False) -> Rows[Array]:
        """All the parts in one. `padded` rounds the length up to a power of 2, so that there are few shapes."""
        count = sum(len(part.ids) for part in self.parts)
        extra = (1 << (count - 1).bit_length()) - count if padded and count else 0
        if len(self.parts) == 1 and not extra:
            return self.parts[0]
        width = static_shape(self.type.shape)[1]
        padding = Rows(np.full(extra, -1, INT64), np.zeros((extra, width), self.type.dtype))
        return Rows(*map(np.concatenate, zip(*self.parts, padding, strict=True)))

    def view(self) -> Array:
        dense = np.zeros(static_shape(self.type.shape), self.type.dtype)
        with np.errstate(all="ignore"):
            np.add.at(dense, *self.rows())
        return dense

    def read(self) -> Array:
        return self.view()

    def write(self, values: ArrayLike) -> None:
        """Takes a dense gradient, whose rows count as used unless they are all 0."""
        ids = np.flatnonzero(np.any(values, axis=1))
        self.parts = [Rows(ids, np.asarray(values, self.type.dtype)[ids])]


def sparse_tables(binding: Binding) -> list[str]:
    """The trained parameters that are the table of a sparse embedding."""
    graph = binding.graph
    names = (graph.names[_table_of(node)] for node in filter(_is_sparse_lookup, graph.nodes))
    return [name for name in dict.fromkeys(names) if name in binding.trained]


def split_gradients(
    gradients: Mapping[str, Symbol], step: StepBuilder, binding: Binding
) -> tuple[dict[str, Symbol], dict[str, Rows[Symbol]]]:
    """Separates the dense gradients from the sparse tables' rows. A table that the loss does not use is in neither."""
    _check_tables_are_parameters(binding)
    tables = sparse_tables(binding)
    used = [name for name in tables if gradients[name] is not filled_like(step.read(binding.trained[name].buffer), 0)]
    dense = {name: gradient for name, gradient in gradients.items() if name not in tables}
    return dense, {name: _rows(name, gradients[name], binding) for name in used}


def merged(rows: Rows[Symbol]) -> Rows[Symbol]:
    """The same gradient with each id once. The other places have the id -1, so that the shapes stay the same."""
    sums, has_sum = MergeRows().apply(rows.values, rows.ids)
    return Rows(where(has_sum, rows.ids, -1), sums)


def output_rows(step: StepBuilder, gradients: Mapping[str, Rows[Symbol]]) -> None:
    """Adds sparse gradients to a step's outputs, for `take_rows`."""
    for name, rows in gradients.items():
        for field, value in rows._asdict().items():
            step.output((Rows, name, field), value)


def take_rows(outputs: dict[Any, Array], names: Iterable[str]) -> dict[str, list[Rows[Array]]]:
    """Removes the sparse gradients from a step's outputs. Each table gets one part, or none if it was not used."""
    keys = {name: [(Rows, name, field) for field in Rows._fields] for name in names}
    return {name: [Rows(*map(outputs.pop, pair))] if pair[0] in outputs else [] for name, pair in keys.items()}


def _check_tables_are_parameters(binding: Binding) -> None:
    graph = binding.graph
    for lookup in filter(_is_sparse_lookup, graph.nodes):
        sources = walk([lookup.inputs[1]]) if _table_of(lookup).inputs else []
        if trained := [graph.names[node] for node in sources if graph.names[node] in binding.trained]:
            raise GraphError(
                f"the table of {graph.names[lookup]} is computed from {trained[0]}, so it cannot be updated sparsely. "
                "Use sparse=False, or give it a parameter as it is.",
                location=lookup.location,
            )


def _is_sparse_lookup(node: Node) -> bool:
    return isinstance(node.op, Embedding) and node.op.sparse


def _table_of(lookup: Node) -> Node:
    """The node that gives a lookup's table, behind any identities, such as those that `recompute` adds."""
    node = lookup.inputs[1].node
    while isinstance(node.op, Identity):
        node = node.inputs[0].node
    return node


def _rows(name: str, gradient: Symbol, binding: Binding) -> Rows[Symbol]:
    """The rows that a dense gradient scatters. It must be a sum with one term from each sparse lookup."""
    parts, terms = [], [gradient]
    while terms:
        node = terms.pop().node
        if isinstance(node.op, Add):
            terms += reversed(node.inputs)
            continue
        layer = node.origin or binding.graph.variables[name]
        reader = f"{binding.graph.names[layer]} ({layer.op.title})" if node.origin else "another operator"
        if not (isinstance(node.op, ScatterRows) and _is_sparse_lookup(layer)):
            message = f"{name} is the table of a sparse embedding, but {reader} gives it a gradient for every row."
            is_in_body = isinstance(layer.op, HigherOrderOp)
            hint = "Look the rows up outside its body, or use sparse=False." if is_in_body else "Use sparse=False."
            raise GraphError(f"{message} {hint}", location=layer.location)
        if not all(map(is_known, node.inputs[1].shape)):
            message = f"{name} cannot be updated sparsely: the number of ids that {reader} takes depends on values."
            raise GraphError(f"{message} Use sparse=False.", location=layer.location)
        parts.append(Rows(node.inputs[1], node.inputs[0]))
    return parts[0] if len(parts) == 1 else Rows(*(concatenate(field) for field in zip(*parts, strict=True)))
