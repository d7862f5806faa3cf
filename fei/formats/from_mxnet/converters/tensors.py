"""Creating, reshaping, slicing and indexing."""

import itertools
from typing import Literal

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet.converters.elementwise import DTypeName
from fei.formats.from_mxnet.converters.layers import clipped, integer_ids
from fei.formats.from_mxnet.converters.registry import Ints, compute_dtype, converts, mxnet_dtype
from fei.graph.core import Symbol
from fei.graph.tracer import tracer
from fei.graph.types import one_axis, some_axes
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import INDICES
from fei.ops.tensor.slicing import slice_axis

Bounds = tuple[int | None, ...]
Mode = Literal["clip", "wrap", "raise"]


def _created(x: Symbol, dtype: str) -> Symbol:
    return sym.cast(x, tracer().float_type if dtype == "float32" else compute_dtype(dtype))


@converts("_full", creates=True)
def full(*, shape: Ints, value: float, dtype: DTypeName = "float32") -> Symbol:
    """A size of 0 is unknown: see `MXNetOp.stretched`."""
    return _created(sym.full([max(size, 1) for size in shape], value), dtype)


@converts("_zeros _npi_zeros", creates=True)
def zeros(*, shape: Ints, dtype: DTypeName = "float32") -> Symbol:
    return full(shape=shape, value=0.0, dtype=dtype)


@converts("_ones _npi_ones", creates=True)
def ones(*, shape: Ints, dtype: DTypeName = "float32") -> Symbol:
    return full(shape=shape, value=1.0, dtype=dtype)


@converts("_arange", creates=True)
def arange(
    *,
    start: float = 0.0,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: Literal[False] = False,
    dtype: DTypeName = "float32",
) -> Symbol:
    return _created(sym.repeat(sym.arange(start, stop, step), repeat), dtype)


@converts("_contrib_arange_like _npx_arange_like")
def arange_like(
    x: Symbol, *, start: float = 0.0, step: float = 1.0, repeat: int = 1, axis: int | None = None
) -> Symbol:
    shape = lengths(x) if axis is None else [length(x, axis)]
    return sym.reshape(sym.cast(Iota()(product(shape)) // repeat * step + start, mxnet_dtype(x)), shape)


@converts("shape_array")
def shape_array(x: Symbol) -> Symbol:
    return sym.cast(sym.stack(lengths(x)), compute_dtype("int64"))


def _decoded(codes: Ints, old: list[DimSize]) -> list[DimSize]:
    """Decode Reshape's codes: 0 copies a size, -1 is inferred, -2 copies the rest, -3 merges two, -4 splits one."""
    new: list[DimSize] = []
    remaining, at = list(codes), 0
    while remaining:
        match code := remaining.pop(0):
            case 0:
                new.append(old[at])
            case -2:
                new += old[at:]
                at = len(old)
            case -3:
                new.append(old[at] * old[at + 1])
                at += 1
            case -4:
                a, b = remaining.pop(0), remaining.pop(0)
                new += [old[at] // b if a == -1 else a, old[at] // a if b == -1 else b]
            case _:
                new.append(code)
        at += 1
    return new


@converts("Reshape reshape", rearranges=True)
def reshape(
    x: Symbol, *, shape: Ints = (), reverse: bool = False, target_shape: Ints = (), keep_highest: bool = False
) -> Symbol:
    if not shape:  # the oldest files write 0 for the length to infer
        shape = tuple(0 if keep_highest and not axis else size or -1 for axis, size in enumerate(target_shape))
    order = -1 if reverse else 1
    return sym.reshape(x, _decoded(shape[::order], lengths(x)[::order])[::order])


@converts("_np_reshape _npi_reshape", rearranges=True)
def numpy_reshape(x: Symbol, *, newshape: Ints, order: Literal["C"] = "C") -> Symbol:
    return sym.reshape(x, newshape)


@converts("reshape_like _npx_reshape_like", rearranges=True)
def reshape_like(
    x: Symbol,
    like: Symbol,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Symbol:
    shape = lengths(x)
    shape[lhs_begin:lhs_end] = lengths(like)[rhs_begin:rhs_end]
    return sym.reshape(x, shape)


@converts("transpose _np_transpose _npi_transpose", rearranges=True)
def transpose(x: Symbol, *, axes: Ints = ()) -> Symbol:
    return sym.transpose(x, axes or None)


@converts("SwapAxis swapaxes _npi_swapaxes", rearranges=True)
def swap_axis(x: Symbol, *, dim1: int = 0, dim2: int = 0) -> Symbol:
    return sym.swapaxes(x, dim1, dim2)


@converts("expand_dims _npi_expand_dims", rearranges=True)
def expand_dims(x: Symbol, *, axis: int) -> Symbol:
    return sym.expand_dims(x, axis)


def at_least_1d(x: Symbol) -> Symbol:
    """Reshape a scalar to (1,), since MXNet has no scalars."""
    return x if x.ndim else sym.reshape(x, 1)


@converts("squeeze", rearranges=True)
def squeeze(x: Symbol, *, axis: Ints | None = None) -> Symbol:
    return at_least_1d(sym.squeeze(x, axis))


@converts("Concat concat _rnn_param_concat")
def concat(first: Symbol, *others: Symbol, dim: int = 1) -> Symbol:
    return sym.concatenate([first, *others], dim)


@converts("stack _npi_stack", same_shapes=True)
def stack(first: Symbol, *others: Symbol, axis: int = 0) -> Symbol:
    return sym.stack([first, *others], axis)


@converts("SliceChannel split", output_count=lambda attrs: attrs.num_outputs, rearranges=True)
def slice_channel(x: Symbol, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> tuple[Symbol, ...]:
    return tuple(squeeze(part, axis=(axis,)) if squeeze_axis else part for part in sym.split(x, num_outputs, axis))


@converts("slice crop _npx_slice", rearranges=True)
def slice_(x: Symbol, *, begin: Bounds, end: Bounds, step: Bounds = ()) -> Symbol:
    return x[tuple(slice(*bounds) for bounds in itertools.zip_longest(begin, end, step))]


@converts("slice_axis", rearranges=True)
def slice_one_axis(x: Symbol, *, axis: int, begin: int = 0, end: int | None = None) -> Symbol:
    return x[(*[slice(None)] * one_axis(axis, x.ndim), slice(begin, end))]


@converts("slice_like", rearranges=True)
def slice_like(x: Symbol, like: Symbol, *, axes: Ints = ()) -> Symbol:
    for axis in some_axes(axes or None, x.ndim):
        if isinstance(spare := length(x, axis) - length(like, axis), int) and spare < 0:
            raise ShapeError(f"axis {axis} is shorter than the one to match")
        x = slice_axis(x, axis, 0, length(like, axis))
    return x


@converts("reverse flip", rearranges=True)
def reverse(x: Symbol, *, axis: Ints) -> Symbol:
    return sym.flip(x, axis)


@converts("tile _npi_tile", rearranges=True)
def tile(x: Symbol, *, reps: Ints) -> Symbol:
    return sym.tile(x, reps)


@converts("repeat", rearranges=True)
def repeat(x: Symbol, *, repeats: int, axis: int | None = None) -> Symbol:
    return sym.repeat(x, repeats, axis)


@converts("Pad pad")
def pad(
    x: Symbol, *, mode: Literal["constant", "edge", "reflect"], pad_width: Ints, constant_value: float = 0
) -> Symbol:
    pairs = list(zip(pad_width[::2], pad_width[1::2], strict=True))
    return sym.pad(x, pairs, mode, constant_value if mode == "constant" else 0)


def _broadcast(x: Symbol, sizes: dict[int, DimSize]) -> Symbol:
    sizes = {one_axis(axis, x.ndim): size for axis, size in sizes.items()}
    return sym.broadcast_to(x, [sizes.get(axis, size) for axis, size in enumerate(lengths(x))])


@converts("broadcast_to", rearranges=True)
def broadcast_to(x: Symbol, *, shape: Ints) -> Symbol:
    return _broadcast(x, {axis: size for axis, size in enumerate(shape) if size})


@converts("broadcast_axis broadcast_axes", rearranges=True)
def broadcast_axis(x: Symbol, *, axis: Ints = (), size: Ints = ()) -> Symbol:
    return _broadcast(x, dict(zip(axis, size, strict=True)))


@converts("broadcast_like _npx_broadcast_like", rearranges=True)
def broadcast_like(x: Symbol, like: Symbol, *, lhs_axes: Ints = (), rhs_axes: Ints = ()) -> Symbol:
    pairs = zip(lhs_axes or range(x.ndim), rhs_axes or range(like.ndim), strict=True)
    return _broadcast(x, {mine: length(like, theirs) for mine, theirs in pairs})


def _in_range(ids: Symbol, count: DimSize, mode: Mode) -> Symbol:
    return clipped(ids, count) if mode == "clip" else integer_ids(ids) % count if mode == "wrap" else integer_ids(ids)


@converts("take", slots=(None, INDICES))
def take(x: Symbol, ids: Symbol, *, axis: int = 0, mode: Mode = "clip") -> Symbol:
    return sym.take(x, _in_range(ids, length(x, axis), mode), axis)


@converts("pick batch_take choose_element_0index _npx_pick", slots=(None, INDICES))
def pick(x: Symbol, ids: Symbol, *, axis: int = -1, keepdims: bool = False, mode: Mode = "clip") -> Symbol:
    axis = one_axis(axis, x.ndim)
    shape = [1 if i == axis else size for i, size in enumerate(lengths(x))]
    picked = sym.take_along_axis(x, sym.reshape(_in_range(ids, length(x, axis), mode), shape), axis)
    return picked if keepdims else squeeze(picked, axis=(axis,))


@converts("gather_nd _npx_gather_nd", slots=(None, INDICES))
def gather_nd(x: Symbol, ids: Symbol) -> Symbol:
    return at_least_1d(x[tuple(sym.unstack(integer_ids(ids), 0))])


@converts("one_hot _npx_one_hot", slots=(INDICES,))
def one_hot(
    ids: Symbol, *, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: DTypeName = "float32"
) -> Symbol:
    is_on = sym.expand_dims(integer_ids(ids), -1) == Iota()(depth)
    return _created(sym.where(is_on, on_value, off_value), dtype)
