"""Pooling to a given size. Of m bins over n elements, bin i runs from floor(i * n/m) up to ceil((i + 1) * n/m)."""

from collections.abc import Sequence

from fei.graph.core import Operand, Symbol
from fei.graph.op import Op, function
from fei.graph.validation import wholes
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import reshape
from fei.ops.base.size import Length, length, lengths
from fei.ops.math import reduction
from fei.ops.math.arithmetic import minimum
from fei.ops.math.logic import where
from fei.ops.nn.pooling import avg_pool, max_pool
from fei.ops.nn.window import PerAxis, per_axis, spatial_rank
from fei.ops.tensor.creation import Positions
from fei.ops.tensor.gather_scatter import take


def _width(size: Length, count: int) -> Length:
    """A length that no bin exceeds."""
    if isinstance(size, int):
        return max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
    return size if count == 1 else size // count + 2


def _bins(size: Length, count: int) -> tuple[Symbol, Symbol]:
    """A row of places for each bin, filled out with its last place, and which of them are not filling."""
    bins = reshape(Positions()(count), (count, 1))
    places = bins * size // count + Positions()(_width(size, count))
    last = ((bins + 1) * size - 1) // count
    return minimum(places, last), places <= last


class AdaptivePooling(Op):
    size: PerAxis
    operands = "float"

    def counts(self, x: Symbol) -> tuple[int, ...]:
        return per_axis(self.size, spatial_rank(x), "size")

    def divides(self, x: Symbol) -> bool:
        """Whether the bins are the windows of ordinary pooling."""
        return all(isinstance(n, int) and n % m == 0 for n, m in zip(x.shape[2:], self.counts(x), strict=True))

    def kernel(self, x: Symbol) -> list[int]:
        """The widest bin of each axis, or nothing if a length is not known yet."""
        widths = [_width(n, m) for n, m in zip(lengths(x)[2:], self.counts(x), strict=True)]
        known = [each for each in widths if isinstance(each, int)]
        return known if len(known) == len(widths) else []


class AdaptiveAvgPool(AdaptivePooling, kind="adaptive_avg_pool"):
    def expand(self, x: Symbol) -> Symbol:
        if set(self.counts(x)) == {1}:
            return reduction.mean(x, range(2, x.ndim), keepdims=True)
        if self.divides(x):
            return avg_pool(x, self.kernel(x))
        for axis, count in enumerate(self.counts(x), 2):
            places, inside = _bins(length(x, axis), count)
            inside = reshape(inside, [*lengths(inside), *[1] * (x.ndim - axis - 1)])
            x = where(inside, take(x, places, axis=axis), 0).sum(axis + 1) / cast(inside, x.dtype).sum(1)
        return x


class AdaptiveMaxPool(AdaptivePooling, kind="adaptive_max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        kernel = self.kernel(x)
        if self.divides(x):
            return max_pool(x, kernel)
        # Laid end to end, the bins become ordinary windows, whose gradient goes to the first of equal elements.
        for axis, count in enumerate(self.counts(x), 2):
            places, _ = _bins(length(x, axis), count)
            if kernel:
                x = take(x, reshape(places, -1), axis=axis)
            else:
                x = reduction.max(take(x, places, axis=axis), axis + 1)
        return max_pool(x, kernel) if kernel else x


@function
def adaptive_avg_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """Average the 1, 2 or 3 axes after (batch, channels) into `size` bins, which overlap if they do not divide it."""
    return AdaptiveAvgPool(wholes(size, "size", 1))(x, name=name)


@function
def adaptive_max_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """The largest element of each bin of `adaptive_avg_pool`."""
    return AdaptiveMaxPool(wholes(size, "size", 1))(x, name=name)
