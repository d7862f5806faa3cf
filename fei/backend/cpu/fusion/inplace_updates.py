"""Fused loops that update the state in place, such as one for each weight together with its optimizer state."""

from collections.abc import Mapping

from fei.backend.cpu.fusion.expr import Expression, Load, Tensor, is_identity, loads, pick_axes
from fei.backend.cpu.fusion.fuser import Fuser
from fei.backend.cpu.fusion.schedule import MAX_OPERANDS, Assignment, FusedLoop
from fei.backend.cpu.kernel import contiguous
from fei.graph.core import Symbol


def update_loops(fuser: Fuser, updates: Mapping[Symbol, Symbol]) -> list[FusedLoop]:
    """The update loops, which may run in any order once all other work has finished.

    Updates that read each other's old values share a loop. Where they cannot, each is computed into a temporary first.
    """
    values = {fuser.tensor(state): fuser.value(value) for state, value in updates.items() if 0 not in state.shape}
    loops = []
    for targets in _dependency_groups(values):
        shape = targets[0].shape
        operands = {load for target in targets for load in loads(values[target])}
        is_aligned = all(is_identity(load, shape) for load in operands if load.tensor in values)
        fits = len(operands) + len(targets) <= MAX_OPERANDS
        if is_aligned and fits and all(target.shape == shape for target in targets):
            loops.append(_loop({target: values[target] for target in targets}))
            continue
        for target in targets:
            fuser.scheduler.assign(copy := Tensor(target.shape), values[target], target.shape)
            loops.append(_loop({target: Load(copy, contiguous(target.shape))}))
    return loops


def _loop(values: Mapping[Tensor, Expression]) -> FusedLoop:
    shape = next(iter(values)).shape
    kept = [axis for axis, size in enumerate(shape) if size != 1]
    loop = FusedLoop(tuple(shape[axis] for axis in kept))
    for target, value in values.items():
        loop.add(Assignment(target, pick_axes(value, kept)))
    return loop


def _dependency_groups(values: Mapping[Tensor, Expression]) -> list[list[Tensor]]:
    """Partitions the targets into groups, none of which reads another group's targets."""
    groups = {target: [target] for target in values}
    for target, value in values.items():
        for load in loads(value):
            group, other = groups[target], groups.get(load.tensor)
            if other is not None and other is not group:
                group.extend(other)
                groups.update(dict.fromkeys(other, group))
    return list({id(group): group for group in groups.values()}.values())
