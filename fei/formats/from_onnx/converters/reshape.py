"""Operators that read or change a tensor's shape."""

from fei.errors import BadArgument, ShapeError
from fei.formats.from_onnx.converters.registry import converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import lengths_in, vector
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.types import one_axis
from fei.ops.base.reshape import broadcast_to, reshape, transpose
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math.logic import where
from fei.ops.tensor import manipulation


def listed_axes(node: NodeDef, axes: Symbol | None) -> list[int]:
    """The axes, which older opsets give as an attribute and newer ones as an input."""
    return list(node.get("axes", ())) if axes is None else static_list(axes, "axes")


@converts("Shape")
def _shape_of(node: NodeDef, x: Symbol) -> Symbol:
    return vector(lengths(x)[node.get("start") : node.get("end")])


@converts("Size")
def _size_of(node: NodeDef, x: Symbol) -> Symbol:
    return lift(product(lengths(x)))


@converts("Reshape")
def _reshape(node: NodeDef, x: Symbol, shape: Symbol) -> Symbol:
    wanted = lengths_in(shape)
    for axis, size in enumerate(wanted):
        if isinstance(size, int) and size == 0 and not node.get("allowzero"):
            wanted[axis] = length(x, one_axis(axis, x.ndim))
    return reshape(x, wanted)


@converts("Flatten")
def _flatten(node: NodeDef, x: Symbol) -> Symbol:
    axis, shape = node.get("axis", 1), lengths(x)
    if abs(axis) > x.ndim:
        raise ShapeError(f"there is no axis {axis} among {x.ndim}")
    return reshape(x, [product(shape[:axis]), product(shape[axis:])])


@converts("Squeeze")
def _squeeze(node: NodeDef, x: Symbol, axes: Symbol | None = None) -> Symbol:
    return manipulation.squeeze(x, listed_axes(node, axes) or None)


@converts("Unsqueeze")
def _unsqueeze(node: NodeDef, x: Symbol, axes: Symbol | None = None) -> Symbol:
    return manipulation.expand_dims(x, listed_axes(node, axes))


@converts("Transpose")
def _transpose(node: NodeDef, x: Symbol) -> Symbol:
    return transpose(x, node.get("perm"))


def _broadcast(current: DimSize, wanted: DimSize) -> DimSize:
    """The broadcast of two sizes, either of which may be 1 or symbolic."""
    a, b = dim_of(lift(current)), dim_of(lift(wanted))
    if b in (1, a):
        return current
    if a == 1 or isinstance(b, int):
        return wanted
    return current if isinstance(a, int) else where(wanted == 1, current, wanted)


@converts("Expand")
def _expand(node: NodeDef, x: Symbol, shape: Symbol) -> Symbol:
    current, wanted = lengths(x), lengths_in(shape)
    ones: list[DimSize] = [1] * abs(len(current) - len(wanted))
    current, wanted = (ones + current, wanted) if len(current) < len(wanted) else (current, ones + wanted)
    return broadcast_to(x, list(map(_broadcast, current, wanted)))


@converts("Tile")
def _tile(node: NodeDef, x: Symbol, repeats: Symbol) -> Symbol:
    counts = lengths_in(repeats)
    if len(counts) != x.ndim:
        raise ShapeError(f"it has {len(counts)} repeats for {x.ndim} axes")
    return manipulation.tile(x, counts)


def _image(node: NodeDef, x: Symbol) -> tuple[int, list[DimSize]]:
    if x.ndim != 4:
        raise ShapeError("it needs the axes (N, C, H, W)")
    if node.get("blocksize", 0) < 1 or node.get("mode", "DCR") not in ("DCR", "CRD"):
        raise BadArgument("it needs a positive blocksize, and the mode DCR or CRD")
    return node.get("blocksize"), lengths(x)


@converts("DepthToSpace")
def _depth_to_space(node: NodeDef, x: Symbol) -> Symbol:
    block, (batch, depth, height, width) = _image(node, x)
    channels = depth // block**2
    if node.get("mode", "DCR") == "DCR":
        x = transpose(reshape(x, [batch, block, block, channels, height, width]), (0, 3, 4, 1, 5, 2))
    else:
        x = transpose(reshape(x, [batch, channels, block, block, height, width]), (0, 1, 4, 2, 5, 3))
    return reshape(x, [batch, channels, height * block, width * block])


@converts("SpaceToDepth")
def _space_to_depth(node: NodeDef, x: Symbol) -> Symbol:
    block, (batch, channels, height, width) = _image(node, x)
    x = reshape(x, [batch, channels, height // block, block, width // block, block])
    x = transpose(x, (0, 3, 5, 1, 2, 4) if node.get("mode", "DCR") == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(x, [batch, channels * block**2, height // block, width // block])
