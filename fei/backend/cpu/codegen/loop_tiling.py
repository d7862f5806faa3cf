"""How a loop is cut into tiles and shared among threads. `csrc/fused/loops.c` carries it out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fei.backend.cpu.fusion.expr import Sizes

# The elements in a tile. Along a row, also how many are summed before they join a running total.
_TILE = 8192
_WIDEST = 1024  # as in csrc/fused/loops.c
_SUMMED_ROWS = 64  # likewise down a column
_SHORT_ROW = 128
_WIDEST_VECTOR = 16
_WORK_PER_TASK = 1 << 16  # less does not repay waking another thread


class Tiling(NamedTuple):
    rows: int
    columns: int
    tasks: int
    fold: int  # this many short rows are run as one long one
    shares_results: bool  # whether tasks add to the same totals


def tile(sizes: Sequence[int], reduced: Sequence[bool], strides: Sequence[Sizes], cost: int, threads: int) -> Tiling:
    """The last two axes are the rows and the columns. `cost` is the work for one element."""
    rows, columns = sizes[-2:]
    fold = _fold(rows, columns, strides) if not reduced[-1] else 1
    tile_columns = min(columns, _WIDEST if reduced[-2] and not reduced[-1] else _TILE)
    tile_rows = max(_TILE // (tile_columns * fold), 1) * fold
    wanted = max(1, min(threads, math.prod(sizes) * cost // _WORK_PER_TASK))
    if reduced[-2] and not reduced[-1]:
        others = math.prod(sizes[:-2]) * -(-columns // tile_columns)
        tile_rows = min(max(rows * others // (4 * wanted * fold), 8), _SUMMED_ROWS) * fold
    tasks = min(wanted, math.prod(sizes[:-2]) * -(-rows // tile_rows) * -(-columns // tile_columns))
    shares = tasks > 1 and (any(reduced[:-1]) or (reduced[-1] and tile_columns < columns))
    return Tiling(tile_rows, tile_columns, tasks, fold, shares)


def _fold(rows: int, columns: int, strides: Sequence[Sizes]) -> int:
    """A row of 3 or 20 channels wastes a vector's lanes, and one of 16 spends its time on the loop itself.

    Rows can be joined if every operand either runs on from one row to the next, or is the same in each.
    """
    if any(each[-2:] not in ((columns, 1), (0, 1), (0, 0)) for each in strides):
        return 1
    whole = _WIDEST_VECTOR // math.gcd(columns, _WIDEST_VECTOR)
    fold = whole * -(-_SHORT_ROW // (whole * columns))
    return fold if fold * columns <= _WIDEST and rows >= 4 * fold else 1
