"""A dataset over NumPy arrays."""

import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.data.dataset import Batch, Dataset, Indices
from fei.data.validation import check_same_length
from fei.errors import DataError
from fei.keywords import suggests_keywords


@suggests_keywords
class ArrayDataset(Dataset):
    """A dataset that slices arrays along axis 0.

    The arrays are not copied, so they may be memory-mapped. Each batch is a copy.

    Args:
        arrays: Arrays of shape (rows, ...). A dict gives dict batches, and a tuple gives tuples.
        batch_size, shuffle, seed, drop_last: As for `Dataset`.

    Example:
        >>> dataset = fei.data.ArrayDataset({"data": np.zeros((5, 3)), "label": np.arange(5)}, batch_size=2)
        >>> [batch["label"].tolist() for batch in dataset]
        [[0, 1], [2, 3], [4]]
    """

    def __init__(
        self,
        arrays: Mapping[str, ArrayLike] | tuple[ArrayLike, ...],
        batch_size: int = 32,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if isinstance(arrays, Mapping):
            named = dict(arrays)
        elif isinstance(arrays, tuple):
            named = {f"arrays[{position}]": values for position, values in enumerate(arrays)}
        else:
            raise DataError(
                "ArrayDataset takes a dict such as {'data': x, 'label': y} or a tuple such as (x, y), "
                f"not {type(arrays).__name__}."
            )
        self._columns = {name: _column(name, values) for name, values in named.items()}
        self._gives_tuples = isinstance(arrays, tuple)
        if not named:
            raise DataError("ArrayDataset needs at least one array.")
        check_same_length("arrays", self._columns.items())
        super().__init__(len(next(iter(self._columns.values()))), batch_size, shuffle, seed, drop_last)

    def read(self, indices: Indices) -> Batch:
        batch = {name: column[indices] for name, column in self._columns.items()}
        return tuple(batch.values()) if self._gives_tuples else batch

    def _fingerprint(self, random: bool) -> Hashable:
        """Checksums, because the arrays are the caller's, who may change them between epochs."""
        blocks = (x[start : start + 256] for x in self._columns.values() for start in range(0, self.rows, 256))
        return tuple(zlib.crc32(block.tobytes()) for block in blocks)


def _column(name: str, values: ArrayLike) -> NDArray[Any]:
    try:
        column = np.asarray(values)
    except ValueError:
        raise DataError(f"the rows of {name!r} differ in shape. Pad them to one shape.") from None
    if column.ndim == 0:
        raise DataError(f"{name!r} must be an array with one entry per row, not {values!r:.80}.")
    if column.dtype == object:
        raise DataError(f"{name!r} holds Python objects, such as None or rows of different lengths, not numbers.")
    return column
