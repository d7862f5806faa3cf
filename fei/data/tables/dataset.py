"""`TableDataset`, which `csv` and `data_frame` return."""

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.data.dataset import Batch, Dataset, Indices, Preprocessing
from fei.data.tables.encoder import FeatureEncoder
from fei.data.tables.statistics import out_of_fold, with_statistics
from fei.data.tables.table import Table
from fei.data.validation import check_indices

_MAX_CACHED = 2**24  # a table with more features than this in all is encoded batch by batch


class TableDataset(Dataset):
    """A table's rows as batches of "data" and, if there are labels, "label".

    `preprocessing` holds the fitted preprocessing. `table.header` and `table.rows` hold the text of the same rows.
    """

    preprocessing: Preprocessing
    _cached: NDArray[np.float32] | None
    _out_of_fold: dict[int, NDArray[np.float32]]  # for training rows, what replaces the categories' saved means

    def __init__(
        self,
        table: Table,
        values: NDArray[np.float64],
        labels: NDArray[Any] | None,
        fitted: Preprocessing,
        *,
        refits: bool,
        is_fitted: bool = True,
    ) -> None:
        super().__init__(len(values))
        self.table = table
        self._values = np.ascontiguousarray(values)
        self._labels = labels
        self._refits = refits
        self.preprocessing = fitted
        if is_fitted:
            self._set_preprocessing(fitted)
        else:
            self._refit()

    def read(self, indices: Indices) -> Batch:
        if self._cached is None and self.rows * len(self._encoder.features) <= _MAX_CACHED:
            parts = np.array_split(np.arange(self.rows), self.rows // 1024 + 1)
            self._cached = np.concatenate([self._encode(rows) for rows in parts])
        data = self._encode(indices) if self._cached is None else self._cached[indices].copy()
        return {"data": data} if self._labels is None else {"data": data, "label": self._labels[indices]}

    def select(self, indices: ArrayLike) -> "TableDataset":
        """Return the rows with these indices, with the same settings and preprocessing."""
        rows = check_indices(indices, self.rows)
        labels = None if self._labels is None else self._labels[rows]
        part = TableDataset(self.table.take(rows), self._values[rows], labels, self.preprocessing, refits=self._refits)
        part._out_of_fold = {column: features[rows] for column, features in self._out_of_fold.items()}
        part.training, part.ahead = self.training, self.ahead
        return part.rebatch(self.batch_size, shuffle=self.shuffle, seed=self.seed, drop_last=self.drop_last)

    def split(self, share: float, seed: int = 0, *, stratify: bool = False) -> tuple["TableDataset", "TableDataset"]:
        """Return `(rest, held_out)`, both scaled by the rest's statistics, or by those of `like=`."""
        rest, held_out = super().split(share, seed, stratify=stratify)
        assert isinstance(rest, TableDataset) and isinstance(held_out, TableDataset)
        if self._refits:
            rest._refit()
            held_out._set_preprocessing(rest.preprocessing)
        return rest, held_out

    def permuted(self, column_index: int, seed: int) -> "TableDataset":
        """Return the dataset with one of the preprocessing's "columns" shuffled. `table` stays as it is."""
        order = np.random.default_rng(seed).permutation(self.rows)
        other = copy.copy(self)
        other._values, other._cached = self._values.copy(), None
        other._values[:, column_index] = self._values[order, column_index]
        if column_index in self._out_of_fold:
            other._out_of_fold = self._out_of_fold | {column_index: self._out_of_fold[column_index][order]}
        return other

    def _encode(self, rows: Indices) -> NDArray[np.float32]:
        looked_up = {column: features[rows] for column, features in self._out_of_fold.items()}
        return np.asarray(self._encoder(self._values[rows], looked_up))

    def _refit(self) -> None:
        """Take the preprocessing's statistics from these rows, which become its training rows."""
        self._set_preprocessing(with_statistics(self.preprocessing, self._values, self._labels))
        self._out_of_fold = out_of_fold(self.preprocessing, self._values, self._labels)
        if self.preprocessing.get("scaling") == "robust":
            self.preprocessing["numbers"] = [item.name for item in self._encoder.features if item.is_continuous]

    def _set_preprocessing(self, fitted: Preprocessing) -> None:
        self.preprocessing = fitted
        self._encoder = FeatureEncoder(fitted)
        self._cached = None
        self._out_of_fold = {}
        for row, feature in self._encoder.overflows(self._values):
            position = self.table.matches(fitted["columns"][feature]["name"])[0]
            problem = "the value is too large for float32 once standardized. Correct it, or pass standardize=False."
            raise self.table.error(row, position, problem)
