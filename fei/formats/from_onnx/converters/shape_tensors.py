"""The short integer vectors that models compute their shapes with.

With concrete shapes they are constants. With unknown lengths they are worked out one element at a time, so that one
length that is not known does not hide the others.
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

_LONGEST = 24  # enough for a pair of pads on every axis


class Named(Op):
    """Integers that only a run can tell, each with a name, so that a vector that holds them still has a value."""

    def infer(self, x: Symbol) -> TensorType:
        shape = static_shape(x.shape)
        names = [SymbolicDim(f"?{x.node.serial}.{x.index}.{i}") for i in range(int(np.prod(shape)))]
        return TensorType(shape, x.dtype, np.array(names, object).reshape(shape))

    def simplify(self, x: Symbol) -> Symbol | None:
        return None if x.value is None else x

    def expand(self, x: Symbol) -> Symbol:
        return x

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> None:
        return None


def is_short(x: Symbol) -> bool:
    """Whether x could be a length, a shape, or a condition on one."""
    count = element_count(x.shape)
    return x.dtype.kind in "ib" and x.ndim < 2 and isinstance(count, int) and 0 < count <= _LONGEST


def is_symbolic(x: Symbol) -> bool:
    """Whether x is a short vector or a scalar that is partly known."""
    if not is_short(x):
        return False
    return x.dtype == BOOL and isinstance(x.node.op, Concatenate) if x.value is None else x.value.dtype == object


def elements(x: Symbol) -> list[Symbol]:
    """The scalars in x: where it was put together from scalars, those themselves."""
    if x.ndim == 0:
        return [x]
    if isinstance(x.node.op, Reshape) or (isinstance(x.node.op, Concatenate) and x.ndim == 1):
        parts = x.node.inputs[:1] if isinstance(x.node.op, Reshape) else x.node.inputs
        return [each for part in parts for each in elements(part)]
    flat = reshape(x, [int(np.prod(static_shape(x.shape)))])
    return [GatherRows(0)(flat, i) for i in range(static_shape(flat.shape)[0])]


def lengths_in(x: Symbol) -> list[DimSize]:
    """The elements of an input that decides a shape: ints where they are known."""
    return [as_length(cast(each, INT64)) for each in elements(x)]


def vector(items: Sequence[DimSize]) -> Symbol:
    """Some scalars side by side."""
    return join([reshape(each, [1]) for each in items]) if items else lift(np.zeros(0, INT64))


def join(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    """`concatenate`, which keeps what is known of some parts even if nothing is known of others."""
    short = all(is_short(each) or each.shape == (0,) for each in parts)
    if short and parts[0].dtype != BOOL and any(each.value is not None for each in parts):
        parts = [Named()(each) for each in parts]
    return concatenate(list(parts), axis)


def each_element(scalar_rule: Callable[..., DimSize], rule: Callable[..., Symbol], *inputs: Symbol) -> Symbol:
    """An elementwise operator: `scalar_rule` on each element of partly known sizes, and otherwise `rule`."""
    if not (all(map(is_short, inputs)) and any(map(is_symbolic, inputs))):
        return rule(*inputs)
    shape = static_shape(broadcast_shapes(*(each.shape for each in inputs)))
    columns = [elements(each) for each in inputs]
    results = [lift(scalar_rule(*(each[i % len(each)] for each in columns))) for i in range(max(shape, default=1))]
    results = [each if each.dtype == BOOL else Named()(cast(each, INT64)) for each in results]
    return vector(results) if shape else results[0]


def at_least_zero(x: DimSize, depth: int = 8) -> bool:
    """`is_nonnegative`, which also looks at how the scalar was computed."""
    if is_nonnegative(x):
        return True
    if isinstance(x, int) or not depth:
        return False
    op, inputs = x.node.op, (at_least_zero(each, depth - 1) for each in x.node.inputs)
    if isinstance(op, Add | Multiply | FloorDivide | Minimum | Mod | Named | Cast):
        return x.dtype == INT64 and all(inputs)
    return isinstance(op, Size) or (isinstance(op, Maximum) and any(inputs))
