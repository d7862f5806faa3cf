"""Rewrites a traced graph so that its per-row operators run on the live rows alone, packed one after another.

A packed tensor keeps its rank: (N, T, C) becomes (rows, 1, C). Every operator then applies with the axes that it has.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Container, Sequence

import numpy as np
from numpy.typing import DTypeLike

from fei.graph.core import Node, Symbol, lift, walk
from fei.graph.host_values import HostValue
from fei.graph.symbolic_dim import Dim, SizeValues, nominal
from fei.graph.tracer import Tracer
from fei.graph.types import FLOAT32, FLOAT64, INT64, Array, Shape, TensorType, element_count
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import BroadcastTo, Reshape
from fei.ops.math.matmul import Gemm
from fei.ops.nn.attention import FusedAttention
from fei.ops.nn.linear_loss import LinearCrossEntropy
from fei.ops.nn.packed_attention import PackedAttention
from fei.ops.nn.random import HashUniform, HashUniformRows
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows
from fei.passes.unpadding.liveness import Liveness, broadcast_shape, row_operands
from fei.passes.unpadding.masks import Compute, RowSet, count_of

_MIN_WORK = 1 << 24  # multiplications in one matmul, to pay for finding the rows at each step
_serials = itertools.count()


def unpad(tracer: Tracer, roots: Sequence[Symbol], feeds: Container[Symbol]) -> dict[Symbol, Symbol]:
    """A cheaper symbol of equal value for each of the `roots`, and for whatever else is still computed in full.

    `feeds` are the inputs whose values may decide which rows are read. No gradient may be taken for those.
    """
    nodes = walk(roots)
    live = Liveness(nodes, roots, feeds)
    if not (packed := _worth_packing(nodes, live)):
        return {}
    packer = _Packer(live, packed)
    with tracer.active():
        for node in nodes:
            tracer.origin, tracer.phase = node.origin, node.phase
            packer.add(node)
    tracer.origin, tracer.phase = None, "forward"
    return {x: new for x, new in packer.full.items() if x in live.read and live.read[x] is None}


def _worth_packing(nodes: Sequence[Node], live: Liveness) -> set[Node]:
    """The large matmuls that can skip rows, what follows them, and what only those read."""
    after: set[Node] = set()
    users: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        if any(live.read.get(y) for y in node.outputs):
            is_gemm = isinstance(node.op, Gemm | LinearCrossEntropy) and node in live.rows
            weight = node.inputs[1 if isinstance(node.op, Gemm) else 2].shape if is_gemm else (0,)
            work = nominal(live.rows[node].total * element_count(weight)) if is_gemm else 0
            if work >= _MIN_WORK or any(x.node in after for x in node.inputs):
                after.add(node)
        for x in node.inputs:
            users[x.node].append(node)
    packed = after & live.rows.keys()
    for node in reversed(nodes if packed else ()):
        if node in live.rows and packed.issuperset(users[node]):
            packed.add(node)
    return packed


class _Packer:
    """Builds the new graph in topological order. The dead rows of a tensor in `full` may hold anything."""

    def __init__(self, live: Liveness, nodes: Container[Node]) -> None:
        self.live, self.nodes = live, nodes
        self.full: dict[Symbol, Symbol] = {}
        self.packed: dict[Symbol, Symbol] = {}
        self.count, self.positions = functools.cache(count_of), functools.cache(self._positions)
        self.sources, self.offsets = functools.cache(self._sources), functools.cache(self._offsets)

    def add(self, node: Node) -> None:
        if node in self.nodes:
            is_attention = isinstance(node.op, FusedAttention)
            results = self._attention(node) if is_attention else self._on_rows(node, self.live.rows[node])
            self.packed.update(zip(node.outputs, results, strict=False))
            return
        inputs = [self.unpacked(x) for x in node.inputs]
        is_same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
        self.full.update(zip(node.outputs, node.outputs if is_same else node.op.apply(*inputs), strict=True))

    def unpacked(self, x: Symbol) -> Symbol:
        """x in its own shape."""
        if x not in self.full:
            rows, values = self.live.rows[x.node], self.packed[x]
            ids = _reshape(self.positions(rows, None), values.shape[: rows.rank(x)])
            exact = {"f": x.dtype, "b": FLOAT32}.get(x.dtype.kind, FLOAT64)  # since only floats can be scattered
            spread = ScatterRows(0)(cast(values, exact), ids, lift(rows.total))
            self.full[x] = cast(_reshape(spread, x.shape), x.dtype)
        return self.full[x]

    def gathered(self, x: Symbol, rows: RowSet | None) -> Symbol:
        """Some rows of x, packed."""
        if rows is None:
            return self.unpacked(x)
        held, rank = self.live.rows[x.node] if x in self.packed else None, rows.rank(x)
        if held == rows:
            return self.packed[x]
        source = self.unpacked(x) if held is None else self.packed[x]
        table = _reshape(source, (element_count(source.shape[:rank]), *x.shape[rank:]))
        return _reshape(GatherRows(0)(table, self.positions(rows, held)), self._shape(x, rows))

    def _on_rows(self, node: Node, rows: RowSet) -> Sequence[Symbol]:
        op, y, operands = node.op, node.outputs[0], row_operands(node, rows) or ()
        inputs = []
        for i, (x, read) in enumerate(zip(node.inputs, self.live.reads[node], strict=True)):
            shape = broadcast_shape(x, node) if read is None and i in operands else None
            inputs.append(self.gathered(x, read) if shape is None else self._broadcast(x, shape, y, rows))
        sizes = map(lift, self._shape(y, rows))
        if isinstance(op, HashUniform):
            numbers = self.sources(rows, y.shape[: rows.rank(y)], y.shape[: rows.rank(y)], FLOAT32)
            return HashUniformRows(op.salt).apply(inputs[0], numbers, *sizes)
        return op.apply(inputs[0], *sizes) if isinstance(op, Reshape | BroadcastTo) else op.apply(*inputs)

    def _attention(self, node: Node) -> Sequence[Symbol]:
        (samples, queries, *_), keys = node.inputs[0].shape, node.inputs[1].shape[1]
        query_rows, key_rows = self.live.reads[node][:2]
        inputs = map(self.gathered, node.inputs, self.live.reads[node])
        starts = self.offsets(query_rows, samples, queries), self.offsets(key_rows, samples, keys)
        return PackedAttention(**vars(node.op)).apply(*inputs, *starts, lift(queries), lift(keys))[:1]

    def _broadcast(self, x: Symbol, shape: Shape, y: Symbol, rows: RowSet) -> Symbol:
        """An operand that is broadcast along some of the row axes of y, such as the positions' embeddings."""
        rank = rows.rank(y) or 0
        if element_count(shape[:rank]) == 1:
            return self.unpacked(x)
        table = _reshape(self.unpacked(x), (element_count(shape[:rank]), *shape[rank:]))
        picked = GatherRows(0)(table, self.sources(rows, shape[:rank], y.shape[:rank], INT64))
        return _reshape(picked, (*self._shape(y, rows)[:rank], *shape[rank:]))

    def _shape(self, x: Symbol, rows: RowSet) -> Shape:
        rank = rows.rank(x) or 0
        return self.count(rows), *[1] * (rank - 1), *x.shape[rank:]

    def _positions(self, rows: RowSet, among: RowSet | None) -> Symbol:
        """The position of each row among a larger set, or among all."""
        if among is None:
            return _vector(rows.indices, self.count(rows))
        return _vector(lambda sizes: np.searchsorted(among.indices(sizes), rows.indices(sizes)), self.count(rows))

    def _sources(self, rows: RowSet, own: Shape, full: Shape, dtype: DTypeLike) -> Symbol:
        """For each row, the number of the element that is broadcast to it, from the shape `own` to `full`."""

        def compute(sizes: SizeValues) -> Array:
            numbers = np.arange(sizes[math.prod(own)], dtype=dtype).reshape([sizes[dim] for dim in own])
            return np.broadcast_to(numbers, [sizes[dim] for dim in full]).ravel()[rows.indices(sizes)]

        return _vector(compute, self.count(rows), dtype)

    def _offsets(self, rows: RowSet | None, samples: Dim, length: Dim) -> Symbol:
        """Where each sample's rows start in a packed tensor, and where the last one's end."""

        def compute(sizes: SizeValues) -> Array:
            starts = np.arange(sizes[samples] + 1) * sizes[length]
            return starts if rows is None else np.searchsorted(rows.indices(sizes), starts)

        return _vector(compute, samples + 1)


def _reshape(x: Symbol, shape: Shape) -> Symbol:
    return Reshape()(x, *map(lift, shape))


def _vector(compute: Compute, length: Dim, dtype: DTypeLike = INT64) -> Symbol:
    op = HostValue(f"vector{next(_serials)}", TensorType((length,), np.dtype(dtype)), compute, np.zeros(0), frozenset())
    return Node(op, (), types=[op.type]).outputs[0]
