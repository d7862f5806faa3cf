"""Splits a batch into shards along axis 0, for replicas and for MPI ranks."""

import zlib
from collections.abc import Collection, Generator, Iterable
from typing import Any

import numpy as np

from fei.data import Dataset
from fei.errors import DataError
from fei.graph.types import Array
from fei.runtime.inputs import Inputs
from fei.train.batch_analysis import Arrays
from fei.train.batches import MakeBinding, epoch_batches, ordering_of, prepare_batch
from fei.train.distributed.communicator import Communicator


def row_count(arrays: Arrays) -> int:
    """The size of axis 0 of the first input that is not a scalar. An empty shard has no inputs, and size 0."""
    return next((len(array) for array in arrays.values() if array.ndim), 1) if arrays else 0


def batched_inputs(arrays: Arrays, inputs: Inputs | None = None) -> list[str]:
    """The inputs with one row per sample. The others, such as a shared table, are copied to every shard."""
    shapes = inputs.shapes if inputs else {}
    first = next((shapes.get(name, ())[:1] for name, array in arrays.items() if array.ndim), ())
    names = [name for name, array in arrays.items() if array.ndim and len(array) == row_count(arrays)]
    return [name for name in names if first != (None,) or shapes.get(name, first)[:1] == first]


def split(arrays: Arrays, count: int, names: Collection[str]) -> list[dict[str, Array]]:
    """Splits the inputs in `names` into consecutive, near-equal shards. With too few samples, the last are empty."""
    parts = {name: np.array_split(array, count) if name in names else [array] * count for name, array in arrays.items()}
    non_empty = row_count(arrays) if names else min(len(arrays), 1)
    return [{name: pieces[i] for name, pieces in parts.items()} if i < non_empty else {} for i in range(count)]


def rank_batches(
    inputs: Inputs,
    world: Communicator,
    dataset: Iterable[Any],
    make_binding: MakeBinding | None,
    description: str,
    epoch: int = 0,
    start: int = 0,
) -> Generator[Arrays, None, None]:
    """Yields this rank's shard of each batch, validated and converted. A `Dataset` reads only that shard."""
    if world.size == 1:
        for item in epoch_batches(dataset, epoch, description, start):
            yield prepare_batch(inputs, item, make_binding)
    elif isinstance(dataset, Dataset):
        _check_same_data(world, zlib.crc32(repr((ordering_of(dataset), len(dataset))).encode()), description)
        for shard in dataset.batches(epoch, start, (world.rank, world.size)):
            yield {} if shard is None else prepare_batch(inputs, shard, make_binding)
    else:
        for item in epoch_batches(dataset, epoch, description, start):
            arrays, checksum = prepare_batch(inputs, item, make_binding), 0
            for array in arrays.values():
                checksum = zlib.crc32(array.data, checksum)
            _check_same_data(world, checksum, description)
            yield split(arrays, world.size, batched_inputs(arrays, inputs))[world.rank]
        _check_same_data(world, -1, description)


def _check_same_data(world: Communicator, checksum: int, description: str) -> None:
    """Raises if the ranks have different batches, since some samples would be skipped and others repeated."""
    if not world.all_equal(checksum):
        advice = "Give every rank the same whole batches, with the same seed: fei takes each rank's share itself."
        raise DataError(f"{description} differs between ranks. {advice}")
