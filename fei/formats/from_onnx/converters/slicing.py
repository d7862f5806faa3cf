"""Concat, Split, Slice, Pad and Trilu."""

from fei.errors import BadArgument, ShapeError
from fei.formats.from_onnx.converters.arithmetic import cast_back
from fei.formats.from_onnx.converters.registry import converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import elements, is_symbolic, join, lengths_in, nonnegative, vector
from fei.formats.from_onnx.ir import NodeDef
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
def _concat(node: NodeDef, *parts: Symbol) -> Symbol:
    return cast_back(join(parts, node.get("axis", 0)), parts[0])


@converts("Split")
def _split(node: NodeDef, x: Symbol, sizes: Symbol | None = None) -> tuple[Symbol, ...]:
    axis = one_axis(node.get("axis", 0), x.ndim)
    size, count = length(x, axis), node.get("num_outputs", len(node.outputs))
    parts: list[DimSize] = list(node.get("split", ())) if sizes is None else lengths_in(sizes)
    if not parts and "num_outputs" in node.attributes:
        chunk = (size + (count - 1)) // count
        parts = [chunk] * (count - 1) + [size - chunk * (count - 1)]
    parts = parts or [size // count] * count
    dims = [dim_of(lift(part)) for part in parts]
    if differ(sum(dims), x.shape[axis]) or any(isinstance(dim, int) and dim < 0 for dim in dims):
        raise ShapeError(f"its length {x.shape[axis]} on axis {axis} cannot be cut into parts of {dims}")
    return split_axis(x, axis, parts)


def _slice_one(x: Symbol, axis: int, start: DimSize, end: DimSize, step: int) -> Symbol:
    if step == 0:
        raise BadArgument("its step cannot be 0")
    size = length(x, axis)
    if step < 0 and not nonnegative(start):
        # With a negative step, ONNX clamps a start before the front to element 0. Python gives nothing.
        wrapped = max_dim(start + size, 0)
        start = wrapped if isinstance(start, int) else where(start < 0, wrapped, start)
    is_open = isinstance(end, int) and (end if step > 0 else -end) >= _OPEN_END
    first, count, _ = slice_range(slice(start, None if is_open else end, step), size)
    if is_symbolic(x) and isinstance(first, int) and isinstance(count, int):
        return cast(vector(elements(x)[first::step][:count]), x.dtype)
    return slice_axis(x, axis, first, count, max(-_OPEN_END, min(step, _OPEN_END)))


@converts("Slice")
def _sliced(
    node: NodeDef,
    x: Symbol,
    starts: Symbol | None = None,
    ends: Symbol | None = None,
    axes: Symbol | None = None,
    steps: Symbol | None = None,
) -> Symbol:
    firsts = node.get("starts", ()) if starts is None else lengths_in(starts)
    lasts = node.get("ends", ()) if ends is None else lengths_in(ends)
    chosen = node.get("axes", range(len(firsts))) if axes is None else static_list(axes, "axes")
    strides = [1] * len(firsts) if steps is None else static_list(steps, "steps")
    if not len(firsts) == len(lasts) == len(chosen) == len(strides):
        raise ShapeError("it needs as many starts, ends, axes and steps")
    for axis, start, end, step in zip(some_axes(chosen, x.ndim), firsts, lasts, strides, strict=True):
        x = _slice_one(x, axis, start, end, step)
    return x


@converts("Pad")
def _pad(
    node: NodeDef, x: Symbol, pads: Symbol | None = None, fill: Symbol | None = None, axes: Symbol | None = None
) -> Symbol:
    amounts = node.get("pads", ()) if pads is None else lengths_in(pads)
    chosen = some_axes(None if axes is None else static_list(axes, "axes"), x.ndim)
    if len(amounts) != 2 * len(chosen):
        raise ShapeError(f"it has {len(amounts)} pads for {len(chosen)} axes")
    mode = node.get("mode", "constant")
    value = node.get("value", 0) if fill is None or 0 in fill.shape else reshape(fill, ())
    pairs = {axis: (amounts[i], amounts[i + len(chosen)]) for i, axis in enumerate(chosen)}
    widths = [[pad if nonnegative(pad) else max_dim(pad, 0) for pad in pairs.get(i, (0, 0))] for i in range(x.ndim)]
    if not widths:
        return x
    # A negative pad crops: after padding in constant mode, and before it in the other modes.
    if mode == "constant":
        return cast_back(_cropped(padding.pad(x, widths, mode, value), pairs), x)
    return padding.pad(_cropped(x, pairs), widths, mode)


def _cropped(x: Symbol, pads: dict[int, tuple[DimSize, DimSize]]) -> Symbol:
    for axis, pair in pads.items():
        front, back = (0 if nonnegative(pad) else max_dim(-pad, 0) for pad in pair)
        count = length(x, axis) - front - back
        if isinstance(count, int) and count < 0:
            raise ShapeError(f"the negative pads remove more than all of axis {axis}")
        x = slice_axis(x, axis, front, count)
    return x


@converts("Trilu")
def _triangle(node: NodeDef, x: Symbol, k: Symbol | None = None) -> Symbol:
    if x.ndim < 2:
        raise ShapeError("it needs at least two axes")
    rows, diagonal = length(x, -2), 0 if k is None else reshape(k, ())
    diagonals = Iota()(length(x, -1)) - reshape(Iota()(rows), [rows, 1])
    kept = diagonals >= diagonal if node.get("upper", 1) else diagonals <= diagonal
    return cast_back(where(kept, x, cast(0, x.dtype)), x)
