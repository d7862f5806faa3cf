"""Emits a batch-tiled group as one call of `csrc/fused/batch_tiling.c`, with a location for every operand."""

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from fei.backend.cpu.codegen.elementwise import BoundKernel, generate
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.schedule import KernelCall, Stage, TiledGroup, eliminate_dead_loops
from fei.backend.cpu.kernel import Kernel, Param, entry
from fei.graph.symbolic_dim import Dim, SymbolicDim, linear_in, nominal, quotient, run_time_size
from fei.ops.tensor.dims import is_nonnegative

_INPUT, _OUTPUT, _SUM, _LOCAL, _OLD_CARRY, _NEW_CARRY = range(6)  # as in csrc/fused/batch_tiling.c


class _Location(NamedTuple):
    """The C struct `Location`."""

    kind: int
    position: int
    stride: Dim = 0  # between rows of the batch
    step: Dim = 0  # between a scan's steps


def generate_group(group: TiledGroup, needed: Container[Tensor]) -> BoundKernel:
    """The kernel for a batch-tiled group. Only results that are `needed` outside it are stored for the whole batch.

    A scan's first inputs are its carries. Its outputs are its results, and then a spare for each carry.
    """
    kept, scan = {tensor for tensor in group.outputs if tensor in needed}, group.repetition
    live, stored = eliminate_dead_loops([stage.work for stage in group.stages], kept)
    stages = [stage for stage in group.stages if any(stage.work is item for item in live)]
    typical = nominal(group.batch) // nominal(group.tiles)
    rows = run_time_size(f"rows[~{typical}]", typical)
    assert isinstance(rows, SymbolicDim)
    kernels = [_kernel_for_tile(stage, rows * (stage.batch // group.batch), stored) for stage in stages]
    last_reader = {tensor: i for i, kernel in enumerate(kernels) for tensor in kernel.inputs}
    produced = [(tensor, stage) for stage, kernel in zip(stages, kernels, strict=True) for tensor in kernel.outputs]
    sums = [tensor for tensor, stage in produced if tensor in stage.sums]
    outputs = list(dict.fromkeys([*sums, *scan.results, *(tensor for tensor, _ in produced if tensor in kept)]))

    operands = _Operands(group, outputs, sums)
    params: list[Param] = []
    for i, (stage, (kernel, sources, targets)) in enumerate(zip(stages, kernels, strict=True)):
        operands.allocate(targets)
        address, stage_params = entry(kernel)
        params += [address, len(sources), len(targets), len(stage_params)]
        for x in (*sources, *targets):
            params += operands.location(x, stage)
        for param in stage_params:
            params += linear_in(param, rows) if isinstance(param, SymbolicDim) else (param, 0)
        operands.release(x for x in dict.fromkeys((*sources, *targets)) if last_reader.get(x, i) == i)

    carries = len(scan.carries)
    header = (group.batch, group.tiles, scan.steps, scan.reverse, carries, len(kernels), len(sums))
    sizes = (len(operands.buffer_sizes), *(tensor.size for tensor in sums), *operands.buffer_sizes)
    outputs[carries : len(scan.results)] = [Tensor((scan.steps, *x.shape)) for x in scan.results[carries:]]
    outputs += [Tensor(x.shape) for x in scan.carries]
    kernel = Kernel("run_batch_tiles", (*header, *sizes, *params), tuple(x.shape for x in outputs))
    return BoundKernel(kernel, list(operands.inputs), outputs)


def _kernel_for_tile(stage: Stage, rows: Dim, needed: Container[Tensor]) -> BoundKernel:
    work = stage.work
    if isinstance(work, KernelCall):
        return BoundKernel(work.make(rows=rows) if stage.tiled else work.kernel, list(work.inputs), list(work.outputs))
    return generate(dataclasses.replace(work, shape=(rows, *work.shape[1:])) if stage.tiled else work, needed)


class _Operands:
    """Gives each operand of a group its location: an input, an output, or one of a task's tile buffers."""

    def __init__(self, group: TiledGroup, outputs: Sequence[Tensor], sums: Container[Tensor]) -> None:
        self._batch, self._scanned = group.batch, set(group.repetition.rows)
        self._carries = {x: index for index, x in enumerate(group.repetition.carries)}
        self.inputs = {Tensor(x.shape, source=x): index for x, index in self._carries.items()}
        self.buffer_sizes: list[Dim] = []  # of one row of each
        self._buffers: dict[Tensor, int] = {}
        self._free: list[int] = []
        self._outputs: dict[Tensor, _Location] = {}
        for index, x in enumerate(outputs):
            kind = _NEW_CARRY if index < len(self._carries) else _OUTPUT
            self._outputs[x] = _Location(_SUM, index) if x in sums else _Location(kind, index, self._row(x), x.size)

    def location(self, x: Tensor, stage: Stage) -> _Location:
        """Where a stage finds a tensor. One that no stage has written becomes an input of the group."""
        if x in self._outputs:
            return self._outputs[x]
        if x in self._buffers:
            return _Location(_LOCAL, self._buffers[x])
        stride = self._row(x) if x in stage.tiled else 0
        if x.source in self._carries:
            return _Location(_OLD_CARRY, self._carries[x.source], stride)
        step: Dim = 0
        if x.source is not None and x.source in self._scanned:
            step = x.size * max(x.source.dtype.itemsize // 4, 1)  # in floats, as which booleans are stored too
        return _Location(_INPUT, self.inputs.setdefault(x, len(self.inputs)), stride, step)

    def allocate(self, results: Iterable[Tensor]) -> None:
        """Gives a tile buffer to each result that is no output."""
        for x in results:
            if x not in self._outputs and x not in self._buffers:
                self._buffers[x] = self._take(self._row(x))

    def release(self, dead: Iterable[Tensor]) -> None:
        """Frees the tile buffers of tensors that no later stage reads."""
        self._free += [self._buffers[x] for x in dead if x in self._buffers]

    def _take(self, row_size: Dim) -> int:
        for index in reversed(self._free):  # the most recently freed is the likeliest to be cached
            if is_nonnegative(self.buffer_sizes[index] - row_size):
                self._free.remove(index)
                return index
        self.buffer_sizes.append(row_size)
        return len(self.buffer_sizes) - 1

    def _row(self, x: Tensor) -> Dim:
        size = quotient(x.size, self._batch)
        assert size is not None
        return size
