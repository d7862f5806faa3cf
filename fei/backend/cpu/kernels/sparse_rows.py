"""The kernels of a sparse update, in `csrc/sparse_rows.c`."""

from collections.abc import Sequence
from functools import partial

from fei.backend.cpu.kernel import Extent, Kernel, Sizes, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.types import INT64
from fei.ops.tensor.sparse_rows import MergeRows


@kernel_for(MergeRows)
def _merge(op: MergeRows, rows: Symbol, ids: Symbol) -> Selection:
    extents = (*floats(rows.shape), Extent(rows.shape[0], INT64))
    return Selection(partial(Kernel, "merge_rows", rows.shape, (rows.shape, ids.shape), inputs=extents), (rows, ids))


def write_rows(tables: Sequence[Sizes]) -> Kernel:
    """The kernel that overwrites rows in place. `tables` holds each one's rows, width and number of ids."""
    extents = [Extent(1)]
    for rows, width, count in tables:
        extents += [Extent(rows * width), Extent(count, INT64), Extent(count * width)]
    params = (len(tables), *(size for sizes in tables for size in sizes))
    return Kernel("write_rows", params, ((),), inputs=tuple(extents))
