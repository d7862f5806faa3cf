"""Liveness analysis for rows: a backward sweep that finds which rows of each tensor reach an output."""

import functools
from collections.abc import Container, Iterable, Sequence

import numpy as np

from fei.graph.core import Node, Symbol
from fei.graph.symbolic_dim import SizeValues, exceeds, is_known
from fei.graph.types import Array, Shape, element_count
from fei.ops.base.elementwise import Cast
from fei.ops.base.reshape import BroadcastTo, Reshape, Transpose
from fei.ops.math.arithmetic import Multiply
from fei.ops.math.logic import Where
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceMax, ReduceSum
from fei.ops.nn.activation import SoftmaxBase
from fei.ops.nn.attention import FusedAttention
from fei.ops.nn.linear_loss import LinearCrossEntropy
from fei.ops.nn.normalization import Standardize
from fei.ops.nn.random import HashUniform
from fei.ops.nn.rotary import Rotate
from fei.ops.tensor.gather_scatter import GatherElements, GatherRows
from fei.ops.tensor.slicing import Concatenate, Slice, SplitAxis
from fei.passes.unpadding.masks import RowSet, from_batch, prefixes, rows_where

# A key whose score is this far below another's gets a weight of exactly 0.
_NEGLIGIBLE = 5000


class Liveness:
    """The rows that are `read` of each symbol, and the `rows` to compute of each node that can skip the others.

    `reads[node]` are the rows that a node reads of each input. None stands for all rows. `feeds` are the inputs
    whose values may decide which rows are read.
    """

    def __init__(self, nodes: Sequence[Node], roots: Iterable[Symbol], feeds: Container[Symbol]) -> None:
        self.from_batch = functools.cache(lambda x: from_batch(x, feeds))
        # Cached, so that layers with the same mask share one packing.
        self.prefixes, self.where = functools.cache(prefixes), functools.cache(self._where)
        self.keys = functools.cache(self._keys)
        self.rows: dict[Node, RowSet] = {}
        self.reads: dict[Node, Sequence[RowSet | None]] = {}
        self.read: dict[Symbol, RowSet | None] = dict.fromkeys(roots)
        live = self.read
        for node in reversed(nodes):
            rows = functools.reduce(_union, [live[y] for y in node.outputs if y in live])
            reads = self._selection(node, rows)
            if rows and isinstance(node.op, FusedAttention) and live.keys().isdisjoint(node.outputs[1:]):
                reads = self._attention(node, rows)
            elif rows and not _is_finer(reads, node, rows) and (operands := row_operands(node, rows)) is not None:
                self.rows[node] = rows
                reads = [rows if i in operands and has_rows(x, node, rows) else None for i, x in enumerate(node.inputs)]
            self.reads[node] = reads = [*reads, *[None] * (len(node.inputs) - len(reads))]
            for x, read in zip(node.inputs, reads, strict=True):
                live[x] = _union(live[x], read) if x in live else read

    def _selection(self, node: Node, live: RowSet | None) -> Sequence[RowSet | None]:
        """The rows that a mask or an index selects from its operands."""
        op, (y, *_) = node.op, node.outputs
        if isinstance(op, Where):
            mask, *sides = node.inputs
            return [
                None,
                *(self.where(mask, y.shape, i == 0) if x.shape == y.shape else None for i, x in enumerate(sides)),
            ]
        if isinstance(op, Multiply):
            a, b = node.inputs
            return [self.where(mask, y.shape, True) if x.shape == y.shape else None for x, mask in ((a, b), (b, a))]
        if not (isinstance(op, Slice | GatherRows | GatherElements) and all(map(is_known, node.inputs[0].shape))):
            return []
        x, ids = node.inputs[0], self.from_batch(node.inputs[1])
        if ids is not None and isinstance(op, GatherRows) and op.axis == 0 and isinstance(x.node.op, Reshape):
            return [rows_where(lambda sizes: _among(ids(sizes), sizes[x.shape[0]]), x.shape[:1])]
        if ids is None or op.axis != 1 or not all(map(is_known, y.shape)):
            return []
        samples, length = x.shape[:2]
        count = y.shape[1] if isinstance(op, Slice) else element_count(node.inputs[1].shape)
        live = live if live and live.total == samples * count and not isinstance(op, GatherElements) else None
        if isinstance(op, Slice) and not (count == 1 or live):
            return []

        def selected(sizes: SizeValues) -> Array:
            flags, picked = np.zeros((sizes[samples], sizes[length]), bool), ids(sizes)
            if isinstance(op, Slice):
                picked = picked + op.step * np.arange(sizes[count])
            picked = picked.reshape(len(flags) if isinstance(op, GatherElements) else 1, -1)
            is_read = live.flags(sizes).reshape(len(flags), -1) if live else True
            np.logical_or.at(flags, (np.arange(len(flags))[:, None], picked), is_read)
            return flags

        return [rows_where(selected, (samples, length))]

    def _where(self, mask: Symbol, shape: Shape, truth: bool) -> RowSet | None:
        """The rows at which a mask has a truth value, if it is the same along each row and comes from the batch."""
        while isinstance(mask.node.op, BroadcastTo) or (isinstance(mask.node.op, Cast) and mask.dtype.kind == "f"):
            if mask.node.inputs[0].dtype.kind == "f" and isinstance(mask.node.op, Cast):
                break
            mask = mask.node.inputs[0]
        sizes = (1,) * (len(shape) - mask.ndim) + mask.shape
        rank = max((axis + 1 for axis, size in enumerate(sizes) if size != 1), default=0)
        if not 0 < rank <= 2 or mask.value is not None or (compute := self.from_batch(mask)) is None:
            return None

        def matches(values: SizeValues) -> Array:
            return np.asarray((compute(values) != 0) == truth).reshape([values[dim] for dim in sizes[:rank]])

        return rows_where(matches, shape[:rank])

    def _attention(self, node: Node, live: RowSet) -> Sequence[RowSet | None]:
        """A prefix of each sample's queries, and the prefix of its keys that those can attend to."""
        op, (q, k, _, mask, bias, *_) = node.op, node.inputs
        assert isinstance(op, FusedAttention)
        if live.total != q.shape[0] * q.shape[1] or (bias.ndim and self.from_batch(bias) is None):
            return []
        self.rows[node] = queries = self.prefixes(live, q.shape[0])
        if op.causal and q.shape[1] == k.shape[1]:
            keys: RowSet | None = queries
        elif keys := self.keys(mask, op.fill, bias, k.shape[:2]):
            keys = queries if keys.masks <= queries.masks else keys  # as the layers before will share them
        return [queries, keys, keys]

    def _keys(self, mask: Symbol, fill: float | None, bias: Symbol, shape: Shape) -> RowSet | None:
        """Each sample's keys up to the last that any query attends to."""
        allowed, added = self.from_batch(mask), self.from_batch(bias)
        if allowed is None or added is None or mask.ndim == bias.ndim == 0:
            return None

        def attended(sizes: SizeValues) -> Array:
            scores = np.where(allowed(sizes), 0, -np.inf if fill is None else fill) + added(sizes)
            # A query whose keys are all hidden may attend to all of them equally.
            is_hidden = scores < scores.max(-1, keepdims=True) - np.float64(_NEGLIGIBLE)
            return np.asarray(~is_hidden.all(axis=(1, 2)))

        return self.prefixes(rows_where(attended, shape), shape[0])


def _among(ids: Array, count: int) -> Array:
    flags = np.zeros(count, bool)
    flags[ids] = True
    return flags


def _is_finer(selected: Sequence[RowSet | None], node: Node, live: RowSet) -> bool:
    """Whether a node selects smaller rows than its live ones, such as the tokens of the samples that have a label."""
    rank = 0 if isinstance(node.op, GatherRows) and node.op.axis == 0 else live.rank(node.outputs[0]) or 0
    return any(rows and rank < (rows.rank(x) or 0) < x.ndim for rows, x in zip(selected, node.inputs, strict=False))


def _union(a: RowSet | None, b: RowSet | None) -> RowSet | None:
    return a and a.union(b)


def row_operands(node: Node, rows: RowSet) -> range | None:
    """If each row of the result depends only on the same row of its operands, the positions of those. Otherwise None.

    Any other input is a weight or a size.
    """
    op, x, y = node.op, next(iter(node.inputs), None), node.outputs[0]
    if x is None or (rank := rows.rank(y)) is None or not all(map(is_known, y.shape)):
        return None
    if op.is_elementwise:
        return range(len(node.inputs))
    if isinstance(op, HashUniform):
        return None if exceeds(rows.total, 1 << 24) else range(0)  # float32 must hold a row's number
    if isinstance(op, LinearCrossEntropy):
        return range(2)
    if isinstance(op, Rotate):
        return range(3) if rank <= 2 else None
    if isinstance(op, Reshape | BroadcastTo):
        return range(1) if isinstance(op, BroadcastTo) or rows.rank(x) else None
    if isinstance(op, GatherRows):
        return range(1, 2) if op.axis == 0 and node.inputs[1].ndim >= rank else None
    if isinstance(op, Gemm):
        return range(1) if node.inputs[1].ndim == 2 and not op.transpose_a and rank < y.ndim else None
    if isinstance(op, ReduceSum | ReduceMax):
        axes: Sequence[int] = op.axes(x)
    elif isinstance(op, Standardize):
        axes = op.axes
    elif isinstance(op, SoftmaxBase | Slice | SplitAxis | Concatenate | GatherElements):
        axes = [op.axis % x.ndim]
    elif isinstance(op, Transpose):
        axes = [axis for position, axis in enumerate(op.order(x.ndim)) if axis != position]
    else:
        return None
    operands = len(node.inputs) if isinstance(op, Concatenate | GatherElements) else 1
    return None if any(axis < rank for axis in axes) else range(operands)


def has_rows(x: Symbol, user: Node, rows: RowSet) -> bool:
    """Whether an operand has all the rows itself, and is not broadcast along them."""
    shape, y = broadcast_shape(x, user), user.outputs[0]
    return shape is None or (len(shape) == x.ndim and shape[: rows.rank(y)] == y.shape[: rows.rank(y)])


def broadcast_shape(x: Symbol, user: Node) -> Shape | None:
    """An operand's shape with its leading axes under the result's, if the operator broadcasts."""
    if isinstance(user.op, BroadcastTo) or user.op.is_elementwise:
        return (1,) * (user.outputs[0].ndim - x.ndim) + x.shape
    return x.shape if isinstance(user.op, Rotate) else None
