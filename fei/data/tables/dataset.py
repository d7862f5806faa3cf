"""`TableDataset`, which `csv` and `data_frame` return."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.data.dataset import Batch, Dataset, Indices, Preprocessing
from fei.data.tables.fit import with_statistics
from fei.data.tables.table import Table
from fei.data.tables.transform import FeatureEncoder
from fei.data.validation import check_indices


class TableDataset(Dataset):
    """A table's rows as batches of "data" and, if there are labels, "label".

    `preprocessing` holds the fitted preprocessing. `table.header` and `table.rows` hold the text of the same rows.
    """

    preprocessing: Preprocessing

    def __init__(
        self,
        table: Table,
        values: NDArray[np.float64],
        labels: NDArray[Any] | None,
        fitted: Preprocessing,
        *,
        refits: bool,
    ) -> None:
        super().__init__(len(values))
        self.table = table
        self._values = np.ascontiguousarray(values)
        self._labels = labels
        self._refits = refits
        self._set_preprocessing(fitted)

    def read(self, indices: Indices) -> Batch:
        data = self._encoder(self._values[indices])
        return {"data": data} if self._labels is None else {"data": data, "label": self._labels[indices]}

    def select(self, indices: ArrayLike) -> "TableDataset":
        """Return the rows with these indices, with the same settings and preprocessing."""
        rows = check_indices(indices, self.rows)
        labels = None if self._labels is None else self._labels[rows]
        part = TableDataset(self.table.take(rows), self._values[rows], labels, self.preprocessing, refits=self._refits)
        part.training, part.ahead = self.training, self.ahead
        return part.rebatch(self.batch_size, shuffle=self.shuffle, seed=self.seed, drop_last=self.drop_last)

    def split(self, share: float, seed: int = 0) -> tuple["TableDataset", "TableDataset"]:
        """Return `(rest, held_out)`, both standardized by the rest's statistics, or by those of `like=`."""
        rest, held_out = super().split(share, seed)
        assert isinstance(rest, TableDataset) and isinstance(held_out, TableDataset)
        if self._refits:
            fitted = with_statistics(self.preprocessing, rest._values)
            rest._set_preprocessing(fitted)
            held_out._set_preprocessing(fitted)
        return rest, held_out

    def _set_preprocessing(self, fitted: Preprocessing) -> None:
        self.preprocessing = fitted
        self._encoder = FeatureEncoder(fitted)
        for row, feature in self._encoder.overflows(self._values)[:1]:
            position = self.table.matches(fitted["columns"][feature]["name"])[0]
            problem = "the value is too large for float32 once standardized. Correct it, or pass standardize=False."
            raise self.table.error(row, position, problem)
