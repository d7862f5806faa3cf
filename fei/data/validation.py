"""Argument checks shared by the datasets."""

from collections.abc import Iterable, Sized

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int

FLOAT32_MAX = float(np.finfo(np.float32).max)


def check_bool(name: str, value: object) -> bool:
    """Return the value as a bool, or raise `BadArgument`."""
    if not isinstance(value, bool | np.bool_):
        raise BadArgument(f"{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def check_part(part: object) -> tuple[int, int]:
    """Return a valid `(rank, count)` pair, or raise `BadArgument`."""
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise BadArgument(f"part must be a pair (rank, count), not {part!r:.80}.")
    rank, count = check_int(part[0], "part's rank", minimum=0), check_int(part[1], "part's count", minimum=1)
    if rank >= count:
        raise BadArgument(f"part's rank must be from 0 to {count - 1}, not {rank}.")
    return rank, count


def check_image_size(size: object, name: str = "size") -> tuple[int, int]:
    """Return `(height, width)` from one number or a pair."""
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2:
        raise BadArgument(f"{name} must be one number or (height, width), not {size!r:.80}.")
    return check_int(sides[0], name, minimum=1), check_int(sides[1], name, minimum=1)


def check_indices(indices: ArrayLike, rows: int) -> NDArray[np.intp]:
    """Return the indices as an array, after checking that each is in `range(rows)`."""
    chosen = np.asarray(indices)
    if chosen.size and (chosen.ndim != 1 or chosen.dtype.kind not in "iu"):
        raise BadArgument(f"select takes a list of row numbers, not {chosen.dtype} of shape {chosen.shape}.")
    outside = chosen[(chosen < 0) | (chosen >= rows)]
    if outside.size:
        raise BadArgument(f"there is no row {outside[0]}: rows are numbered from 0 to {rows - 1}.")
    return chosen.astype(np.intp)


def check_same_length(what: str, columns: Iterable[tuple[str, Sized]]) -> None:
    """Raise `DataError` unless all the named columns have the same number of rows."""
    lengths = [(name, len(column)) for name, column in columns]
    if len({length for _, length in lengths}) > 1:
        counts = ", ".join(f"{name!r} has {length}" for name, length in lengths)
        raise DataError(f"the {what} must have the same number of rows, but {counts}.")
