"""The operators behind sparse updates: a lookup that keeps its ids, and the merging of repeated ids."""

import numpy as np

from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, INT64, TensorType
from fei.ops.base.reshape import Rearrangement
from fei.ops.base.size import length
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows


class SparseLookup(Rearrangement):
    """The rows of a table at a vector of ids.

    The ids decide which rows are updated. So it stays whole until it is lowered, and no rewrite of gathers drops some.
    """

    def infer(self, table: Symbol, ids: Symbol) -> TensorType:
        return TensorType((*ids.shape, table.shape[1]), table.dtype)

    def expand(self, table: Symbol, ids: Symbol) -> Symbol:
        return GatherRows(0)(table, ids)

    def gradient(self, cotangent: Symbol, y: Symbol, table: Symbol, ids: Symbol) -> Symbol:
        return ScatterRows(0)(cotangent, ids, length(table, 0))


class MergeRows(Op):
    """Sums the rows that share an id into one of them, and makes the others 0. Also gives which rows hold the sums."""

    output_count = 2

    def infer(self, rows: Symbol, ids: Symbol) -> tuple[TensorType, TensorType]:
        return TensorType(rows.shape, rows.dtype), TensorType(ids.shape, BOOL)

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True  # until it is lowered, since it has a kernel

    def expand(self, rows: Symbol, ids: Symbol) -> tuple[Symbol, Symbol]:
        count, places = length(ids, 0), Representatives()(ids)
        return ScatterRows(0)(rows, places, count), places == Iota()(count)


class Representatives(Op):
    """For each id in a vector, the position of one of its occurrences, which is the same for all of them."""

    def infer(self, ids: Symbol) -> TensorType:
        return TensorType(ids.shape, INT64)

    def emit(self, onnx: Emitter, ids: Symbol) -> str:
        # By sorting, since Unique has no CUDA kernel, and its size depends on the values.
        ordered, order = onnx.node_with_outputs(2, "TopK", ids, onnx.lengths(ids), largest=0)
        previous = onnx.node("Concat", [np.iinfo(INT64).min], onnx.node("Slice", ordered, [0], [-1]), axis=0)
        starts = onnx.node("Cast", onnx.node("Not", onnx.node("Equal", ordered, previous)), to=INT64)
        runs = onnx.node("CumSum", starts, np.array(0))  # numbered from 1, so that all but the starts can go to place 0
        firsts = onnx.node(
            "ScatterElements", onnx.node("Concat", [0], order, axis=0), onnx.node("Mul", runs, starts), order
        )
        return onnx.node("ScatterElements", order, order, onnx.node("Gather", firsts, runs))
