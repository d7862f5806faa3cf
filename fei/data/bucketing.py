"""Length bucketing: batches of padded sequences of similar length."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices, Visit
from fei.data.dataset import Dataset
from fei.data.validation import check_same_length
from fei.errors import BadArgument, DataError, suggest
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords

# On a GPU each padded length needs its own compilation, so the default is small.
_DEFAULT_BUCKETS = 6


@suggests_keywords
def buckets(
    columns: Mapping[str, Sequence[Any]],
    boundaries: Sequence[int] | None = None,
    *,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
    pad: float = 0,
    labels: Sequence[str] | None = None,
    ignore_label: int = -1,
    lengths: bool | str = False,
) -> Dataset:
    """A dataset of variable-length sequences, each padded at its end to the smallest boundary that fits it.

    Args:
        columns: The rows by name. The first column holds sequences of shape (length, ...). The others hold
            sequences too, or one number or fixed-shape array per row.
        boundaries: The padded lengths. By default, up to six are chosen from the lengths' quantiles.
        batch_size, shuffle, seed: As for `Dataset`.
        pad: The padding value of inputs.
        labels: The columns that are padded with `ignore_label`. By default, "label".
        ignore_label: The padding value of labels. Give the loss the same one.
        lengths: Add the first column's unpadded lengths, shape (N,), as "lengths" or under the name given.

    Returns:
        A dataset whose sequence columns have shape (N, boundary, ...).

    Example:
        >>> batch = next(fei.data.buckets({"data": [[4, 2, 7], [5, 1]]}, [3, 8], lengths=True).batches())
        >>> batch["data"].tolist(), batch["lengths"].tolist()
        ([[4, 2, 7], [5, 1, 0]], [3, 2])
    """
    if not isinstance(columns, Mapping) or not columns:
        raise DataError("buckets takes a dict such as {'data': sequences, 'label': labels}.")
    for name in labels or ():
        if name not in columns:
            raise BadArgument(f"labels names {name!r}, which is not a column. {suggest(name, columns)}")
    fills = {name: ignore_label if name in (("label",) if labels is None else labels) else pad for name in columns}
    lengths_name = "lengths" if lengths is True else lengths or None
    if lengths_name in columns:
        raise BadArgument(f"there is a column named {lengths_name!r} already. Give `lengths` another name.")
    return BucketDataset(columns, boundaries, fills, lengths_name).rebatch(batch_size, shuffle=shuffle, seed=seed)


class BucketDataset(Dataset):
    """Sequences that are padded when read. The sampler groups them by `widths`."""

    def __init__(
        self,
        columns: Mapping[str, Sequence[Any]],
        boundaries: Sequence[int] | None,
        fills: Mapping[str, float],
        lengths_name: str | None,
    ) -> None:
        self._columns = {name: _Column(name, rows, fills[name]) for name, rows in columns.items()}
        check_same_length("columns", ((name, column.rows) for name, column in self._columns.items()))
        first = next(iter(self._columns.values()))
        if not first.rows[0].ndim:
            raise DataError(f"the first column, {next(iter(columns))!r}, must hold sequences, not single numbers.")
        super().__init__(len(first.rows))
        self._lengths, self._lengths_name = first.lengths, lengths_name
        self._padded = [
            column
            for column in self._columns.values()
            if column.rows[0].ndim and (np.ptp(column.lengths) or np.array_equal(column.lengths, first.lengths))
        ]
        self.widths = _widths(np.max([column.lengths for column in self._padded], axis=0), boundaries)

    def read(self, indices: Indices) -> Batch:
        return self.serve(indices, Visit())

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        width = visit.width or self.width_of(indices)
        batch = {
            name: column.stack(indices, width if column in self._padded else None)
            for name, column in self._columns.items()
        }
        if self._lengths_name:
            batch[self._lengths_name] = self._lengths[indices]
        return batch


class _Column:
    """One column's rows, with their lengths, common dtype and padding value."""

    def __init__(self, name: str, rows: Sequence[Any], fill: float) -> None:
        try:
            self.rows = [np.asarray(row) for row in rows]
        except (TypeError, ValueError):
            raise DataError(f"{name!r} must be a list of rows that differ only in their length.") from None
        # Empty rows have no meaningful dtype or feature shape.
        filled = [(number, row) for number, row in enumerate(self.rows) if row.size]
        if not filled:
            raise DataError(f"{name!r} holds no values.")
        self.example, self.fill = filled[0][1], fill
        for number, row in filled:
            if row.dtype.kind not in "biuf":
                raise DataError(f"row {number} of {name!r} holds {row.dtype}, not numbers. Turn tokens into ids.")
            if (row.ndim, row.shape[1:]) != (self.example.ndim, self.example.shape[1:]):
                raise DataError(
                    f"row {number} of {name!r} has shape {row.shape}, but an earlier one has {self.example.shape}. "
                    "Rows may differ only in their length."
                )
        self.lengths = np.array([len(row) if row.ndim else 0 for row in self.rows], np.int64)
        self.dtype = np.result_type(*{row.dtype for _, row in filled})
        if fill and self.dtype.kind != "f":  # Widen the type: uint8 cannot hold -1.
            self.dtype = np.dtype(np.int64 if float(fill).is_integer() else np.float64)

    def stack(self, indices: Indices, width: int | None) -> NDArray[Any]:
        if width is None:
            return np.array([self.rows[index] for index in indices], self.dtype)
        batch = np.full((len(indices), width, *self.example.shape[1:]), self.fill, self.dtype)
        for position, index in enumerate(indices):
            if length := self.lengths[index]:
                batch[position, :length] = self.rows[index]
        return batch


def _widths(lengths: NDArray[np.int64], boundaries: Sequence[int] | None) -> Indices:
    """Return each row's padded length."""
    if boundaries is None:
        # Quantiles fill the buckets evenly.
        edges = np.unique(lengths.clip(min=1))
        if len(edges) > _DEFAULT_BUCKETS:
            edges = np.unique(np.quantile(lengths, np.linspace(0, 1, _DEFAULT_BUCKETS + 1)[1:], method="higher"))
    else:
        if np.ndim(boundaries) != 1 or not len(boundaries):
            raise BadArgument(f"boundaries must be a list of lengths, such as [10, 20, 40], not {boundaries!r:.80}.")
        edges = np.unique([check_int(edge, "a boundary", minimum=1) for edge in boundaries])
    if lengths.max() > edges[-1]:
        raise DataError(
            f"row {lengths.argmax()} has length {lengths.max()}, but the last boundary is {edges[-1]}. "
            "Add a larger boundary, or shorten the row."
        )
    return np.asarray(edges[np.searchsorted(edges, lengths)].clip(min=1), np.intp)
