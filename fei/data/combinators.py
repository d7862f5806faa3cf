"""`zip`, `concatenate` and `prefetch`: datasets and iterables built from others."""

import builtins
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from fei.data.batch import Batch, Indices, Visit
from fei.data.dataset import Dataset, DatasetView, fingerprint
from fei.data.prefetch import PrefetchIterator
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords

T = TypeVar("T")


def zip(*datasets: Dataset) -> Dataset:
    """Join datasets side by side: row `i` has the arrays of row `i` of each.

    Args:
        *datasets: Datasets with the same number of rows. Dict batches are merged, and tuples are joined.
            The first dataset's batch settings apply.

    Example:
        >>> x, y = fei.data.ArrayDataset({"x": [1, 2]}), fei.data.ArrayDataset({"y": [3, 4]})
        >>> next(fei.data.zip(x, y).batches())
        {'x': array([1, 2]), 'y': array([3, 4])}
    """
    return ZipDataset(_check_datasets("zip", datasets))


def concatenate(*datasets: Dataset | Sequence[Dataset]) -> Dataset:
    """Join datasets end to end.

    Args:
        *datasets: Datasets, or one list of them, with the same array names, row shapes and preprocessing.
            The first dataset's batch settings apply.

    Example:
        >>> first, second = fei.data.ArrayDataset({"x": [1, 2]}), fei.data.ArrayDataset({"x": [3]})
        >>> next(fei.data.concatenate(first, second).batches())
        {'x': array([1, 2, 3])}
    """
    return ConcatDataset(_check_datasets("concatenate", datasets))


@overload
def prefetch(batches: Dataset, ahead: int = 2) -> Dataset: ...
@overload
def prefetch(batches: Iterable[T], ahead: int = 2) -> Iterable[T]: ...
@suggests_keywords
def prefetch(batches: Iterable[Any], ahead: int = 2) -> Iterable[Any]:
    """Read batches ahead in a background thread. An error is raised at the batch that caused it.

    Args:
        batches: A dataset or any iterable of batches.
        ahead: The number of batches to buffer.

    Example:
        >>> [batch["x"] for batch in fei.data.prefetch({"x": step} for step in range(3))]
        [0, 1, 2]
    """
    ahead = check_int(ahead, "ahead", minimum=1)
    if isinstance(batches, Dataset):
        return batches.prefetch(ahead)
    if not isinstance(batches, Iterable) or isinstance(batches, dict | str | np.ndarray):
        raise BadArgument(f"prefetch takes an iterable of batches, not {type(batches).__name__}.")
    return PrefetchIterator(batches, ahead) if isinstance(batches, Iterator) else PrefetchIterable(batches, ahead)


class PrefetchIterable(Generic[T]):
    """An iterable that prefetches each pass. It forwards its source's `batches` and `preprocessing`."""

    def __init__(self, source: Iterable[T], ahead: int) -> None:
        self._source, self._ahead = source, ahead

    def __iter__(self) -> Iterator[T]:
        return PrefetchIterator(self._source, self._ahead)

    def __getattr__(self, name: str) -> Any:
        if name not in ("batches", "preprocessing"):
            raise AttributeError(name)
        member = getattr(self._source, name)
        if name == "preprocessing":
            return member
        return lambda *arguments, **keywords: PrefetchIterator(member(*arguments, **keywords), self._ahead)


class ZipDataset(DatasetView):
    """Several datasets with the same number of rows, side by side."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        if len({part.rows for part in parts}) > 1:
            counts = ", ".join(str(part.rows) for part in parts)
            raise DataError(f"zip needs datasets with the same number of rows, but they have {counts}.")
        super().__init__(parts[0])
        self._parts, self._normalizes_last = parts, False
        self.preprocessing = next((part.preprocessing for part in parts if part.preprocessing), None)
        if widths := [part.widths for part in parts if part.widths is not None]:
            self.widths = np.max(widths, axis=0)
            self._bucketed = all(part._bucketed for part in parts)

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        batches = [part.serve(indices, visit) for part in self._parts]
        if all(isinstance(batch, tuple) for batch in batches):
            return tuple(array for batch in batches if isinstance(batch, tuple) for array in batch)
        merged: dict[str, Any] = {}
        for batch in batches:
            if isinstance(batch, tuple):
                raise DataError("zip needs datasets that all give dicts or all give tuples. Convert one with map.")
            if shared := sorted(merged.keys() & batch.keys()):
                raise DataError(f"two zipped datasets give {shared[0]!r}. Rename one of them with map.")
            merged |= batch
        return merged

    def _fingerprint(self, random: bool) -> Hashable:
        return fingerprint(self._parts, random)


class ConcatDataset(DatasetView):
    """Several datasets with the same arrays, end to end."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        # With different preprocessing, one id could mean different classes in different rows.
        settings = [_comparable(part.preprocessing) for part in parts if part.preprocessing]
        for other in settings[1:]:
            if different := sorted(key for key in other.keys() & settings[0].keys() if other[key] != settings[0][key]):
                raise DataError(
                    f"the datasets to concatenate differ in their {' and '.join(different)}. "
                    "Load the later ones with like=first, and transform after concatenating."
                )
        widths = [part.widths for part in parts if part.widths is not None]
        if 0 < len(widths) < len(parts):
            raise DataError("concatenate cannot join datasets in buckets with others. Put all of them in buckets.")
        super().__init__(parts[0])
        self._parts, self._normalizes_last = parts, all(part._normalizes_last for part in parts)
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.widths = np.concatenate(widths) if widths else None
        names = [name for part in parts for name in part.row_names or ()]
        self.row_names = names if len(names) == self._starts[-1] else None
        self._set_rows(int(self._starts[-1]))
        # Read one row of each part, so that a mismatch fails now and not at the first mixed batch.
        visit = Visit(width=None if self.widths is None else int(self.widths.max()))
        first, *others = (_row_shapes(part.serve(np.arange(1), visit)) for part in parts)
        for shapes in others:
            if shapes != first:
                raise DataError(f"concatenate needs rows of the same names and shapes, not {first} and {shapes}.")

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        batches: list[Any] = [
            self._parts[owner].serve(indices[owners == owner] - self._starts[owner], visit)
            for owner in np.unique(owners)
        ]
        # The rows were read grouped by dataset. Restore the requested order.
        inverse = np.argsort(np.argsort(owners, kind="stable"))
        if isinstance(batches[0], tuple):
            return tuple(np.concatenate(arrays)[inverse] for arrays in builtins.zip(*batches, strict=True))
        return {name: np.concatenate([batch[name] for batch in batches])[inverse] for name in batches[0]}

    def _fingerprint(self, random: bool) -> Hashable:
        return fingerprint(self._parts, random)


def _comparable(preprocessing: dict[str, Any]) -> dict[str, Any]:
    """Return the preprocessing with the keys that may differ between concatenated datasets masked."""
    return {"transforms": [], "mean": None, **preprocessing, "source": None, "arrays": None, "brightest": None}


def _row_shapes(batch: Batch) -> object:
    if isinstance(batch, tuple):
        return [array.shape[1:] for array in batch]
    return {name: array.shape[1:] for name, array in batch.items()}


def _check_datasets(what: str, given: Sequence[Any]) -> list[Dataset]:
    datasets = list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise BadArgument(f"{what} takes one or more datasets of fei.data, not {datasets!r:.80}.")
    return datasets
