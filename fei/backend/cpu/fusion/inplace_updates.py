"""Loops that overwrite the state in place, such as one for each weight together with its optimizer slots."""

from collections.abc import Mapping

from fei.backend.cpu.fusion.expr import Expression, Number, Read, Tensor, contiguous, is_whole, pick_axes, reads
from fei.backend.cpu.fusion.fuser import Fuser
from fei.backend.cpu.fusion.schedule import MAX_OPERANDS, Assignment, Loop
from fei.backend.cpu.kernel import Kernel, floats
from fei.backend.cpu.registry import Choice, kernel_for, shape_of
from fei.graph.core import Symbol
from fei.ops.math.finite import FiniteProbe

_ONE = Number(0x3F800000)


def update_loops(fuser: Fuser, updates: Mapping[Symbol, Symbol]) -> list[Loop]:
    """Loops that may run in any order, once everything else has run.

    Updates that read each other's old values share a loop. Where they cannot, each is computed in advance.
    """
    values = {fuser.tensor(state): fuser.value(value) for state, value in updates.items()}
    loops = []
    for targets in _entangled(values):
        shape = targets[0].shape
        operands = {read for target in targets for read in reads(values[target])}
        in_step = all(is_whole(read, shape) for read in operands if read.tensor in values)
        if in_step and all(each.shape == shape for each in targets) and len(operands) + len(targets) <= MAX_OPERANDS:
            loops.append(_loop({target: values[target] for target in targets}))
            continue
        for target in targets:
            fuser.schedule.assign(copy := Tensor(target.shape), values[target], target.shape)
            loops.append(_loop({target: Read(copy, contiguous(target.shape))}))
    return loops


@kernel_for(FiniteProbe)
def _probe(op: FiniteProbe, *inputs: Symbol) -> Choice:
    """One call for all the gradients, since starting a loop for each would cost more than reading the small ones."""
    read = floats(*map(shape_of, inputs))
    return Choice(lambda: Kernel("finite_probe", tuple(extent.size for extent in read), ((),), inputs=read), inputs)


def barrier(guard: Tensor | None) -> Loop:
    """A copy of the guard, for the updates to wait on."""
    return _loop({Tensor(()): _ONE if guard is None else Read(guard, ())})


def _loop(values: Mapping[Tensor, Expression]) -> Loop:
    shape = next(iter(values)).shape
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    loop = Loop(tuple(shape[axis] for axis in kept))
    for target, value in values.items():
        loop.add(Assignment(target, pick_axes(value, kept)))
    return loop


def _entangled(values: Mapping[Tensor, Expression]) -> list[list[Tensor]]:
    """The targets, in groups that read no other group's."""
    groups = {target: [target] for target in values}
    for target, value in values.items():
        for read in reads(value):
            mine, other = groups[target], groups.get(read.tensor)
            if other is not None and other is not mine:
                mine.extend(other)
                groups.update(dict.fromkeys(other, mine))
    return list({id(group): group for group in groups.values()}.values())
