"""Batch tiling: fuses adjacent per-sample kernels into groups that run on one cache-sized batch tile at a time.

A large batch does not fit in the cache, so each separate kernel would read its predecessor's result from memory. A
group ends where the next kernel needs a reduction over the whole batch, such as a batch norm's mean.
"""

import math
from collections.abc import Iterable, Mapping

from fei.backend.cpu.fusion.expr import Load, Tensor, is_cheap, offset_range
from fei.backend.cpu.fusion.schedule import FusedLoop, KernelCall, Stage, TiledGroup, Work, inputs_of, outputs_of
from fei.backend.cpu.kernel import Sizes

# Sizes count the floats in one kernel's operands. The values were tuned by measurement.
_MAX_TILE = 1 << 18  # larger tiles do not fit in the cache
_MIN_TILE = 1 << 13  # smaller tiles are dominated by call overhead
_TILE_PER_WEIGHT = 16  # each tile repacks the weights, and accumulates their gradient
_CACHED_WEIGHTS = 1 << 17
_MIN_SAMPLES = 16  # per thread, to amortize reading all the weights
_MAX_IMBALANCE = 1.15  # the slowest thread's time, relative to an even split


def tile_batch(work: Iterable[Work], threads: int) -> list[Work]:
    """Replaces runs of per-sample work by batch-tiled groups, in an order that gives the same results."""
    result: list[Work] = []
    writers: dict[Tensor, FusedLoop] = {}
    group = _OpenGroup()
    for item in work:
        stage = _as_stage(item)
        counts = _tile_counts(stage, threads) if stage else set()
        is_minor = not stage or not counts or _size(stage.tiled) <= _MAX_TILE < group.largest
        if stage and group.can_add(stage, counts):
            group.add(stage, counts)
        elif is_minor and group.written.isdisjoint(inputs_of(item)):
            result.append(item)  # hoisted above the open group, which stays open
        else:
            result += group.close(writers)
            group = _OpenGroup()
            if stage and counts:
                group.add(stage, counts)
            else:
                result.append(item)
        if isinstance(item, FusedLoop):
            writers.update(dict.fromkeys(item.assignments, item))
    return result + group.close(writers)


def _as_stage(work: Work) -> Stage | None:
    """The work as a stage that is tiled along axis 0, or None if it cannot be."""
    if isinstance(work, KernelCall) and (tiling := work.tiling):
        count = tiling.batched_inputs
        stage = Stage(work, tiling.batch, set(work.inputs[:count]), set(work.inputs[count:]), set())
        (stage.sums if tiling.reduces else stage.tiled).update(work.outputs)
    elif isinstance(work, FusedLoop) and work.shape:
        stage = Stage(work, work.shape[0], set(), set(), set())
        for load in work.loads:
            if load.salt is not None or (load.strides[0] and not _is_per_sample(load, work.shape)):
                return None
            (stage.tiled if load.strides[0] else stage.shared).add(load.tensor)
        for target, _, reducer in work.assignments.values():
            if reducer == "max" and 0 in work.axes:
                return None
            (stage.sums if reducer and 0 in work.axes else stage.tiled).add(target)
    else:
        return None
    return stage if stage.tiled.isdisjoint(stage.shared) else None


def _is_per_sample(load: Load, shape: Sizes) -> bool:
    """Whether the first axis steps through equal parts of the tensor, and the other axes stay inside one."""
    low, high = offset_range(load, (1, *shape[1:]))
    return load.strides[0] * shape[0] == load.tensor.size and low >= 0 and high < load.strides[0]


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def _tile_counts(stage: Stage, threads: int) -> set[int]:
    """The numbers of equal tiles into which a stage's batch can be split at low overhead."""
    weights = _size(stage.shared) + _size(stage.sums)
    limit = _size(stage.tiled) // max(_MIN_TILE, _TILE_PER_WEIGHT * weights)
    if not stage.sums and weights <= _CACHED_WEIGHTS and stage.batch >= _MIN_SAMPLES * threads:
        limit = max(limit, threads)  # one tile per thread needs no synchronization between stages
    counts = (count for count in range(2, min(limit, stage.batch) + 1) if stage.batch % count == 0)
    return {count for count in counts if math.ceil(count / threads) * threads <= _MAX_IMBALANCE * count}


class _OpenGroup:
    """A batch-tiled group that can still take more stages."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.counts: set[int] = set()  # the tile counts that suit every stage
        self.largest = 0  # the largest size of any stage's tiled operands
        self.tiled: set[Tensor] = set()
        self.shared: set[Tensor] = set()
        self.sums: set[Tensor] = set()
        self.written: set[Tensor] = set()

    def can_add(self, stage: Stage, counts: set[int]) -> bool:
        is_ready = self.written.isdisjoint(stage.shared) and self.sums.isdisjoint(stage.tiled)
        if not (is_ready and self.tiled & stage.tiled and (common := self.counts & counts)):
            return False
        # Neither the group nor the stage may force the other into tiles that overflow the cache.
        sides = ((self.largest, self.counts), (_size(stage.tiled), counts))
        return all(max(common) >= min(max(options), size / _MAX_TILE) for size, options in sides)

    def add(self, stage: Stage, counts: set[int]) -> None:
        self.counts = self.counts & counts if self.stages else counts
        self.stages.append(stage)
        self.largest = max(self.largest, _size(stage.tiled))
        self.tiled |= stage.tiled
        self.shared |= stage.shared
        self.sums |= stage.sums
        self.written.update(outputs_of(stage.work))

    def close(self, writers: Mapping[Tensor, FusedLoop]) -> list[Work]:
        if len(self.stages) < 2 or self.largest < _MIN_TILE * min(self.counts):
            return [stage.work for stage in self.stages]
        tiles = min((count for count in self.counts if self.largest <= count * _MAX_TILE), default=max(self.counts))
        stages, visited = [], self.written | self.shared
        for stage in self.stages:
            for tensor in inputs_of(stage.work):
                recompute = None if tensor in visited else _rematerialized(tensor, writers.get(tensor))
                visited.add(tensor)
                if recompute and self._has_operands_of(recompute) and recompute.batch % tiles == 0:
                    stages.append(recompute)
                    visited |= recompute.tiled | recompute.shared
            stages.append(stage)
        return [TiledGroup(stages, tiles, frozenset(self.written))]

    def _has_operands_of(self, stage: Stage) -> bool:
        return stage.tiled <= self.tiled and stage.shared.isdisjoint(self.tiled)


def _rematerialized(tensor: Tensor, loop: FusedLoop | None) -> Stage | None:
    """A stage that recomputes a tensor, if that is cheaper than storing it, as for a norm's output in backward."""
    if loop is None or (assignment := loop.assignments[tensor]).reducer or not is_cheap(assignment.value):
        return None
    copy = FusedLoop(loop.shape)
    copy.add(assignment)
    return _as_stage(copy)
