"""Emits a batch-tiled group as one call of `csrc/fused/batch_tiling.c`, with a location for every operand."""

import dataclasses
from collections.abc import Container

from fei.backend.cpu.codegen.elementwise import Generated, generate
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.schedule import Call, Chain, Link, pruned
from fei.backend.cpu.kernel import Kernel, Setting, entry

_INPUT, _OUTPUT, _LOCAL = range(3)  # as in csrc/fused/batch_tiling.c
_LINE = 16  # floats in a cache line


def link_chain(chain: Chain, needed: Container[Tensor]) -> Generated:
    """Only what is `needed` outside the chain is stored whole. The rest is held one piece at a time."""
    kept = {tensor for tensor in chain.outputs if tensor in needed}
    live, stored = pruned([link.work for link in chain.links], kept)
    links = [link for link in chain.links if any(link.work is each for each in live)]
    kernels = [_for_one_piece(link, chain.pieces, stored) for link in links]
    last_reader = {tensor: i for i, each in enumerate(kernels) for tensor in each.inputs}
    made = [(tensor, link) for link, each in zip(links, kernels, strict=True) for tensor in each.outputs]
    sums = [tensor for tensor, link in made if tensor in link.sums]
    outputs = [*sums, *(tensor for tensor, link in made if tensor in kept and tensor not in link.sums)]

    memory = _Locals()
    places = {tensor: (_LOCAL, memory.take(tensor.size), 0) for tensor in sums}
    places |= {x: (_OUTPUT, slot, x.size // chain.pieces) for slot, x in enumerate(outputs) if x not in places}
    inputs: dict[Tensor, int] = {}
    settings: list[Setting] = []
    for i, (link, (kernel, reads, writes)) in enumerate(zip(links, kernels, strict=True)):
        places |= {x: (_LOCAL, memory.take(x.size // chain.pieces), 0) for x in writes if x not in places}
        address, own = entry(kernel)
        settings += [address, len(reads), len(writes), len(own)]
        for x in (*reads, *writes):
            stride = x.size // chain.pieces if x in link.parts else 0
            settings += places.get(x) or (_INPUT, inputs.setdefault(x, len(inputs)), stride)
        settings += own
        for x in dict.fromkeys((*reads, *writes)):
            if x in places and x not in outputs and last_reader.get(x, i) == i:
                memory.release(places[x][1])
    head = (chain.pieces, len(kernels), memory.size, len(sums), *(tensor.size for tensor in sums))
    return Generated(Kernel("chain", (*head, *settings), tuple(x.shape for x in outputs)), list(inputs), outputs)


def _for_one_piece(link: Link, pieces: int, needed: Container[Tensor]) -> Generated:
    work = link.work
    if isinstance(work, Call):
        return Generated(work.make(pieces=pieces), list(work.inputs), list(work.outputs))
    return generate(dataclasses.replace(work, shape=(link.rows // pieces, *work.shape[1:])), needed, threads=1)


class _Locals:
    """A task's memory for pieces. The block that was released last is the likeliest to be in the cache."""

    def __init__(self) -> None:
        self.size = 0
        self._sizes: dict[int, int] = {}
        self._free: list[int] = []

    def take(self, size: int) -> int:
        start = next((each for each in reversed(self._free) if self._sizes[each] >= size), None)
        if start is not None:
            self._free.remove(start)
            return start
        start, self.size = self.size, self.size + -(-size // _LINE) * _LINE
        self._sizes[start] = size
        return start

    def release(self, start: int) -> None:
        self._free.append(start)
