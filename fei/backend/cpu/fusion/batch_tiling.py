"""Joins neighbouring kernels into chains, which take a few rows of the batch at a time from the first to the last.

A large batch does not fit the cache, so each kernel alone would read from memory what the one before has just written.
A chain ends where the next kernel needs a result of the whole batch, such as a batch norm's mean.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from fei.backend.cpu.fusion.expr import Read, Tensor, is_cheap
from fei.backend.cpu.fusion.schedule import Call, Chain, Link, Loop, Work, inputs_of, outputs_of

# Sizes count the floats in one kernel's operands. They are measured.
_PIECE = 1 << 18  # larger ones leave the cache
_LEAST_PIECE = 1 << 13  # smaller ones spend their time on starting kernels
_PIECE_PER_WEIGHT = 16  # each piece packs the weights again, and adds up their gradient
_CACHED_WEIGHTS = 1 << 17
_LEAST_ROWS = 16  # for each thread, to repay reading all the weights
_IDLE = 1.15  # how much longer than their fair share the threads may take


def chained(work: Iterable[Work], threads: int) -> list[Work]:
    """The same work, in an order that gives the same results."""
    done: list[Work] = []
    writers: dict[Tensor, Loop] = {}
    chain = _Growing()
    for each in work:
        link = _as_link(each)
        counts = _piece_counts(link, threads) if link else set()
        is_minor = not link or not counts or _size(link.parts) <= _PIECE < chain.largest
        if link and chain.admits(link, counts):
            chain.add(link, counts)
        elif is_minor and chain.written.isdisjoint(inputs_of(each)):
            done.append(each)  # ahead of the open chain, which it need not end
        else:
            done += chain.finished(writers)
            chain = _Growing()
            if link and counts:
                chain.add(link, counts)
            else:
                done.append(each)
        if isinstance(each, Loop):
            writers.update(dict.fromkeys(each.assignments, each))
    return done + chain.finished(writers)


def _as_link(work: Work) -> Link | None:
    """How some work is cut along its first axis, if it can be."""
    if isinstance(work, Call) and (cut := work.cut):
        link = Link(work, cut.rows, set(work.inputs[: cut.inputs]), set(work.inputs[cut.inputs :]), set())
        (link.sums if cut.sums else link.parts).update(work.outputs)
    elif isinstance(work, Loop) and work.shape:
        link = Link(work, work.shape[0], set(), set(), set())
        for read in work.reads:
            if read.salt is not None or (read.strides[0] and not _stays_in_its_row(read, work.shape)):
                return None
            (link.parts if read.strides[0] else link.whole).add(read.tensor)
        for target, _, reducer in work.assignments.values():
            if reducer == "max" and 0 in work.axes:
                return None
            (link.sums if reducer and 0 in work.axes else link.parts).add(target)
    else:
        return None
    return link if link.parts.isdisjoint(link.whole) else None


def _stays_in_its_row(read: Read, shape: Sequence[int]) -> bool:
    """Whether the first axis steps through equal parts of the tensor, and the other axes stay inside one."""
    if read.strides[0] * shape[0] != read.tensor.size:
        return False
    reaches = [(size - 1) * stride for size, stride in zip(shape[1:], read.strides[1:], strict=True)]
    backwards = sum(reach for reach in reaches if reach < 0)
    return read.offset + backwards >= 0 and read.offset + sum(reaches) - backwards < read.strides[0]


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(each.size for each in tensors)


def _piece_counts(link: Link, threads: int) -> set[int]:
    """Into how many equal pieces the batch can be cut, at little cost."""
    weights = _size(link.whole) + _size(link.sums)
    most = _size(link.parts) // max(_LEAST_PIECE, _PIECE_PER_WEIGHT * weights)
    if not link.sums and weights <= _CACHED_WEIGHTS and link.rows >= _LEAST_ROWS * threads:
        most = max(most, threads)  # each thread takes its own rows through, and never waits for the others
    counts = (count for count in range(2, min(most, link.rows) + 1) if link.rows % count == 0)
    return {count for count in counts if math.ceil(count / threads) * threads <= _IDLE * count}


class _Growing:
    """A chain that is still open to more links."""

    def __init__(self) -> None:
        self.links: list[Link] = []
        self.counts: set[int] = set()  # of pieces, that suit every link
        self.largest = 0  # of the links' operands
        self.parts: set[Tensor] = set()
        self.whole: set[Tensor] = set()
        self.sums: set[Tensor] = set()
        self.written: set[Tensor] = set()

    def admits(self, link: Link, counts: set[int]) -> bool:
        is_ready = self.written.isdisjoint(link.whole) and self.sums.isdisjoint(link.parts)
        if not (is_ready and self.parts & link.parts and (common := self.counts & counts)):
            return False
        # Neither side may force pieces on the other that no longer fit the cache.
        sides = ((self.largest, self.counts), (_size(link.parts), counts))
        return all(max(common) >= min(max(own), size / _PIECE) for size, own in sides)

    def add(self, link: Link, counts: set[int]) -> None:
        self.counts = self.counts & counts if self.links else counts
        self.links.append(link)
        self.largest = max(self.largest, _size(link.parts))
        self.parts |= link.parts
        self.whole |= link.whole
        self.sums |= link.sums
        self.written.update(outputs_of(link.work))

    def finished(self, writers: Mapping[Tensor, Loop]) -> list[Work]:
        if len(self.links) < 2 or self.largest < _LEAST_PIECE * min(self.counts):
            return [link.work for link in self.links]
        pieces = min((count for count in self.counts if self.largest <= count * _PIECE), default=max(self.counts))
        links, settled = [], self.written | self.whole
        for link in self.links:
            for tensor in inputs_of(link.work):
                again = None if tensor in settled else _computed_again(tensor, writers.get(tensor))
                settled.add(tensor)
                if again and self._has_operands_of(again) and again.rows % pieces == 0:
                    links.append(again)
                    settled |= again.parts | again.whole
            links.append(link)
        return [Chain(links, pieces, frozenset(self.written))]

    def _has_operands_of(self, link: Link) -> bool:
        return link.parts <= self.parts and link.whole.isdisjoint(self.parts)


def _computed_again(tensor: Tensor, loop: Loop | None) -> Link | None:
    """A cheap function of what a chain reads in any case need not be stored, as a norm's output for a gradient."""
    if loop is None or (assignment := loop.assignments[tensor]).reducer or not is_cheap(assignment.value):
        return None
    copy = Loop(loop.shape)
    copy.add(assignment)
    return _as_link(copy)
