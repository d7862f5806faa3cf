"""Linear systems, Cholesky factors and determinants.

Each factorization or substitution is a `scan` over columns, so the graph's size does not depend on the matrices'.
No gradient passes through those loops: the rules are closed formulas, which solve with the same factors again.
"""

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.symbolic_dim import differ
from fei.graph.tracer import tracer
from fei.graph.types import INT64, TensorType, broadcast_shapes
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to
from fei.ops.base.size import length, lengths
from fei.ops.control.scan import scan
from fei.ops.math.exponential import exp, log, sqrt
from fei.ops.math.logic import isnan, where
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherElements, GatherRows
from fei.ops.tensor.manipulation import moveaxis, swapaxes
from fei.ops.tensor.sorting import AscendingIndices, argmax


def _require_square(a: Symbol) -> None:
    if a.ndim < 2 or differ(a.shape[-2], a.shape[-1]):
        raise ShapeError(f"the last two axes must hold square matrices, but the shape is {a.shape}")


def _transposed(a: Symbol) -> Symbol:
    return swapaxes(a, -1, -2)


def _indices(a: Symbol) -> tuple[Symbol, Symbol]:
    """The row and column numbers of square matrices, as (n, 1) and (n,)."""
    columns = Iota()(length(a, -1))
    return columns[:, None], columns


def identity_like(a: Symbol) -> Symbol:
    """One identity matrix of the size of some square ones."""
    _require_square(a)
    rows, columns = _indices(a)
    return cast(rows == columns, a.dtype)


def _diagonal(a: Symbol) -> Symbol:
    rows, columns = _indices(a)
    return where(rows == columns, a, 0).sum(-1)


def _pick(x: Symbol, k: Symbol, axis: int) -> Symbol:
    """Row or column k, as an axis of length 1."""
    return GatherRows(x.ndim + axis)(x, k[None])


def _permuted(x: Symbol, order: Symbol) -> Symbol:
    return GatherElements(x.ndim - 2)(x, broadcast_to(order[..., None], lengths(x)))


def _substitute(triangle: Symbol, b: Symbol, *, upper: bool, unit: bool = False) -> Symbol:
    """Solve a triangular system. The other triangle is not read, nor is the diagonal if it is `unit`."""
    rows, columns = _indices(triangle)

    def step(x: Symbol, k: Symbol) -> tuple[Symbol, None]:
        column = _pick(triangle, k, -1)
        solved = _pick(x, k, -2) if unit else _pick(x, k, -2) / _pick(column, k, -2)
        return where(rows < k if upper else rows > k, x - column * solved, where(rows == k, solved, x)), None

    x: Symbol = scan(step, b, columns, reverse=upper)[0]
    return x


class LuFactor(Op):
    """Gaussian elimination with partial pivoting: a[order] = L U. It gives L and U in one matrix, and the order."""

    output_count = 2

    def infer(self, a: Symbol) -> tuple[TensorType, TensorType]:
        _require_square(a)
        return TensorType(a.shape, a.dtype), TensorType(a.shape[:-1], INT64)

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True

    def expand(self, a: Symbol) -> tuple[Symbol, Symbol]:
        (rows, columns), roundoff = _indices(a), float(np.finfo(a.dtype).eps) / 2

        # Rows stay in their places until the end. `is_left` marks those that have not been a pivot's yet.
        def step(carry: tuple[Symbol, Symbol], k: Symbol) -> tuple[tuple[Symbol, Symbol], Symbol]:
            matrix, is_left = carry
            column = _pick(matrix, k, -1)
            chosen = argmax(where(is_left, abs(column), -1), -2, keepdims=True)
            row = where(rows == chosen, matrix, 0).sum(-2, keepdims=True)
            pivot, is_left = _pick(row, k, -1), is_left & (rows != chosen)
            factors = column / where(pivot == 0, 1, pivot)
            reduced = matrix - factors * row
            # A fused multiply-add leaves the factor's rounding error where a dependent row should cancel.
            reduced = where(abs(reduced) < roundoff * abs(matrix), 0, reduced)
            matrix = where(is_left & (columns >= k), where(columns == k, factors, reduced), matrix)
            return (matrix, is_left), chosen[..., 0, 0]

        (matrix, _), chosen = scan(step, (a, broadcast_to(True, [*lengths(a)[:-1], 1])), columns)
        order = moveaxis(chosen, 0, -1)
        return _permuted(matrix, order), order


class SolveFactored(Op):
    """The x with a x = b, or with the transpose of a. Only the gradient reads a, if its `LuFactor` outputs follow b.

    Without those, a is lower triangular.
    """

    transpose: bool = False

    def infer(self, a: Symbol, b: Symbol, *factors: Symbol) -> TensorType:
        if differ(a.shape[-1], b.shape[-2]):
            raise ShapeError(f"the matrix has {a.shape[-1]} rows, but the right-hand side has {b.shape[-2]}")
        return TensorType((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.dtype)

    def expand(self, a: Symbol, b: Symbol, *factors: Symbol) -> Symbol:
        b = broadcast_to(b, [*lengths(a[..., :1, :1] + b[..., :1, :1])[:-2], *lengths(b)[-2:]])
        if not factors:
            return _substitute(_transposed(a) if self.transpose else a, b, upper=self.transpose)
        lu, order = factors
        if not self.transpose:
            return _substitute(lu, _substitute(lu, _permuted(b, order), upper=False, unit=True), upper=True)
        x = _substitute(_transposed(lu), _substitute(_transposed(lu), b, upper=False), upper=True, unit=True)
        return _permuted(x, AscendingIndices(-1)(order))

    def gradient(self, cotangent: Symbol, x: Symbol, a: Symbol, b: Symbol, *factors: Symbol) -> list[Symbol]:
        db = SolveFactored(not self.transpose)(a, cotangent, *factors)
        return [-(x @ _transposed(db) if self.transpose else db @ _transposed(x)), db]


class Solve(Op, kind="solve"):
    operands = "float"

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        if not b.ndim:
            raise ShapeError("the right-hand side cannot be a scalar")
        lu, order = LuFactor().apply(stop_gradient(a))
        x = SolveFactored()(a, b[:, None] if b.ndim == 1 else b, lu, order)
        message = "the matrix is singular: its column {} is zero or a combination of earlier ones"
        tracer().check(_diagonal(lu) == 0, _indices(a)[1], message)
        return x[..., 0] if b.ndim == 1 else x


class LogAbsDet(Op):
    """log |det a|, from the `LuFactor` outputs that follow a."""

    def infer(self, a: Symbol, lu: Symbol, order: Symbol) -> TensorType:
        return TensorType(a.shape[:-2], a.dtype)

    def expand(self, a: Symbol, lu: Symbol, order: Symbol) -> Symbol:
        return log(abs(_diagonal(lu))).sum(-1)

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, lu: Symbol, order: Symbol) -> list[Symbol]:
        return [cotangent[..., None, None] * SolveFactored(transpose=True)(a, identity_like(a), lu, order)]


class SlogDet(Op, kind="slogdet"):
    operands = "float"
    output_count = 2

    def expand(self, a: Symbol) -> tuple[Symbol, Symbol]:
        (lu, order), (rows, columns) = LuFactor().apply(stop_gradient(a)), _indices(a)
        inversions = cast((order[..., None] > order[..., None, :]) & (rows < columns), INT64).sum((-2, -1))
        flips = inversions + cast(_diagonal(lu) < 0, INT64).sum(-1)
        logarithms = LogAbsDet()(a, lu, order)
        value = stop_gradient(logarithms)
        signs = where(isnan(value), value, cast(1 - 2 * (flips % 2), a.dtype))
        return where(value == -np.inf, 0, signs), logarithms


class CholeskyFactor(Op):
    """The lower triangular L with L L^T = a. If there is none, some of its diagonal is 0 or NaN."""

    def infer(self, a: Symbol) -> TensorType:
        _require_square(a)
        return TensorType(a.shape, a.dtype)

    def expand(self, a: Symbol) -> Symbol:
        rows, columns = _indices(a)

        def step(rest: Symbol, k: Symbol) -> tuple[Symbol, Symbol]:
            column = _pick(rest, k, -1)
            root = sqrt(_pick(column, k, -2))
            column = where(rows > k, column / root, where(rows == k, root, 0))
            return rest - column * _transposed(column), column[..., 0]

        return moveaxis(scan(step, a, columns)[1], 0, -1)

    def gradient(self, cotangent: Symbol, lower: Symbol, a: Symbol) -> Symbol:
        # The symmetric part of L^-T P L^-1, where P is the lower triangle of L^T dL with its diagonal halved.
        (rows, columns), solve = _indices(a), SolveFactored(transpose=True)
        inner = _transposed(lower) @ where(rows >= columns, cotangent, 0)
        inner = where(rows > columns, inner, where(rows == columns, inner / 2, 0))
        outer = solve(lower, _transposed(solve(lower, inner)))
        return (outer + _transposed(outer)) / 2


class Cholesky(Op, kind="cholesky"):
    upper: bool = False
    operands = "float"

    def expand(self, a: Symbol) -> Symbol:
        _require_square(a)
        lower = CholeskyFactor()(_transposed(a) if self.upper else a)
        message = "the matrix is not positive definite: its leading minor of order {} is not positive"
        tracer().check(~(_diagonal(lower) > 0), _indices(a)[1] + 1, message)
        return _transposed(lower) if self.upper else lower


@function
def solve(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The x with a @ x = b, as in `numpy.linalg.solve`. A run with a singular matrix raises an error.

    Args:
        a: (..., n, n).
        b: (..., n, k), whose leading axes broadcast with those of a, or one vector (n,).

    Returns:
        (..., n, k), or (..., n) for a vector.

    Example:
        >>> fei.evaluate(sym.solve)(np.array([[0.0, 2.0], [4.0, 1.0]]), np.array([6.0, 7.0]))
        array([1., 3.])
    """
    return Solve()(a, b, name=name)


@function
def cholesky(a: Operand, *, upper: bool = False, name: str | None = None) -> Symbol:
    """The lower triangular L with L @ L.T = a. A run with a matrix that is not positive definite raises an error.

    Args:
        a: (..., n, n), symmetric. As in PyTorch, only its lower triangle is read, and its gradient is symmetric.
        upper: Whether to read the upper triangle, and give L.T.

    Example:
        >>> fei.evaluate(sym.cholesky)(np.array([[4.0, 2.0], [2.0, 10.0]]))
        array([[2., 0.],
               [1., 3.]])
    """
    return Cholesky(bool(upper))(a, name=name)


@function
def slogdet(a: Operand, *, name: str | None = None) -> tuple[Symbol, Symbol]:
    """The sign of the determinant of each (n, n) matrix, and the logarithm of its magnitude.

    Returns:
        (sign, logabsdet), each (...). A singular matrix gives 0 and -inf, and has no finite gradient.

    Example:
        >>> sign, logabsdet = fei.evaluate(sym.slogdet)(np.array([[0.0, 2.0], [4.0, 1.0]]))
        >>> (sign * np.exp(logabsdet)).round(3).item()
        -8.0
    """
    signs, logarithms = SlogDet().apply(a, name=name)
    return signs, logarithms


def determinant(a: Symbol) -> Symbol:
    """The determinant of each matrix, for the importers."""
    signs, logarithms = slogdet(a)
    return signs * exp(logarithms)
