"""`Dataset`, the base class of all datasets, and the views that its methods return."""

import copy
import dataclasses
import itertools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fei.data.batch import Batch, Indices, Visit
from fei.data.prefetch import PrefetchIterator
from fei.data.sampler import BatchSampler
from fei.data.transforms import Transform, apply, describe, normalize
from fei.data.validation import check_bool, check_indices, check_part
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords
from fei.registry import Registry

__all__ = ["SOURCES", "Batch", "Dataset", "DatasetView", "Indices", "Preprocessing"]

Preprocessing = dict[str, Any]  # plain JSON
SOURCES: "Registry[Dataset]" = Registry("data source")


@suggests_keywords
class Dataset(ABC):
    """A map-style dataset: rows (samples) that are read by index and served in batches.

    A subclass passes its number of rows to this constructor and implements `read`. `len(dataset)` counts batches.

    Args:
        rows: The number of rows.
        batch_size: Rows per batch. The last batch may be smaller, and is never padded.
        shuffle: Whether each epoch has its own random order.
        seed: The seed of the order and of random transforms.
        drop_last: Whether to drop an incomplete last batch.

    Example:
        >>> class Squares(fei.data.Dataset):
        ...     def read(self, indices):
        ...         return {"data": indices, "label": indices**2}
        >>> [batch["label"].tolist() for batch in Squares(5, batch_size=3)]
        [[0, 1, 4], [9, 16]]
    """

    #: The fitted preprocessing, as plain JSON. It is saved with the model.
    preprocessing: Preprocessing | None = None
    #: A name for each row, such as an image's file name.
    row_names: list[str] | None = None
    #: For sequences, the length that each row is padded to, at least.
    widths: Indices | None = None
    #: Whether a training batch has rows of one width. If not, each batch is padded to its widest row.
    _bucketed: bool = True
    #: False after `in_order()`, which turns off random transforms and grouping by width.
    training: bool = True
    #: The number of batches to prefetch in a background thread.
    ahead: int = 0
    # Whether the last step is a `NormalizedDataset`, which moves behind any transforms that are added.
    _normalizes_last: bool = False
    #: Set it on a subclass or on the result of `map` to promise that no row ever changes, so that it may be cached.
    deterministic: bool = False

    def __init__(
        self, rows: int, batch_size: int = 32, shuffle: bool = False, seed: int = 0, drop_last: bool = False
    ) -> None:
        if rows == 0:
            raise DataError("the dataset has no rows.")
        self.rows = rows
        self.batch_size = check_int(batch_size, "batch_size", minimum=1)
        self.shuffle = check_bool("shuffle", shuffle)
        self.seed = check_int(seed, "seed", minimum=0)
        self.drop_last = check_bool("drop_last", drop_last)
        self._passes = 0
        if self.drop_last and len(self) == 0:
            detail = ", in several buckets" * (self._sampler.groups is not None)
            raise BadArgument(
                f"drop_last leaves no batch: batch_size is {batch_size}, but there are {rows} rows{detail}."
            )

    @abstractmethod
    def read(self, indices: Indices) -> Batch:
        """Read rows by index.

        Args:
            indices: An integer array of shape (N,).

        Returns:
            A dict or tuple of new arrays of shape (N, ...), in the order of `indices`. The caller may change them.

        Example:
            >>> fei.data.ArrayDataset({"x": [10, 11, 12]}).read(np.array([2, 0]))
            {'x': array([12, 10])}
        """

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        """Read rows for one epoch. The default calls `read`; override it to pad, randomize or wrap a dataset.

        Args:
            indices: An integer array of shape (N,).
            visit: The `seed` and `epoch`, whether `random` transforms are on, and the padded `width`.

        Example:
            >>> class Epochs(fei.data.ArrayDataset):
            ...     def serve(self, indices, visit):
            ...         return self.read(indices) | {"epoch": np.full(len(indices), visit.epoch)}
            >>> next(Epochs({"x": [7, 8]}).batches(epoch=3))
            {'x': array([7, 8]), 'epoch': array([3, 3])}
        """
        return self.read(indices)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Batch]:
        """Iterate over the next epoch, starting from 0, so that a custom loop is reshuffled too."""
        self._passes += 1
        return self.batches(self._passes - 1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.rows} rows, batch_size={self.batch_size}, shuffle={self.shuffle}>"

    @overload
    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]: ...
    @overload
    def batches(self, epoch: int = 0, start: int = 0, part: tuple[int, int] = ...) -> Iterator[Batch | None]: ...
    def batches(self, epoch: int = 0, start: int = 0, part: tuple[int, int] = (0, 1)) -> Iterator[Batch | None]:
        """Iterate over the batches of one epoch.

        Args:
            epoch: The epoch, counted from 0.
            start: The first batch, counted from 0. Earlier batches are never read.
            part: `(rank, count)`: read only this worker's contiguous shard of each batch. An empty shard gives None.

        Example:
            >>> dataset = fei.data.ArrayDataset({"x": range(8)}, batch_size=4)
            >>> list(dataset.batches(start=1, part=(1, 2)))
            [{'x': array([6, 7])}]
        """
        rank, count = check_part(part)

        def read_shard(indices: Indices) -> Batch | None:
            shard = np.array_split(indices, count)[rank]
            visit = Visit(self.seed, int(epoch), self.training, self.width_of(indices))
            return self.serve(shard, visit) if shard.size else None

        batches = (read_shard(indices) for indices in self.batch_indices(epoch, start))
        return PrefetchIterator(batches, self.ahead) if self.ahead else batches

    def batch_indices(self, epoch: int = 0, start: int = 0) -> Iterator[Indices]:
        """Iterate over each batch's row indices, which depend only on the settings and the epoch.

        Args:
            epoch, start: As for `batches`.

        Example:
            >>> list(fei.data.ArrayDataset({"x": range(3)}, batch_size=2).batch_indices())
            [array([0, 1]), array([2])]
        """
        return self._sampler.batches(check_int(epoch, "epoch", minimum=0), check_int(start, "start", minimum=0))

    def width_of(self, indices: Indices) -> int | None:
        """Return the length that a batch of these rows is padded to, or None if they are not sequences.

        Args:
            indices: An integer array of shape (N,).

        Example:
            >>> fei.data.buckets({"data": [[1], [1, 2, 3]]}, [2, 4]).width_of(np.array([0]))
            2
        """
        if self.widths is None:
            return None
        # Evaluation in buckets uses one width, so that outputs concatenate and do not depend on the batch size.
        return int((self.widths[indices] if self.training or not self._bucketed else self.widths).max(initial=0))

    def _fingerprint(self, random: bool) -> Hashable:
        """See `fingerprint`. A built-in source reads the same rows in every epoch."""
        return ()

    @property
    def _sampler(self) -> BatchSampler:
        groups = self.widths if self.training and self._bucketed else None
        return BatchSampler(self.rows, self.batch_size, self.shuffle, self.seed, self.drop_last, groups)

    def rebatch(
        self,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
    ) -> Self:
        """Return a dataset that shares these rows, with other batch settings.

        Args:
            batch_size, shuffle, seed, drop_last: As for `Dataset`. None keeps the current setting.

        Example:
            >>> len(fei.data.ArrayDataset({"x": range(10)}).rebatch(4, drop_last=True))
            2
        """
        other = copy.copy(self)
        Dataset.__init__(
            other,
            self.rows,
            self.batch_size if batch_size is None else batch_size,
            self.shuffle if shuffle is None else shuffle,
            self.seed if seed is None else seed,
            self.drop_last if drop_last is None else drop_last,
        )
        return other

    def in_order(self) -> Self:
        """Return a dataset for evaluation: every row once, in order, with random transforms off.

        Example:
            >>> next(fei.data.ArrayDataset({"x": range(4)}, shuffle=True).in_order().batches())
            {'x': array([0, 1, 2, 3])}
        """
        other = self.rebatch(shuffle=False, drop_last=False)
        other.training = False
        return other

    def shuffled(self, seed: int = 0) -> Self:
        """Return a dataset with a new random order in each epoch.

        Args:
            seed: The seed of the orders.

        Example:
            >>> fei.data.ArrayDataset({"x": range(4)}).shuffled(seed=1)
            <ArrayDataset: 4 rows, batch_size=32, shuffle=True>
        """
        return self.rebatch(shuffle=True, seed=seed)

    def prefetch(self, ahead: int = 2) -> Self:
        """Return a dataset that reads its batches ahead in a background thread.

        Args:
            ahead: The number of batches to buffer.

        Example:
            >>> list(fei.data.ArrayDataset({"x": range(3)}, batch_size=2).prefetch())
            [{'x': array([0, 1])}, {'x': array([2])}]
        """
        other = self.rebatch()
        other.ahead = check_int(ahead, "ahead", minimum=1)
        return other

    def map(self, function: Callable[[Any], Batch]) -> "Dataset":
        """Return a dataset whose batches pass through a function. The function is not saved with the model.

        Args:
            function: Takes a batch and returns a dict or tuple of arrays. It must treat the rows independently,
                and keep all of them in order.

        Example:
            >>> next(fei.data.ArrayDataset({"x": [1, 2]}).map(lambda batch: {"data": 2 * batch["x"]}).batches())
            {'data': array([2, 4])}
        """
        if not callable(function):
            raise BadArgument(f"map takes a function of one batch, not {function!r:.80}.")
        return MappedDataset(self, function)

    def transform(self, *transforms: Transform) -> "Dataset":
        """Return a dataset with transforms applied to "data", or else to the first array of a batch.

        Args:
            *transforms: Registered transforms, applied in order. They are recorded in `preprocessing`. An image
                source's own `mean` and `std` are applied after them.

        Example:
            >>> dataset = fei.data.ArrayDataset({"data": [[1.0], [5.0]]}).transform(fei.data.normalize(3, 2))
            >>> next(dataset.batches())["data"].tolist()
            [[-1.0], [1.0]]
        """
        if not transforms:
            return self
        transformed = TransformedDataset(self, transforms)
        return NormalizedDataset(transformed) if self._normalizes_last else transformed

    def take(self, count: int) -> "Dataset":
        """Return a dataset of the rows in the first batches of epoch 0.

        Args:
            count: The number of batches, not of rows.

        Example:
            >>> fei.data.ArrayDataset({"x": range(100)}, batch_size=8).take(2).rows
            16
        """
        first = itertools.islice(self.batch_indices(), check_int(count, "count", minimum=1))
        return self.select(np.concatenate(list(first)))

    def select(self, indices: ArrayLike) -> "Dataset":
        """Return a subset with the same settings. No row is read or copied.

        Args:
            indices: Row indices, shape (N,).

        Example:
            >>> next(fei.data.ArrayDataset({"x": [10, 11, 12]}).select([2, 0]).batches())
            {'x': array([12, 10])}
        """
        return Subset(self, indices)

    def split(self, share: float, seed: int = 0, *, stratify: bool = False) -> tuple["Dataset", "Dataset"]:
        """Split the rows at random.

        Args:
            share: The fraction to hold out, between 0 and 1.
            seed: The seed of the split.
            stratify: Whether to hold out that share of each class in "label". A class always keeps a row in the rest.

        Returns:
            `(rest, held_out)`. The rest keeps this dataset's settings, and the held-out part is `in_order()`.

        Example:
            >>> train, val = fei.data.ArrayDataset({"x": range(10)}).split(0.2)
            >>> train.rows, val.rows
            (8, 2)
        """
        if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
            raise BadArgument(f"the share to hold out must be a number between 0 and 1, not {share!r}.")
        count = round(float(share) * self.rows)
        if not 0 < count < self.rows:
            raise BadArgument(f"holding out {share} of {self.rows} rows leaves one part with no rows.")
        order = np.random.default_rng(check_int(seed, "seed", minimum=0)).permutation(self.rows)
        if stratify:
            order, count = _stratified(self._class_ids(), order, count)
        return self.select(np.sort(order[count:])), self.in_order().select(np.sort(order[:count]))

    def _class_ids(self) -> NDArray[Any]:
        if (stored := stored_labels(self)) is not None:
            labels = [stored]
        else:
            batches = self.in_order().rebatch(256).batches()
            labels = [np.asarray(batch.get("label") if isinstance(batch, dict) else batch[-1]) for batch in batches]
        if any(x.ndim != 1 or x.dtype.kind not in "iub" for x in labels) or sum(map(len, labels)) != self.rows:
            raise BadArgument('stratify needs one class id for each row, in "label".')
        return np.concatenate(labels)


def _stratified(labels: NDArray[Any], order: NDArray[Any], count: int) -> tuple[NDArray[Any], int]:
    """Reorder rows so that the first `count` have the classes' shares. Returns the order, and a count that fits."""
    position = np.empty(len(labels))  # of each row within its class, from 0 to 1
    for label in np.unique(labels):
        rows = order[labels[order] == label]
        position[rows] = (np.arange(len(rows)) + 0.5) / len(rows)
        position[rows[-1]] = np.inf
    if not (count := min(count, int(np.isfinite(position).sum()))):
        raise BadArgument("each class has only one row, so none can be held out.")
    return order[np.argsort(position[order], kind="stable")], count


def fingerprint(datasets: Sequence[Dataset], random: bool) -> Hashable:
    """A value that stays equal while the datasets serve the same rows, or None if any may differ at each read.

    `random` says whether random transforms are on.
    """
    values = tuple(
        () if dataset.deterministic else dataset._fingerprint(random) if _is_built_in(dataset) else None
        for dataset in datasets
    )
    return None if None in values else values


def _is_built_in(instance: object) -> bool:
    return type(instance).__module__.startswith("fei.")


class DatasetView(Dataset):
    """A dataset that wraps another and inherits its settings. Subclasses override `serve`."""

    def __init__(self, source: Dataset) -> None:
        self._source = source
        self.preprocessing, self.row_names = source.preprocessing, source.row_names
        self.widths, self.training, self.ahead = source.widths, source.training, source.ahead
        self._normalizes_last = source._normalizes_last
        self._bucketed = source._bucketed
        super().__init__(source.rows, source.batch_size, source.shuffle, source.seed, source.drop_last)

    def read(self, indices: Indices) -> Batch:
        return self.serve(indices, Visit(width=self.width_of(indices)))

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        return self._source.serve(indices, visit)

    def _fingerprint(self, random: bool) -> Hashable:
        return fingerprint([self._source], random)

    def _set_rows(self, rows: int) -> None:
        Dataset.__init__(self, rows, self.batch_size, self.shuffle, self.seed, self.drop_last)


class Subset(DatasetView):
    """Some rows of another dataset."""

    def __init__(self, source: Dataset, indices: ArrayLike) -> None:
        super().__init__(source)
        self._indices = check_indices(indices, source.rows)
        if source.widths is not None:
            self.widths = source.widths[self._indices]
        if source.row_names is not None:
            self.row_names = [source.row_names[row] for row in self._indices]
        self._set_rows(self._indices.size)

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        return self._source.serve(self._indices[indices], visit)


def origin(dataset: Dataset) -> tuple[Dataset, Indices]:
    """The dataset under the views that keep rows and labels as they are, and the index of each row in it."""
    rows = np.arange(dataset.rows)
    while isinstance(dataset, Subset | RenamedDataset | TransformedDataset | NormalizedDataset):
        rows, dataset = dataset._indices[rows] if isinstance(dataset, Subset) else rows, dataset._source
    return dataset, rows


def stored_labels(dataset: Dataset) -> NDArray[Any] | None:
    """The rows' labels if a built-in source holds them in memory, so that no image is decoded to get them."""
    source, rows = origin(dataset)
    labels = getattr(source, "_labels", None) if _is_built_in(source) else None
    return None if labels is None else np.asarray(labels[rows])


def with_origin(dataset: Dataset, source: Dataset) -> Dataset:
    """All rows of `source`, transformed and renamed as `dataset` does those of its `origin`."""
    if isinstance(dataset, Subset):
        return with_origin(dataset._source, source)
    if not isinstance(dataset, RenamedDataset | TransformedDataset | NormalizedDataset):
        return source
    view = copy.copy(dataset)
    DatasetView.__init__(view, with_origin(dataset._source, source))
    return view


class MappedDataset(DatasetView):
    """Another dataset's batches, passed through a function."""

    def __init__(self, source: Dataset, function: Callable[[Any], Batch]) -> None:
        super().__init__(source)
        self._function, self._normalizes_last = function, False

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        batch = self._function(self._source.serve(indices, visit))
        if not isinstance(batch, dict | tuple):
            raise DataError(f"map's function must return a dict or tuple of arrays, not {type(batch).__name__}.")
        return batch

    def _fingerprint(self, random: bool) -> Hashable:
        return None  # the function may be random


class RenamedDataset(DatasetView):
    """Some arrays of another dataset's dict batches. `keys` maps each new name to the old one."""

    def __init__(self, source: Dataset, keys: Mapping[str, str]) -> None:
        super().__init__(source)
        self._keys = keys

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        batch = self._source.serve(indices, visit)
        assert isinstance(batch, dict)
        return {name: batch[key] for name, key in self._keys.items()}


class TransformedDataset(DatasetView):
    """Another dataset's batches, with transforms applied to the input."""

    def __init__(self, source: Dataset, transforms: tuple[Transform, ...]) -> None:
        super().__init__(source)
        preprocessing = source.preprocessing or {"source": "arrays"}
        if "mean" in preprocessing and any(isinstance(transform, normalize) for transform in transforms):
            raise BadArgument(
                f"these images are already normalized, with mean {preprocessing['mean']} and std "
                f"{preprocessing['std']}. Remove the normalize transform, or give the source another mean and std."
            )
        earlier = preprocessing.get("transforms", [])
        self.preprocessing = {**preprocessing, "transforms": [*earlier, *map(describe, transforms)]}
        self._transforms, self._first_stream = transforms, len(earlier)

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        return apply(self._transforms, self._source.serve(indices, visit), indices, visit, self._first_stream)

    def _fingerprint(self, random: bool) -> Hashable:
        is_fixed = all(_is_built_in(transform) and not (random and transform.draws) for transform in self._transforms)
        return super()._fingerprint(random) if is_fixed else None


class NormalizedDataset(DatasetView):
    """Images with the `mean` and `std` of their `preprocessing` applied. Of nested ones, only the outermost acts."""

    def __init__(self, source: Dataset) -> None:
        super().__init__(source)
        settings = source.preprocessing or {}
        self._normalize, self._normalizes_last = normalize(settings["mean"], settings["std"]), True

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        batch = self._source.serve(indices, dataclasses.replace(visit, normalized=False))
        return apply([self._normalize], batch, indices, Visit(), 0) if visit.normalized else batch


def normalized(images: Dataset) -> Dataset:
    """Apply the `mean` and `std` in a dataset's `preprocessing`, if it has them, to its pixels in [0, 1]."""
    return NormalizedDataset(images) if "mean" in (images.preprocessing or {}) else images
