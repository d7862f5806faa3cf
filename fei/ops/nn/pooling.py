"""Pooling. The largest element of a window is picked and put back by operators that are each other's gradients."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import Op, function
from fei.graph.types import FLOAT64, TensorType
from fei.graph.validation import wholes
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import constant
from fei.ops.math import reduction
from fei.ops.nn.convolution import Conv, ConvInputGrad
from fei.ops.nn.window import Padding, PaddingLike, PerAxis, Window, as_padding


class Sliding(Op):
    window: Window
    operands = "float"

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.positions(x.shape[2:])), x.dtype)

    def winners(self, onnx: Emitter, x: Symbol) -> str:
        """The flat position in x of each window's first maximum."""
        return onnx.node_with_outputs(2, "MaxPool", x, **self.window.attributes())[1]


class WindowMax(Sliding):
    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("MaxPool", x, **self.window.attributes())

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return ToWinners(self.window)(x, head)


class ToWinners(Sliding):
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
        return [None, FromWinners(self.window)(x, head)]


class FromWinners(Sliding):
    """For each window, the value at the place where x has that window's maximum."""

    def emit(self, onnx: Emitter, x: Symbol, values: Symbol) -> str:
        return onnx.node("Gather", onnx.node("Reshape", values, [-1]), self.winners(onnx, x))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, values: Symbol) -> list[Symbol | None]:
        return [None, ToWinners(self.window)(x, head)]


class WindowSum(Sliding):
    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64

    def expand(self, x: Symbol) -> Symbol:
        y = Conv(self.window, 1)(_channels_as_batch(x), _ones(self.window, x))
        return reshape(y, (*lengths(x)[:2], *lengths(y)[2:]))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return WindowSpread(self.window, self.window.leftover(x.shape[2:]))(head)


class WindowSpread(Sliding):
    """Adds each window's value to all of its places."""

    leftover: tuple[int, ...]

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.image(x.shape[2:], self.leftover)), x.dtype)

    def expand(self, x: Symbol) -> Symbol:
        y = ConvInputGrad(self.window, 1, self.leftover)(_channels_as_batch(x), _ones(self.window, x))
        return reshape(y, (*lengths(x)[:2], *lengths(y)[2:]))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return WindowSum(self.window)(head)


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
        return WindowMax(self.reaching_window(x))(x)


class AvgPool(Pooling, kind="avg_pool"):
    count_include_pad: bool = True

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and not self.ceil_mode

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("AveragePool", x, count_include_pad=int(self.count_include_pad), **self.window(x).attributes())

    def expand(self, x: Symbol) -> Symbol:
        given, window = self.window(x), self.reaching_window(x)
        counted = given.pads if self.count_include_pad else ((0, 0),) * len(given.pads)
        total = WindowSum(window)(x)
        if counted == window.pads:
            return total / math.prod(window.kernel)
        # Count each window's places by pooling ones over the part of the padded image that counts.
        image = [size + sum(pad) for size, pad in zip(lengths(x)[2:], counted, strict=True)]
        rest = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
        ones = broadcast_to(constant(1, dtype=x.dtype), (1, 1, *image))
        return total / WindowSum(dataclasses.replace(window, pads=rest))(ones)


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


def _settings(
    kernel: int | Sequence[int], stride: int | Sequence[int] | None, pad: PaddingLike
) -> tuple[PerAxis, PerAxis, Padding]:
    return wholes(kernel, "kernel", 1), wholes(kernel if stride is None else stride, "stride", 1), as_padding(pad)
