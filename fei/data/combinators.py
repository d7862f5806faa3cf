"""Datasets made from several others, and reading ahead for any iterable."""

import builtins
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar, overload

import numpy as np

from fei.data.batch import Batch, Indices, Visit
from fei.data.dataset import Dataset, View
from fei.data.prefetch import ReadAhead
from fei.data.validation import whole_number
from fei.errors import BadArgument, DataError

T = TypeVar("T")


def zip(*datasets: Dataset) -> Dataset:
    """Row `i` of each dataset, side by side: dicts are merged and tuples joined. The first one's settings apply."""
    return Zipped(_checked("zip", datasets))


def concatenate(*datasets: Dataset | Sequence[Dataset]) -> Dataset:
    """The rows of each dataset in turn. The first one's settings apply."""
    return Concatenated(_checked("concatenate", datasets))


@overload
def prefetch(batches: Dataset, ahead: int = 2) -> Dataset: ...
@overload
def prefetch(batches: Iterable[T], ahead: int = 2) -> Iterable[T]: ...
def prefetch(batches: Iterable[Any], ahead: int = 2) -> Iterable[Any]:
    """The same batches, read ahead in a background thread. An error arrives in the place of its batch."""
    ahead = whole_number("ahead", ahead, least=1)
    if isinstance(batches, Dataset):
        return batches.prefetch(ahead)
    if not isinstance(batches, Iterable) or isinstance(batches, dict | str | np.ndarray):
        raise BadArgument(f"prefetch takes an iterable of batches, not {type(batches).__name__}.")
    return ReadAhead(batches, ahead) if isinstance(batches, Iterator) else Prefetched(batches, ahead)


class Prefetched(Generic[T]):
    """An iterable that reads each pass ahead. It has `batches` and `preprocessing` if its source does."""

    def __init__(self, source: Iterable[T], ahead: int) -> None:
        self._source, self._ahead = source, ahead

    def __iter__(self) -> Iterator[T]:
        return ReadAhead(self._source, self._ahead)

    def __getattr__(self, name: str) -> Any:
        if name not in ("batches", "preprocessing"):
            raise AttributeError(name)
        member = getattr(self._source, name)
        if name == "preprocessing":
            return member
        return lambda *arguments, **keywords: ReadAhead(member(*arguments, **keywords), self._ahead)


class Zipped(View):
    """Several datasets with the same number of rows, side by side."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        if len({part.rows for part in parts}) > 1:
            counts = ", ".join(str(part.rows) for part in parts)
            raise DataError(f"zip needs datasets with the same number of rows, but they have {counts}.")
        super().__init__(parts[0])
        self._parts = parts
        self.preprocessing = next((part.preprocessing for part in parts if part.preprocessing), None)
        if widths := [part.widths for part in parts if part.widths is not None]:
            self.widths = np.max(widths, axis=0)

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        pieces = [part.serve(indices, visit) for part in self._parts]
        if all(isinstance(piece, tuple) for piece in pieces):
            return tuple(array for piece in pieces if isinstance(piece, tuple) for array in piece)
        merged: dict[str, Any] = {}
        for piece in pieces:
            if isinstance(piece, tuple):
                raise DataError("zip needs datasets that all give dicts or all give tuples. Convert one with map.")
            if shared := sorted(merged.keys() & piece.keys()):
                raise DataError(f"two zipped datasets give {shared[0]!r}. Rename one of them with map.")
            merged |= piece
        return merged


class Concatenated(View):
    """Several datasets with the same arrays, end to end."""

    def __init__(self, parts: Sequence[Dataset]) -> None:
        # Otherwise one id would stand for different classes in different rows.
        steps = [_meaning(part.preprocessing) for part in parts if part.preprocessing]
        for other in steps[1:]:
            if different := sorted(key for key in other.keys() & steps[0].keys() if other[key] != steps[0][key]):
                raise DataError(
                    f"the datasets to concatenate differ in their {' and '.join(different)}. "
                    "Load the later ones with like=first, and transform after concatenating."
                )
        widths = [part.widths for part in parts if part.widths is not None]
        if 0 < len(widths) < len(parts):
            raise DataError("concatenate cannot join datasets in buckets with others. Put all of them in buckets.")
        super().__init__(parts[0])
        self._parts = parts
        self._starts = np.cumsum([0, *(part.rows for part in parts)])
        self.widths = np.concatenate(widths) if widths else None
        names = [name for part in parts for name in part.row_names or ()]
        self.row_names = names if len(names) == self._starts[-1] else None
        self._set_rows(int(self._starts[-1]))
        # One row of each shows a mismatch now, and not in whichever batch first mixes them.
        self._check(Visit(width=None if self.widths is None else int(self.widths.max())))

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        pieces: list[Any] = [
            self._parts[owner].serve(indices[owners == owner] - self._starts[owner], visit)
            for owner in np.unique(owners)
        ]
        # The pieces hold the rows sorted by owner. Put them back in the order asked for.
        places = np.argsort(np.argsort(owners, kind="stable"))
        if isinstance(pieces[0], tuple):
            return tuple(np.concatenate(arrays)[places] for arrays in builtins.zip(*pieces, strict=True))
        return {name: np.concatenate([piece[name] for piece in pieces])[places] for name in pieces[0]}

    def _check(self, visit: Visit) -> None:
        first, *others = (_row_shapes(part.serve(np.arange(1), visit)) for part in self._parts)
        for other in others:
            if other != first:
                raise DataError(f"concatenate needs rows of the same names and shapes, not {first} and {other}.")


def _meaning(steps: dict[str, Any]) -> dict[str, Any]:
    return {"transforms": [], **steps, "source": None, "arrays": None, "brightest": None}


def _row_shapes(batch: Batch) -> object:
    if isinstance(batch, tuple):
        return [array.shape[1:] for array in batch]
    return {name: array.shape[1:] for name, array in batch.items()}


def _checked(what: str, given: Sequence[Any]) -> list[Dataset]:
    datasets = list(given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given)
    if not datasets or not all(isinstance(dataset, Dataset) for dataset in datasets):
        raise BadArgument(f"{what} takes one or more datasets of fei.data, not {datasets!r:.80}.")
    return datasets
