"""Schedules the bodies of loops and branches. A scan whose body is all kernels becomes one batch-tiled group.

ONNX Runtime takes microseconds for each step of its own Scan and for each node in it, and joins the threads as often.
"""

import functools
from collections.abc import Sequence

from fei.backend.cpu.fusion.batch_tiling import as_stage, common_batch, scan_tiles
from fei.backend.cpu.fusion.expr import Load, Tensor
from fei.backend.cpu.fusion.fuser import Fuser
from fei.backend.cpu.fusion.schedule import (
    FallbackNode,
    FusedLoop,
    KernelCall,
    Repetition,
    Stage,
    TiledGroup,
    Work,
    eliminate_dead_loops,
    outputs_of,
)
from fei.backend.cpu.kernel import contiguous
from fei.backend.cpu.registry import has_elements
from fei.backend.program import Program
from fei.graph.core import Symbol, walk
from fei.graph.symbolic_dim import Dim, is_known
from fei.graph.types import BOOL, FLOAT32, FLOAT64
from fei.ops.control.scan import Scan


def schedule_body(results: Sequence[Symbol]) -> tuple[list[Work], list[Tensor | None]]:
    """The work of a body, and for each result its tensor, unless a standard ONNX node gives it."""
    fuser = Fuser(Program(dict(enumerate(results))))
    tensors = [fuser.tensor_from_kernel(y) for y in results]
    fuser.scheduler.finish_all()
    return fuser.scheduler.work, tensors


def as_group(op: Scan, steps: Dim, threads: int) -> TiledGroup | None:
    """The group that runs all of a scan's steps, unless part of its body needs a standard ONNX node."""
    (body,) = op.bodies
    rows = body.parameters[op.carried : op.carried + op.scanned]
    if not (is_known(steps) and all(map(has_elements, (*body.parameters, *body.results)))):
        return None
    # A group's offsets and buffers count floats.
    tensors = [y for node in walk(body.results) for y in node.outputs]
    if any(y.dtype not in (FLOAT32, BOOL) for y in body.results) or any(y.dtype == FLOAT64 for y in tensors):
        return None
    if any(x.dtype.itemsize % 4 for x in rows if x.dtype != BOOL):
        return None
    fuser, results = Fuser(Program(dict(enumerate(body.results)))), list[Tensor]()
    for y in body.results:
        tensor = fuser.tensor(y)
        if tensor.source is not None or tensor in results:  # each result is written straight to its own place
            value, tensor = Load(tensor, contiguous(y.shape)), Tensor(y.shape)
            fuser.scheduler.assign(tensor, value, y.shape)
        results.append(tensor)
    fuser.scheduler.finish_all()
    work, _ = eliminate_dead_loops(fuser.scheduler.work, results)
    if any(isinstance(item, FallbackNode) and item.node.inputs for item in work):
        return None
    kernels = [item for item in work if isinstance(item, FusedLoop | KernelCall)]
    repetition = Repetition(steps, op.reverse, body.parameters[: op.carried], rows, results)
    if stages := _per_sample(kernels, repetition):
        batch = functools.reduce(common_batch, (stage.batch for stage in stages))
        if batch != 1:
            return TiledGroup(stages, batch, scan_tiles(stages, batch, steps, threads), frozenset(results), repetition)
    return TiledGroup([Stage(item, 1, set(), set(), set()) for item in kernels], 1, 1, frozenset(results), repetition)


def _per_sample(kernels: Sequence[FusedLoop | KernelCall], repetition: Repetition) -> list[Stage]:
    """The kernels as stages, if no sample ever reads another. A thread can then take some through all the steps."""
    stages = [stage for item in kernels if (stage := as_stage(item)) and not stage.sums]
    written, carries = {tensor for item in kernels for tensor in outputs_of(item)}, set(repetition.carries)
    is_mixed = any(x in written or x.source in carries for stage in stages for x in stage.shared)
    return stages if len(stages) == len(kernels) and not is_mixed else []
