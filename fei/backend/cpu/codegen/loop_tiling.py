"""Chooses a fused loop's tile sizes and thread count. `csrc/fused/loops.c` executes the result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fei.backend.cpu.kernel import Sizes

# Elements per tile. Along a row, this is also the block size of the summation.
_TILE = 8192
_MAX_COLUMNS = 1024  # as in csrc/fused/loops.c
_SUMMED_ROWS = 64  # the block size of a summation down a column
_SHORT_ROW = 128
_WIDEST_VECTOR = 16
_WORK_PER_TASK = 1 << 16  # the minimum that justifies waking another thread


class LoopTiling(NamedTuple):
    """The tile sizes of a fused loop, and how its tiles are divided among tasks."""

    rows: int
    columns: int
    tasks: int
    fold: int  # this many short rows are run as one long one
    shares_results: bool  # whether tasks add to the same totals


def tile_loop(
    sizes: Sequence[int], reduced: Sequence[bool], strides: Sequence[Sizes], cost: int, threads: int
) -> LoopTiling:
    """Tiles a loop whose last two axes are the rows and the columns. `cost` is the work per element."""
    rows, columns = sizes[-2:]
    fold = _fold(rows, columns, strides) if not reduced[-1] else 1
    tile_columns = min(columns, _MAX_COLUMNS if reduced[-2] and not reduced[-1] else _TILE)
    tile_rows = max(_TILE // (tile_columns * fold), 1) * fold
    max_tasks = max(1, min(threads, math.prod(sizes) * cost // _WORK_PER_TASK))
    if reduced[-2] and not reduced[-1]:
        others = math.prod(sizes[:-2]) * -(-columns // tile_columns)
        tile_rows = min(max(rows * others // (4 * max_tasks * fold), 8), _SUMMED_ROWS) * fold
    tasks = min(max_tasks, math.prod(sizes[:-2]) * -(-rows // tile_rows) * -(-columns // tile_columns))
    shares = tasks > 1 and (any(reduced[:-1]) or (reduced[-1] and tile_columns < columns))
    return LoopTiling(tile_rows, tile_columns, tasks, fold, shares)


def _fold(rows: int, columns: int, strides: Sequence[Sizes]) -> int:
    """The number of short rows to run as one long row.

    A row of 3 or 20 channels wastes SIMD lanes, and one of 16 is mostly loop overhead. Rows can be joined if every
    operand is either contiguous across rows or the same in each.
    """
    if any(steps[-2:] not in ((columns, 1), (0, 1), (0, 0)) for steps in strides):
        return 1
    multiple = _WIDEST_VECTOR // math.gcd(columns, _WIDEST_VECTOR)
    fold = multiple * -(-_SHORT_ROW // (multiple * columns))
    return fold if fold * columns <= _MAX_COLUMNS and rows >= 4 * fold else 1
