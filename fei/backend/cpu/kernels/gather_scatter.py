"""Chooses the kernels in `csrc/gather_scatter.c`, which look slices up by id and add them back."""

from math import prod

from fei.backend.cpu.kernel import Extent, Kernel, floats
from fei.backend.cpu.registry import Choice, kernel_for, shape_of
from fei.graph.core import Symbol
from fei.graph.types import INT64, is_static, static_shape
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows


@kernel_for(GatherRows)
def _gather(op: GatherRows, x: Symbol, ids: Symbol) -> Choice | None:
    return _choice("rows_gather", op.axis, shape_of(x), static_shape(op.infer(x, ids).shape), x, ids)


@kernel_for(ScatterRows)
def _scatter(op: ScatterRows, values: Symbol, ids: Symbol, count: Symbol) -> Choice | None:
    shape = op.infer(values, ids, count).shape
    if 0 in shape or not is_static(shape):
        return None
    return _choice("rows_scatter", op.axis, static_shape(shape), static_shape(shape), values, ids)


def _choice(
    function: str, axis: int, table: tuple[int, ...], result: tuple[int, ...], x: Symbol, ids: Symbol
) -> Choice | None:
    settings = tables, rows, width, count = (
        prod(table[:axis]),
        table[axis],
        prod(table[axis + 1 :]),
        prod(shape_of(ids)),
    )
    read = (*floats((tables, rows if function == "rows_gather" else count, width)), Extent(count, INT64))
    return Choice(lambda: Kernel(function, settings, (result,), inputs=read), (x, ids)) if ids.dtype == INT64 else None
