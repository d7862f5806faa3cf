"""Nearest, linear and cubic resizing, as separable interpolation along one axis at a time."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import specialize
from fei.graph.types import FLOAT32, FLOAT64, INT64
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import along
from fei.ops.base.size import DimSize, as_lengths, dim_of, length, lengths
from fei.ops.math.arithmetic import floor, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.nn.window import spatial_rank
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take
from fei.ops.tensor.manipulation import repeat_axis

MODES = {"nearest": "nearest"} | dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")
MODES |= dict.fromkeys(("cubic", "bicubic"), "cubic")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


class Resize(Op, kind="resize"):
    """Resizes the axes after (batch, channels). The attributes mean what they do in ONNX's Resize.

    Without `scales`, the inputs after x are the output sizes. There is one scale or size for each spatial axis, or
    one for all of them.
    """

    mode: str = "nearest"
    coordinates: str = "asymmetric"
    rounding: str = "floor"
    cubic_coefficient: float = -0.75
    scales: tuple[float, ...] = ()
    promoted = slice(1)

    def __post_init__(self) -> None:
        for what, choices in ("mode", set(MODES.values())), ("coordinates", COORDINATES), ("rounding", ROUNDINGS):
            value = getattr(self, what)
            require(value in choices, f"resize's {what} must be one of {sorted(choices)}, not {value!r:.80}.")

    def targets(self, x: Symbol, sizes: Sequence[Symbol]) -> list[tuple[DimSize, float | None]]:
        """The output size of each spatial axis, and the scale that it came from, if any."""
        rank, count = spatial_rank(x), len(self.scales or sizes)
        if count not in (1, rank):
            raise ShapeError(f"it has {rank} spatial axes, but {count} sizes or scales were given")
        targets: list[tuple[DimSize, float | None]] = []
        for i, old in enumerate(lengths(x)[2:]):
            scale = self.scales[i % count] if self.scales else None
            new = sizes[i % count] if scale is None else _scaled(old, scale)
            dim = dim_of(new) if isinstance(new, Symbol) else new
            specialize(dim, x.shape[i + 2])
            if isinstance(dim, int) and dim < 1:
                raise ShapeError(f"axis {i + 2} would have the length {dim}")
            targets.append((dim if isinstance(dim, int) else cast(new, INT64), scale))
        return targets

    def expand(self, x: Symbol, *sizes: Symbol) -> Symbol:
        if self.mode != "nearest":
            x = x * 1.0  # interpolation needs floats; nearest keeps integers, such as class ids
        for axis, (new, scale) in enumerate(self.targets(x, sizes), 2):
            x = self.resize_axis(x, axis, new, scale)
        return x

    def resize_axis(self, x: Symbol, axis: int, new: DimSize, scale: float | None) -> Symbol:
        old = length(x, axis)
        if isinstance(old, int) and isinstance(new, int):
            repeats = (self.mode, self.coordinates, self.rounding) == ("nearest", "asymmetric", "floor")
            if new == old or (repeats and new % old == 0 and scale in (None, new // old)):
                return x if new == old else repeat_axis(x, axis, new // old, tiled=False)

        def sample(positions: Symbol) -> Symbol:
            return take(x, minimum(maximum(cast(positions, INT64), 0), old - 1), axis=axis)

        source = self.source_positions(old, new, scale)
        if self.mode == "nearest":
            return sample(self.nearest(source))
        left = floor(source)
        first, *others = (
            sample(left + offset) * along(cast(self.weight(abs(source - left - offset)), x.dtype), axis, x.ndim)
            for offset in ((0, 1) if self.mode == "linear" else (-1, 0, 1, 2))
        )
        return sum(others, first)

    def source_positions(self, old: DimSize, new: DimSize, scale: float | None) -> Symbol:
        """The input coordinate of each output element. Dividing last keeps integers and halves exact."""
        positions, before, after = (cast(value, FLOAT64) for value in (Iota()(new), old, new))
        if self.coordinates == "align_corners":
            return positions * (before - 1) / maximum(after - 1, 1)
        shift = 0 if self.coordinates == "asymmetric" else 0.5
        source = ((positions + shift) * before / after if scale is None else (positions + shift) / scale) - shift
        if self.coordinates == "pytorch_half_pixel":
            source = where(after > 1, source, 0)
        return where(before == after, positions, source)  # an axis that keeps its size is not resampled

    def nearest(self, source: Symbol) -> Symbol:
        shift = 0.5 if self.rounding.startswith("round") else 0
        return floor(source + shift) if self.rounding in ("floor", "round_prefer_ceil") else -floor(shift - source)

    def weight(self, distance: Symbol) -> Symbol:
        """The interpolation kernel at a distance from the source: a triangle, or Keys's cubic."""
        if self.mode == "linear":
            return 1 - distance
        a, d = self.cubic_coefficient, distance
        return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)

    def can_emit(self, *inputs: Symbol) -> bool:
        # ONNX Runtime computes sizes and coordinates in float32, where rounding could pick the wrong element.
        x, *sizes = inputs
        if x.dtype != FLOAT32 or (self.mode == "cubic" and x.ndim != 4):
            return False
        if self.mode == "nearest" and self.coordinates == "align_corners":
            return False
        if self.scales:
            return all(_is_exact(scale) and not 1 < scale < 1.5 for scale in self.scales)
        pairs = zip(x.shape[2:], self.targets(x, sizes), strict=True)
        return self.mode != "nearest" or all(
            isinstance(old, int) and isinstance(new, int) and _is_exact(new / old) for old, (new, _) in pairs
        )

    def emit(self, onnx: Emitter, x: Symbol, *sizes: Symbol) -> str:
        repeats = (x.ndim - 2) // len(self.scales or sizes)
        if self.scales:
            amounts = [onnx.name(np.array((1, 1, *self.scales * repeats), FLOAT32))]
        else:
            amounts = ["", onnx.name([*onnx.lengths(x)[:2], *sizes * repeats])]
        attributes: dict[str, str | float] = {"mode": self.mode, "coordinate_transformation_mode": self.coordinates}
        if self.mode == "nearest":
            attributes["nearest_mode"] = self.rounding
        elif self.mode == "cubic":
            attributes["cubic_coeff_a"] = float(self.cubic_coefficient)
        return onnx.node("Resize", x, "", *amounts, **attributes)


def _is_exact(scale: float) -> bool:
    """Whether multiplying an image size by this scale is exact in float32."""
    return float(scale * 64).is_integer()


def _scaled(size: DimSize, scale: float) -> DimSize:
    if isinstance(size, int):
        return math.floor(size * scale)
    if _is_exact(scale):
        numerator, denominator = scale.as_integer_ratio()  # so that shape inference can follow a symbolic size
        return size * numerator if denominator == 1 else size * numerator // denominator
    return cast(cast(size, FLOAT64) * scale, INT64)


@function
def resize(
    x: Operand,
    size: DimSize | Sequence[DimSize] | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    mode: Literal["nearest", "linear", "bilinear", "trilinear", "cubic", "bicubic"] = "nearest",
    align_corners: bool = False,
    name: str | None = None,
) -> Symbol:
    """Resize the spatial axes by interpolation, as PyTorch's `interpolate` does.

    Args:
        x: (batch, channels, *spatial), with 1, 2 or 3 spatial axes.
        size: The output size: one number, or one for each spatial axis. Numbers may be `sym.size` symbols.
        scale: Instead of `size`: a factor, in the same forms. A size n becomes floor(n * scale).
        mode: "nearest", "linear" (also "bilinear", "trilinear") or "cubic" (also "bicubic").
        align_corners: Whether to align the centers of the corner elements instead of their outer edges.

    Returns:
        (batch, channels, *size).

    Example:
        >>> fei.evaluate(lambda x: sym.resize(x, scale=2))(np.array([[[1.0, 2.0]]]))
        array([[[1., 1., 2., 2.]]])
    """
    require((size is None) != (scale is None), "resize needs either size or scale, and not both.")
    require(isinstance(mode, str) and mode in MODES, f"mode must be one of {list(MODES)}, not {mode!r:.80}.")
    require(mode != "nearest" or not align_corners, 'align_corners needs a mode that interpolates, such as "linear".')
    listed = [] if scale is None else scale if isinstance(scale, Sequence | np.ndarray) else [scale]
    scales = tuple(check_number(factor, "scale") for factor in listed)
    require(all(factor > 0 for factor in scales), f"scale must be above 0, not {scale}.")
    sizes = [] if size is None else as_lengths(size, "size", 1)
    require(scales or sizes, "resize needs a size or a scale for each spatial axis, or one for all.")
    coordinates = "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
    return Resize(MODES[mode], coordinates, scales=scales)(x, *sizes, name=name)
