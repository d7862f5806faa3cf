"""Filling a tensor's borders and corners: padding, and the triangles of a matrix."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, function, require
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, as_lengths, length, lengths
from fei.ops.math.arithmetic import is_number, maximum, minimum
from fei.ops.math.logic import where
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import as_length, max_dim
from fei.ops.tensor.gather_scatter import gather_rows
from fei.ops.tensor.indexing import index
from fei.ops.tensor.slicing import concatenate, pad_axes

Mode: TypeAlias = Literal["constant", "edge", "reflect", "wrap"]


class Padded(Op, kind="pad"):
    """The inputs after the fill are the amounts: one pair for each axis, or one pair for all."""

    mode: Mode = "constant"

    def expand(self, x: Symbol, fill: Symbol, *amounts: Symbol) -> Symbol:
        if len(amounts) not in (2, 2 * x.ndim):
            raise ShapeNotAgree(f"pad_width has {len(amounts) // 2} pairs for {x.ndim} axes")
        fill = cast(fill, x.dtype)
        for axis in range(x.ndim):
            before, after = (as_length(amounts[(2 * axis + side) % len(amounts)]) for side in (0, 1))
            if any(isinstance(each, int) and each < 0 for each in (before, after)):
                raise ShapeNotAgree("pad_width cannot be negative")
            if isinstance(before, int) and isinstance(after, int) and before == after == 0:
                continue
            if self.mode != "constant":
                x = gather_rows(x, self.sources(length(x, axis), before, after), axis)
            elif is_number(fill, 0) and x.dtype.kind == "f":
                x = pad_axes(x, {axis: (before, after)})
            else:
                x = _between(x, axis, before, after, broadcast_to(fill, (x.ndim, 2)) if fill.ndim else fill)
        return x

    def sources(self, size: DimSize, before: DimSize, after: DimSize) -> Symbol:
        """The position that each element of the padded axis is copied from."""
        if isinstance(size, int) and size == 0:
            raise ShapeNotAgree(f"an empty axis has nothing to pad with in the mode {self.mode}")
        places = Iota()(before + size + after) - before
        if self.mode == "edge":
            return minimum(maximum(places, 0), size - 1)
        if self.mode == "wrap":
            return places % size
        period = max_dim(2 * size - 2, 1)
        return minimum(places % period, period - places % period)


def _between(x: Symbol, axis: int, before: DimSize, after: DimSize, fill: Symbol) -> Symbol:
    shape = lengths(x)
    first, last = (
        broadcast_to(index(fill, (axis, side)) if fill.ndim else fill, [*shape[:axis], amount, *shape[axis + 1 :]])
        for side, amount in enumerate((before, after))
    )
    return concatenate([part for part in (first, x, last) if part.shape[axis] != 0], axis)


class Triangle(Op):
    """An operator that keeps one side of diagonal `k` of the last two axes."""

    k: int = 0

    def expand(self, x: Symbol) -> Symbol:
        if x.ndim == 0:
            raise ShapeNotAgree("a scalar has no diagonal")
        rows = length(x, max(x.ndim - 2, 0))
        diagonals = Iota()(length(x, -1)) - reshape(Iota()(rows), [rows, 1])
        return where(self.keeps(diagonals), x, cast(0, x.dtype))

    def keeps(self, diagonals: Symbol) -> Symbol:
        """Which elements stay, given the diagonal that each is on."""
        raise NotImplementedError


class Tril(Triangle, kind="tril"):
    def keeps(self, diagonals: Symbol) -> Symbol:
        return diagonals <= self.k


class Triu(Triangle, kind="triu"):
    def keeps(self, diagonals: Symbol) -> Symbol:
        return diagonals >= self.k


def _rows(widths: Any) -> list[Any]:
    lists = (list, tuple, np.ndarray)
    return list(widths) if isinstance(widths, lists) and any(isinstance(row, lists) for row in widths) else [widths]


@function
def pad(
    x: Operand,
    pad_width: DimSize | Sequence[DimSize | Sequence[DimSize]],
    mode: Mode = "constant",
    constant_values: Operand = 0,
    *,
    name: str | None = None,
) -> Symbol:
    """x with a border. `pad_width` and `constant_values` are one number, one (before, after), or a pair for each axis.

    The other modes repeat the "edge", "reflect" about it, or "wrap" round from the far side.
    """
    require(mode in get_args(Mode), f"mode must be one of {', '.join(get_args(Mode))}, not {mode!r:.80}.")
    pairs = [as_lengths(row, "pad_width") for row in _rows(pad_width)]
    require(all(len(pair) in (1, 2) for pair in pairs), "pad_width needs a pair (before, after) for each axis.")
    return Padded(mode)(x, constant_values, *(pair[side] for pair in pairs for side in (0, -1)), name=name)


@function
def tril(x: Operand, k: int = 0, *, name: str | None = None) -> Symbol:
    """x with zeros above diagonal `k` of its last two axes. The main diagonal is 0, and higher ones are positive."""
    return Tril(check_int(k, "k"))(x, name=name)


@function
def triu(x: Operand, k: int = 0, *, name: str | None = None) -> Symbol:
    """x with zeros below diagonal `k` of its last two axes."""
    return Triu(check_int(k, "k"))(x, name=name)
