"""Tensor types: shapes, dtypes, and the checks on them."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fei.errors import BadArgument, BadShapeValue, ShapeError
from fei.graph.symbolic_dim import Dim, SymbolicDim, differ, simpler, specialize

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[Dim, ...]
PartialShape: TypeAlias = tuple[int | None, ...]

FLOAT32, FLOAT64, INT64, BOOL = map(np.dtype, ("float32", "float64", "int64", "bool"))


class TensorType(NamedTuple):
    """A tensor's shape and dtype. `value` is set for constants, and for sizes, whose elements may be symbolic."""

    shape: Shape
    dtype: DType
    value: Array | None = None


def as_dtype(dtype: DTypeLike, owner: str) -> DType:
    """A dtype that the runtime can compute with."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise BadArgument(f"{dtype!r} is not a dtype, in {owner}.") from None
    if found.kind not in "iub" and found not in (FLOAT32, FLOAT64):
        raise BadArgument(f"{owner} cannot compute in {found}. Use float32, float64, an integer type or bool.")
    return found


def as_shape(shape: Any, owner: str) -> PartialShape:
    """Validate a user's shape. None stands for a size that is not known yet."""
    try:
        lengths = (shape,) if isinstance(shape, int | np.integer | str | bytes) else tuple(shape)
        checked = tuple(None if length is None else operator.index(length) for length in lengths)
        if all(length is None or length > 0 for length in checked) and not any(isinstance(n, bool) for n in lengths):
            return checked
    except TypeError:
        pass
    raise BadShapeValue(f"the shape of {owner} cannot be {shape!r:.80}. Give positive whole numbers or None.")


def public_shape(shape: Shape) -> PartialShape:
    """A shape with None for each symbolic size."""
    return tuple(None if isinstance(dim, SymbolicDim) else dim for dim in shape)


def is_static(shape: Shape) -> bool:
    """Whether all sizes are known."""
    return SymbolicDim not in map(type, shape)


def static_shape(shape: Shape) -> tuple[int, ...]:
    """Check that all sizes are known, and return the shape."""
    if not is_static(shape):
        specialize(*shape)
        raise ShapeError(f"the lengths in {shape} must be known in advance")
    return cast("tuple[int, ...]", shape)


def element_count(shape: Iterable[Dim]) -> Dim:
    """The product of some sizes."""
    return math.prod(shape)


def agree(a: Sequence[Dim | None], b: Sequence[Dim | None]) -> bool:
    """Whether two shapes can be equal, in which case they are assumed to be."""
    pairs = [(m, n) for m, n in zip(a, b, strict=False) if m is not None and n is not None]
    pairs.sort(key=lambda pair: not is_static(pair))  # so that nothing is assumed of shapes that differ
    return len(a) == len(b) and not any(differ(m, n) for m, n in pairs)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """NumPy's broadcasting rule. A symbolic size is assumed not to be 1."""
    if len(distinct := set(filter(None, shapes))) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = dim
            elif dim != 1 and dim != result[axis]:
                if differ(dim, result[axis]):
                    raise ShapeError(f"axis {axis} differs")
                result[axis] = simpler(result[axis], dim)
    return tuple(result)


def one_axis(axis: int, rank: int) -> int:
    """Normalize an axis to be non-negative."""
    if not -rank <= axis < rank:
        raise ShapeError(f"there is no axis {axis} among {rank}")
    return axis % rank


def some_axes(axis: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Normalize NumPy's `axis` argument to distinct, non-negative axes."""
    if axis is None:
        return tuple(range(rank))
    axes = _from_the_front((axis,) if isinstance(axis, int) else tuple(axis), rank)
    if len(set(axes)) != len(axes):
        raise BadArgument(f"{axis} names an axis twice")
    return axes


@functools.lru_cache(1024)  # every transpose and reduction asks several times
def _from_the_front(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return tuple(int(one_axis(axis, rank)) for axis in axes)
