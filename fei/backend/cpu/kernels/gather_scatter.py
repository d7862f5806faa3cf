"""Row gather (embedding lookup) and scatter-add: the dispatch rules for `csrc/gather_scatter.c`."""

from math import prod

from fei.backend.cpu.kernel import Extent, Kernel, Sizes, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import is_known
from fei.graph.types import INT64
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows


@kernel_for(GatherRows)
def _gather(op: GatherRows, x: Symbol, ids: Symbol) -> Selection | None:
    return _select("gather_rows", op.axis, x.shape, op.infer(x, ids).shape, x, ids)


@kernel_for(ScatterRows)
def _scatter(op: ScatterRows, values: Symbol, ids: Symbol, count: Symbol) -> Selection | None:
    shape = op.infer(values, ids, count).shape
    if 0 in shape or not all(map(is_known, shape)):
        return None
    return _select("scatter_rows", op.axis, shape, shape, values, ids)


def _select(function: str, axis: int, table: Sizes, result: Sizes, x: Symbol, ids: Symbol) -> Selection | None:
    if ids.dtype != INT64:
        return None
    tables, rows, width, count = prod(table[:axis]), table[axis], prod(table[axis + 1 :]), prod(ids.shape)
    extents = (*floats((tables, rows if function == "gather_rows" else count, width)), Extent(count, INT64))
    return Selection(lambda: Kernel(function, (tables, rows, width, count), (result,), inputs=extents), (x, ids))
