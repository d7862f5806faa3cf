"""Emits a batch-tiled group as one call of `csrc/fused/batch_tiling.c`, with a location for every operand."""

import dataclasses
from collections.abc import Container

from fei.backend.cpu.codegen.elementwise import BoundKernel, generate
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.schedule import KernelCall, Stage, TiledGroup, eliminate_dead_loops
from fei.backend.cpu.kernel import Kernel, Param, entry
from fei.graph.symbolic_dim import Dim, SymbolicDim, linear_in, nominal, quotient, run_time_size
from fei.ops.tensor.dims import is_nonnegative

_INPUT, _OUTPUT, _SUM, _LOCAL = range(4)  # as in csrc/fused/batch_tiling.c


def generate_group(group: TiledGroup, needed: Container[Tensor]) -> BoundKernel:
    """The kernel for a batch-tiled group. Only results that are `needed` outside it are stored for the whole batch."""
    kept = {tensor for tensor in group.outputs if tensor in needed}
    live, stored = eliminate_dead_loops([stage.work for stage in group.stages], kept)
    stages = [stage for stage in group.stages if any(stage.work is item for item in live)]
    typical = nominal(group.batch) // nominal(group.tiles)
    rows = run_time_size(f"rows[~{typical}]", typical)
    assert isinstance(rows, SymbolicDim)
    kernels = [_kernel_for_tile(stage, rows * (stage.batch // group.batch), stored) for stage in stages]
    last_reader = {tensor: i for i, kernel in enumerate(kernels) for tensor in kernel.inputs}
    produced = [(tensor, stage) for stage, kernel in zip(stages, kernels, strict=True) for tensor in kernel.outputs]
    sums = [tensor for tensor, stage in produced if tensor in stage.sums]
    outputs = [*sums, *(tensor for tensor, stage in produced if tensor in kept and tensor not in stage.sums)]

    def row_size(x: Tensor) -> Dim:
        size = quotient(x.size, group.batch)
        assert size is not None
        return size

    buffers = _TileBuffers()
    locations = {x: (_SUM, slot, 0) if x in sums else (_OUTPUT, slot, row_size(x)) for slot, x in enumerate(outputs)}
    inputs: dict[Tensor, int] = {}
    params: list[Param] = []
    for i, (stage, (kernel, sources, targets)) in enumerate(zip(stages, kernels, strict=True)):
        locations |= {x: (_LOCAL, buffers.take(row_size(x)), 0) for x in targets if x not in locations}
        address, stage_params = entry(kernel)
        params += [address, len(sources), len(targets), len(stage_params)]
        for x in (*sources, *targets):
            params += locations.get(x) or (
                _INPUT,
                inputs.setdefault(x, len(inputs)),
                row_size(x) if x in stage.tiled else 0,
            )
        for param in stage_params:
            params += linear_in(param, rows) if isinstance(param, SymbolicDim) else (param, 0)
        for x in dict.fromkeys((*sources, *targets)):
            if x in locations and x not in outputs and last_reader.get(x, i) == i:
                buffers.free.append(locations[x][1])
    header = (group.batch, group.tiles, len(kernels), len(sums), len(buffers.row_sizes))
    sizes = (*(tensor.size for tensor in sums), *buffers.row_sizes)
    kernel = Kernel("run_batch_tiles", (*header, *sizes, *params), tuple(x.shape for x in outputs))
    return BoundKernel(kernel, list(inputs), outputs)


def _kernel_for_tile(stage: Stage, rows: Dim, needed: Container[Tensor]) -> BoundKernel:
    work = stage.work
    if isinstance(work, KernelCall):
        return BoundKernel(work.make(rows=rows), list(work.inputs), list(work.outputs))
    return generate(dataclasses.replace(work, shape=(rows, *work.shape[1:])), needed)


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
