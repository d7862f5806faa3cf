"""LibSVM's sparse text: on each line a label, then `index:value` pairs."""

from array import array
from pathlib import Path
from typing import Any

import numpy as np

from fei.data.batch import Batch, Indices
from fei.data.dataset import SOURCES, Dataset
from fei.data.io.text import read_text
from fei.data.sources.common import Like, absolute_path, class_ids, preprocessing_of
from fei.data.validation import FLOAT32_MAX
from fei.errors import DataError, warn
from fei.graph.validation import check_int

# Batches are dense, so one damaged index could otherwise ask for gigabytes.
_MAX_INFERRED_FEATURES = 1 << 21


@SOURCES.register("libsvm")
def libsvm(
    path: str | Path,
    *,
    features: int | None = None,
    zero_based: bool | None = None,
    classes: bool | None = None,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset from a LibSVM file. The sparse rows are made dense one batch at a time.

    Args:
        path: The file.
        features: The number of features. By default it follows from the largest index.
        zero_based: Whether indices count from 0. By default, only if the file uses index 0.
        classes: Whether to map the sorted distinct labels to class ids. By default, only for labels -1 and +1.
        like: A dataset or its `preprocessing`, whose features, index base and classes are used.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, features), and "label" (N,): int64 class ids, or else float32.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("train.svm").write_text("+1 1:2 3:1.5\\n-1 2:4\\n")
        >>> batch = next(fei.data.libsvm("train.svm").batches())
        >>> batch["data"].tolist(), batch["label"].tolist()
        ([[2.0, 0.0, 1.5], [0.0, 4.0, 0.0]], [1, 0])
    """
    rows = LibsvmDataset(absolute_path(path), preprocessing_of(like), features, zero_based)
    rows.use_labels(classes, preprocessing_of(like))
    return rows.rebatch(batch_size, shuffle=shuffle, seed=seed)


class LibsvmDataset(Dataset):
    """A LibSVM file in compressed sparse row (CSR) form. Batches have labels only after `use_labels`."""

    preprocessing: dict[str, Any]
    _columns: Indices

    def __init__(
        self, path: Path, like: dict[str, Any], features: int | None = None, zero_based: bool | None = None
    ) -> None:
        self._path = path
        self._parse()
        super().__init__(len(self._starts) - 1)
        uses_zero = bool((self._columns == 0).any())
        zero_based = like.get("zero_based", uses_zero) if zero_based is None else zero_based
        if uses_zero and not zero_based:
            raise DataError(f"{path} uses index 0, but indices count from 1 here. Train with zero_based=True.")
        self._columns = self._columns - (0 if zero_based else 1)
        needed = int(self._columns.max(initial=0)) + 1
        if features is not None:
            if needed > check_int(features, "features", minimum=1):
                raise DataError(f"{path} has {needed} features, but features is {features}.")
        elif "features" in like:
            features = like["features"]
            if needed > features:
                warn(f"{path} has features beyond the {features} trained on. They are ignored.")
        elif needed > _MAX_INFERRED_FEATURES:
            raise DataError(f"{path} seems to have {needed:,} features. If that is right, give it as `features`.")
        self.preprocessing = {"source": "libsvm", "features": int(features or needed), "zero_based": bool(zero_based)}
        self._labels: Any = None

    def use_labels(self, classes: bool | None, like: dict[str, Any]) -> None:
        """Add "label" to the batches, as class ids or as the file's numbers."""
        if None in self._raw_labels:
            raise DataError(f"row {self._raw_labels.index(None) + 1} of {self._path} has no label.")
        if classes is None:
            classes = "classes" in like if like else set(self._raw_labels) == {-1, 1}
        if classes:
            self._labels, self.preprocessing["classes"] = class_ids(self._raw_labels, like, self._path)
        else:
            self._labels = np.array(self._raw_labels, np.float32)

    def read(self, indices: Indices) -> Batch:
        width = self.preprocessing["features"]
        data = np.zeros((len(indices), width), np.float32)
        for position, row in enumerate(indices):
            entries = slice(self._starts[row], self._starts[row + 1])
            known = self._columns[entries] < width
            data[position, self._columns[entries][known]] = self._values[entries][known]
        return {"data": data} if self._labels is None else {"data": data, "label": self._labels[indices]}

    def _parse(self) -> None:
        self._raw_labels: list[float | None] = []
        starts, columns, values = array("q", [0]), array("q"), array("f")
        for number, line in enumerate(read_text(self._path).split("\n"), 1):
            if not (words := line.partition("#")[0].split()):
                continue
            try:
                self._raw_labels.append(None if ":" in words[0] else _number(words.pop(0)))
                pairs = [word.split(":") for word in words if not word.startswith("qid:")]
                row = {int(index): _number(value) for index, value in pairs}
                if len(row) < len(pairs) or min(row, default=0) < 0:
                    raise ValueError
                columns.extend(row)
                values.extend(row.values())
            except (ValueError, OverflowError):
                raise DataError(
                    f"line {number} of {self._path} should be a label, then index:value pairs with distinct indices "
                    f"and finite values, but is {line!r:.80}."
                ) from None
            starts.append(len(columns))
        if not self._raw_labels:
            raise DataError(f"{self._path} has no rows.")
        self._starts, self._columns, self._values = np.array(starts), np.array(columns), np.array(values)


def _number(word: str) -> float:
    value = float(word)
    if not abs(value) <= FLOAT32_MAX:
        raise ValueError
    return int(value) if value.is_integer() else value
