"""Resize and Upsample. Common attributes map to fei's `Resize`, and the rest to a weighted sum along each axis."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fei.formats.from_onnx.converters.registry import Unconverted, converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import elements, lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import FLOAT32, FLOAT64, INT64, one_axis
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import along
from fei.ops.base.size import DimSize, dim_of, length
from fei.ops.math.arithmetic import floor, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.nn.resize import COORDINATES, Resize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import as_length
from fei.ops.tensor.gather_scatter import gather_rows


class AxisTarget(NamedTuple):
    """The output size and scale of one axis. A scale of None means the ratio of the sizes."""

    size: DimSize
    scale: float | Symbol | None = None


@converts("Upsample", "Resize")
def _resize(node: NodeDef, x: Symbol, *inputs: Symbol | None) -> Symbol:
    is_old = node.op_type == "Upsample" or node.opset < 11
    if is_old:
        inputs = (None, inputs[0] if inputs else cast(np.array(node.get("scales")), FLOAT32))
    region, scales, shape = (None if y is None or 0 in y.shape else y for y in (*inputs, None, None)[:3])
    axes = [one_axis(axis, x.ndim) for axis in node.get("axes") or range(x.ndim)]
    if shape is not None:
        targets = _by_sizes(node, x, axes, shape)
    elif scales is not None:
        targets = {axis: _by_scale(length(x, axis), scale) for axis, scale in zip(axes, elements(scales), strict=True)}
    else:
        raise Unconverted("neither scales nor sizes")

    coordinates = "asymmetric" if is_old else node.get("coordinate_transformation_mode", "half_pixel")
    mode = node.get("mode", "nearest").replace("bilinear", "linear")
    rounding = "floor" if is_old else node.get("nearest_mode", "round_prefer_floor")
    if mode != "nearest" and x.dtype.kind != "f":
        raise Unconverted("interpolating whole numbers")
    crops = {}
    if coordinates == "tf_crop_and_resize":
        if shape is None or region is None:
            raise Unconverted("cropping without sizes and a region")
        ends = static_list(region, "region")
        crops = dict(zip(axes, zip(ends[: len(axes)], ends[len(axes) :], strict=True), strict=True))
    else:
        targets = {axis: target for axis, target in targets.items() if _changes(x, axis, target)}

    settings = mode, coordinates, rounding, node.get("cubic_coeff_a", -0.75)
    shrinks = {axis for axis, (_, scale) in targets.items() if isinstance(scale, float) and scale < 1}
    rounds_up = shrinks if is_old and mode == "nearest" else set()
    if targets and not rounds_up and (y := _as_layer(node, settings, x, targets)) is not None:
        return y
    outside = []
    for axis, target in targets.items():
        source = _sources(coordinates, length(x, axis), target, crops.get(axis, (0, 1)))
        outside.append(along((source < 0) | (source > length(x, axis) - 1), axis, x.ndim))
        op = Resize(mode, "asymmetric", "ceil" if axis in rounds_up else rounding, settings[3])
        x = _resize_axis(node, op, x, axis, source, target)
    for beyond in outside if crops else ():
        x = where(beyond, cast(node.get("extrapolation_value", 0.0), x.dtype), x)
    return x


def _by_scale(old: DimSize, scale: Symbol) -> AxisTarget:
    """The target for a scale. Multiplies in float32 as ONNX Runtime does, where 10 * 0.7 is 7."""
    if scale.value is None:
        return AxisTarget(as_length(cast(cast(old, FLOAT32) * scale, INT64)), stop_gradient(scale))
    factor = float(scale.value)
    new = old * int(factor) if factor.is_integer() else cast(cast(old, FLOAT32) * scale, INT64)
    return AxisTarget(as_length(new), factor)


def _by_sizes(node: NodeDef, x: Symbol, axes: Sequence[int], shape: Symbol) -> dict[int, AxisTarget]:
    wanted = lengths_in(shape)
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) == "stretch":
        return {axis: AxisTarget(size) for axis, size in zip(axes, wanted, strict=True)}
    scale, *ratios = (cast(size, FLOAT64) / length(x, axis) for axis, size in zip(axes, wanted, strict=True))
    for ratio in ratios:
        scale = minimum(scale, ratio) if policy == "not_larger" else maximum(scale, ratio)
    factor = scale if scale.value is None else float(scale.value)
    return {axis: AxisTarget(as_length(cast(scale * length(x, axis) + 0.5, INT64)), factor) for axis in axes}


def _changes(x: Symbol, axis: int, target: AxisTarget) -> bool:
    if target.scale is None:
        return (target.size if isinstance(target.size, int) else dim_of(target.size)) != x.shape[axis]
    return isinstance(target.scale, Symbol) or target.scale != 1


def _as_layer(
    node: NodeDef, settings: tuple[str, str, str, float], x: Symbol, targets: dict[int, AxisTarget]
) -> Symbol | None:
    """The result as one `Resize` layer, or None if that layer does not support these attributes."""
    if node.get("antialias") or node.get("exclude_outside"):
        return None
    if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if settings[1] not in COORDINATES or not 3 <= x.ndim <= 5 or min(targets) < 2:
        return None
    if all(target.scale is None for target in targets.values()):
        return Resize(*settings)(x, *(targets[i].size if i in targets else length(x, i) for i in range(2, x.ndim)))
    scales = [targets[axis].scale if axis in targets else 1.0 for axis in range(2, x.ndim)]
    # With other scales, the layer's float64 arithmetic could round to another length or element.
    exact = tuple(scale for scale in scales if isinstance(scale, float) and (scale * 64).is_integer())
    if len(exact) < len(scales) or any(1 < scale < 1.5 for scale in exact):  # it ignores a scale that adds no element
        return None
    return Resize(*settings, exact)(x)


def _sources(coordinates: str, old: DimSize, target: AxisTarget, crop: tuple[float, float]) -> Symbol:
    """The input coordinate of each output element."""
    places, before, after = (cast(size, FLOAT64) for size in (Iota()(target.size), old, target.size))

    def unscaled(x: Symbol) -> Symbol:
        return x * before / after if target.scale is None else x / target.scale

    centred = unscaled(places + 0.5) - 0.5
    match coordinates:
        case "asymmetric":
            return unscaled(places)
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return where(after > 1, centred, 0)
        case "tf_half_pixel_for_nn":
            return unscaled(places + 0.5)
        case "half_pixel_symmetric":
            return centred + (before - unscaled(after)) / 2
        case "align_corners":
            return places * (before - 1) / maximum(after - 1, 1)
        case "tf_crop_and_resize":
            share = where(after > 1, places / maximum(after - 1, 1), 0.5)
            return cast(cast((share * (crop[1] - crop[0]) + crop[0]) * (before - 1), FLOAT32), FLOAT64)
    raise Unconverted(f"the coordinates {coordinates}")


def _resize_axis(node: NodeDef, op: Resize, x: Symbol, axis: int, source: Symbol, target: AxisTarget) -> Symbol:
    old = length(x, axis)

    def at(places: Symbol) -> Symbol:
        return gather_rows(x, minimum(maximum(cast(places, INT64), 0), old - 1), axis)

    if op.mode == "nearest":
        return at(op.nearest(cast(source, FLOAT32)))  # scales are float32, so round the coordinates likewise
    radius, narrowing = 1 if op.mode == "linear" else 2, 1.0
    if node.get("antialias"):  # the filter grows as the image shrinks
        scale = target.size / old if target.scale is None else target.scale
        if isinstance(scale, Symbol):
            raise Unconverted("antialiasing of an image whose size is not known")
        narrowing = min(scale, 1.0)
    reach, taps = math.ceil(radius / narrowing), []
    for offset in range(1 - reach, reach + 1):
        place = floor(source) + offset
        distance = abs(source - place) * narrowing
        counts = distance < radius
        if node.get("exclude_outside"):
            counts &= (place >= 0) & (place < old)
        taps.append((place, where(counts, op.weight(distance), 0)))
    total = sum(weight for _, weight in taps)
    first, *others = (at(place) * along(cast(weight / total, x.dtype), axis, x.ndim) for place, weight in taps)
    return sum(others, first)
