"""Rematerialization: frees a cheap value after the forward pass has used it, and computes it again for the backward.

A norm's output is the usual case, since the norm's gradient keeps its input anyway.
"""

from collections.abc import Collection, Mapping, Sequence

from fei.backend.cpu.fusion.expr import Tensor, is_cheap, map_loads
from fei.backend.cpu.fusion.schedule import (
    Assignment,
    FallbackNode,
    FusedLoop,
    KernelCall,
    Stage,
    TiledGroup,
    Work,
    inputs_of,
    outputs_of,
)
from fei.graph.symbolic_dim import nominal

# Sizes count floats. A value is freed only if this many are written between two of its uses, which spares small steps.
_MIN_WAIT = 1 << 26
_MIN_SIZE = 1 << 18
_MAX_OPS = 24
_SMALL_OPERAND = 16  # one that is this many times smaller than the value, such as a mean, may be kept for longer


def rematerialize(work: Sequence[Work], wanted: Collection[Tensor]) -> list[Work]:
    """Repeats cheap loops where their results are next read, if later work needs their operands anyway.

    Only a loop with one result is repeated. It then compiles to the same code, and gives the same bits.
    """
    last_read = {x: i for i, item in enumerate(work) for x in inputs_of(item)}
    pinned = {*wanted, *(x for item in work if isinstance(item, FallbackNode) for x in inputs_of(item))}
    writers: dict[Tensor, FusedLoop] = {}
    copies: dict[Tensor, Tensor] = {}
    used_at: dict[Tensor, int] = {}
    result: list[Work] = []
    written = 0

    def is_available(operand: Tensor, x: Tensor, position: int) -> bool:
        return last_read[operand] >= position or _SMALL_OPERAND * nominal(operand.size) <= nominal(x.size)

    for i, item in enumerate(work):
        inputs = dict.fromkeys(inputs_of(item))
        for x in inputs:
            is_idle = x in writers and written - used_at[x] >= _wait(writers[x])
            if is_idle and all(is_available(operand, x, i) for operand in inputs_of(writers[x])):
                copies[x] = Tensor(x.shape, dtype=x.dtype)
                result.append(_renamed_loop(writers[x], copies))
                used_at.update(dict.fromkeys(inputs_of(writers[x]), written))
        result.append(_renamed(item, {x: copies[x] for x in inputs if x in copies}))
        outputs = () if isinstance(item, FallbackNode) else [x for x in outputs_of(item) if x in last_read]
        written += sum(nominal(x.size) for x in outputs)
        used_at.update(dict.fromkeys((*inputs, *outputs), written))
        for loop in [stage.work for stage in item.stages] if isinstance(item, TiledGroup) else [item]:
            if isinstance(loop, FusedLoop) and len(loop.assignments) == 1:
                ((x, _, reducer),) = loop.assignments.values()
                is_repeatable = x in outputs and x not in pinned and not reducer and 0 < loop.op_count <= _MAX_OPS
                if is_repeatable and nominal(x.size) >= _MIN_SIZE and last_read.keys() >= set(inputs_of(loop)):
                    writers[x] = loop
    return result


def _wait(loop: FusedLoop) -> int:
    """A value that takes more than a few additions, such as a GELU's, is repeated only in a still larger step."""
    return _MIN_WAIT * (1 if all(is_cheap(assignment.value) for assignment in loop.assignments.values()) else 2)


def _renamed(work: Work, names: Mapping[Tensor, Tensor]) -> Work:
    if not names or isinstance(work, FallbackNode):
        return work
    if not isinstance(work, TiledGroup):
        return _renamed_step(work, names)
    stages = [
        Stage(_renamed_step(step, names), batch, *({names.get(x, x) for x in tensors} for tensors in operands))
        for step, batch, *operands in work.stages
    ]
    return work._replace(stages=stages)


def _renamed_step(work: FusedLoop | KernelCall, names: Mapping[Tensor, Tensor]) -> FusedLoop | KernelCall:
    if isinstance(work, FusedLoop):
        return _renamed_loop(work, names)
    return work._replace(inputs=[names.get(x, x) for x in work.inputs])


def _renamed_loop(loop: FusedLoop, names: Mapping[Tensor, Tensor]) -> FusedLoop:
    copy = FusedLoop(loop.shape, loop.axes, origin=loop.origin)
    for target, value, reducer in loop.assignments.values():
        value = map_loads(value, lambda load: load._replace(tensor=names.get(load.tensor, load.tensor)))
        copy.add(Assignment(names.get(target, target), value, reducer))
    return copy
