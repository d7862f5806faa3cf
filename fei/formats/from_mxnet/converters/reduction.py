"""Reductions, argmax, sorting, matmuls and linear algebra."""

from collections.abc import Callable
from typing import Literal

from fei import sym
from fei.formats.from_mxnet.converters.elementwise import DTypeName, in_dtype_of
from fei.formats.from_mxnet.converters.registry import Ints, compute_dtype, converts
from fei.formats.from_mxnet.converters.tensors import at_least_1d
from fei.graph.core import Symbol
from fei.graph.types import some_axes, static_shape
from fei.ops.base.size import length, lengths, product
from fei.ops.linalg import determinant, identity_like


def _register_reduction(names: str, numpy_names: str, rule: Callable[..., Symbol]) -> None:
    @converts(names)
    def reduce(x: Symbol, *, axis: Ints = (), keepdims: bool = False, exclude: bool = False) -> Symbol:
        axes = some_axes(axis or None, x.ndim)
        if exclude and axis:
            axes = tuple(dim for dim in range(x.ndim) if dim not in axes)
        return at_least_1d(in_dtype_of(x, rule(x, axes, keepdims)))

    @converts(numpy_names)
    def numpy_reduce(
        x: Symbol, *, axis: Ints | None = None, keepdims: bool = False, dtype: None = None, initial: None = None
    ) -> Symbol:
        return rule(x, axis, keepdims)


def _register_ranking(name: str, rule: Callable[..., Symbol]) -> None:
    @converts(name)
    def rank(x: Symbol, *, axis: int | None = None, keepdims: bool = False) -> Symbol:
        return at_least_1d(in_dtype_of(x, rule(x, axis, keepdims)))


_register_reduction("sum sum_axis", "_np_sum _npi_sum", sym.sum)
_register_reduction("mean", "_npi_mean", sym.mean)
_register_reduction("max max_axis", "_np_max _npi_max", sym.max)
_register_reduction("min min_axis", "_np_min _npi_min", sym.min)
_register_reduction("prod", "_np_prod _npi_prod", sym.prod)
_register_reduction("nansum", "", lambda x, *rest: sym.sum(sym.where(sym.isnan(x), 0, x), *rest))
_register_ranking("argmax", sym.argmax)
_register_ranking("argmin", sym.argmin)


@converts("argmax_channel")
def argmax_channel(x: Symbol) -> Symbol:
    return in_dtype_of(x, sym.argmax(x, 1))


@converts("norm")
def norm(
    x: Symbol, *, ord: Literal[1, 2] = 2, axis: Ints = (), keepdims: bool = False, out_dtype: None = None
) -> Symbol:
    if ord == 1:
        return at_least_1d(abs(x).sum(axis or None, keepdims))
    squares = (x * x).sum(axis or None, keepdims)
    return at_least_1d(sym.where(squares == 0, 0, sym.sqrt(sym.where(squares == 0, 1, squares))))


@converts("topk", output_count=lambda attrs: 1 + (attrs.ret_typ == "both"))
def top_k(
    x: Symbol,
    *,
    axis: int | None = -1,
    k: int = 1,
    ret_typ: Literal["indices", "value", "both"] = "indices",
    is_ascend: bool = False,
    dtype: DTypeName = "float32",
) -> Symbol | tuple[Symbol, Symbol]:
    x, axis = (sym.reshape(x, -1), 0) if axis is None else (x, axis)
    values, indices = sym.top_k(-x if is_ascend else x, k if k > 0 else static_shape((x.shape[axis],))[0], axis)
    both = (-values if is_ascend else values), sym.cast(indices, compute_dtype(dtype))
    return both if ret_typ == "both" else both[ret_typ == "indices"]


@converts("sort")
def sort(x: Symbol, *, axis: int | None = -1, is_ascend: bool = True) -> Symbol:
    return in_dtype_of(x, sym.sort(x, axis) if is_ascend else -sym.sort(-x, axis))


@converts("argsort")
def argsort(x: Symbol, *, axis: int | None = -1, is_ascend: bool = True, dtype: DTypeName = "float32") -> Symbol:
    return sym.cast(sym.argsort(x if is_ascend else -x, axis), compute_dtype(dtype))


@converts("dot")
def dot(
    a: Symbol, b: Symbol, *, transpose_a: bool = False, transpose_b: bool = False, forward_stype: None = None
) -> Symbol:
    """Sums over the last axis of a and the first of b. Transposing takes the axis at the other end instead."""
    a, b = sym.moveaxis(a, 0, -1) if transpose_a else a, sym.moveaxis(b, -1, 0) if transpose_b else b
    columns = lengths(b)[1:]
    y = a @ sym.reshape(b, (length(b, 0), product(columns)))
    return at_least_1d(sym.reshape(y, [*lengths(a)[:-1], *columns]))


@converts("batch_dot _npx_batch_dot")
def batch_dot(
    a: Symbol, b: Symbol, *, transpose_a: bool = False, transpose_b: bool = False, forward_stype: None = None
) -> Symbol:
    return (sym.swapaxes(a, -1, -2) if transpose_a else a) @ (sym.swapaxes(b, -1, -2) if transpose_b else b)


@converts("_linalg_gemm2 linalg_gemm2")
def gemm(
    a: Symbol,
    b: Symbol,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    axis: Literal[-2] = -2,
) -> Symbol:
    return batch_dot(a, b, transpose_a=transpose_a, transpose_b=transpose_b) * alpha


@converts("_linalg_potrf linalg_potrf")
def cholesky(a: Symbol) -> Symbol:
    return sym.cholesky(a)


@converts("_linalg_inverse linalg_inverse")
def inverse(a: Symbol) -> Symbol:
    return sym.solve(a, identity_like(a))


@converts("_linalg_det linalg_det")
def det(a: Symbol) -> Symbol:
    return at_least_1d(determinant(a))


@converts("_linalg_slogdet linalg_slogdet", output_count=lambda attrs: 2)
def slogdet(a: Symbol) -> tuple[Symbol, ...]:
    return tuple(map(at_least_1d, sym.slogdet(a)))
