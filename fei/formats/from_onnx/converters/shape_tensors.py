"""Shape tensors: the short integer vectors with which models compute shapes.

With static shapes they are constants. With symbolic dimensions they are computed element by element, so that one
unknown size does not hide the others.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fei.graph.core import Op, Symbol, lift
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.types import BOOL, INT64, TensorType, broadcast_shapes, element_count, static_shape
from fei.ops.base.elementwise import Cast, cast
from fei.ops.base.reshape import Reshape, reshape
from fei.ops.base.size import DimSize, Size
from fei.ops.math.arithmetic import Add, FloorDivide, Maximum, Minimum, Mod, Multiply
from fei.ops.tensor.dims import as_length, is_nonnegative
from fei.ops.tensor.gather_scatter import GatherRows
from fei.ops.tensor.slicing import Concatenate, concatenate

_MAX_LENGTH = 24  # enough for a pair of pads on every axis


class SymbolicInts(Op):
    """An identity that gives each run-time integer a symbolic name, so that a vector of them has a value."""

    def infer(self, x: Symbol) -> TensorType:
        shape = static_shape(x.shape)
        names = [SymbolicDim(f"?{x.node.serial}.{x.index}.{i}") for i in range(int(np.prod(shape)))]
        return TensorType(shape, x.dtype, np.array(names, object).reshape(shape))

    def simplify(self, x: Symbol) -> Symbol | None:
        return None if x.value is None else x

    def expand(self, x: Symbol) -> Symbol:
        return x

    def gradient(self, dy: Symbol, y: Symbol, x: Symbol) -> None:
        return None


def is_short(x: Symbol) -> bool:
    """Whether x could be a dimension size, a shape, or a condition on one."""
    count = element_count(x.shape)
    return x.dtype.kind in "ib" and x.ndim < 2 and isinstance(count, int) and 0 < count <= _MAX_LENGTH


def is_symbolic(x: Symbol) -> bool:
    """Whether x is a short vector or a scalar that is partly known."""
    if not is_short(x):
        return False
    return x.dtype == BOOL and isinstance(x.node.op, Concatenate) if x.value is None else x.value.dtype == object


def elements(x: Symbol) -> list[Symbol]:
    """The elements of x as scalars. If x was concatenated from scalars, these are the original symbols."""
    if x.ndim == 0:
        return [x]
    if isinstance(x.node.op, Reshape) or (isinstance(x.node.op, Concatenate) and x.ndim == 1):
        parts = x.node.inputs[:1] if isinstance(x.node.op, Reshape) else x.node.inputs
        return [item for part in parts for item in elements(part)]
    flat = reshape(x, [int(np.prod(static_shape(x.shape)))])
    return [GatherRows(0)(flat, i) for i in range(static_shape(flat.shape)[0])]


def lengths_in(x: Symbol) -> list[DimSize]:
    """The elements of a shape tensor: ints where they are known, and otherwise scalar symbols."""
    return [as_length(cast(item, INT64)) for item in elements(x)]


def vector(items: Sequence[DimSize]) -> Symbol:
    """Stack scalars into a vector."""
    return join([reshape(item, [1]) for item in items]) if items else lift(np.zeros(0, INT64))


def join(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    """Like `concatenate`, but keeps the known values of some parts even if others are unknown."""
    short = all(is_short(part) or part.shape == (0,) for part in parts)
    if short and parts[0].dtype != BOOL and any(part.value is not None for part in parts):
        parts = [SymbolicInts()(part) for part in parts]
    return concatenate(list(parts), axis)


def map_elements(scalar_rule: Callable[..., DimSize], rule: Callable[..., Symbol], *inputs: Symbol) -> Symbol:
    """Apply `scalar_rule` to each element of partly known shape tensors, or `rule` to any other inputs."""
    if not (all(map(is_short, inputs)) and any(map(is_symbolic, inputs))):
        return rule(*inputs)
    shape = static_shape(broadcast_shapes(*(x.shape for x in inputs)))
    columns = [elements(x) for x in inputs]
    results = [lift(scalar_rule(*(items[i % len(items)] for items in columns))) for i in range(max(shape, default=1))]
    results = [y if y.dtype == BOOL else SymbolicInts()(cast(y, INT64)) for y in results]
    return vector(results) if shape else results[0]


def nonnegative(x: DimSize, depth: int = 8) -> bool:
    """Whether a scalar is provably non-negative, judging also by how it was computed."""
    if is_nonnegative(x):
        return True
    if isinstance(x, int) or not depth:
        return False
    op, inputs = x.node.op, (nonnegative(operand, depth - 1) for operand in x.node.inputs)
    if isinstance(op, Add | Multiply | FloorDivide | Minimum | Mod | SymbolicInts | Cast):
        return x.dtype == INT64 and all(inputs)
    return isinstance(op, Size) or (isinstance(op, Maximum) and any(inputs))
