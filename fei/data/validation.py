"""Checks of the settings that datasets share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.errors import BadArgument


def whole_number(name: str, value: object, least: int) -> int:
    """The value as an int, if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise BadArgument(f"{name} must be a whole number of at least {least}, not {value!r:.80}.")
    return int(value)


def flag(name: str, value: object) -> bool:
    """The value as a bool, if it is one."""
    if not isinstance(value, bool | np.bool_):
        raise BadArgument(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def worker_part(part: object) -> tuple[int, int]:
    """The value as `(rank, count)`, if it names one of `count` workers."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise BadArgument(f"part must be a pair (rank, count), not {part!r:.80}.")
    rank, count = whole_number("part's rank", part[0], least=0), whole_number("part's count", part[1], least=1)
    if rank >= count:
        raise BadArgument(f"part's rank must be from 0 to {count - 1}, not {rank}.")
    return rank, count


def height_and_width(size: object) -> tuple[int, int]:
    """An image size given as one number or as a pair."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise BadArgument(f"size must be one number or (height, width), not {size!r:.80}.")
    return whole_number("size", sides[0], least=1), whole_number("size", sides[1], least=1)


def row_numbers(indices: ArrayLike, rows: int) -> NDArray[np.intp]:
    """The value as an array, if it lists some of that many rows."""
    chosen = np.asarray(indices)
    if chosen.size and (chosen.ndim != 1 or chosen.dtype.kind not in "iu"):
        raise BadArgument(f"select takes a list of row numbers, not {chosen.dtype} of shape {chosen.shape}.")
    outside = chosen[(chosen < 0) | (chosen >= rows)]
    if outside.size:
        raise BadArgument(f"there is no row {outside[0]}: rows are numbered from 0 to {rows - 1}.")
    return chosen.astype(np.intp)
