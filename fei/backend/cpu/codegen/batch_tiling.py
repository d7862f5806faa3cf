"""Emits a batch-tiled group as one call of `csrc/fused/batch_tiling.c`, with a location for every operand."""

import dataclasses
from collections.abc import Container

from fei.backend.cpu.codegen.elementwise import BoundKernel, generate
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.schedule import KernelCall, Stage, TiledGroup, eliminate_dead_loops
from fei.backend.cpu.kernel import Kernel, Param, entry
from fei.graph.symbolic_dim import Dim, SymbolicDim, linear_in, nominal, quotient, run_time_size
from fei.ops.tensor.dims import is_nonnegative

_INPUT, _OUTPUT, _SUM, _LOCAL, _OLD_CARRY, _NEW_CARRY = range(6)  # as in csrc/fused/batch_tiling.c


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
    carries, scanned = {x: slot for slot, x in enumerate(scan.carries)}, set(scan.rows)
    inputs = {Tensor(x.shape, source=x): slot for x, slot in carries.items()}

    def row_size(x: Tensor) -> Dim:
        size = quotient(x.size, group.batch)
        assert size is not None
        return size

    def input_location(x: Tensor, stage: Stage) -> tuple[Dim, ...]:
        stride = row_size(x) if x in stage.tiled else 0
        if x.source in carries:
            return _OLD_CARRY, carries[x.source], stride, 0
        step = x.size * max(x.source.dtype.itemsize // 4, 1) if x.source is not None and x.source in scanned else 0
        return _INPUT, inputs.setdefault(x, len(inputs)), stride, step

    buffers = _TileBuffers()
    locations: dict[Tensor, tuple[Dim, ...]] = {
        x: (_SUM, slot, 0, 0)
        if x in sums
        else (_NEW_CARRY if slot < len(carries) else _OUTPUT, slot, row_size(x), x.size)
        for slot, x in enumerate(outputs)
    }
    slots: dict[Tensor, int] = {}
    params: list[Param] = []
    for i, (stage, (kernel, sources, targets)) in enumerate(zip(stages, kernels, strict=True)):
        for x in (x for x in targets if x not in locations):
            slots[x] = buffers.take(row_size(x))
            locations[x] = _LOCAL, slots[x], 0, 0
        address, stage_params = entry(kernel)
        params += [address, len(sources), len(targets), len(stage_params)]
        for x in (*sources, *targets):
            params += locations.get(x) or input_location(x, stage)
        for param in stage_params:
            params += linear_in(param, rows) if isinstance(param, SymbolicDim) else (param, 0)
        buffers.free += [
            slots[x] for x in dict.fromkeys((*sources, *targets)) if x in slots and last_reader.get(x, i) == i
        ]
    header = (group.batch, group.tiles, scan.steps, scan.reverse, len(carries), len(kernels), len(sums))
    sizes = (len(buffers.row_sizes), *(tensor.size for tensor in sums), *buffers.row_sizes)
    stacks = [Tensor((scan.steps, *x.shape)) for x in scan.results[len(carries) :]]
    outputs[len(carries) : len(scan.results)] = stacks
    outputs += [Tensor(x.shape) for x in scan.carries]
    kernel = Kernel("run_batch_tiles", (*header, *sizes, *params), tuple(x.shape for x in outputs))
    return BoundKernel(kernel, list(inputs), outputs)


def _kernel_for_tile(stage: Stage, rows: Dim, needed: Container[Tensor]) -> BoundKernel:
    work = stage.work
    if isinstance(work, KernelCall):
        return BoundKernel(work.make(rows=rows) if stage.tiled else work.kernel, list(work.inputs), list(work.outputs))
    return generate(dataclasses.replace(work, shape=(rows, *work.shape[1:])) if stage.tiled else work, needed)


class _TileBuffers:
    """Assigns a task's tile buffers. It reuses the most recently freed one, which is the likeliest to be cached."""

    def __init__(self) -> None:
        self.row_sizes: list[Dim] = []
        self.free: list[int] = []

    def take(self, row_size: Dim) -> int:
        for slot in reversed(self.free):
            if is_nonnegative(self.row_sizes[slot] - row_size):
                self.free.remove(slot)
                return slot
        self.row_sizes.append(row_size)
        return len(self.row_sizes) - 1
