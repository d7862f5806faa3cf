"""Rotary position embedding (Su et al., 2021): the tables of angles, the rotation, and the layer."""

import math
from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import ConstantOp, Op, Operand, Symbol, function, require
from fei.graph.symbolic_dim import exceeds
from fei.graph.types import FLOAT64, INT64, TensorType, agree, static_shape
from fei.graph.validation import check_int, check_number
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import length, lengths
from fei.ops.math.trigonometric import cos, sin
from fei.ops.tensor.manipulation import stack
from fei.ops.tensor.slicing import concatenate, slice_axis


class Rotate(Op):
    """Rotates pairs of the leading features of x, which is (batch, time, heads, width).

    The cosines and sines are (batch or 1, time, pairs). Pair i is the features i and pairs + i, or 2i and 2i + 1.
    """

    interleaved: bool = False
    inverse: bool = False
    operands = "float"

    def infer(self, x: Symbol, cosines: Symbol, sines: Symbol) -> TensorType:
        expected = (1 if cosines.shape[:1] == (1,) else x.shape[0], x.shape[1], None)
        if not (agree(cosines.shape, expected) and agree(sines.shape, cosines.shape)):
            raise ShapeError("it needs one position for each token")
        if exceeds(2 * cosines.shape[2], x.shape[3]):
            raise ShapeError(f"it rotates {2 * cosines.shape[2]} features, but a head has only {x.shape[3]}")
        return TensorType(x.shape, x.dtype)

    def pairs(self, x: Symbol, count: int) -> tuple[Symbol, Symbol]:
        second, step = (1, 2) if self.interleaved else (count, 1)
        return slice_axis(x, 3, 0, count, step), slice_axis(x, 3, second, count, step)

    def expand(self, x: Symbol, cosines: Symbol, sines: Symbol) -> Symbol:
        count, width = static_shape((cosines.shape[2], x.shape[3]))
        c, s = (reshape(table, (*lengths(table)[:2], 1, count)) for table in (cosines, sines))
        (a, b), s = self.pairs(x, count), -s if self.inverse else s
        parts = [a * c - b * s, a * s + b * c]
        if self.interleaved:
            parts = [reshape(stack(parts, 4), (*lengths(x)[:3], 2 * count))]
        return concatenate(parts + ([slice_axis(x, 3, 2 * count, width - 2 * count)] if 2 * count < width else []), 3)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, cosines: Symbol, sines: Symbol) -> list[Symbol]:
        (count,) = static_shape(cosines.shape[2:])
        (a, b), (da, db) = self.pairs(x, count), self.pairs(cotangent, count)
        dsines = a * db - b * da  # the tables' gradients are dead code unless the tables are trained
        dx = Rotate(self.interleaved, not self.inverse)(cotangent, cosines, sines)
        return [dx, (a * da + b * db).sum(2), (-dsines if self.inverse else dsines).sum(2)]


class RotaryEmbedding(Op, kind="rotary_embedding"):
    """The layer. Layers with the same positions and frequencies share their tables, as common subexpressions."""

    heads: int
    base: float = 10000
    width: int | None = None
    frequencies: tuple[float, ...] | None = None
    interleaved: bool = False
    operands, promoted = "float", slice(1)

    def expand(self, x: Symbol, positions: Symbol) -> Symbol:
        if x.ndim != 3:
            raise ShapeError("it must be (batch, time, features)")
        if positions.ndim == 1:
            positions = reshape(positions, (1, length(positions, 0)))
        if positions.ndim != 2 or not agree(
            positions.shape, (1 if positions.shape[0] == 1 else x.shape[0], x.shape[1])
        ):
            raise ShapeError("the positions must be (time,) or (batch, time)")
        (features,) = static_shape(x.shape[2:])
        if features % self.heads:
            raise ShapeError(f"{self.heads} heads must divide its {features} features")
        head_width = features // self.heads
        width = 2 * len(self.frequencies) if self.frequencies else self.width or head_width
        if width % 2 or width > head_width:
            raise ShapeError(f"it rotates {width} features, which must be even and at most a head's {head_width}")
        frequencies = np.array(self.frequencies or default_frequencies(self.base, width), FLOAT64)

        # Whole turns are removed in float64. In float32, an angle of 8,000 would be off by 0.0005.
        column = reshape(cast(positions, FLOAT64), (*lengths(positions), 1))
        turns = column * ConstantOp(frequencies / math.tau)()
        angles = cast((turns - cast(cast(turns, INT64), FLOAT64)) * math.tau, x.dtype)
        heads = reshape(x, (*lengths(x)[:2], self.heads, head_width))
        return reshape(Rotate(self.interleaved)(heads, cos(angles), sin(angles)), lengths(x))


def default_frequencies(base: float, width: int) -> list[float]:
    """The radians per position of each pair of features: from 1 down to nearly 1 / base."""
    return [base ** (-i / width) for i in range(0, width, 2)]


@function
def rotary_embedding(
    x: Operand,
    positions: Operand,
    heads: int,
    *,
    base: float = 10000,
    width: int | None = None,
    frequencies: Sequence[float] | None = None,
    interleaved: bool = False,
    name: str | None = None,
) -> Symbol:
    """Rotary position embedding (RoPE): rotate pairs of each head's features by angles that grow with the position.

    Apply it to the queries and the keys of `attention`, whose scores then depend on relative positions.

    Args:
        x: (batch, time, features).
        positions: Each token's position, (time,) or (batch, time).
        heads: The number of heads. It must divide `features`.
        base: Pair i turns by base ** (-2i / width) radians for each position.
        width: How many of a head's features rotate. The others are unchanged. The default is all.
        frequencies: The radians per position of each pair, in place of `base` and `width`.
        interleaved: Whether pair i is the features 2i and 2i + 1, as in GPT-J. The default is i and width / 2 + i, as
            in transformers' Llama.

    Returns:
        The shape of x.

    Example:
        >>> q = sym.variable("q", shape=(2, 5, 16))
        >>> sym.rotary_embedding(q, sym.arange(5), heads=4).shape
        (2, 5, 16)
    """
    require(check_number(base, "base", 0) > 0, "base must be above 0.")
    listed = None if frequencies is None else tuple(float(check_number(f, "a frequency")) for f in frequencies)
    require(listed != (), "frequencies cannot be empty.")
    require(listed is None or (width is None and base == 10000), "give either frequencies, or base and width.")
    width = None if width is None else check_int(width, "width", 2)
    op = RotaryEmbedding(check_int(heads, "heads", 1), float(base), width, listed, bool(interleaved))
    return op(x, positions, name=name)
