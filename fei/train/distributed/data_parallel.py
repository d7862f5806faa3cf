"""Synchronous data parallelism, over replicas in this process and over MPI ranks."""

import contextlib
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from fei.backend.device import Device
from fei.backend.program import Rows
from fei.errors import ShapeError
from fei.graph.naming import user_line
from fei.graph.tracer import keep_typed
from fei.graph.types import Array, static_shape
from fei.optim import Optimizer
from fei.runtime.export_trace import trace_for_export
from fei.runtime.parameter import Kind
from fei.train.batch_analysis import Arrays
from fei.train.distributed.communicator import Communicator
from fei.train.distributed.replica import LOSS, GradientBucket, Replica
from fei.train.distributed.sharding import batched_inputs, row_count, split
from fei.train.step.compiled_steps import CompiledSteps, StepOutputs
from fei.train.step.sparse_gradients import SparseGradient

T = TypeVar("T")


def parallel_apply(fn: Callable[..., T], replicas: Sequence[Replica], shards: Sequence[Arrays], *args: Any) -> list[T]:
    """Calls `fn(replica, shard, *args)` for each non-empty shard, in threads. ONNX Runtime releases the GIL."""
    pairs = [pair for pair in zip(replicas, shards, strict=False) if pair[1]]
    futures = [_thread_pool().submit(fn, *pair, *args) for pair in pairs[1:]]
    try:
        return [*(fn(*pair, *args) for pair in pairs[:1]), *(future.result() for future in futures)]
    finally:
        wait(futures)


@functools.cache
def _thread_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "fei-replica")  # threads start on demand


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread_pool.cache_clear)  # the child has none of the pool's threads


def loss_totals(replicas: Sequence[Replica], shards: Sequence[Arrays], world: Communicator) -> Array:
    """Sums `Replica.totals` over the shards of all ranks."""
    objective = replicas[0].original.require_loss()
    totals = np.zeros(2 * len(objective.terms) + 1)
    for local in parallel_apply(Replica.totals, replicas, shards, objective):
        totals += local
    world.all_reduce_sum(totals)
    return totals


def differentiate(
    replicas: Sequence[Replica],
    shards: Sequence[Arrays],
    world: Communicator,
    with_outputs: bool = False,
    group_totals: Sequence[float] = (),
) -> tuple[list[StepOutputs], int]:
    """Fills the bucket of each replica with a non-empty shard. Returns their outputs and the global batch size.

    Each term of the loss is a mean with its own count, so the counts are all-reduced before any gradient is computed.
    A batch that is part of a larger one takes the counts of that from `group_totals`.
    """
    objective = replicas[0].original.require_loss()
    if group_totals:
        rows = np.array([sum(map(row_count, shards))], float)
        world.all_reduce_sum(rows)
        totals = np.array([*group_totals, *rows])
    else:
        totals = loss_totals(replicas, shards, world)
    results = parallel_apply(Replica.differentiate, replicas, shards, objective, totals, with_outputs)
    replicas[0].original.binding.rng_steps["train"] += 1
    return results, int(totals[-1])


class DataParallel:
    """Wraps a module's `CompiledSteps`: shards each batch among replicas, and all-reduces their gradients.

    `world` has other ranks only during `fit_dataset`. A batch is then this rank's shard, and may be empty.
    """

    def __init__(self, steps: CompiledSteps, devices: Sequence[Device]) -> None:
        self.steps, self.binding, self.devices, self.world = steps, steps.binding, devices, Communicator()
        self.global_batch_size = 0  # of the last training step
        self._axes: dict[Hashable, dict[str, int | None]] = {}

    @functools.cached_property
    def replicas(self) -> list[Replica]:
        """One replica for each device."""
        return [Replica(self.steps, device, number) for number, device in enumerate(self.devices)]

    def predict(self, arrays: Arrays) -> StepOutputs:
        """Computes the outputs in inference mode. Other ranks take no part."""
        return self._forward(arrays, with_loss=False) if len(self.devices) > 1 else self.steps.predict(arrays)

    def score(self, arrays: Arrays, with_outputs: bool = True) -> StepOutputs:
        """Computes the outputs and the loss in inference mode. Other ranks take no part."""
        return (
            self._forward(arrays, with_loss=True) if len(self.devices) > 1 else self.steps.score(arrays, with_outputs)
        )

    def group_totals(self, batches: Sequence[Arrays]) -> list[float]:
        """Returns the counts and sums of the loss's terms over the next batches, which are to make one update."""
        with self.binding.lock:
            first, totals = self.binding.rng_steps["train"], []
            try:
                for arrays in batches:
                    totals.append(loss_totals(self.replicas, self._split(arrays), self.world))
                    self.binding.rng_steps["train"] += 1
            finally:
                self.binding.rng_steps["train"] = first
        return [float(total) for total in np.sum(totals, 0)[:-1]]

    def train(
        self,
        arrays: Arrays,
        optimizer: Optimizer | None,
        accumulate: bool,
        with_outputs: bool,
        group_totals: Sequence[float] = (),
    ) -> StepOutputs:
        """Like `CompiledSteps.train`, but the update is a separate step that follows the all-reduce.

        With `group_totals`, the gradients are this batch's share of those of its group.
        """
        with self.binding.lock:
            shards, rng_step = self._split(arrays), self.binding.rng_steps["train"]
            try:
                results, self.global_batch_size = differentiate(
                    self.replicas, shards, self.world, with_outputs, group_totals
                )
                summed = self._all_reduce(len(results))
                grads = {name: summed.buffers[name].view() for name in self.binding.trained if name in summed.buffers}
                rows = {name: self._all_gather(name, len(results)) for name in self.steps.sparse}
                parts = [(name, part.values) for name in rows for part in rows[name]]
                bad = {name: values for name, values in parts if not np.isfinite(values).all()}
                is_finite = not bad and all(np.isfinite(x).all() for x in summed.vectors)  # the same on every rank
                if not is_finite:
                    self.binding.rng_steps["train"] = rng_step
                    cause = next(filter(None, parallel_apply(Replica.cause, self.replicas, shards)), "")
                    cause = self.world.first_message(cause)
                    self.steps.reject(
                        summed.buffers[LOSS].view(), grads | bad, cause, defer=optimizer is None and not group_totals
                    )
                outputs = self._gather(results, shards) if results else {}
            except BaseException:
                self.binding.rng_steps["train"] = rng_step
                raise
            self.steps.store_gradients(grads, rows, accumulate)
            if not is_finite:
                self.steps.deferred_cause = cause
                return outputs
            with contextlib.ExitStack() as undo:  # the statistics come first, since the update may average them
                for name, param in self.binding.parameters.items():
                    if param.kind is Kind.AUXILIARY and summed.buffers[name].view().any():
                        undo.callback(param.buffer.write, old := param.buffer.read())
                        param.buffer.write(old + summed.buffers[name].view())
                if optimizer is not None:
                    self.steps.update(optimizer, frozenset())
                undo.pop_all()
        return outputs

    def _split(self, arrays: Arrays) -> list[dict[str, Array]]:
        for i, replica in enumerate(self.replicas):
            replica.number = self.world.rank * len(self.replicas) + i
        names = batched_inputs(arrays, self.binding.inputs)
        has_labels = not arrays.keys() < set(self.binding.inputs.names)
        splitter = self.steps.score_splitter if has_labels else self.steps.predict_splitter
        is_indivisible = len(self.replicas) > 1 and splitter.has_row_references(arrays, names)
        return split(arrays, len(self.replicas), () if is_indivisible else names)

    def _all_reduce(self, active: int) -> GradientBucket:
        """Sums the buckets of the first `active` replicas, in order, and then over the ranks."""
        first = self.replicas[0].bucket
        for i, vector in enumerate(first.vectors):
            if not active:
                vector[...] = 0
            for other in self.replicas[1:active]:
                vector += other.bucket.vectors[i]
            self.world.all_reduce_sum(vector)
        return first

    def _all_gather(self, name: str, active: int) -> list[Rows[Array]]:
        """Collects the rows of a sparse gradient from the first `active` replicas of each rank, in order."""
        local = SparseGradient(self.binding.trained[name].buffer)
        local.parts = [part for replica in self.replicas[:active] for part in replica.sparse[name].parts]
        return [Rows(**arrays) for arrays in self.world.all_gather(local.rows()._asdict())]

    def _forward(self, arrays: Arrays, with_loss: bool) -> StepOutputs:
        with self.binding.lock:
            shards = self._split(arrays)
            results = parallel_apply(Replica.forward, self.replicas, shards, "eval", with_loss)
            self.binding.rng_steps["eval"] += 1
            return self._gather(results, shards)

    def _gather(self, results: list[StepOutputs], shards: Sequence[Arrays]) -> StepOutputs:
        if len(results) == 1:
            return results[0]
        objective, sizes = self.steps.objective, [row_count(shard) for shard in shards[: len(results)]]
        axes = self._batch_axes(shards[0]) if results[0].keys() & self.steps.outputs.keys() else {}
        merged = {key: _merge_output([part[key] for part in results], sizes, axes.get(key, 0)) for key in results[0]}
        return merged | objective.merged(results, sizes) if objective and objective in merged else merged

    def _batch_axes(self, shard: Arrays) -> dict[str, int | None]:
        """Finds each output's batch axis, which need not be the first, by tracing two batch sizes."""
        names = batched_inputs(shard, self.binding.inputs)
        key = tuple((name, array.shape[name in names :]) for name, array in shard.items())
        if key not in self._axes:
            shapes = []
            for rows in (2, 3):
                sizes = {name: (rows, *x.shape[1:]) if name in names else x.shape for name, x in shard.items()}
                step = trace_for_export(self.binding, self.steps.outputs.values(), sizes, keep_typed)
                shapes.append({name: static_shape(step[symbol].shape) for name, symbol in self.steps.outputs.items()})
            grown = {name: np.flatnonzero(np.not_equal(shapes[0][name], shapes[1][name])) for name in shapes[0]}
            if paired := [name for name, axes in grown.items() if len(axes) > 1]:
                message = f"{paired[0]} pairs the rows of a batch with each other, so replicas cannot share its work."
                raise ShapeError(f"{message} Use one context.", location=user_line())
            self._axes[key] = {name: int(axes[0]) if len(axes) else None for name, axes in grown.items()}
        return self._axes[key]


def _merge_output(parts: Sequence[Array], sizes: Sequence[int], axis: int | None) -> Array:
    """Concatenates the shards of an output. One with no batch axis is taken as a mean over samples."""
    if axis is not None and parts[0].ndim:
        return np.concatenate(parts, axis)
    if parts[0].dtype.kind != "f" or all(np.array_equal(parts[0], part) for part in parts[1:]):
        return parts[0]
    return np.asarray(np.average(parts, 0, sizes), parts[0].dtype)
