"""Padding, and the lower and upper triangles of a matrix."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function, lift, require
from fei.graph.symbolic_dim import exceeds
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, as_lengths, dim_of, length, lengths
from fei.ops.math.arithmetic import is_number, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import as_length, max_dim
from fei.ops.tensor.gather_scatter import gather_rows
from fei.ops.tensor.indexing import index
from fei.ops.tensor.slicing import concatenate, pad_axes

PadMode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


class NumpyPad(Op, kind="pad"):
    """`numpy.pad`. The inputs are x, the fill value, and a (before, after) pair for each axis or one for all."""

    mode: PadMode = "constant"

    def expand(self, x: Symbol, fill: Symbol, *amounts: Symbol) -> Symbol:
        if len(amounts) not in (2, 2 * x.ndim):
            raise ShapeError(f"pad_width has {len(amounts) // 2} pairs for {x.ndim} axes")
        fill = cast(fill, x.dtype)
        for axis in range(x.ndim):
            before, after = (as_length(amounts[(2 * axis + side) % len(amounts)]) for side in (0, 1))
            if any(exceeds(0, dim_of(lift(amount))) for amount in (before, after)):
                raise ShapeError("pad_width cannot be negative")
            if isinstance(before, int) and isinstance(after, int) and before == after == 0:
                continue
            if self.mode != "constant":
                x = gather_rows(x, self.source_indices(length(x, axis), before, after), axis)
            elif is_number(fill, 0) and x.dtype.kind == "f":
                x = pad_axes(x, {axis: (before, after)})
            else:
                x = _pad_constant(x, axis, before, after, broadcast_to(fill, (x.ndim, 2)) if fill.ndim else fill)
        return x

    def source_indices(self, size: DimSize, before: DimSize, after: DimSize) -> Symbol:
        """The index in x that each element of the padded axis is copied from."""
        if isinstance(size, int) and size == 0:
            raise ShapeError(f"an empty axis has nothing to pad with in the mode {self.mode}")
        positions = Iota()(before + size + after) - before
        if self.mode == "edge":
            return minimum(maximum(positions, 0), size - 1)
        if self.mode == "wrap":
            return positions % size
        period = max_dim(2 * size - 2, 1)
        return minimum(positions % period, period - positions % period)


def _pad_constant(x: Symbol, axis: int, before: DimSize, after: DimSize, fill: Symbol) -> Symbol:
    shape = lengths(x)
    first, last = (
        broadcast_to(index(fill, (axis, side)) if fill.ndim else fill, [*shape[:axis], amount, *shape[axis + 1 :]])
        for side, amount in enumerate((before, after))
    )
    return concatenate([part for part in (first, x, last) if part.shape[axis] != 0], axis)


class TriangularMask(Op):
    """Base class for operators that keep one side of diagonal `k` of the last two axes."""

    k: int = 0

    def expand(self, x: Symbol) -> Symbol:
        if x.ndim == 0:
            raise ShapeError("a scalar has no diagonal")
        rows = length(x, max(x.ndim - 2, 0))
        diagonals = Iota()(length(x, -1)) - reshape(Iota()(rows), [rows, 1])
        return where(self.mask(diagonals), x, cast(0, x.dtype))

    def mask(self, diagonals: Symbol) -> Symbol:
        """True for the elements to keep, given each element's diagonal."""
        raise NotImplementedError


class Tril(TriangularMask, kind="tril"):
    def mask(self, diagonals: Symbol) -> Symbol:
        return diagonals <= self.k


class Triu(TriangularMask, kind="triu"):
    def mask(self, diagonals: Symbol) -> Symbol:
        return diagonals >= self.k


def _as_pairs(widths: Any) -> list[Any]:
    lists = (list, tuple, np.ndarray)
    return list(widths) if isinstance(widths, lists) and any(isinstance(row, lists) for row in widths) else [widths]


@function
def pad(
    x: Operand,
    pad_width: DimSize | Sequence[DimSize | Sequence[DimSize]],
    mode: PadMode = "constant",
    constant_values: Operand = 0,
    *,
    name: str | None = None,
) -> Symbol:
    """Pad x with a constant, or with its own elements.

    Args:
        x: Any tensor.
        pad_width: One number, one (before, after) pair, or a pair for each axis. Numbers may be `sym.size` symbols.
        mode: "constant", "edge" (repeat the edge), "reflect" (mirror about it) or "wrap" (periodic).
        constant_values: The fill for "constant", in the same forms as `pad_width`.

    Example:
        >>> fei.evaluate(lambda x: sym.pad(x, (2, 1), "reflect"))(np.array([1, 2, 3]))
        array([3, 2, 1, 2, 3, 2])
    """
    require(mode in get_args(PadMode), f"mode must be one of {', '.join(get_args(PadMode))}, not {mode!r:.80}.")
    pairs = [as_lengths(row, "pad_width") for row in _as_pairs(pad_width)]
    require(all(len(pair) in (1, 2) for pair in pairs), "pad_width needs a pair (before, after) for each axis.")
    return NumpyPad(mode)(x, constant_values, *(pair[side] for pair in pairs for side in (0, -1)), name=name)


@function
def tril(x: Operand, k: int = 0, *, name: str | None = None) -> Symbol:
    """x with zeros above diagonal `k` of its last two axes. The main diagonal is 0, and higher ones are positive."""
    return Tril(check_int(k, "k"))(x, name=name)


@function
def triu(x: Operand, k: int = 0, *, name: str | None = None) -> Symbol:
    """x with zeros below diagonal `k` of its last two axes."""
    return Triu(check_int(k, "k"))(x, name=name)
