"""Constant folding for run-time sizes: what depends only on the inputs' shapes is computed in NumPy before a run."""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from fei.graph.core import ConstantOp, Node, Op, Symbol
from fei.graph.symbolic_dim import (
    Dim,
    NeedsStaticSizes,
    SizeValues,
    input_sizes,
    is_known,
    nominal,
    run_time_size,
    specialize,
)
from fei.graph.types import Array, TensorType, is_static, static_shape
from fei.graph.variable import Input

_MAX_ELEMENTS = 32  # enough for any shape


class HostValue(Input, eq=False):
    """A small tensor that `compute` gives from the sizes. Equal names mean equal values.

    `typical` is its value at the nominal sizes, and `sizes` are the input sizes that it depends on.
    """

    compute: Callable[[SizeValues], Array]
    typical: Array
    sizes: frozenset[str]


def constant_value(x: Symbol) -> Array | None:
    """The value of x, if it is known in the trace and holds no symbolic size."""
    return None if x.value is None or x.value.dtype == object else x.value


def evaluate_node(node: Node, values: dict[Symbol, Array], host_value: Callable[[HostValue], Array]) -> bool:
    """Add a node's outputs to `values`, which has its inputs. Return False if its operator declines to be evaluated."""
    if isinstance(op := node.op, ConstantOp | HostValue):
        result = op.value if isinstance(op, ConstantOp) else host_value(op)
    else:
        with np.errstate(all="ignore"):
            result = op.evaluate(*(values[x] for x in node.inputs))
    if result is not None:
        arrays = result if isinstance(result, tuple | list) else (result,)
        values.update((y, np.asarray(z).astype(y.dtype, copy=False)) for y, z in zip(node.outputs, arrays, strict=True))
    return result is not None


def from_dims(type: TensorType) -> HostValue | None:
    """The host value for a tensor whose elements are dimensions, if all of those are known before a run."""
    dims = type.value
    if dims is None or dims.dtype != object or not all(map(is_known, dims.flat)):
        return None

    def gather(size_of: Callable[[Dim], int]) -> Array:
        return np.array([size_of(dim) for dim in dims.flat], type.dtype).reshape(dims.shape)

    typical = gather(nominal)
    name = f"{type.dtype} {dims.tolist()}"
    return HostValue(name, type, lambda sizes: gather(sizes.__getitem__), typical, input_sizes(dims.flat))


def from_op(op: Op, inputs: Sequence[Symbol], type: TensorType) -> HostValue | None:
    """The host value for an operator's one output, if its inputs are host values and constants."""
    leaves = [leaf for x in inputs if isinstance(leaf := x.node.op, HostValue | ConstantOp)]
    hosted = [leaf for leaf in leaves if isinstance(leaf, HostValue)]
    if len(leaves) < len(inputs) or not hosted or not op.has("evaluate") or not is_static(type.shape):
        return None
    if any(np.prod(static_shape(shape)) > _MAX_ELEMENTS for shape in (type.shape, *(x.shape for x in inputs))):
        return None

    def evaluate(value_of: Callable[[HostValue], Array]) -> Array | None:
        with np.errstate(all="ignore"):
            result = op.evaluate(*(value_of(leaf) if isinstance(leaf, HostValue) else leaf.value for leaf in leaves))
            return None if result is None else np.asarray(result).astype(type.dtype)

    if (typical := evaluate(lambda leaf: leaf.typical)) is None:
        return None
    operands = [
        leaf.name if isinstance(leaf, HostValue) else (leaf.value.dtype, leaf.value.tolist()) for leaf in leaves
    ]
    name = f"?{op.kind}.{hashlib.sha256(repr((op, operands)).encode()).hexdigest()[:16]}"
    sizes = frozenset().union(*(leaf.sizes for leaf in hosted))

    def compute(values: SizeValues) -> Array:
        return np.asarray(evaluate(lambda leaf: leaf.compute(values)))

    def element(i: int) -> Dim:
        return run_time_size(f"{name}.{i}", int(typical.flat[i]), lambda values: int(compute(values).flat[i]), sizes)

    if type.dtype.kind != "i":
        return HostValue(name, type, compute, typical, sizes)
    # Integers get names, since they may become dimensions.
    dims = np.array([element(i) for i in range(typical.size)], object).reshape(typical.shape)
    return from_dims(type._replace(value=dims))


def specialize_on(symbols: Iterable[Symbol | None]) -> None:
    """Ask for a step in which these symbols have static shapes, and those that are host values are constants."""
    for x in (x for x in symbols if x is not None):
        specialize(*x.shape)
        if isinstance(x.node.op, HostValue):
            raise NeedsStaticSizes(x.node.op.sizes)
