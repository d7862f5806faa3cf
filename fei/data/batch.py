"""The batch and index types, and the context in which a batch is read."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Batch = dict[str, NDArray[Any]] | tuple[NDArray[Any], ...]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class Visit:
    """The context of one read: seed, epoch and padded length. All shards of a batch get the same one."""

    seed: int = 0
    epoch: int = 0
    random: bool = False  # Whether random transforms are on.
    width: int | None = None  # The length that sequences are padded to.
    normalized: bool = True  # False if a later view applies the images' mean and std.

    def draws(self, rows: Indices, stream: int, count: int) -> NDArray[np.float64]:
        """Return uniform numbers in [0, 1) of shape (len(rows), count), independent of the batch's other rows.

        This is a counter-based RNG (SplitMix64). A stateful generator would depend on the order of reading.
        """
        key = np.random.SeedSequence(self.seed, spawn_key=[self.epoch, stream]).generate_state(1, np.uint64)
        counter = (rows[:, np.newaxis] * count + np.arange(count)).astype(np.uint64)
        bits = key + counter * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
        return np.asarray(((bits ^ (bits >> 31)) >> 11) / 2**53, np.float64)
