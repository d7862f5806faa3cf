"""GridSample, AffineGrid and RoiAlign."""

import itertools
import math

from fei.formats.from_onnx.converters.registry import Unconverted, converts
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import INT64
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import along, broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.math import arithmetic
from fei.ops.math.arithmetic import floor, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.nn.boxes import roi_align
from fei.ops.nn.resize import Resize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import max_dim
from fei.ops.tensor.gather_scatter import take_along_axis
from fei.ops.tensor.manipulation import stack, swapaxes
from fei.ops.tensor.slicing import slice_axis


@converts("GridSample")
def _grid_sample(node: NodeDef, x: Symbol, grid: Symbol) -> Symbol:
    if x.dtype.kind != "f":
        raise Unconverted("an image of whole numbers")
    (batch, channels, *image), points = lengths(x), lengths(grid)[1:-1]
    flat, grid = reshape(x, (batch, channels, product(image))), reshape(grid, (batch, 1, product(points), len(image)))
    axes = []
    for i, size in enumerate(image):
        # The grid lists the last axis first.
        place = reshape(slice_axis(grid, 3, len(image) - 1 - i, 1), lengths(grid)[:3]) + 1
        source = place / 2 * (size - 1) if node.get("align_corners") else (place * size - 1) / 2
        taps = _taps(node.get("mode", "linear").removeprefix("bi"), source)
        axes.append([_inside(node, place, weight, size, product(image[i + 1 :])) for place, weight in taps])
    terms = []
    for corner in itertools.product(*axes):
        ids, weights = zip(*corner, strict=True)
        terms.append(take_along_axis(flat, sum(ids), 2) * cast(math.prod(weights), x.dtype))
    return reshape(sum(terms[1:], terms[0]), (batch, channels, *points))


def _taps(mode: str, source: Symbol) -> list[tuple[Symbol, Symbol]]:
    """The interpolation taps along one axis, as (position, weight) pairs."""
    if mode == "nearest":
        return [(arithmetic.round(stop_gradient(source)), cast(1, source.dtype))]
    if mode not in ("linear", "cubic"):
        raise Unconverted(f"the mode {mode}")
    left, offsets = floor(stop_gradient(source)), (0, 1) if mode == "linear" else (-1, 0, 1, 2)
    # Avoids abs, whose gradient is 0 for a point that lies exactly on a pixel.
    distances = [source - left - offset if offset < 1 else offset - (source - left) for offset in offsets]
    return [(left + offset, Resize(mode).weight(far)) for offset, far in zip(offsets, distances, strict=True)]


def _inside(node: NodeDef, place: Symbol, weight: Symbol, size: DimSize, stride: DimSize) -> tuple[Symbol, Symbol]:
    """Apply the padding mode to a tap. Returns its offset in the flattened image and its weight."""
    place, mode = cast(place, INT64), node.get("padding_mode", "zeros")
    if mode == "zeros":
        weight = where((place >= 0) & (place < size), weight, 0)
    elif mode == "reflection":
        period = max_dim(2 * size - 2, 1) if node.get("align_corners") else 2 * size
        place = minimum(place % period, period - place % period - (0 if node.get("align_corners") else 1))
    return minimum(maximum(place, 0), size - 1) * stride, weight


@converts("AffineGrid")
def _affine_grid(node: NodeDef, theta: Symbol, shape: Symbol) -> Symbol:
    image, coordinates = lengths_in(shape)[2:], [cast(1, theta.dtype)]
    for axis, size in enumerate(image):
        doubled = cast(2 * Iota()(size), theta.dtype)
        places = doubled / maximum(size - 1, 1) if node.get("align_corners") else (doubled + 1) / size
        coordinates.insert(0, along(places - 1, axis, len(image)))
    points = stack([reshape(broadcast_to(coordinate, image), product(image)) for coordinate in coordinates], 1)
    return reshape(points @ swapaxes(theta, 1, 2), (length(theta, 0), *image, len(image)))


@converts("RoiAlign")
def _roi_align(node: NodeDef, x: Symbol, boxes: Symbol, rows: Symbol) -> Symbol:
    if node.get("mode", "avg") != "avg":
        raise Unconverted("the mode max")
    size = node.get("output_height", 1), node.get("output_width", 1)
    aligned = node.get("coordinate_transformation_mode", "half_pixel" if node.opset >= 16 else "") == "half_pixel"
    scale, ratio = node.get("spatial_scale", 1), node.get("sampling_ratio", 0)
    return roi_align(x, boxes, rows, size, scale=scale, sampling_ratio=ratio, aligned=aligned)
