"""Arithmetic on dimension sizes, which folds to integers wherever the result is known at trace time."""

from fei.errors import ShapeError
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import SymbolicDim, is_known
from fei.graph.tracer import tracer
from fei.ops.base.size import DimSize, dim_of
from fei.ops.math.arithmetic import maximum, minimum


def as_length(x: DimSize) -> DimSize:
    """A scalar that determines a shape, as an int if its value is known at trace time."""
    if isinstance(x, int):
        return x
    dim = dim_of(x)
    # Checks are on only for a graph that is about to run, where every size is known beforehand.
    if tracer().checked and not is_known(dim):
        raise ShapeError("a length or a bound cannot depend on a batch's values; use sym.size, or sym.take")
    return dim if isinstance(dim, int) else x


def is_nonnegative(x: DimSize | SymbolicDim) -> bool:
    """Whether an integer, static or symbolic, is provably >= 0."""
    dim = (None if x.value is None else x.value.item()) if isinstance(x, Symbol) else x
    if not isinstance(dim, SymbolicDim):
        return dim is not None and dim >= 0
    lower_bound = 0
    for names, factor in dim.terms.items():
        if names and (factor < 0 or any("//" in name or name.startswith("?") for name in names)):
            return False
        # An input's dimension is at least 1, but a computed one may be 0.
        lower_bound += factor * all(name == "N" or name.endswith("]") for name in names)
    return lower_bound >= 0


def max_dim(a: DimSize, b: DimSize) -> DimSize:
    """The larger of two dimension sizes."""
    return a if is_nonnegative(a - b) else b if is_nonnegative(b - a) else maximum(a, b)


def min_dim(a: DimSize, b: DimSize) -> DimSize:
    """The smaller of two dimension sizes."""
    return b if is_nonnegative(a - b) else a if is_nonnegative(b - a) else minimum(a, b)


def range_length(start: DimSize, stop: DimSize, step: int) -> DimSize:
    """len(range(start, stop, step))."""
    distance = max_dim(stop - start if step > 0 else start - stop, 0)
    return distance if abs(step) == 1 else (distance + (abs(step) - 1)) // abs(step)
