"""Variance, standard deviation, and vector and matrix norms."""

import math

from fei.errors import BadArgument
from fei.graph.core import Operand, Symbol, function, require
from fei.graph.validation import check_number
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import reshape
from fei.ops.base.size import length
from fei.ops.math import reduction
from fei.ops.math.arithmetic import maximum
from fei.ops.math.exponential import power, square
from fei.ops.math.logic import where
from fei.ops.math.reduction import Axis, Reduction, as_axis


def _safe_root(total: Symbol, degree: float = 2) -> Symbol:
    """total ** (1 / degree), with a gradient of 0 instead of infinity at 0."""
    return where(total == 0, 0, power(where(total == 0, 1, total), 1 / degree))


class FloatReduction(Reduction):
    """Base class for reductions to floats that are not the identity even over no axes."""

    operands = "float"

    def simplify(self, x: Symbol) -> None:
        return None


class Var(FloatReduction, kind="var"):
    ddof: float = 0

    def expand(self, x: Symbol) -> Symbol:
        squares = square(x - reduction.mean(x, self.axis, keepdims=True))
        return reduction.sum(squares, self.axis, self.keepdims) / maximum(cast(self.count(x), x.dtype) - self.ddof, 0)


class Std(Var, kind="std"):
    def expand(self, x: Symbol) -> Symbol:
        return _safe_root(super().expand(x))


class VectorNorm(FloatReduction, kind="norm"):
    ord: float | str | None = None  # JSON has no infinity, so it is stored as "inf" or "-inf"

    def expand(self, x: Symbol) -> Symbol:
        axes = self.axes(x)
        if self.ord is None or (self.ord == "fro" and len(axes) == 2):
            result = _vector_norm(x, 2, axes)
        elif self.ord != "fro" and len(axes) == 1:
            result = _vector_norm(x, float(self.ord), axes)
        elif self.ord in (1, -1, "inf", "-inf") and len(axes) == 2:
            rows, columns = self.axis if isinstance(self.axis, tuple) else axes
            summed, compared = (rows, columns) if self.ord in (1, -1) else (columns, rows)
            result = _vector_norm(_vector_norm(x, 1, (summed,)), float(self.ord) * math.inf, (compared,))
        else:
            raise BadArgument(
                f"there is no norm with ord={self.ord} over {len(axes)} axes. Give one axis for the norms of vectors, "
                'or two with "fro", 1, -1, inf or -inf for those of matrices'
            )
        return result if self.keepdims else reshape(result, [length(x, i) for i in range(x.ndim) if i not in axes])


def _vector_norm(x: Symbol, order: float, axes: tuple[int, ...]) -> Symbol:
    if order == 2:
        return _safe_root(reduction.sum(square(x), axes, keepdims=True))
    if order in (0, 1):
        return reduction.sum(abs(x) if order else cast(x != 0, x.dtype), axes, keepdims=True)
    extreme = (reduction.max if order > 0 else reduction.min)(abs(x), axes, keepdims=True)
    if math.isinf(order):
        return extreme
    # Scaling by the dominant element keeps high powers from overflowing.
    scale = stop_gradient(where((extreme > 0) & (extreme < math.inf), extreme, 1))
    total = reduction.sum(power(abs(x) / scale, order), axes, keepdims=True)
    return scale * (_safe_root(total, order) if order > 0 else power(total, 1 / order))


@function
def var(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: float = 0, name: str | None = None) -> Symbol:
    """The variance over some axes, or over all. The divisor is the element count minus `ddof`."""
    return Var(as_axis(axis), bool(keepdims), check_number(ddof, "ddof"))(x, name=name)


@function
def std(x: Operand, axis: Axis = None, keepdims: bool = False, *, ddof: float = 0, name: str | None = None) -> Symbol:
    """The standard deviation: the square root of `var`. Where it is 0, so is its gradient."""
    return Std(as_axis(axis), bool(keepdims), check_number(ddof, "ddof"))(x, name=name)


@function
def norm(
    x: Operand, ord: float | str | None = None, axis: Axis = None, keepdims: bool = False, *, name: str | None = None
) -> Symbol:
    """A vector or matrix norm, as in `numpy.linalg.norm`. At a zero vector the gradient is 0.

    Without `ord` it is the Euclidean norm over any axes. Norms that need singular values are not supported.

    Example:
        >>> fei.evaluate(lambda x: sym.norm(x, axis=1))(np.array([[3.0, 4.0], [0.0, 1.0]]))
        array([5., 1.])
    """
    if isinstance(ord, str):
        require(ord in ("fro", "inf", "-inf"), f'ord must be a number, "inf", "-inf" or "fro", not {ord!r:.80}.')
    elif ord is not None:
        ord = str(float(ord)) if ord in (math.inf, -math.inf) else check_number(ord, "ord")
    return VectorNorm(as_axis(axis), bool(keepdims), ord)(x, name=name)
