"""Cutting, joining and padding."""

from fei.errors import BadArgument, ShapeNotAgree
from fei.formats.from_onnx.converters.arithmetic import narrowed
from fei.formats.from_onnx.converters.registry import Call, converts, known
from fei.formats.from_onnx.converters.shape_tensors import (
    at_least_zero,
    elements,
    is_symbolic,
    join,
    lengths_in,
    vector,
)
from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import differ
from fei.graph.types import one_axis, some_axes
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, dim_of, length
from fei.ops.math.logic import where
from fei.ops.tensor import padding
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import max_dim
from fei.ops.tensor.indexing import slice_range
from fei.ops.tensor.slicing import slice_axis, split_axis

_OPEN_END = 2**31 - 1  # exporters write the largest int32 or int64


@converts("Concat")
def concat(call: Call, *parts: Symbol) -> Symbol:
    return narrowed(join(parts, call.get("axis", 0)), parts[0])


@converts("Split")
def split(call: Call, x: Symbol, sizes: Symbol | None = None) -> tuple[Symbol, ...]:
    axis = one_axis(call.get("axis", 0), x.ndim)
    size, count = length(x, axis), call.get("num_outputs", call.outputs)
    parts: list[DimSize] = list(call.get("split", ())) if sizes is None else lengths_in(sizes)
    if not parts and "num_outputs" in call.attributes:
        most = (size + (count - 1)) // count
        parts = [most] * (count - 1) + [size - most * (count - 1)]
    parts = parts or [size // count] * count
    dims = [dim_of(lift(each)) for each in parts]
    if differ(sum(dims), x.shape[axis]) or any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ShapeNotAgree(f"its length {x.shape[axis]} on axis {axis} cannot be cut into parts of {dims}")
    return split_axis(x, axis, parts)


def _slice_one(x: Symbol, axis: int, start: DimSize, end: DimSize, step: int) -> Symbol:
    if step == 0:
        raise BadArgument("its step cannot be 0")
    size = length(x, axis)
    if step < 0 and not at_least_zero(start):
        # Going backwards from before the front, ONNX still takes the first element, where Python takes none.
        wrapped = max_dim(start + size, 0)
        start = wrapped if isinstance(start, int) else where(start < 0, wrapped, start)
    is_open = isinstance(end, int) and (end if step > 0 else -end) >= _OPEN_END
    first, count, _ = slice_range(slice(start, None if is_open else end, step), size)
    if is_symbolic(x) and isinstance(first, int) and isinstance(count, int):
        return cast(vector(elements(x)[first::step][:count]), x.dtype)
    return slice_axis(x, axis, first, count, max(-_OPEN_END, min(step, _OPEN_END)))


@converts("Slice")
def sliced(
    call: Call,
    x: Symbol,
    starts: Symbol | None = None,
    ends: Symbol | None = None,
    axes: Symbol | None = None,
    steps: Symbol | None = None,
) -> Symbol:
    firsts = call.get("starts", ()) if starts is None else lengths_in(starts)
    lasts = call.get("ends", ()) if ends is None else lengths_in(ends)
    chosen = call.get("axes", range(len(firsts))) if axes is None else known(axes, "axes")
    strides = [1] * len(firsts) if steps is None else known(steps, "steps")
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ShapeNotAgree("it needs as many starts, ends, axes and steps")
    for axis, start, end, step in zip(some_axes(chosen, x.ndim), firsts, lasts, strides, strict=True):
        x = _slice_one(x, axis, start, end, step)
    return x


@converts("Pad")
def pad(
    call: Call, x: Symbol, pads: Symbol | None = None, fill: Symbol | None = None, axes: Symbol | None = None
) -> Symbol:
    amounts = call.get("pads", ()) if pads is None else lengths_in(pads)
    chosen = some_axes(None if axes is None else known(axes, "axes"), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise ShapeNotAgree(f"it has {len(amounts)} pads for {len(chosen)} axes")
    mode = call.get("mode", "constant")
    value = call.get("value", 0) if fill is None or 0 in fill.shape else reshape(fill, ())
    pairs = {axis: (amounts[i], amounts[i + len(chosen)]) for i, axis in enumerate(chosen)}
    widths = [
        [each if at_least_zero(each) else max_dim(each, 0) for each in pairs.get(i, (0, 0))] for i in range(x.ndim)
    ]
    if not widths:
        return x
    # A negative pad crops. It may cut into a constant border, but the other modes copy from what it leaves.
    if mode == "constant":
        return narrowed(_cropped(padding.pad(x, widths, mode, value), pairs), x)
    return padding.pad(_cropped(x, pairs), widths, mode)


def _cropped(x: Symbol, pads: dict[int, tuple[DimSize, DimSize]]) -> Symbol:
    for axis, pair in pads.items():
        front, back = (0 if at_least_zero(each) else max_dim(-each, 0) for each in pair)
        count = length(x, axis) - front - back
        if isinstance(count, int) and count < 0:
            raise ShapeNotAgree(f"the negative pads remove more than all of axis {axis}")
        x = slice_axis(x, axis, front, count)
    return x


@converts("Trilu")
def triangle(call: Call, x: Symbol, k: Symbol | None = None) -> Symbol:
    if x.ndim < 2:
        raise ShapeNotAgree("it needs at least two axes")
    rows, diagonal = length(x, -2), 0 if k is None else reshape(k, ())
    diagonals = Iota()(length(x, -1)) - reshape(Iota()(rows), [rows, 1])
    kept = diagonals >= diagonal if call.get("upper", 1) else diagonals <= diagonal
    return narrowed(where(kept, x, cast(0, x.dtype)), x)
