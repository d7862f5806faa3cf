"""Cutting a batch into shares along axis 0, for replicas and for ranks."""

import zlib
from collections.abc import Collection, Generator, Iterable, Mapping
from typing import Any

import numpy as np

from fei.data import Dataset
from fei.errors import DataError
from fei.graph.types import Array
from fei.runtime.inputs import Inputs
from fei.train.batches import MakeBinding, epoch_batches, order_of, prepared
from fei.train.distributed.communicator import Communicator

Arrays = Mapping[str, Array]


def row_count(arrays: Arrays) -> int:
    """The length of the first input that has one. An empty share has no inputs, and no rows."""
    return next((len(array) for array in arrays.values() if array.ndim), 1) if arrays else 0


def batched(arrays: Arrays, inputs: Inputs | None = None) -> list[str]:
    """The inputs that have a row for each example. The others, such as a table for all rows, go whole to everyone."""
    shapes = inputs.shapes if inputs else {}
    first = next((shapes.get(name, ())[:1] for name, array in arrays.items() if array.ndim), ())
    names = [name for name, array in arrays.items() if array.ndim and len(array) == row_count(arrays)]
    return [name for name in names if first != (None,) or shapes.get(name, first)[:1] == first]


def split(arrays: Arrays, count: int, names: Collection[str]) -> list[dict[str, Array]]:
    """Consecutive shares, as equal as can be. With too few rows, the last ones are empty."""
    parts = {name: np.array_split(array, count) if name in names else [array] * count for name, array in arrays.items()}
    filled = row_count(arrays) if names else min(len(arrays), 1)
    return [{name: each[i] for name, each in parts.items()} if i < filled else {} for i in range(count)]


def own_batches(
    inputs: Inputs,
    world: Communicator,
    dataset: Iterable[Any],
    make_binding: MakeBinding | None,
    what: str,
    epoch: int = 0,
    start: int = 0,
) -> Generator[Arrays, None, None]:
    """This rank's share of each batch, checked and converted. A `Dataset` reads no other rows."""
    if world.size == 1:
        for item in epoch_batches(dataset, epoch, what, start):
            yield prepared(inputs, item, make_binding)
    elif isinstance(dataset, Dataset):
        _agree(world, zlib.crc32(repr((order_of(dataset), len(dataset))).encode()), what)
        for share in dataset.batches(epoch, start, (world.rank, world.size)):
            yield {} if share is None else prepared(inputs, share, make_binding)
    else:
        for item in epoch_batches(dataset, epoch, what, start):
            arrays, checksum = prepared(inputs, item, make_binding), 0
            for array in arrays.values():
                checksum = zlib.crc32(array.data, checksum)
            _agree(world, checksum, what)
            yield split(arrays, world.size, batched(arrays, inputs))[world.rank]
        _agree(world, -1, what)


def _agree(world: Communicator, checksum: int, what: str) -> None:
    """Ranks that cut up different batches would skip some rows and repeat others."""
    highest, lowest = world.largest(checksum, -checksum)
    if highest != -lowest:
        raise DataError(
            f"{what} differs between ranks. Give every rank the same whole batches, with the same seed: "
            "fei takes each rank's share itself."
        )
