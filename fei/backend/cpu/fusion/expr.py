"""Values that have not been computed yet: formulas over strided reads of memory.

Reshaping, transposing, slicing or broadcasting such a value only changes its reads' strides.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeGuard

from fei.graph.core import Symbol

Sizes: TypeAlias = tuple[int, ...]

CHEAP_FORMULAS = 8


@dataclass(eq=False)
class Tensor:
    """Contiguous float32 memory. `source` is set when no kernel makes it: for inputs, constants and ONNX nodes."""

    shape: Sizes
    source: Symbol | None = None

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)


class Read(NamedTuple):
    """A view of a tensor. With a `salt`, the tensor is a random key, and the view is of the noise that it gives."""

    tensor: Tensor
    strides: Sizes
    offset: int = 0
    salt: int | None = None


class Number(NamedTuple):
    """A float32, as its bits."""

    bits: int


class Formula:
    """C with a {0}, {1} and so on for its arguments. `size`, `costly` and `reads` cover the whole tree."""

    __slots__ = ("arguments", "costly", "reads", "size", "text")

    def __init__(self, text: str, *arguments: Expression, costly: bool = False) -> None:
        self.text, self.arguments, self.size, self.costly = text, arguments, 1, costly
        self.reads: dict[Read, None] = {}
        for each in arguments:
            if isinstance(each, Formula):
                self.size += each.size
                self.costly |= each.costly
                self.reads |= each.reads
            elif isinstance(each, Read):
                self.reads[each] = None


Expression: TypeAlias = Read | Number | Formula


@functools.lru_cache(4096)
def contiguous(shape: Sizes) -> Sizes:
    """Row-major strides. An axis of length 1 always has the stride 0, so that equal views compare equal."""
    return tuple(0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def is_whole(value: Expression, shape: Sizes) -> bool:
    """Whether a value is exactly the contents of one tensor."""
    if not isinstance(value, Read) or value.offset or value.salt is not None:
        return False
    return value.strides == contiguous(shape) and math.prod(shape) == value.tensor.size


def reads(value: Expression) -> Collection[Read]:
    """The distinct reads of an expression, in order."""
    return value.reads if isinstance(value, Formula) else (value,) if isinstance(value, Read) else ()


def is_cheap(value: Expression, limit: int = CHEAP_FORMULAS) -> TypeGuard[Formula]:
    """Whether a value is a formula that takes less time to compute again than to store and read."""
    return isinstance(value, Formula) and not value.costly and value.size <= limit


def footprint(read: Read, shape: Sizes) -> int:
    """How many different elements of memory a read touches."""
    return 0 if read.salt is not None else math.prod(n for n, stride in zip(shape, read.strides, strict=True) if stride)


def map_reads(value: Expression, change: Callable[[Read], Read]) -> Expression:
    """An expression with each read changed. Fusion keeps expressions small, so this may recurse."""
    if isinstance(value, Formula):
        return Formula(value.text, *(map_reads(each, change) for each in value.arguments), costly=value.costly)
    return change(value) if isinstance(value, Read) else value


def pick_axes(value: Expression, axes: Sequence[int]) -> Expression:
    """Transpose, or drop axes of length 1."""
    return map_reads(value, lambda read: read._replace(strides=tuple(read.strides[axis] for axis in axes)))


def broadcast(value: Expression, rank: int) -> Expression:
    """Axes of length 1 already have the stride 0, so only the new ones are needed."""
    return map_reads(value, lambda read: read._replace(strides=(0,) * (rank - len(read.strides)) + read.strides))


def sliced(value: Expression, axis: int, start: int, count: int, step: int = 1) -> Expression:
    """Part of one axis."""

    def change(read: Read) -> Read:
        strides = list(read.strides)
        strides[axis] *= step if count > 1 else 0
        return read._replace(strides=tuple(strides), offset=read.offset + start * read.strides[axis])

    return map_reads(value, change)


def reshaped(value: Expression, old: Sizes, new: Sizes) -> Expression | None:
    """The value in another shape, if strides can express it."""
    strides = {read.strides: _restride(read.strides, old, new) for read in reads(value)}
    if None in strides.values():
        return None
    return map_reads(value, lambda read: read._replace(strides=strides[read.strides] or ()))


def _restride(strides: Sizes, old: Sizes, new: Sizes) -> Sizes | None:
    runs: list[tuple[int, int]] = []  # the old axes, merged where one stride steps through several
    for size, stride in zip(old, strides, strict=True):
        if size != 1:
            outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
            runs.append((outer * size, stride))
    result = []
    for size in reversed(new):
        if size == 1:
            result.append(0)
            continue
        left, stride = runs.pop()
        if left % size:
            return None
        result.append(stride)
        if left > size:
            runs.append((left // size, stride * size))
    return tuple(reversed(result))
