"""The scheduler: orders kernel calls and merges assignments into fused loops."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from fei.backend.cpu.fusion.expr import Expression, Load, Pointwise, Tensor, footprint, is_identity, loads, pick_axes
from fei.backend.cpu.kernel import Kernel, Sizes
from fei.backend.cpu.registry import TilingSpec
from fei.graph.core import Node, Symbol
from fei.graph.symbolic_dim import Dim

Axes: TypeAlias = tuple[int, ...]
Reducer: TypeAlias = Literal["sum", "max"]

# A loop's operands must fit MAX_OPERANDS in csrc/fused/loops.h, and are fastest when they fit in registers.
MAX_OPERANDS = 40
_MERGED_OPERANDS = 16
_MERGED_OPS = 120


class Assignment(NamedTuple):
    """Stores an expression in `target`, reduced over the loop's axes if there is a `reducer`."""

    target: Tensor
    value: Expression
    reducer: Reducer | None = None


@dataclass(eq=False)
class FusedLoop:
    """A fused loop: one pass over `shape`, which has no axis of length 1. All its reductions are over `axes`."""

    shape: Sizes
    axes: Axes = ()
    assignments: dict[Tensor, Assignment] = field(default_factory=dict)
    loads: dict[Load, None] = field(default_factory=dict)
    op_count: int = 0
    origin: Node | None = None

    def add(self, assignment: Assignment) -> None:
        self.assignments[assignment.target] = assignment
        self.loads.update(dict.fromkeys(loads(assignment.value)))
        self.op_count += assignment.value.size if isinstance(assignment.value, Pointwise) else 0

    def can_add(self, assignment: Assignment, shape: Sizes, axes: Axes) -> bool:
        """Whether an assignment can join this loop. Of the loop's results it may load only the current element."""
        if shape != self.shape or (axes and self.axes and axes != self.axes) or self.op_count > _MERGED_OPS:
            return False
        if assignment.target.dtype != next(iter(self.assignments)).dtype:  # a node's outputs have one dtype
            return False
        wanted = set(loads(assignment.value))
        for load in wanted:
            if (earlier := self.assignments.get(load.tensor)) and (earlier.reducer or not is_identity(load, shape)):
                return False
        outside = [load for load in wanted.union(self.loads) if load.tensor not in self.assignments]
        return len(outside) + len(self.assignments) < _MERGED_OPERANDS


class KernelCall(NamedTuple):
    """A call of a hand-written kernel. `make` builds the kernel again for a batch tile."""

    kernel: Kernel
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    origin: Node | None
    make: Callable[..., Kernel]
    tiling: TilingSpec | None


class FallbackNode(NamedTuple):
    """A standard ONNX node that no kernel covers, and the tensors for those of its inputs that kernels produce."""

    node: Node
    inputs: dict[Symbol, Tensor]


class Stage(NamedTuple):
    """One stage of a batch-tiled group. Its `tiled` operands are split along the batch, and `shared` ones are not."""

    work: FusedLoop | KernelCall
    batch: Dim
    tiled: set[Tensor]
    shared: set[Tensor]
    sums: set[Tensor]  # the batch reductions, to which each tile adds


class Repetition(NamedTuple):
    """Makes a group a scan's body. The first `results` are the next step's `carries`, and the others are stacked."""

    steps: Dim = 1
    reverse: bool = False
    carries: Sequence[Symbol] = ()
    rows: Sequence[Symbol] = ()  # the inputs of which each step reads one row
    results: Sequence[Tensor] = ()


class TiledGroup(NamedTuple):
    """Stages that run in sequence on each tile of the batch. Later work may read its `outputs`.

    Each stage's batch is a multiple of `batch`, which is what the tiles divide, as evenly as they can.
    """

    stages: list[Stage]
    batch: Dim
    tiles: Dim
    outputs: frozenset[Tensor]
    repetition: Repetition = Repetition()


Work: TypeAlias = FusedLoop | KernelCall | FallbackNode | TiledGroup


def inputs_of(work: Work) -> list[Tensor]:
    """The tensors that a work item reads, except its own results."""
    if isinstance(work, FusedLoop):
        return [load.tensor for load in work.loads if load.tensor not in work.assignments]
    if isinstance(work, TiledGroup):
        produced = {tensor for stage in work.stages for tensor in outputs_of(stage.work)}
        return [tensor for stage in work.stages for tensor in inputs_of(stage.work) if tensor not in produced]
    return list(work.inputs.values() if isinstance(work, FallbackNode) else work.inputs)


def outputs_of(work: FusedLoop | KernelCall | TiledGroup) -> Collection[Tensor]:
    """The tensors that a work item can store."""
    return work.assignments if isinstance(work, FusedLoop) else work.outputs


def eliminate_dead_loops(work: Sequence[Work], wanted: Iterable[Tensor]) -> tuple[list[Work], set[Tensor]]:
    """Dead code elimination. Returns the work without unused loops, and the tensors that must be stored."""
    needed, live = set(wanted), []
    for item in reversed(work):
        if isinstance(item, FallbackNode | KernelCall) or not needed.isdisjoint(outputs_of(item)):
            needed.update(inputs_of(item))
            live.append(item)
    return live[::-1], needed


class Scheduler:
    """Builds the list of work. A loop stays open to more assignments until other work needs one of its results.

    Nothing depends on an open loop, so adding to it can never create a cycle.
    """

    def __init__(self) -> None:
        self.work: list[Work] = []
        self.origin: Node | None = None
        self._open: dict[FusedLoop, None] = {}
        self._writer: dict[Tensor, FusedLoop] = {}
        self._reader: dict[Tensor, FusedLoop] = {}

    def assign(
        self, target: Tensor, value: Expression, shape: Sizes, reducer: Reducer | None = None, axes: Axes = ()
    ) -> None:
        """Schedules a value, optionally reduced, preferably in an open loop that already touches its operands."""
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        if len(kept) < len(shape):
            value, shape = pick_axes(value, kept), tuple(shape[axis] for axis in kept)
        axes = tuple(i for i, axis in enumerate(kept) if axis in axes)
        assignment = Assignment(target, value, reducer if axes else None)

        tensors = [load.tensor for load in loads(value)]
        large = [load.tensor for load in loads(value) if footprint(load, shape) == math.prod(shape)]
        nearby = [*map(self._writer.get, tensors), *map(self._reader.get, large)]
        fitting = (loop for loop in nearby if loop and loop in self._open and loop.can_add(assignment, shape, axes))
        loop = next(fitting, None) or FusedLoop(shape, origin=self.origin)
        self.finish([tensor for tensor in tensors if tensor not in loop.assignments])
        loop.add(assignment)
        loop.axes = loop.axes or axes
        self._open[loop] = None
        self._writer[target] = loop
        self._reader.update(dict.fromkeys(large, loop))

    def add(self, work: KernelCall | FallbackNode) -> None:
        """Add work that cannot be merged."""
        self.finish(inputs_of(work))
        if isinstance(work, KernelCall):
            self._finish_reductions()
        self.work.append(work)

    def _finish_reductions(self) -> None:
        """Closes the loops that only reduce, such as for a bias's gradient, while their operands are in the cache.

        Left open, they would keep those operands in memory until the end of the step.
        """
        for loop in list(self._open):
            if all(assignment.reducer for assignment in loop.assignments.values()):
                self.finish(list(loop.assignments))

    def finish(self, tensors: Sequence[Tensor]) -> None:
        """Close the loops that write some tensors."""
        for loop in map(self._writer.get, tensors):
            if loop is not None and loop in self._open:
                del self._open[loop]
                self.work.append(loop)

    def finish_all(self) -> None:
        """Close every loop."""
        self.work.extend(self._open)
        self._open.clear()
