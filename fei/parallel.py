"""The parts of data parallelism, for a loop of your own. `Module(context=[...])` is these steps in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.launcher import rank
from fei.train.distributed import data_parallel, sharding
from fei.train.distributed.communicator import Communicator
from fei.train.distributed.replica import Replica
from fei.train.module import Module

__all__ = ["Replica", "forward", "gather", "gradients", "rank", "reduce", "replicate", "scatter"]


def replicate(module: Module, contexts: Sequence[str], *, threads: int | None = None) -> list[Replica]:
    """A replica on each device. They always see the module's present parameters."""
    return [Replica(module.steps, device, i) for i, device in enumerate(Device.from_contexts(contexts, threads))]


def scatter(batch: Mapping[str, ArrayLike], count: int) -> list[dict[str, Array]]:
    """A batch cut along axis 0 into `count` consecutive shares, or fewer if it has too few rows."""
    require(isinstance(batch, Mapping), f"scatter takes a dict of arrays, not {batch!r:.80}.")
    arrays = {name: np.asarray(each) for name, each in batch.items()}
    return [share for share in sharding.split(arrays, check_int(count, "count", 1), sharding.batched(arrays)) if share]


def gather(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """The replicas' results joined along axis 0, in order. Scalars become a vector with one element for each."""
    require(results, "gather needs at least one result.")
    return {name: np.concatenate([np.atleast_1d(each[name]) for each in results]) for name in results[0]}


def forward(replicas: Sequence[Replica], shares: Sequence[Any], *, train: bool = False) -> list[dict[str, Array]]:
    """Each share's outputs, computed at once. With `train`, each replica draws dropout masks of its own."""
    steps = replicas[0].original
    arrays = _prepared(replicas, shares, steps.binding.needed(steps.outputs.values()))
    with steps.binding.lock:
        found = data_parallel.at_once(lambda replica, share: replica.forward(share, train=train), replicas, arrays)
        steps.binding.draws["train" if train else "eval"] += 1
    return [{name: each[name] for name in steps.outputs} for each in found]


def gradients(replicas: Sequence[Replica], shares: Sequence[Any]) -> list[dict[str, Array]]:
    """Each share's part of the whole batch's gradient, computed at once. Running statistics stay as they are."""
    binding = replicas[0].original.binding
    with binding.lock:
        data_parallel.differentiate(replicas, _prepared(replicas, shares, binding.inputs.names), Communicator())
        return [
            {name: each.packed.buffers[name].read() for name in binding.trained} for each in replicas[: len(shares)]
        ]


def reduce(parts: Sequence[Mapping[str, Array]], onto: Module | None = None) -> dict[str, Array]:
    """The sum of the parts. With `onto`, it is also stored on that module's device, ready for its `update`."""
    require(parts, "reduce needs at least one part.")
    total = {name: np.asarray(sum((each[name] for each in parts[1:]), parts[0][name].copy())) for name in parts[0]}
    if onto is not None:
        require(total.keys() == onto.binding.trained.keys(), "the gradients are not those of that module's parameters.")
        onto.steps.keep_gradients({name: onto.binding.trained[name].checked(x) for name, x in total.items()}, False)
    return total


def _prepared(replicas: Sequence[Replica], shares: Sequence[Any], names: Sequence[str]) -> list[dict[str, Array]]:
    require(0 < len(shares) <= len(replicas), f"there are {len(shares)} shares for {len(replicas)} replicas.")
    return [replicas[0].original.binding.inputs.prepare(share, names) for share in shares]
