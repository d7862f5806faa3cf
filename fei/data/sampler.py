"""The batch sampler: chooses the row indices of each batch of an epoch."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fei.data.batch import Indices


@dataclass(frozen=True)
class BatchSampler:
    """Batches of row indices. If `groups` gives an id per row, each batch has rows of one group."""

    rows: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    groups: Indices | None

    def __len__(self) -> int:
        counts = np.array([self.rows]) if self.groups is None else np.bincount(self.groups)
        return int((counts // self.batch_size if self.drop_last else -(-counts // self.batch_size)).sum())

    def batches(self, epoch: int, start: int) -> Iterator[Indices]:
        """Iterate over one epoch's batches, from batch `start` on."""
        order = np.arange(self.rows)
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[epoch]))
        if self.shuffle:
            rng.shuffle(order)
        if self.groups is None:
            return self._chunk(order, start)
        groups = self.groups[order]
        batches = [batch for group in np.unique(groups) for batch in self._chunk(order[groups == group])]
        if self.shuffle:
            batches = [batches[number] for number in rng.permutation(len(batches))]
        return iter(batches[start:])

    def _chunk(self, order: Indices, start: int = 0) -> Iterator[Indices]:
        size = self.batch_size
        stop = len(order) - size + 1 if self.drop_last else len(order)
        return (order[first : first + size] for first in range(start * size, stop, size))
