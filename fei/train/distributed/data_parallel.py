"""A module's steps, shared among replicas in this process and ranks in others."""

import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

import numpy as np

from fei.backend.device import Device
from fei.errors import ShapeNotAgree
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.graph.tracer import keep_typed
from fei.graph.types import Array, static_shape
from fei.optim import Optimizer
from fei.runtime.binding import Binding
from fei.runtime.export_trace import record
from fei.runtime.parameter import Kind
from fei.train.distributed.communicator import Communicator
from fei.train.distributed.replica import LOSS, Packed, Replica
from fei.train.distributed.sharding import Arrays, batched, row_count, split
from fei.train.step.compiled_steps import Found, Steps
from fei.train.step.objective import Objective
from fei.train.step.optimizer_state import Updater

T = TypeVar("T")


def at_once(work: Callable[[Replica, Arrays], T], replicas: Sequence[Replica], shares: Sequence[Arrays]) -> list[T]:
    """The result for each share that has rows. The runtime releases the GIL, so threads are enough."""
    pairs = [pair for pair in zip(replicas, shares, strict=False) if pair[1]]
    others = [_threads().submit(work, *pair) for pair in pairs[1:]]
    try:
        return [*(work(*pair) for pair in pairs[:1]), *(each.result() for each in others)]
    finally:
        wait(others)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(256, "fei-replica")  # it starts only as many as are busy at once


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.cache_clear)  # the child has none of the pool's threads


def differentiate(
    replicas: Sequence[Replica], shares: Sequence[Arrays], world: Communicator, wants_outputs: bool = False
) -> tuple[list[Found], int]:
    """Fill the `packed` of each replica that has rows. Gives their results, and the rows of the whole batch.

    Each term of the loss is a mean over a count of its own, so the counts are added up before any gradient is taken.
    """
    objective = replicas[0].original.require_loss()
    totals = np.zeros(2 * len(objective.terms) + 1)
    for own in at_once(lambda replica, share: replica.totals(objective, share), replicas, shares):
        totals += own
    world.add_up(totals)
    found = at_once(
        lambda replica, share: replica.differentiate(objective, share, totals, wants_outputs), replicas, shares
    )
    replicas[0].original.binding.draws["train"] += 1
    return found, int(totals[-1])


class Team(Steps):
    """`world` has other ranks only during `fit_dataset`. A batch is then this rank's share, and may be empty."""

    def __init__(
        self,
        binding: Binding,
        outputs: Mapping[str, Symbol],
        objective: Objective | None,
        updater: Updater,
        devices: Sequence[Device],
    ) -> None:
        super().__init__(binding, outputs, objective, updater)
        self.devices, self.world = devices, Communicator()
        self.last_rows = 0  # of the last whole batch
        self._axes: dict[Hashable, dict[str, int | None]] = {}

    @functools.cached_property
    def replicas(self) -> list[Replica]:
        """One for each device."""
        return [Replica(self, device, number) for number, device in enumerate(self.devices)]

    def predict(self, arrays: Arrays) -> Found:
        return self._forward(arrays, with_loss=False) if len(self.devices) > 1 else super().predict(arrays)

    def score(self, arrays: Arrays) -> Found:
        return self._forward(arrays, with_loss=True) if len(self.devices) > 1 else super().score(arrays)

    def train(self, arrays: Arrays, optimizer: Optimizer | None, adds: bool, wants_outputs: bool = True) -> Found:
        if len(self.devices) == self.world.size == 1:
            return super().train(arrays, optimizer, adds, wants_outputs)
        with self.binding.lock:
            shares, draw = self._split(arrays), self.binding.draws["train"]
            try:
                found, self.last_rows = differentiate(self.replicas, shares, self.world, wants_outputs)
                summed = self._sum(len(found))
                totals = {name: summed.buffers[name].view() for name in self.binding.trained}
                is_finite = all(np.isfinite(vector).all() for vector in summed.vectors)  # alike on every rank
                if not is_finite:
                    self.binding.draws["train"] = draw
                    cause = next(filter(None, at_once(Replica.cause, self.replicas, shares)), "")
                    self.reject(summed.buffers[LOSS].view(), totals, cause, self.world, defer=optimizer is None)
                result = self._gather(found, shares) if found else {}
            except BaseException:
                self.binding.draws["train"] = draw
                raise
            self.keep_gradients(totals, adds)
            if not is_finite:
                self.deferred_cause = cause
                return result
            if optimizer is not None:
                self.update(optimizer, frozenset())
            for name, each in self.binding.parameters.items():
                if each.kind is Kind.AUXILIARY:
                    each.buffer.write(each.buffer.view() + summed.buffers[name].view())
        return result

    def _split(self, arrays: Arrays) -> list[dict[str, Array]]:
        for i, replica in enumerate(self.replicas):
            replica.number = self.world.rank * len(self.replicas) + i
        names = batched(arrays, self.binding.inputs)
        rows = self.rows_to_score if len(arrays) == len(self.binding.inputs.names) else self.rows_to_predict
        is_whole = len(self.replicas) > 1 and rows.are_linked(arrays, names)
        return split(arrays, len(self.replicas), () if is_whole else names)

    def _sum(self, filled: int) -> Packed:
        """Over the first so many replicas, in order, and then over the ranks."""
        first = self.replicas[0].packed
        for i, vector in enumerate(first.vectors):
            if not filled:
                vector[...] = 0
            for other in self.replicas[1:filled]:
                vector += other.packed.vectors[i]
            self.world.add_up(vector)
        return first

    def _forward(self, arrays: Arrays, with_loss: bool) -> Found:
        with self.binding.lock:
            shares = self._split(arrays)
            found = at_once(lambda each, x: each.forward(x, train=False, with_loss=with_loss), self.replicas, shares)
            self.binding.draws["eval"] += 1
            return self._gather(found, shares)

    def _gather(self, found: list[Found], shares: Sequence[Arrays]) -> Found:
        if len(found) == 1:
            return found[0]
        rows = [row_count(share) for share in shares[: len(found)]]
        axes: Mapping[Any, int | None] = self._batch_axes(shares[0]) if found[0].keys() & self.outputs.keys() else {}
        whole = {key: join([each[key] for each in found], rows, axes.get(key, 0)) for key in found[0]}
        return whole | self.objective.merged(found, rows) if self.objective in whole and self.objective else whole

    def _batch_axes(self, share: Arrays) -> dict[str, int | None]:
        """The axis of each output that grows with the batch. It need not be the first."""
        names = batched(share, self.binding.inputs)
        key = tuple((name, array.shape[name in names :]) for name, array in share.items())
        if key not in self._axes:
            shapes = []
            for rows in (2, 3):
                sizes = {name: (rows, *x.shape[1:]) if name in names else x.shape for name, x in share.items()}
                step = record(self.binding, self.outputs.values(), sizes, keep_typed)
                shapes.append({name: static_shape(step[each].shape) for name, each in self.outputs.items()})
            grown = {name: np.flatnonzero(np.not_equal(shapes[0][name], shapes[1][name])) for name in self.outputs}
            for name in (name for name, axes in grown.items() if len(axes) > 1):
                message = f"{name} pairs the rows of a batch with each other, so replicas cannot share its work."
                raise ShapeNotAgree(f"{message} Use one context.", location=user_line())
            self._axes[key] = {name: int(axes[0]) if len(axes) else None for name, axes in grown.items()}
        return self._axes[key]


def join(parts: Sequence[Array], rows: Sequence[int], axis: int | None) -> Array:
    """One result from its shares. Without a batch axis, it is taken for a mean over the rows."""
    if axis is not None and parts[0].ndim:
        return np.concatenate(parts, axis)
    if parts[0].dtype.kind != "f" or all(np.array_equal(parts[0], each) for each in parts[1:]):
        return parts[0]
    return np.asarray(np.average(parts, 0, rows), parts[0].dtype)
