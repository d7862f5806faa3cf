"""The base of every dataset: a subclass reads rows by number, and gains batches and the datasets made from it."""

import copy
import itertools
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from fei.data.batch import Batch, Indices, Visit
from fei.data.prefetch import PrefetchIterator
from fei.data.sampler import BatchSampler
from fei.data.transforms import Transform, apply, describe
from fei.data.validation import check_bool, check_indices, check_part
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int
from fei.registry import Registry

__all__ = ["SOURCES", "Batch", "Dataset", "DatasetView", "Indices", "Preprocessing"]

Preprocessing = dict[str, Any]  # plain JSON
SOURCES: "Registry[Dataset]" = Registry("data source")


class Dataset(ABC):
    """Numbered rows, served as batches. A subclass says how many rows there are and implements `read`.

    `len(dataset)` counts batches. The last one may be short, and is never padded.
    """

    #: Plain JSON that says how a file's rows become inputs. It is saved with the model.
    preprocessing: Preprocessing | None = None
    #: A name for each row, such as an image's file name.
    row_names: list[str] | None = None
    #: For sequences, the length that each row is padded to. Rows of one width share batches.
    widths: Indices | None = None
    #: False after `in_order()`, which turns off random transforms and grouping by width.
    training: bool = True
    #: How many batches a background thread reads ahead.
    ahead: int = 0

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
        """The rows with these numbers, in this order, as new arrays that the caller may change."""

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        """These rows as one epoch sees them. Only a dataset that pads, draws at random or wraps another needs it."""
        return self.read(indices)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Batch]:
        """The first pass is epoch 0, the next epoch 1, so that a hand-written loop is reshuffled too."""
        self._passes += 1
        return self.batches(self._passes - 1)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.rows} rows, batch_size={self.batch_size}, shuffle={self.shuffle}>"

    @overload
    def batches(self, epoch: int = 0, start: int = 0) -> Iterator[Batch]: ...
    @overload
    def batches(self, epoch: int = 0, start: int = 0, part: tuple[int, int] = ...) -> Iterator[Batch | None]: ...
    def batches(self, epoch: int = 0, start: int = 0, part: tuple[int, int] = (0, 1)) -> Iterator[Batch | None]:
        """One epoch's batches from number `start` on, both counted from 0. Earlier batches are never read.

        With `part=(rank, count)`, only that worker's share of each batch is read. An empty share gives None.
        """
        rank, count = check_part(part)

        def read_shard(indices: Indices) -> Batch | None:
            shard = np.array_split(indices, count)[rank]
            visit = Visit(self.seed, int(epoch), self.training, self.width_of(indices))
            return self.serve(shard, visit) if shard.size else None

        batches = (read_shard(indices) for indices in self.batch_indices(epoch, start))
        return PrefetchIterator(batches, self.ahead) if self.ahead else batches

    def batch_indices(self, epoch: int = 0, start: int = 0) -> Iterator[Indices]:
        """The row numbers of each of those batches: a pure function of the seed and the epoch."""
        return self._sampler.batches(check_int(epoch, "epoch", minimum=0), check_int(start, "start", minimum=0))

    def width_of(self, indices: Indices) -> int | None:
        """The length that these rows are padded to in one batch, or None if they are not sequences."""
        if self.widths is None:
            return None
        # In order, all batches have one width, so that their outputs join and the batch size changes no result.
        return int((self.widths[indices] if self.training else self.widths).max(initial=0))

    @property
    def _sampler(self) -> BatchSampler:
        groups = self.widths if self.training else None
        return BatchSampler(self.rows, self.batch_size, self.shuffle, self.seed, self.drop_last, groups)

    def rebatch(
        self,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool | None = None,
    ) -> Self:
        """A dataset that shares these rows, with the given settings changed and the others kept."""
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
        """A dataset of every row once, in order and with no random transform, as predicting and scoring need."""
        other = self.rebatch(shuffle=False, drop_last=False)
        other.training = False
        return other

    def shuffled(self, seed: int = 0) -> Self:
        """A dataset with a new order in each epoch."""
        return self.rebatch(shuffle=True, seed=seed)

    def prefetch(self, ahead: int = 2) -> Self:
        """A dataset that reads this many batches ahead, in a background thread."""
        other = self.rebatch()
        other.ahead = check_int(ahead, "ahead", minimum=1)
        return other

    def map(self, function: Callable[[Any], Batch]) -> "Dataset":
        """A dataset of `function(batch)`. The function should treat each row alone, and keep them all, in order."""
        if not callable(function):
            raise BadArgument(f"map takes a function of one batch, not {function!r:.80}.")
        return MappedDataset(self, function)

    def transform(self, *transforms: Transform) -> "Dataset":
        """A dataset whose input goes through these transforms in turn. They are recorded in `preprocessing`."""
        return TransformedDataset(self, transforms) if transforms else self

    def take(self, count: int) -> "Dataset":
        """A dataset of the rows in the first `count` batches of epoch 0."""
        first = itertools.islice(self.batch_indices(), check_int(count, "count", minimum=1))
        return self.select(np.concatenate(list(first)))

    def select(self, indices: ArrayLike) -> "Dataset":
        """A dataset of the rows with these numbers, with the same settings. No row is read or copied."""
        return Subset(self, indices)

    def split(self, share: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Hold out a random share of the rows, and return `(rest, held_out)`.

        The rest keeps this dataset's settings. The held-out part gives every row once, in order.
        """
        if not isinstance(share, numbers.Real) or not 0 < float(share) < 1:
            raise BadArgument(f"the share to hold out must be a number between 0 and 1, not {share!r}.")
        count = round(float(share) * self.rows)
        if not 0 < count < self.rows:
            raise BadArgument(f"holding out {share} of {self.rows} rows leaves one part with no rows.")
        order = np.random.default_rng(check_int(seed, "seed", minimum=0)).permutation(self.rows)
        return self.select(np.sort(order[count:])), self.in_order().select(np.sort(order[:count]))


class DatasetView(Dataset):
    """A dataset made from another, whose settings it starts with. A subclass implements `serve`."""

    def __init__(self, source: Dataset) -> None:
        self._source = source
        self.preprocessing, self.row_names = source.preprocessing, source.row_names
        self.widths, self.training, self.ahead = source.widths, source.training, source.ahead
        super().__init__(source.rows, source.batch_size, source.shuffle, source.seed, source.drop_last)

    def read(self, indices: Indices) -> Batch:
        return self.serve(indices, Visit(width=self.width_of(indices)))

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        return self._source.serve(indices, visit)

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


class MappedDataset(DatasetView):
    """Another dataset's batches, passed through a function."""

    def __init__(self, source: Dataset, function: Callable[[Any], Batch]) -> None:
        super().__init__(source)
        self._function = function

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        batch = self._function(self._source.serve(indices, visit))
        if not isinstance(batch, dict | tuple):
            raise DataError(f"map's function must return a dict or tuple of arrays, not {type(batch).__name__}.")
        return batch


class TransformedDataset(DatasetView):
    """Another dataset's batches, with transforms applied to the input."""

    def __init__(self, source: Dataset, transforms: tuple[Transform, ...]) -> None:
        super().__init__(source)
        preprocessing = source.preprocessing or {"source": "arrays"}
        earlier = preprocessing.get("transforms", [])
        self.preprocessing = {**preprocessing, "transforms": [*earlier, *map(describe, transforms)]}
        self._transforms, self._first_stream = transforms, len(earlier)

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        return apply(self._transforms, self._source.serve(indices, visit), indices, visit, self._first_stream)
