"""Sets of rows that depend on a batch's values, such as its unmasked tokens."""

import functools
import itertools
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from fei.graph.core import ConstantOp, Symbol, walk
from fei.graph.host_values import HostValue, evaluate_node
from fei.graph.symbolic_dim import Dim, SizeValues, is_known, nominal, run_time_size
from fei.graph.types import Array, Shape, element_count
from fei.graph.variable import Input
from fei.ops.base.reshape import BroadcastTo

Compute = Callable[[SizeValues], Array]

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Mask:
    """A boolean vector over the rows. If it keeps a prefix of each sample, `samples` is their number.

    `parts` are masks that it is known to contain.
    """

    compute: Compute
    samples: Dim | None = None
    parts: frozenset["Mask"] = field(default_factory=frozenset)


class RowSet(NamedTuple):
    """The union of some masks, over the leading axes of a tensor that hold `total` rows together."""

    total: Dim
    masks: frozenset[Mask]

    def rank(self, x: Symbol) -> int | None:
        """The number of leading axes of x that hold the rows, or None if none do."""
        return next((rank for rank in range(1, x.ndim + 1) if element_count(x.shape[:rank]) == self.total), None)

    def union(self, other: "RowSet | None") -> "RowSet | None":
        """The rows in either. None stands for all."""
        if other is None or other.total != self.total:
            return None
        masks = self.masks | other.masks
        return RowSet(self.total, masks.difference(*(mask.parts for mask in masks)))

    def flags(self, sizes: SizeValues) -> Array:
        """Whether each row is included."""
        return sizes.cached(self, lambda: functools.reduce(np.logical_or, [_flags(mask, sizes) for mask in self.masks]))

    def indices(self, sizes: SizeValues) -> Array:
        """The included rows' numbers, in order."""
        return sizes.cached((self, "indices"), lambda: np.flatnonzero(self.flags(sizes)).astype(np.int64))


def _flags(mask: Mask, sizes: SizeValues) -> Array:
    def compute() -> Array:
        flags = np.array(mask.compute(sizes), bool).ravel()
        if np.count_nonzero(flags) < 2:
            flags[:2] = True  # since a size of 0 or 1 would need a step of its own
        return flags

    return sizes.cached(mask, compute)


def rows_where(compute: Compute, shape: Shape) -> RowSet:
    """The rows at which an array that broadcasts to `shape` is not 0."""
    mask = Mask(lambda sizes: np.broadcast_to(compute(sizes) != 0, [sizes[dim] for dim in shape]))
    return RowSet(element_count(shape), frozenset([mask]))


def prefixes(rows: RowSet, samples: Dim) -> RowSet:
    """Each sample's rows from its first up to the last one that is included."""
    if all(mask.samples == samples for mask in rows.masks):
        return rows

    def compute(sizes: SizeValues) -> Array:
        backward = rows.flags(sizes).reshape(sizes[samples], -1)[:, ::-1]
        return np.logical_or.accumulate(backward, axis=1)[:, ::-1]

    return RowSet(rows.total, frozenset([Mask(compute, samples, rows.masks)]))


def count_of(rows: RowSet) -> Dim:
    """A new size for the number of included rows."""
    typical = max(nominal(rows.total) // 2, 2)
    return run_time_size(f"rows{next(_serials)}", typical, lambda sizes: len(rows.indices(sizes)), ["values"])


def from_batch(x: Symbol, feeds: Container[Symbol]) -> Compute | None:
    """A function that computes x in NumPy, if x depends only on the `feeds` and their sizes."""
    if not _is_from_batch(x, feeds):
        return None
    nodes = walk([x])

    def compute(sizes: SizeValues) -> Array:
        values: dict[Symbol, Array] = {}
        for node in nodes:
            op, y = node.op, node.outputs[0]
            if isinstance(op, Input) and not isinstance(op, HostValue):
                values[y] = np.asarray(sizes.arrays[op.name], y.dtype)
            elif isinstance(op, BroadcastTo):  # which declines to fold floats
                values[y] = np.broadcast_to(values[node.inputs[0]], [int(values[size]) for size in node.inputs[1:]])
            elif not evaluate_node(node, values, lambda hosted: hosted.compute(sizes)):
                raise ValueError(f"{op.kind} has no NumPy form")  # so the batch gets a static step
        return values[x]

    return lambda sizes: sizes.cached(x, lambda: compute(sizes))


def _is_from_batch(x: Symbol, feeds: Container[Symbol], limit: int = 64) -> bool:
    """The search stops early, since nearly every tensor depends on a parameter."""
    found, stack = {x.node}, [x.node]
    while stack and len(found) <= limit:
        node = stack.pop()
        is_leaf = isinstance(node.op, HostValue | ConstantOp) or node.outputs[0] in feeds
        if not (is_leaf or node.op.has("evaluate")) or not all(is_known(dim) for y in node.outputs for dim in y.shape):
            return False
        stack += {operand.node for operand in node.inputs} - found
        found.update(stack)
    return not stack
