"""Lazy elementwise expressions over strided loads from memory.

Reshaping, transposing, slicing or broadcasting an expression only changes the strides of its loads.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeGuard

from fei.backend.cpu.kernel import Sizes, contiguous
from fei.graph.core import Symbol

CHEAP_OPS = 8


@dataclass(eq=False)
class Tensor:
    """Contiguous float32 memory. `source` is set if no kernel produces it: for inputs, constants and ONNX nodes."""

    shape: Sizes
    source: Symbol | None = None

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)


class Load(NamedTuple):
    """A strided load from a tensor. With a `salt`, the tensor is an RNG key, and the load yields its random numbers."""

    tensor: Tensor
    strides: Sizes
    offset: int = 0
    salt: int | None = None


class Immediate(NamedTuple):
    """A float32 constant, as its bits."""

    bits: int


class Pointwise:
    """An elementwise operation: a C template with {0}, {1} and so on for its arguments.

    `size`, `costly` and `loads` cover the whole expression tree.
    """

    __slots__ = ("arguments", "costly", "loads", "size", "text")

    def __init__(self, text: str, *arguments: Expression, costly: bool = False) -> None:
        self.text, self.arguments, self.size, self.costly = text, arguments, 1, costly
        self.loads: dict[Load, None] = {}
        for argument in arguments:
            if isinstance(argument, Pointwise):
                self.size += argument.size
                self.costly |= argument.costly
                self.loads |= argument.loads
            elif isinstance(argument, Load):
                self.loads[argument] = None


Expression: TypeAlias = Load | Immediate | Pointwise


def is_identity(value: Expression, shape: Sizes) -> bool:
    """Whether a value is exactly the contents of one tensor."""
    if not isinstance(value, Load) or value.offset or value.salt is not None:
        return False
    return value.strides == contiguous(shape) and math.prod(shape) == value.tensor.size


def offset_range(load: Load, shape: Sizes) -> tuple[int, int]:
    """The lowest and the highest offset that a load touches."""
    spans = [(size - 1) * stride for size, stride in zip(shape, load.strides, strict=True)]
    return load.offset + sum(min(span, 0) for span in spans), load.offset + sum(max(span, 0) for span in spans)


def loads(value: Expression) -> Collection[Load]:
    """The distinct loads of an expression, in order."""
    return value.loads if isinstance(value, Pointwise) else (value,) if isinstance(value, Load) else ()


def is_cheap(value: Expression, limit: int = CHEAP_OPS) -> TypeGuard[Pointwise]:
    """Whether a value is an operation that takes less time to recompute than to store and load."""
    return isinstance(value, Pointwise) and not value.costly and value.size <= limit


def footprint(load: Load, shape: Sizes) -> int:
    """The number of distinct memory elements that a load touches."""
    return 0 if load.salt is not None else math.prod(n for n, stride in zip(shape, load.strides, strict=True) if stride)


def map_loads(value: Expression, change: Callable[[Load], Load]) -> Expression:
    """Applies `change` to every load of an expression. Fusion keeps expressions small, so recursion is safe."""
    if isinstance(value, Pointwise):
        return Pointwise(value.text, *(map_loads(x, change) for x in value.arguments), costly=value.costly)
    return change(value) if isinstance(value, Load) else value


def pick_axes(value: Expression, axes: Sequence[int]) -> Expression:
    """Permutes an expression's axes, or drops axes of length 1."""
    return map_loads(value, lambda load: load._replace(strides=tuple(load.strides[axis] for axis in axes)))


def broadcast(value: Expression, rank: int) -> Expression:
    """Adds leading axes up to `rank`. Existing axes of length 1 already have the stride 0."""
    return map_loads(value, lambda load: load._replace(strides=(0,) * (rank - len(load.strides)) + load.strides))


def sliced(value: Expression, axis: int, start: int, count: int, step: int = 1) -> Expression:
    """Slices an expression along one axis."""

    def change(load: Load) -> Load:
        strides = list(load.strides)
        strides[axis] *= step if count > 1 else 0
        return load._replace(strides=tuple(strides), offset=load.offset + start * load.strides[axis])

    return map_loads(value, change)


def reshaped(value: Expression, old: Sizes, new: Sizes) -> Expression | None:
    """The value in another shape, if strides can express it."""
    strides = {load.strides: _restride(load.strides, old, new) for load in loads(value)}
    if None in strides.values():
        return None
    return map_loads(value, lambda load: load._replace(strides=strides[load.strides] or ()))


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
        remaining, stride = runs.pop()
        if remaining % size:
            return None
        result.append(stride)
        if remaining > size:
            runs.append((remaining // size, stride * size))
    return tuple(reversed(result))
