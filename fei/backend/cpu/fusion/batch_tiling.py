"""Batch tiling: fuses adjacent per-sample kernels into groups that run on one cache-sized batch tile at a time.

A large batch does not fit in the cache, so each separate kernel would read its predecessor's result from memory. A
group ends where the next kernel needs a reduction over the whole batch, such as a batch norm's mean.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Mapping

from fei.backend.cpu.fusion.expr import Load, Tensor, is_cheap, offset_range
from fei.backend.cpu.fusion.schedule import FusedLoop, KernelCall, Stage, TiledGroup, Work, inputs_of, outputs_of
from fei.backend.cpu.kernel import Sizes
from fei.graph.symbolic_dim import Dim, computed, exceeds, nominal, quotient
from fei.graph.types import FLOAT64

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
    group = _OpenGroup(threads)
    for item in work:
        stage = as_stage(item)
        stage = stage if stage and _typical_counts(stage.batch, _typical_limit(stage, threads), threads) else None
        is_minor = not stage or nominal(_size(stage.tiled)) <= _MAX_TILE < group.largest
        if stage and group.can_add(stage):
            group.add(stage)
        elif is_minor and group.written.isdisjoint(inputs_of(item)):
            result.append(item)  # hoisted above the open group, which stays open
        else:
            result += group.close(writers)
            group = _OpenGroup(threads)
            if stage:
                group.add(stage)
            else:
                result.append(item)
        if isinstance(item, FusedLoop):
            writers.update(dict.fromkeys(item.assignments, item))
    return result + group.close(writers)


def as_stage(work: Work) -> Stage | None:
    """The work as a stage that is tiled along axis 0, or None if it cannot be."""
    if isinstance(work, KernelCall) and (tiling := work.tiling):
        count = tiling.batched_inputs
        stage = Stage(work, tiling.batch, set(work.inputs[:count]), set(work.inputs[count:]), set())
        (stage.sums if tiling.reduces else stage.tiled).update(work.outputs)
    elif isinstance(work, FusedLoop) and work.shape:
        if any(tensor.dtype == FLOAT64 for tensor in (*inputs_of(work), *outputs_of(work))):
            return None  # a tile's offsets and buffers count floats
        stage = Stage(work, work.shape[0], set(), set(), set())
        for load in work.loads:
            if load.strides[0] and (load.salt is not None or not _is_per_sample(load, work.shape)):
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
    if load.strides[0] * shape[0] != load.tensor.size or nominal(low) < 0 or nominal(load.strides[0] - high) < 1:
        return False
    return not exceeds(0, low) and not exceeds(high + 1, load.strides[0])


def _size(tensors: Iterable[Tensor]) -> Dim:
    return sum(tensor.size for tensor in tensors)


def _tile_limit(batch: int, tiled: int, weights: int, has_sums: int, threads: int) -> int:
    """The most tiles into which a stage's batch can be split at low overhead."""
    limit = tiled // max(_MIN_TILE, _TILE_PER_WEIGHT * weights)
    if not has_sums and weights <= _CACHED_WEIGHTS and batch >= _MIN_SAMPLES * threads:
        return max(limit, threads)  # one tile per thread needs no synchronization between stages
    return limit


def _costs(stage: Stage) -> tuple[Dim, ...]:
    """The leading arguments of `_tile_limit`."""
    return stage.batch, _size(stage.tiled), _size(stage.shared) + _size(stage.sums), int(bool(stage.sums))


def _balanced_counts(batch: int, limit: int, threads: int) -> Iterator[int]:
    """The numbers of tiles, up to `limit`, that keep the threads about equally busy."""
    for count in range(2, min(limit, batch) + 1):
        rounds = math.ceil(count / threads)
        if (
            min(rounds * math.ceil(batch / count), rounds * (batch // count) + batch % count)
            <= _MAX_IMBALANCE * batch / threads
        ):
            yield count


def _typical_limit(stage: Stage, threads: int) -> int:
    return _tile_limit(*map(nominal, _costs(stage)), threads)  # type: ignore[call-arg]


def _typical_counts(batch: Dim, limit: int, threads: int) -> list[int]:
    return list(_balanced_counts(nominal(batch), limit, threads))


def _tile_count(batch: int, limit: int, largest: int, threads: int) -> int:
    """The fewest tiles that fit the cache. With 1, the stages run one after another, each on all the threads."""
    count = 1
    for count in _balanced_counts(batch, limit, threads):
        if largest <= count * _MAX_TILE:
            break
    return count


def scan_tiles(stages: list[Stage], batch: Dim, steps: Dim, threads: int) -> Dim:
    """The number of tiles for a scan, each of which goes through all the steps."""
    tiled = max((_size(stage.tiled) for stage in stages), key=nominal)
    shared = max((_size(stage.shared) for stage in stages), key=nominal)
    return computed(_scan_tile_count, batch, steps, tiled, shared, threads)


def _scan_tile_count(batch: int, steps: int, largest: int, weights: int, threads: int) -> int:
    if steps * largest < _MIN_TILE * threads or (weights > _CACHED_WEIGHTS and batch < _MIN_SAMPLES * threads):
        return 1  # too little work to share, or the threads had better share out the weights
    return min(batch, threads * math.ceil(largest / (threads * _MAX_TILE)))


def common_batch(a: Dim, b: Dim) -> Dim:
    """A size that divides both, such as N for a stage on (N, T, C) and one on (N * T, C)."""
    if isinstance(a, int) and isinstance(b, int):
        return math.gcd(a, b)
    return a if quotient(b, a) else b if quotient(a, b) else 1


class _OpenGroup:
    """A batch-tiled group that can still take more stages. Its stages are chosen for the nominal sizes."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.stages: list[Stage] = []
        self.batch: Dim = 0
        self.limit = sys.maxsize  # the most tiles that suit every stage
        self.largest = 0  # the largest size of any stage's tiled operands
        self.tiled: set[Tensor] = set()
        self.shared: set[Tensor] = set()
        self.sums: set[Tensor] = set()
        self.written: set[Tensor] = set()

    def can_add(self, stage: Stage) -> bool:
        is_ready = self.written.isdisjoint(stage.shared) and self.sums.isdisjoint(stage.tiled)
        if not (is_ready and self.tiled & stage.tiled):
            return False
        limit = _typical_limit(stage, self.threads)
        common = _typical_counts(common_batch(self.batch, stage.batch), min(limit, self.limit), self.threads)
        # Neither the group nor the stage may force the other into tiles that overflow the cache.
        sides = ((self.largest, self.batch, self.limit), (nominal(_size(stage.tiled)), stage.batch, limit))
        return bool(common) and all(
            common[-1] >= min(_typical_counts(batch, most, self.threads)[-1], size / _MAX_TILE)
            for size, batch, most in sides
        )

    def add(self, stage: Stage) -> None:
        self.batch = common_batch(self.batch, stage.batch) if self.stages else stage.batch
        self.limit = min(self.limit, _typical_limit(stage, self.threads))
        self.stages.append(stage)
        self.largest = max(self.largest, nominal(_size(stage.tiled)))
        self.tiled |= stage.tiled
        self.shared |= stage.shared
        self.sums |= stage.sums
        self.written.update(outputs_of(stage.work))

    def close(self, writers: Mapping[Tensor, FusedLoop]) -> list[Work]:
        if len(self.stages) < 2 or self.largest < _MIN_TILE * _typical_counts(self.batch, self.limit, self.threads)[0]:
            return [stage.work for stage in self.stages]
        largest = max((_size(stage.tiled) for stage in self.stages), key=nominal)
        limits = [computed(_tile_limit, *costs, self.threads) for costs in dict.fromkeys(map(_costs, self.stages))]
        tiles = computed(_tile_count, self.batch, computed(min, self.batch, *limits), largest, self.threads)
        stages, visited = [], self.written | self.shared
        for stage in self.stages:
            for tensor in inputs_of(stage.work):
                recompute = None if tensor in visited else _rematerialized(tensor, writers.get(tensor))
                visited.add(tensor)
                if recompute and self._has_operands_of(recompute) and quotient(recompute.batch, self.batch):
                    stages.append(recompute)
                    visited |= recompute.tiled | recompute.shared
            stages.append(stage)
        return [TiledGroup(stages, self.batch, tiles, frozenset(self.written))]

    def _has_operands_of(self, stage: Stage) -> bool:
        return stage.tiled <= self.tiled and stage.shared.isdisjoint(self.tiled)


def _rematerialized(tensor: Tensor, loop: FusedLoop | None) -> Stage | None:
    """A stage that recomputes a tensor, if that is cheaper than storing it, as for a norm's output in backward."""
    if loop is None or (assignment := loop.assignments[tensor]).reducer or not is_cheap(assignment.value):
        return None
    copy = FusedLoop(loop.shape)
    copy.add(assignment)
    return as_stage(copy)
