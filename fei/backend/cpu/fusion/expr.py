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
from fei.graph.symbolic_dim import Dim, nominal, quotient
from fei.graph.types import BOOL, FLOAT32, DType

CHEAP_OPS = 8


@dataclass(eq=False)
class Tensor:
    """Contiguous memory. `source` is set if no kernel produces it: for inputs, constants and ONNX nodes.

    Booleans are stored in float32, as 0.0 and 1.0.
    """

    shape: Sizes
    source: Symbol | None = None
    dtype: DType = FLOAT32

    def __post_init__(self) -> None:
        self.size = math.prod(self.shape)
        dtype = self.dtype if self.source is None else self.source.dtype
        self.dtype = FLOAT32 if dtype == BOOL else dtype


class Load(NamedTuple):
    """A strided load from a tensor. With a `salt`, the tensor is an RNG key, and the load yields its counters."""

    tensor: Tensor
    strides: Sizes
    offset: Dim = 0
    salt: int | None = None


class Immediate(NamedTuple):
    """A float constant, as its bits."""

    bits: int
    is_float64: bool = False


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


def offset_range(load: Load, shape: Sizes) -> tuple[Dim, Dim]:
    """The lowest and the highest offset that a load touches."""
    low = high = load.offset
    for size, stride in zip(shape, load.strides, strict=True):
        if nominal(stride) < 0:  # a product of sizes and a step, so its sign is the same in every run
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def loads(value: Expression) -> Collection[Load]:
    """The distinct loads of an expression, in order."""
    return value.loads if isinstance(value, Pointwise) else (value,) if isinstance(value, Load) else ()


def is_cheap(value: Expression, limit: int = CHEAP_OPS) -> TypeGuard[Pointwise]:
    """Whether a value is an operation that takes less time to recompute than to store and load."""
    return isinstance(value, Pointwise) and not value.costly and value.size <= limit


def footprint(load: Load, shape: Sizes) -> Dim:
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


def sliced(value: Expression, axis: int, start: Dim, count: Dim, step: int = 1) -> Expression:
    """Slices an expression along one axis."""

    def change(load: Load) -> Load:
        strides = list(load.strides)
        strides[axis] *= 0 if count == 1 else step
        return load._replace(strides=tuple(strides), offset=load.offset + start * load.strides[axis])

    return map_loads(value, change)


def reshaped(value: Expression, old: Sizes, new: Sizes) -> Expression | None:
    """The value in another shape, if strides can express it."""
    strides = {load.strides: _restride(load.strides, old, new) for load in loads(value)}
    if None in strides.values():
        return None
    return map_loads(value, lambda load: load._replace(strides=strides[load.strides] or ()))


def _restride(strides: Sizes, old: Sizes, new: Sizes) -> Sizes | None:
    if strides == contiguous(old):
        return contiguous(new)
    runs: list[tuple[Dim, Dim]] = []  # the old axes, merged where one stride steps through several
    for size, stride in zip(old, strides, strict=True):
        if size != 1:
            outer = runs.pop()[0] if runs and runs[-1][1] == size * stride else 1
            runs.append((outer * size, stride))
    result: list[Dim] = []
    for size in reversed(new):
        if size == 1:
            result.append(0)
            continue
        if not runs or (rest := quotient(runs[-1][0], size)) is None:
            return None
        result.append(stride := runs.pop()[1])
        if rest != 1:
            runs.append((rest, stride * size))
    return None if runs else tuple(reversed(result))
