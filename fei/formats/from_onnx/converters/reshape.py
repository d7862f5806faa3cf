"""Reading shapes, and giving the same elements another one."""

from fei.errors import BadArgument, ShapeNotAgree
from fei.formats.from_onnx.converters.registry import Call, converts, known
from fei.formats.from_onnx.converters.shape_tensors import lengths_in, vector
from fei.graph.core import Symbol, lift
from fei.graph.types import one_axis
from fei.ops.base import reshape as shaping
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math.logic import where
from fei.ops.tensor import manipulation as axis_ops
from fei.ops.tensor import manipulation as repeating


def listed_axes(call: Call, axes: Symbol | None) -> list[int]:
    """The axes, which older opsets give as an attribute and newer ones as an input."""
    return list(call.get("axes", ())) if axes is None else known(axes, "axes")


@converts("Shape")
def shape_of(call: Call, x: Symbol) -> Symbol:
    return vector(lengths(x)[call.get("start") : call.get("end")])


@converts("Size")
def size_of(call: Call, x: Symbol) -> Symbol:
    return lift(product(lengths(x)))


@converts("Reshape")
def reshape(call: Call, x: Symbol, shape: Symbol) -> Symbol:
    wanted = lengths_in(shape)
    for axis, size in enumerate(wanted):
        if isinstance(size, int) and size == 0 and not call.get("allowzero"):
            wanted[axis] = length(x, one_axis(axis, x.ndim))
    return shaping.reshape(x, wanted)


@converts("Flatten")
def flatten(call: Call, x: Symbol) -> Symbol:
    axis, shape = call.get("axis", 1), lengths(x)
    if abs(axis) > x.ndim:
        raise ShapeNotAgree(f"there is no axis {axis} among {x.ndim}")
    return shaping.reshape(x, [product(shape[:axis]), product(shape[axis:])])


@converts("Squeeze")
def squeeze(call: Call, x: Symbol, axes: Symbol | None = None) -> Symbol:
    return axis_ops.squeeze(x, listed_axes(call, axes) or None)


@converts("Unsqueeze")
def unsqueeze(call: Call, x: Symbol, axes: Symbol | None = None) -> Symbol:
    return axis_ops.expand_dims(x, listed_axes(call, axes))


@converts("Transpose")
def transpose(call: Call, x: Symbol) -> Symbol:
    return shaping.transpose(x, call.get("perm"))


def _broadcast(own: DimSize, wanted: DimSize) -> DimSize:
    """Either length may be the 1 that gives way to the other."""
    a, b = dim_of(lift(own)), dim_of(lift(wanted))
    if b in (1, a):
        return own
    if a == 1 or isinstance(b, int):
        return wanted
    return own if isinstance(a, int) else where(wanted == 1, own, wanted)


@converts("Expand")
def expand(call: Call, x: Symbol, shape: Symbol) -> Symbol:
    own, wanted = lengths(x), lengths_in(shape)
    ones: list[DimSize] = [1] * abs(len(own) - len(wanted))
    own, wanted = (ones + own, wanted) if len(own) < len(wanted) else (own, ones + wanted)
    return shaping.broadcast_to(x, list(map(_broadcast, own, wanted)))


@converts("Tile")
def tile(call: Call, x: Symbol, repeats: Symbol) -> Symbol:
    counts = lengths_in(repeats)
    if len(counts) != x.ndim:
        raise ShapeNotAgree(f"it has {len(counts)} repeats for {x.ndim} axes")
    return repeating.tile(x, counts)


def _image(call: Call, x: Symbol) -> tuple[int, list[DimSize]]:
    if x.ndim != 4:
        raise ShapeNotAgree("it needs the axes (N, C, H, W)")
    if call.get("blocksize", 0) < 1 or call.get("mode", "DCR") not in ("DCR", "CRD"):
        raise BadArgument("it needs a positive blocksize, and the mode DCR or CRD")
    return call.get("blocksize"), lengths(x)


@converts("DepthToSpace")
def depth_to_space(call: Call, x: Symbol) -> Symbol:
    block, (rows, depth, height, width) = _image(call, x)
    channels = depth // block**2
    if call.get("mode", "DCR") == "DCR":
        x = shaping.transpose(shaping.reshape(x, [rows, block, block, channels, height, width]), (0, 3, 4, 1, 5, 2))
    else:
        x = shaping.transpose(shaping.reshape(x, [rows, channels, block, block, height, width]), (0, 1, 4, 2, 5, 3))
    return shaping.reshape(x, [rows, channels, height * block, width * block])


@converts("SpaceToDepth")
def space_to_depth(call: Call, x: Symbol) -> Symbol:
    block, (rows, channels, height, width) = _image(call, x)
    x = shaping.reshape(x, [rows, channels, height // block, block, width // block, block])
    x = shaping.transpose(x, (0, 3, 5, 1, 2, 4) if call.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4))
    return shaping.reshape(x, [rows, channels * block**2, height // block, width // block])
