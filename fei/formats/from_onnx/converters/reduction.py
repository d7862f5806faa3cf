"""Reductions, ArgMax, TopK, cumulative sums and products, and Einsum."""

from collections.abc import Callable

import numpy as np

from fei.formats.from_onnx.converters.arithmetic import cast_back, require_signed_range, sort_key, truncated_quotient
from fei.formats.from_onnx.converters.registry import converts, static_list
from fei.formats.from_onnx.converters.reshape import listed_axes
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Op, Symbol, lift
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import BOOL, FLOAT64, INT64, TensorType, one_axis, some_axes
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, filled_like
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math import reduction
from fei.ops.math.exponential import log, sqrt
from fei.ops.math.logic import where
from fei.ops.tensor.cumulative import Cumsum, prod
from fei.ops.tensor.dims import min_dim
from fei.ops.tensor.einsum import einsum
from fei.ops.tensor.gather_scatter import take_along_axis
from fei.ops.tensor.slicing import concatenate, flip_axis, slice_axis
from fei.ops.tensor.sorting import argmax, argmin, top_k

Axes = tuple[int, ...]


def _as_float(x: Symbol) -> Symbol:
    return x if x.dtype.kind == "f" else cast(x, FLOAT64)


def _mean(x: Symbol, axes: Axes, keep: bool) -> Symbol:
    if x.dtype.kind == "f":
        return reduction.mean(x, axes, keep)
    return truncated_quotient(reduction.sum(x, axes, keep), lift(product([length(x, axis) for axis in axes])))


def _norm(x: Symbol, axes: Axes, keep: bool) -> Symbol:
    total = _as_float(reduction.sum(x * x, axes, keep))
    return where(total == 0, 0, sqrt(where(total == 0, 1, total)))  # so that a row of zeros has the gradient 0


_REDUCTIONS: dict[str, Callable[[Symbol, Axes, bool], Symbol]] = {
    "ReduceL1": lambda x, axes, keep: reduction.sum(abs(x), axes, keep),
    "ReduceL2": _norm,
    "ReduceLogSum": lambda x, axes, keep: log(_as_float(reduction.sum(x, axes, keep))),
    "ReduceLogSumExp": lambda x, axes, keep: reduction.logsumexp(_as_float(x), axes, keep),
    "ReduceMax": reduction.max,
    "ReduceMean": _mean,
    "ReduceMin": reduction.min,
    "ReduceProd": prod,
    "ReduceSum": reduction.sum,
    "ReduceSumSquare": lambda x, axes, keep: reduction.sum(x * x, axes, keep),
}


def _of_nothing(op_type: str, x: Symbol) -> float:
    """The identity of a reduction, which is its result on an empty input."""
    if op_type in ("ReduceMax", "ReduceMin", "ReduceLogSum", "ReduceLogSumExp"):
        limits = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else (-np.inf, np.inf)
        return ((False, True) if x.dtype == BOOL else limits)[op_type == "ReduceMin"]
    return int(op_type == "ReduceProd")


@converts(*_REDUCTIONS)
def _reduce(node: NodeDef, x: Symbol, axes: Symbol | None = None) -> Symbol:
    require_signed_range(x)
    listed, keep = listed_axes(node, axes), bool(node.get("keepdims", 1))
    chosen = some_axes(listed if listed or node.get("noop_with_empty_axes") else None, x.ndim)
    if 0 in x.shape:
        shape = [1 if axis in chosen else size for axis, size in enumerate(lengths(x)) if keep or axis not in chosen]
        return broadcast_to(cast(_of_nothing(node.op_type, x), x.dtype), shape)
    return cast_back(_REDUCTIONS[node.op_type](x, chosen, keep), x)


@converts("ArgMax", "ArgMin")
def _position(node: NodeDef, x: Symbol) -> Symbol:
    x, find = sort_key(x), argmax if node.op_type == "ArgMax" else argmin
    axis, keep = one_axis(node.get("axis", 0), x.ndim), bool(node.get("keepdims", 1))
    if node.get("select_last_index"):
        return length(x, axis) - 1 - find(flip_axis(x, axis), axis, keep)
    return find(x, axis, keep)


class DynamicTopK(Op):
    """The indices of the `count` largest elements along an axis. Unlike in `top_k`, `count` may be symbolic."""

    axis: int

    def infer(self, x: Symbol, count: Symbol) -> TensorType:
        return TensorType((*x.shape[: self.axis], dim_of(count), *x.shape[self.axis + 1 :]), INT64)

    def emit(self, onnx: Emitter, x: Symbol, count: Symbol) -> str:
        return onnx.node_with_outputs(2, "TopK", x, [count], axis=self.axis)[1]


@converts("TopK")
def _ranked(node: NodeDef, x: Symbol, k: Symbol | None = None) -> tuple[Symbol, Symbol]:
    axis, count = one_axis(node.get("axis", -1), x.ndim), node.get("k") if k is None else lengths_in(k)[0]
    if isinstance(count, int) and count == 0:
        nothing = slice_axis(x, axis, 0, 0)
        return nothing, cast(nothing, INT64)
    keys = x if x.dtype.kind == "f" else cast(sort_key(x), INT64)
    if not node.get("largest", 1):
        keys = -keys if x.dtype.kind == "f" else -1 - keys  # negating the minimum integer would overflow
    indices = top_k(keys, count, axis)[1] if isinstance(count, int) else DynamicTopK(axis)(keys, count)
    return take_along_axis(x, indices, axis), indices


def _shifted(x: Symbol, axis: int, places: DimSize, reverse: bool, fill: int) -> Symbol:
    border = filled_like(slice_axis(x, axis, 0, places), fill)
    rest = slice_axis(x, axis, places if reverse else 0, length(x, axis) - places)
    return cast(concatenate([rest, border] if reverse else [border, rest], axis), x.dtype)


@converts("CumSum")
def _running_sum(node: NodeDef, x: Symbol, along: Symbol) -> Symbol:
    axis, reverse = one_axis(static_list(along, "axis")[0], x.ndim), bool(node.get("reverse"))
    if node.get("exclusive") and 0 not in x.shape:
        x = _shifted(x, axis, 1, reverse, 0)  # since subtracting x afterwards would lose digits
    return cast_back(Cumsum(axis, reverse)(x), x)


@converts("CumProd")
def _running_product(node: NodeDef, x: Symbol, along: Symbol) -> Symbol:
    axis, reverse = one_axis(static_list(along, "axis")[0], x.ndim), bool(node.get("reverse"))
    if 0 in x.shape:
        return x
    size, result = length(x, axis), _shifted(x, axis, 1, reverse, 1) if node.get("exclusive") else x
    # Hillis-Steele scan. It never divides, so zeros have the right gradient.
    for power in range((size - 1).bit_length() if isinstance(size, int) else 31):
        result = result * _shifted(result, axis, min_dim(2**power, size), reverse, 1)
    return cast_back(result, x)


@converts("Einsum")
def _einstein_sum(node: NodeDef, *operands: Symbol) -> Symbol:
    return cast_back(einsum(node.get("equation", "").replace(" ", ""), *operands), operands[0])
