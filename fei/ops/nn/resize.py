"""Resizing. One axis after another, each output element is a weighted sum of the input elements near its source."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Literal

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT32, FLOAT64, INT64
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import along, broadcast_to, reshape
from fei.ops.base.size import DimSize, as_lengths, dim_of, length, lengths
from fei.ops.math.arithmetic import floor, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.nn.window import spatial_rank
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take

MODES = {"nearest": "nearest"} | dict.fromkeys(("linear", "bilinear", "trilinear"), "linear")
MODES |= dict.fromkeys(("cubic", "bicubic"), "cubic")
COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
ROUNDINGS = ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


class Resize(Op, kind="resize"):
    """The settings mean what they do in ONNX's Resize. Without `scales`, the inputs after x are the new lengths.

    There is one scale or length for each axis after (batch, channels), or one for all of them.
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
        """The new length of each spatial axis, and the scale that it came from, if any."""
        rank, count = spatial_rank(x), len(self.scales or sizes)
        if count not in (1, rank):
            raise ShapeNotAgree(f"it has {rank} spatial axes, but {count} sizes or scales were given")
        found: list[tuple[DimSize, float | None]] = []
        for i, old in enumerate(lengths(x)[2:]):
            scale = self.scales[i % count] if self.scales else None
            new = sizes[i % count] if scale is None else _scaled(old, scale)
            dim = dim_of(new) if isinstance(new, Symbol) else new
            if isinstance(dim, int) and dim < 1:
                raise ShapeNotAgree(f"axis {i + 2} would have the length {dim}")
            found.append((dim if isinstance(dim, int) else cast(new, INT64), scale))
        return found

    def expand(self, x: Symbol, *sizes: Symbol) -> Symbol:
        if self.mode != "nearest":
            x = x * 1.0  # a mask of class ids stays whole only when elements are copied
        for axis, (new, scale) in enumerate(self.targets(x, sizes), 2):
            x = self.resize_axis(x, axis, new, scale)
        return x

    def resize_axis(self, x: Symbol, axis: int, new: DimSize, scale: float | None) -> Symbol:
        old = length(x, axis)
        if isinstance(old, int) and isinstance(new, int):
            repeats = (self.mode, self.coordinates, self.rounding) == ("nearest", "asymmetric", "floor")
            if new == old or (repeats and new % old == 0 and scale in (None, new // old)):
                return _repeat(x, axis, new // old)

        def at(places: Symbol) -> Symbol:
            return take(x, minimum(maximum(cast(places, INT64), 0), old - 1), axis=axis)

        source = self.sources(old, new, scale)
        if self.mode == "nearest":
            return at(self.nearest(source))
        left = floor(source)
        first, *others = (
            at(left + offset) * along(cast(self.weight(abs(source - left - offset)), x.dtype), axis, x.ndim)
            for offset in ((0, 1) if self.mode == "linear" else (-1, 0, 1, 2))
        )
        return sum(others, first)

    def sources(self, old: DimSize, new: DimSize, scale: float | None) -> Symbol:
        """Where each output element lies in the input. Dividing last keeps whole and half places exact."""
        places, before, after = (cast(each, FLOAT64) for each in (Iota()(new), old, new))
        if self.coordinates == "align_corners":
            return places * (before - 1) / maximum(after - 1, 1)
        shift = 0 if self.coordinates == "asymmetric" else 0.5
        source = ((places + shift) * before / after if scale is None else (places + shift) / scale) - shift
        if self.coordinates == "pytorch_half_pixel":
            source = where(after > 1, source, 0)
        return where(before == after, places, source)  # a scale too near 1 to add an element moves nothing

    def nearest(self, source: Symbol) -> Symbol:
        shift = 0.5 if self.rounding.startswith("round") else 0
        return floor(source + shift) if self.rounding in ("floor", "round_prefer_ceil") else -floor(shift - source)

    def weight(self, distance: Symbol) -> Symbol:
        """How much an element counts at some distance from the source. The cubic is Keys's kernel."""
        if self.mode == "linear":
            return 1 - distance
        a, d = self.cubic_coefficient, distance
        return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a)

    def can_emit(self, *inputs: Symbol) -> bool:
        # The runtime works out lengths and places in float32, where rounding could pick the wrong element.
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
    """Whether float32 multiplies an image's lengths by this scale without rounding."""
    return float(scale * 64).is_integer()


def _scaled(size: DimSize, scale: float) -> DimSize:
    if isinstance(size, int):
        return math.floor(size * scale)
    if _is_exact(scale):
        fraction = Fraction(scale)  # so that shape inference can follow an unknown length
        return (
            size * fraction.numerator
            if fraction.denominator == 1
            else size * fraction.numerator // fraction.denominator
        )
    return cast(cast(size, FLOAT64) * scale, INT64)


def _repeat(x: Symbol, axis: int, times: int) -> Symbol:
    """Each element several times in a row. As a broadcast this fuses, and its gradient is a sum."""
    if times == 1:
        return x
    before, size, after = lengths(x)[:axis], length(x, axis), lengths(x)[axis + 1 :]
    repeated = broadcast_to(reshape(x, [*before, size, 1, *after]), [*before, size, times, *after])
    return reshape(repeated, [*before, size * times, *after])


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
    """Resize the 1, 2 or 3 axes after (batch, channels), as PyTorch's `interpolate` does.

    Give either `size`, whose lengths may be `sym.size` symbols, or `scale`, which makes a length floor(length * scale).
    `align_corners` lines up the centers of the corner elements instead of their outer edges.
    """
    require((size is None) != (scale is None), "resize needs either size or scale, and not both.")
    require(isinstance(mode, str) and mode in MODES, f"mode must be one of {list(MODES)}, not {mode!r:.80}.")
    require(
        not (align_corners and mode == "nearest"), 'align_corners needs a mode that interpolates, such as "linear".'
    )
    listed = [] if scale is None else scale if isinstance(scale, Sequence | np.ndarray) else [scale]
    scales = tuple(check_number(each, "scale") for each in listed)
    require(all(each > 0 for each in scales), f"scale must be above 0, not {scale}.")
    sizes = [] if size is None else as_lengths(size, "size", 1)
    require(scales or sizes, "resize needs a size or a scale for each spatial axis, or one for all.")
    coordinates = "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
    return Resize(MODES[mode], coordinates, scales=scales)(x, *sizes, name=name)
