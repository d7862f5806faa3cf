"""Pooling. The largest element of a window is picked and put back by operators that are each other's gradients."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT64, TensorType
from fei.graph.validation import check_ints
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.base.variables import constant
from fei.ops.math import reduction
from fei.ops.math.arithmetic import minimum
from fei.ops.math.logic import where
from fei.ops.nn.convolution import Conv, ConvInputGrad
from fei.ops.nn.window import Padding, PaddingLike, PerAxis, Window, as_padding, per_axis, spatial_rank
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take


class PoolBase(Op):
    window: Window
    operands = "float"

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.positions(x.shape[2:])), x.dtype)

    def winners(self, onnx: Emitter, x: Symbol) -> str:
        """The flat position in x of each window's first maximum."""
        return onnx.node_with_outputs(2, "MaxPool", x, **self.window.attributes())[1]


class ReduceWindowMax(PoolBase):
    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("MaxPool", x, **self.window.attributes())

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return MaxPoolGrad(self.window)(x, head)


class MaxPoolGrad(PoolBase):
    """Adds each window's value to the place where x has that window's maximum."""

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, values: Symbol) -> str:
        zeros = onnx.node("Expand", np.zeros((), x.dtype), [onnx.count(x)])
        places, flat = (onnx.node("Reshape", each, [-1]) for each in (self.winners(onnx, x), values))
        # ScatterND would lose some of the updates to a place that several windows share.
        summed = onnx.node("ScatterElements", zeros, places, flat, reduction="add")
        return onnx.node("Reshape", summed, onnx.node("Shape", x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, values: Symbol) -> list[Symbol | None]:
        return [None, MaxPoolGather(self.window)(x, head)]


class MaxPoolGather(PoolBase):
    """For each window, the value at the place where x has that window's maximum."""

    def emit(self, onnx: Emitter, x: Symbol, values: Symbol) -> str:
        return onnx.node("Gather", onnx.node("Reshape", values, [-1]), self.winners(onnx, x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, values: Symbol) -> list[Symbol | None]:
        return [None, MaxPoolGrad(self.window)(x, head)]


class ReduceWindowSum(PoolBase):
    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64

    def expand(self, x: Symbol) -> Symbol:
        y = Conv(self.window, 1)(_channels_as_batch(x), _ones(self.window, x))
        return reshape(y, (*lengths(x)[:2], *lengths(y)[2:]))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return SumPoolGrad(self.window, self.window.leftover(x.shape[2:]))(head)


class SumPoolGrad(PoolBase):
    """Adds each window's value to all of its places."""

    leftover: tuple[int, ...]

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.image(x.shape[2:], self.leftover)), x.dtype)

    def expand(self, x: Symbol) -> Symbol:
        y = ConvInputGrad(self.window, 1, self.leftover)(_channels_as_batch(x), _ones(self.window, x))
        return reshape(y, (*lengths(x)[:2], *lengths(y)[2:]))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return ReduceWindowSum(self.window)(head)


def _channels_as_batch(x: Symbol) -> Symbol:
    return reshape(x, (length(x, 0) * length(x, 1), 1, *lengths(x)[2:]))


def _ones(window: Window, like: Symbol) -> Symbol:
    return constant(np.ones((1, 1, *window.kernel)), dtype=like.dtype)


class Pooling(Op):
    kernel: PerAxis
    stride: PerAxis
    pad: Padding = 0
    ceil_mode: bool = False
    operands = "float"

    def window(self, x: Symbol) -> Window:
        """The window as the user gave it."""
        window = Window.over(x, self.kernel, self.stride, self.pad)
        if any(max(pad) >= size for pad, size in zip(window.pads, window.kernel, strict=True)):
            raise ShapeNotAgree("pad must be smaller than the kernel, or a window would hold only padding")
        return window

    def reaching_window(self, x: Symbol) -> Window:
        """In ceil mode, with more padding at the end, for a last window that starts inside the image."""
        window = self.window(x)
        if not self.ceil_mode:
            return window
        axes = zip(window.pads, window.strides, window.kernel, strict=True)
        pads = [(before, min(after + stride - 1, size - 1)) for (before, after), stride, size in axes]
        return dataclasses.replace(window, pads=tuple(pads))


class MaxPool(Pooling, kind="max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return ReduceWindowMax(self.reaching_window(x))(x)


class AvgPool(Pooling, kind="avg_pool"):
    count_include_pad: bool = True

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and not self.ceil_mode

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("AveragePool", x, count_include_pad=int(self.count_include_pad), **self.window(x).attributes())

    def expand(self, x: Symbol) -> Symbol:
        given, window = self.window(x), self.reaching_window(x)
        counted = given.pads if self.count_include_pad else ((0, 0),) * len(given.pads)
        total = ReduceWindowSum(window)(x)
        if counted == window.pads:
            return total / math.prod(window.kernel)
        # Count each window's places by pooling ones over the part of the padded image that counts.
        image = [size + sum(pad) for size, pad in zip(lengths(x)[2:], counted, strict=True)]
        rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
        ones = broadcast_to(constant(1, dtype=x.dtype), (1, 1, *image))
        return total / ReduceWindowSum(dataclasses.replace(window, pads=rest))(ones)


def _spatial_axes(x: Symbol) -> range:
    if x.ndim < 3:
        raise ShapeNotAgree("it must be (batch, channels) followed by spatial axes")
    return range(2, x.ndim)


class GlobalAvgPool(Op, kind="global_avg_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return reduction.mean(x, _spatial_axes(x))


class GlobalMaxPool(Op, kind="global_max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return reduction.max(x, _spatial_axes(x))


def _settings(
    kernel: int | Sequence[int], stride: int | Sequence[int] | None, pad: PaddingLike
) -> tuple[PerAxis, PerAxis, Padding]:
    return (
        check_ints(kernel, "kernel", 1),
        check_ints(kernel if stride is None else stride, "stride", 1),
        as_padding(pad),
    )


def _width(size: DimSize, count: int) -> DimSize:
    """A length that no bin exceeds."""
    if isinstance(size, int):
        return max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
    return size if count == 1 else size // count + 2


def _bins(size: DimSize, count: int) -> tuple[Symbol, Symbol]:
    """A row of places for each bin, filled out with its last place, and which of them are not filling."""
    bins = reshape(Iota()(count), (count, 1))
    places = bins * size // count + Iota()(_width(size, count))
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
def max_pool(
    x: Operand,
    kernel: int | Sequence[int],
    *,
    stride: int | Sequence[int] | None = None,
    pad: PaddingLike = 0,
    ceil_mode: bool = False,
    name: str | None = None,
) -> Symbol:
    """The largest element of each window, over 1, 2 or 3 axes. The stride defaults to the kernel.

    `ceil_mode` keeps a last window that hangs over the edge.
    """
    return MaxPool(*_settings(kernel, stride, pad), bool(ceil_mode))(x, name=name)


@function
def avg_pool(
    x: Operand,
    kernel: int | Sequence[int],
    *,
    stride: int | Sequence[int] | None = None,
    pad: PaddingLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    name: str | None = None,
) -> Symbol:
    """The mean of each window, with the settings of `max_pool`. Padding counts as zeros unless told not to."""
    return AvgPool(*_settings(kernel, stride, pad), bool(ceil_mode), bool(count_include_pad))(x, name=name)


@function
def global_avg_pool(x: Operand, *, name: str | None = None) -> Symbol:
    """(N, C, ...) averaged to (N, C)."""
    return GlobalAvgPool()(x, name=name)


@function
def global_max_pool(x: Operand, *, name: str | None = None) -> Symbol:
    """The largest element of each channel: (N, C, ...) to (N, C). Equal elements share the gradient."""
    return GlobalMaxPool()(x, name=name)


@function
def adaptive_avg_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """Average the 1, 2 or 3 axes after (batch, channels) into `size` bins, which overlap if they do not divide it."""
    return AdaptiveAvgPool(check_ints(size, "size", 1))(x, name=name)


@function
def adaptive_max_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """The largest element of each bin of `adaptive_avg_pool`."""
    return AdaptiveMaxPool(check_ints(size, "size", 1))(x, name=name)
