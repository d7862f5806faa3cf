"""Emits a batch-tiled group as one call of `csrc/fused/batch_tiling.c`, with a location for every operand."""

import dataclasses
from collections.abc import Container

from fei.backend.cpu.codegen.elementwise import BoundKernel, generate
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.schedule import KernelCall, Stage, TiledGroup, eliminate_dead_loops
from fei.backend.cpu.kernel import Kernel, Param, entry

_INPUT, _OUTPUT, _LOCAL = range(3)  # as in csrc/fused/batch_tiling.c
_LINE = 16  # floats in a cache line


def generate_group(group: TiledGroup, needed: Container[Tensor]) -> BoundKernel:
    """The kernel for a batch-tiled group. Only results that are `needed` outside it are stored for the whole batch."""
    kept = {tensor for tensor in group.outputs if tensor in needed}
    live, stored = eliminate_dead_loops([stage.work for stage in group.stages], kept)
    stages = [stage for stage in group.stages if any(stage.work is item for item in live)]
    kernels = [_kernel_for_tile(stage, group.tiles, stored) for stage in stages]
    last_reader = {tensor: i for i, kernel in enumerate(kernels) for tensor in kernel.inputs}
    produced = [(tensor, stage) for stage, kernel in zip(stages, kernels, strict=True) for tensor in kernel.outputs]
    sums = [tensor for tensor, stage in produced if tensor in stage.sums]
    outputs = [*sums, *(tensor for tensor, stage in produced if tensor in kept and tensor not in stage.sums)]

    memory = _TileAllocator()
    locations = {tensor: (_LOCAL, memory.allocate(tensor.size), 0) for tensor in sums}
    locations |= {x: (_OUTPUT, slot, x.size // group.tiles) for slot, x in enumerate(outputs) if x not in locations}
    inputs: dict[Tensor, int] = {}
    params: list[Param] = []
    for i, (stage, (kernel, sources, targets)) in enumerate(zip(stages, kernels, strict=True)):
        locations |= {x: (_LOCAL, memory.allocate(x.size // group.tiles), 0) for x in targets if x not in locations}
        address, stage_params = entry(kernel)
        params += [address, len(sources), len(targets), len(stage_params)]
        for x in (*sources, *targets):
            stride = x.size // group.tiles if x in stage.tiled else 0
            params += locations.get(x) or (_INPUT, inputs.setdefault(x, len(inputs)), stride)
        params += stage_params
        for x in dict.fromkeys((*sources, *targets)):
            if x in locations and x not in outputs and last_reader.get(x, i) == i:
                memory.release(locations[x][1])
    header = (group.tiles, len(kernels), memory.size, len(sums), *(tensor.size for tensor in sums))
    kernel = Kernel("run_batch_tiles", (*header, *params), tuple(x.shape for x in outputs))
    return BoundKernel(kernel, list(inputs), outputs)


def _kernel_for_tile(stage: Stage, tiles: int, needed: Container[Tensor]) -> BoundKernel:
    work = stage.work
    if isinstance(work, KernelCall):
        return BoundKernel(work.make(tiles=tiles), list(work.inputs), list(work.outputs))
    return generate(dataclasses.replace(work, shape=(stage.batch // tiles, *work.shape[1:])), needed, threads=1)


class _TileAllocator:
    """Allocates a task's tile buffers. It reuses the most recently freed block, which is the likeliest to be cached."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[int, int] = {}
        self._free: list[int] = []

    def allocate(self, size: int) -> int:
        start = next((offset for offset in reversed(self._free) if self._sizes[offset] >= size), None)
        if start is not None:
            self._free.remove(start)
            return start
        start, self.size = self.size, self.size + -(-size // _LINE) * _LINE
        self._sizes[start] = size
        return start

    def release(self, start: int) -> None:
        self._free.append(start)
