"""Data-parallel primitives for a custom training loop. `Module(context=[...])` performs these steps in order."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.graph.core import require
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.keywords import suggests_keywords
from fei.launcher import rank
from fei.train.distributed import data_parallel, sharding
from fei.train.distributed.communicator import Communicator
from fei.train.distributed.replica import Replica
from fei.train.module import Module

__all__ = ["Replica", "forward", "gather", "gradients", "rank", "reduce", "replicate", "scatter"]


@suggests_keywords
def replicate(module: Module, contexts: Sequence[str], *, threads: int | None = None) -> list[Replica]:
    """Makes a replica of a module on each device. Replicas always see the module's current parameters.

    Args:
        module: The module to replicate.
        contexts: The devices, such as ["cuda:0", "cuda:1"].
        threads: The number of CPU threads.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> len(fei.parallel.replicate(module, ["cpu", "cpu"]))
        2
    """
    devices = Device.from_contexts(contexts, threads, precision=module.binding.device.precision)
    return [Replica(module.steps, device, i) for i, device in enumerate(devices)]


def scatter(batch: Mapping[str, ArrayLike], count: int) -> list[dict[str, Array]]:
    """Splits a batch along axis 0 into consecutive shards.

    Args:
        batch: Arrays by name, each of shape (N, ...). An array with another first dimension is copied to every shard.
        count: The number of shards. There are fewer if N is smaller.

    Example:
        >>> fei.parallel.scatter({"x": [1, 2, 3]}, 2)
        [{'x': array([1, 2])}, {'x': array([3])}]
    """
    require(isinstance(batch, Mapping), f"scatter takes a dict of arrays, not {batch!r:.80}.")
    arrays = {name: np.asarray(values) for name, values in batch.items()}
    return list(filter(None, sharding.split(arrays, check_int(count, "count", 1), sharding.batched_inputs(arrays))))


def gather(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Concatenates the replicas' results along axis 0. Scalars become a vector with one element per replica.

    Args:
        results: One dict of arrays for each replica, in order.

    Example:
        >>> fei.parallel.gather([{"y": np.array([1, 2])}, {"y": np.array([3])}])
        {'y': array([1, 2, 3])}
    """
    require(results, "gather needs at least one result.")
    return {name: np.concatenate([np.atleast_1d(result[name]) for result in results]) for name in results[0]}


@suggests_keywords
def forward(replicas: Sequence[Replica], shares: Sequence[Any], *, train: bool = False) -> list[dict[str, Array]]:
    """Computes the outputs of all shards concurrently.

    Args:
        replicas: The result of `replicate`.
        shares: One shard for each replica, or fewer.
        train: Whether to run in training mode, where each replica draws its own dropout masks.

    Returns:
        The outputs by name, for each shard.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> fei.parallel.forward(fei.parallel.replicate(module, ["cpu", "cpu"]), [{"x": [1.0]}, {"x": [3.0]}])
        [{'y': array([1.], dtype=float32)}, {'y': array([3.], dtype=float32)}]
    """
    steps, mode = replicas[0].original, "train" if train else "eval"
    arrays = _prepare_shards(replicas, shares, steps.binding.needed(steps.outputs.values()))
    with steps.binding.lock:
        results = data_parallel.parallel_apply(Replica.forward, replicas, arrays, mode)
        steps.binding.rng_steps[mode] += 1
    return [{name: result[name] for name in steps.outputs} for result in results]


def gradients(replicas: Sequence[Replica], shares: Sequence[Any]) -> list[dict[str, Array]]:
    """Computes each shard's contribution to the whole batch's gradient. Running statistics do not change.

    Args:
        replicas: The result of `replicate`.
        shares: One shard for each replica, or fewer.

    Returns:
        The gradients by parameter name, for each shard. They are already scaled, so `reduce` only sums them.

    Example:
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> fei.parallel.gradients(fei.parallel.replicate(module, ["cpu", "cpu"]), [{"x": [1.0]}, {"x": [3.0]}])
        [{'w': array([1.], dtype=float32)}, {'w': array([9.], dtype=float32)}]
    """
    binding = replicas[0].original.binding
    with binding.lock:
        data_parallel.differentiate(replicas, _prepare_shards(replicas, shares, binding.inputs.names), Communicator())
        buffers = [replica.bucket.buffers | replica.sparse for replica in replicas[: len(shares)]]
        return [{name: own[name].read() for name in binding.trained} for own in buffers]


@suggests_keywords
def reduce(parts: Sequence[Mapping[str, Array]], onto: Module | None = None) -> dict[str, Array]:
    """Sums the replicas' gradients.

    Args:
        parts: One dict of gradients for each replica.
        onto: A module in which to store the sum, ready for its `update`.

    Example:
        >>> fei.parallel.reduce([{"w": np.array([1.0])}, {"w": np.array([9.0])}])
        {'w': array([10.])}
    """
    require(parts, "reduce needs at least one part.")
    total = {name: np.asarray(sum((part[name] for part in parts[1:]), parts[0][name].copy())) for name in parts[0]}
    if onto is not None:
        require(total.keys() == onto.binding.trained.keys(), "the gradients are not those of that module's parameters.")
        checked = {name: onto.binding.trained[name].checked(x) for name, x in total.items()}
        onto.steps.store_gradients(checked, {}, accumulate=False)
    return total


def _prepare_shards(replicas: Sequence[Replica], shares: Sequence[Any], names: Sequence[str]) -> list[dict[str, Array]]:
    require(0 < len(shares) <= len(replicas), f"there are {len(shares)} shares for {len(replicas)} replicas.")
    return [replicas[0].original.binding.inputs.prepare(shard, names) for shard in shares]
