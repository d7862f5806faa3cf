"""The order of work on the tuned path, and the merging of assignments into loops."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from fei.backend.cpu.fusion.expr import Expression, Formula, Read, Sizes, Tensor, footprint, is_whole, pick_axes, reads
from fei.backend.cpu.kernel import Kernel
from fei.backend.cpu.registry import Cut
from fei.graph.core import Node, Symbol

Reducer: TypeAlias = Literal["sum", "max"]

# A loop's reads and writes must fit MAX_OPERANDS in csrc/fused/loops.h, and run best when they fit the registers.
MAX_OPERANDS = 40
_MERGED_OPERANDS = 16
_MERGED_FORMULAS = 120


class Assignment(NamedTuple):
    target: Tensor
    value: Expression
    reducer: Reducer | None = None


@dataclass(eq=False)
class Loop:
    """One pass over `shape`, which has no axis of length 1. All its reductions are over `axes`."""

    shape: Sizes
    axes: Sizes = ()
    assignments: dict[Tensor, Assignment] = field(default_factory=dict)
    reads: dict[Read, None] = field(default_factory=dict)
    formulas: int = 0
    origin: Node | None = None

    def add(self, assignment: Assignment) -> None:
        self.assignments[assignment.target] = assignment
        self.reads.update(dict.fromkeys(reads(assignment.value)))
        self.formulas += assignment.value.size if isinstance(assignment.value, Formula) else 0

    def admits(self, assignment: Assignment, shape: Sizes, axes: Sizes) -> bool:
        """Whether an assignment can run in the same pass: it may use only the element that was just computed."""
        if shape != self.shape or (axes and self.axes and axes != self.axes) or self.formulas > _MERGED_FORMULAS:
            return False
        wanted = set(reads(assignment.value))
        for read in wanted:
            if (earlier := self.assignments.get(read.tensor)) and (earlier.reducer or not is_whole(read, shape)):
                return False
        outside = [read for read in wanted.union(self.reads) if read.tensor not in self.assignments]
        return len(outside) + len(self.assignments) < _MERGED_OPERANDS


class Call(NamedTuple):
    """A hand-written kernel."""

    kernel: Kernel
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    origin: Node | None
    make: Callable[..., Kernel]
    cut: Cut | None


class Standard(NamedTuple):
    """A node that is left to the runtime, and the tensors behind those of its inputs that kernels make."""

    node: Node
    inputs: dict[Symbol, Tensor]


class Link(NamedTuple):
    """Work that can be done a few rows at a time. Of its operands, `parts` are cut too, and `whole` are read whole."""

    work: Loop | Call
    rows: int
    parts: set[Tensor]
    whole: set[Tensor]
    sums: set[Tensor]  # the results that each piece adds to


class Chain(NamedTuple):
    """Links that take each piece of the batch in turn. Later work may read its `outputs`."""

    links: list[Link]
    pieces: int
    outputs: frozenset[Tensor]


Work: TypeAlias = Loop | Call | Standard | Chain


def inputs_of(work: Work) -> list[Tensor]:
    """What some work reads, but for its own results."""
    if isinstance(work, Loop):
        return [read.tensor for read in work.reads if read.tensor not in work.assignments]
    if isinstance(work, Chain):
        made = {tensor for link in work.links for tensor in outputs_of(link.work)}
        return [tensor for link in work.links for tensor in inputs_of(link.work) if tensor not in made]
    return list(work.inputs.values() if isinstance(work, Standard) else work.inputs)


def outputs_of(work: Loop | Call | Chain) -> Collection[Tensor]:
    """What some work can store."""
    return work.assignments if isinstance(work, Loop) else work.outputs


def pruned(work: Sequence[Work], wanted: Iterable[Tensor]) -> tuple[list[Work], set[Tensor]]:
    """The work less the loops whose results nothing reads, and the tensors that have to be stored."""
    needed, live = set(wanted), []
    for each in reversed(work):
        if isinstance(each, Standard | Call) or not needed.isdisjoint(outputs_of(each)):
            needed.update(inputs_of(each))
            live.append(each)
    return live[::-1], needed


class Schedule:
    """A loop stays open to more assignments until something outside it needs one of its results.

    Nothing depends on an open loop, so adding to it can never make a cycle.
    """

    def __init__(self) -> None:
        self.work: list[Work] = []
        self.origin: Node | None = None
        self._open: dict[Loop, None] = {}
        self._writer: dict[Tensor, Loop] = {}
        self._reader: dict[Tensor, Loop] = {}

    def assign(
        self, target: Tensor, value: Expression, shape: Sizes, reducer: Reducer | None = None, axes: Sizes = ()
    ) -> None:
        """Compute a value, reduced over some axes or not, if possible in a loop that has its data at hand."""
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        if len(kept) < len(shape):
            value, shape = pick_axes(value, kept), tuple(shape[axis] for axis in kept)
        axes = tuple(i for i, axis in enumerate(kept) if axis in axes)
        assignment = Assignment(target, value, reducer if axes else None)

        tensors = [read.tensor for read in reads(value)]
        large = [read.tensor for read in reads(value) if footprint(read, shape) == math.prod(shape)]
        nearby = [*map(self._writer.get, tensors), *map(self._reader.get, large)]
        fitting = (each for each in nearby if each and each in self._open and each.admits(assignment, shape, axes))
        loop = next(fitting, None) or Loop(shape, origin=self.origin)
        self.finish([tensor for tensor in tensors if tensor not in loop.assignments])
        loop.add(assignment)
        loop.axes = loop.axes or axes
        self._open[loop] = None
        self._writer[target] = loop
        self._reader.update(dict.fromkeys(large, loop))

    def add(self, work: Call | Standard) -> None:
        """Add work that cannot be merged."""
        self.finish(inputs_of(work))
        self.work.append(work)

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
