"""Max, average, global and adaptive pooling."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import specialize
from fei.graph.types import FLOAT64, TensorType
from fei.graph.validation import check_ints
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.base.variables import constant
from fei.ops.math import reduction
from fei.ops.math.arithmetic import minimum
from fei.ops.math.logic import where
from fei.ops.nn.convolution import Conv, ConvBase, ConvInputGrad
from fei.ops.nn.window import Padding, PaddingLike, PerAxis, Window, check_window, per_axis, spatial_rank
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import take


class PoolBase(Op):
    """Base class for the pooling primitives."""

    window: Window
    operands = "float"

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.positions(x.shape[2:])), x.dtype)

    def argmax_indices(self, onnx: Emitter, x: Symbol) -> str:
        """Emit the flat index in x of each window's first maximum."""
        return onnx.node_with_outputs(2, "MaxPool", x, **self.window.attributes())[1]


class ReduceWindowMax(PoolBase):
    """The maximum of each window."""

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("MaxPool", x, **self.window.attributes())

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return MaxPoolGrad(self.window)(x, cotangent)


class MaxPoolGrad(PoolBase):
    """The VJP of max pooling: adds each window's value at the position of that window's maximum in x."""

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, values: Symbol) -> str:
        zeros = onnx.node("Expand", np.zeros((), x.dtype), [onnx.count(x)])
        indices, flat = (onnx.node("Reshape", tensor, [-1]) for tensor in (self.argmax_indices(onnx, x), values))
        # ScatterND would lose updates to an index that several windows share.
        summed = onnx.node("ScatterElements", zeros, indices, flat, reduction="add")
        return onnx.node("Reshape", summed, onnx.node("Shape", x))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, values: Symbol) -> list[Symbol | None]:
        return [None, MaxPoolGather(self.window)(x, cotangent)]


class MaxPoolGather(PoolBase):
    """The VJP of `MaxPoolGrad`: for each window, the value at the position of that window's maximum in x."""

    def emit(self, onnx: Emitter, x: Symbol, values: Symbol) -> str:
        return onnx.node("Gather", onnx.node("Reshape", values, [-1]), self.argmax_indices(onnx, x))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, values: Symbol) -> list[Symbol | None]:
        return [None, MaxPoolGrad(self.window)(x, cotangent)]


class ReduceWindowSum(PoolBase):
    """The sum of each window."""

    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64

    def expand(self, x: Symbol) -> Symbol:
        return _convolve_with_ones(Conv(self.window, 1), x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return SumPoolGrad(self.window, self.window.leftover(x.shape[2:]))(cotangent)


class SumPoolGrad(PoolBase):
    """The VJP of sum pooling: adds each window's value to every position in that window."""

    leftover: tuple[int, ...]

    def infer(self, x: Symbol, *others: Symbol) -> TensorType:
        return TensorType((*x.shape[:2], *self.window.image(x.shape[2:], self.leftover)), x.dtype)

    def expand(self, x: Symbol) -> Symbol:
        return _convolve_with_ones(ConvInputGrad(self.window, 1, self.leftover), x)

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return ReduceWindowSum(self.window)(cotangent)


def _convolve_with_ones(op: ConvBase, x: Symbol) -> Symbol:
    """Apply a convolution with a kernel of ones to each channel separately."""
    planes = reshape(x, (length(x, 0) * length(x, 1), 1, *lengths(x)[2:]))
    y = op(planes, constant(np.ones((1, 1, *op.window.kernel)), dtype=x.dtype))
    return reshape(y, (*lengths(x)[:2], *lengths(y)[2:]))


class PoolLayer(Op):
    """Base class for the max and average pooling layers."""

    kernel: PerAxis
    stride: PerAxis
    pad: Padding = 0
    ceil_mode: bool = False
    operands = "float"

    def window(self, x: Symbol) -> Window:
        """The window as the user gave it."""
        window = Window.over(x, self.kernel, self.stride, self.pad)
        if any(max(pad) >= size for pad, size in zip(window.pads, window.kernel, strict=True)):
            raise ShapeError("pad must be smaller than the kernel, or a window would hold only padding")
        return window

    def ceil_window(self, x: Symbol) -> Window:
        """The window with the extra end padding that ceil mode needs for a last, partial window."""
        window = self.window(x)
        if not self.ceil_mode:
            return window
        axes = zip(window.pads, window.strides, window.kernel, strict=True)
        pads = [(before, min(after + stride - 1, size - 1)) for (before, after), stride, size in axes]
        return dataclasses.replace(window, pads=tuple(pads))


class MaxPool(PoolLayer, kind="max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return ReduceWindowMax(self.ceil_window(x))(x)


class AvgPool(PoolLayer, kind="avg_pool"):
    count_include_pad: bool = True

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and not self.ceil_mode

    def emit(self, onnx: Emitter, x: Symbol) -> str:
        return onnx.node("AveragePool", x, count_include_pad=int(self.count_include_pad), **self.window(x).attributes())

    def expand(self, x: Symbol) -> Symbol:
        declared, window = self.window(x), self.ceil_window(x)
        counted = declared.pads if self.count_include_pad else ((0, 0),) * len(declared.pads)
        total = ReduceWindowSum(window)(x)
        if counted == window.pads:
            return total / math.prod(window.kernel)
        # Count each window's elements by pooling ones over the counted part of the padded image.
        image = [size + sum(pad) for size, pad in zip(lengths(x)[2:], counted, strict=True)]
        uncounted = tuple((a - c, b - d) for (a, b), (c, d) in zip(window.pads, counted, strict=True))
        ones = broadcast_to(constant(1, dtype=x.dtype), (1, 1, *image))
        return total / ReduceWindowSum(dataclasses.replace(window, pads=uncounted))(ones)


def _spatial_axes(x: Symbol) -> range:
    if x.ndim < 3:
        raise ShapeError("it must be (batch, channels) followed by spatial axes")
    return range(2, x.ndim)


class GlobalAvgPool(Op, kind="global_avg_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return reduction.mean(x, _spatial_axes(x))


class GlobalMaxPool(Op, kind="global_max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        return reduction.max(x, _spatial_axes(x))


def _max_bin_width(size: DimSize, count: int) -> DimSize:
    """An upper bound on the width of a bin, which is exact for a static size."""
    if isinstance(size, int):
        return max(-(-(i + 1) * size // count) - i * size // count for i in range(count))
    return size if count == 1 else size // count + 2


def _bins(size: DimSize, count: int) -> tuple[Symbol, Symbol]:
    """The indices of each bin as a row, padded with its last index, and a mask that is false for that padding."""
    bins = reshape(Iota()(count), (count, 1))
    indices = bins * size // count + Iota()(_max_bin_width(size, count))
    last = ((bins + 1) * size - 1) // count
    return minimum(indices, last), indices <= last


class AdaptivePooling(Op):
    """Base class for pooling to a fixed output size."""

    size: PerAxis
    operands = "float"

    def counts(self, x: Symbol) -> tuple[int, ...]:
        return per_axis(self.size, spatial_rank(x), "size")

    def divides(self, x: Symbol) -> bool:
        """Whether the bins are the windows of ordinary pooling."""
        specialize(*x.shape[2:])
        return all(isinstance(n, int) and n % m == 0 for n, m in zip(x.shape[2:], self.counts(x), strict=True))

    def kernel(self, x: Symbol) -> list[int]:
        """The width of the widest bin on each axis, or an empty list if a size is dynamic."""
        widths = [_max_bin_width(n, m) for n, m in zip(lengths(x)[2:], self.counts(x), strict=True)]
        static = [width for width in widths if isinstance(width, int)]
        return static if len(static) == len(widths) else []


class AdaptiveAvgPool(AdaptivePooling, kind="adaptive_avg_pool"):
    def expand(self, x: Symbol) -> Symbol:
        if set(self.counts(x)) == {1}:
            return reduction.mean(x, range(2, x.ndim), keepdims=True)
        if self.divides(x):
            return avg_pool(x, self.kernel(x))
        for axis, count in enumerate(self.counts(x), 2):
            indices, in_bin = _bins(length(x, axis), count)
            in_bin = reshape(in_bin, [*lengths(in_bin), *[1] * (x.ndim - axis - 1)])
            x = where(in_bin, take(x, indices, axis=axis), 0).sum(axis + 1) / cast(in_bin, x.dtype).sum(1)
        return x


class AdaptiveMaxPool(AdaptivePooling, kind="adaptive_max_pool"):
    def expand(self, x: Symbol) -> Symbol:
        kernel = self.kernel(x)
        if self.divides(x):
            return max_pool(x, kernel)
        # Concatenated, the bins become ordinary windows, whose gradient goes to the first maximum.
        for axis, count in enumerate(self.counts(x), 2):
            indices, _ = _bins(length(x, axis), count)
            if kernel:
                x = take(x, reshape(indices, -1), axis=axis)
            else:
                x = reduction.max(take(x, indices, axis=axis), axis + 1)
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
    """Max pooling: the maximum of each window. By default the windows do not overlap.

    Args:
        x: (batch, channels, *spatial), with 1, 2 or 3 spatial axes.
        kernel: The window size: one number, or one for each spatial axis.
        stride: The stride, in the same forms. The default is `kernel`.
        pad: The padding, as in `convolution`. It must be smaller than the kernel.
        ceil_mode: Whether to keep a last window that extends past the edge.

    Returns:
        (batch, channels, *spatial). Without `ceil_mode`, a size n becomes (n + 2 * pad - kernel) // stride + 1.

    Example:
        >>> fei.evaluate(lambda x: sym.max_pool(x, 2))(np.array([[[1.0, 3.0, 4.0, 2.0]]]))
        array([[[3., 4.]]])
    """
    return MaxPool(*check_window(kernel, kernel if stride is None else stride, pad), bool(ceil_mode))(x, name=name)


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
    """Average pooling: the mean of each window. By default the windows do not overlap.

    Args:
        x: (batch, channels, *spatial), with 1, 2 or 3 spatial axes.
        kernel: The window size: one number, or one for each spatial axis.
        stride: The stride, in the same forms. The default is `kernel`.
        pad: The padding, as in `convolution`. It must be smaller than the kernel.
        ceil_mode: Whether to keep a last window that extends past the edge.
        count_include_pad: Whether the zero padding counts toward the divisor.

    Returns:
        (batch, channels, *spatial). Without `ceil_mode`, a size n becomes (n + 2 * pad - kernel) // stride + 1.

    Example:
        >>> fei.evaluate(lambda x: sym.avg_pool(x, 2))(np.array([[[1.0, 3.0, 4.0, 2.0]]]))
        array([[[2., 3.]]])
    """
    window = check_window(kernel, kernel if stride is None else stride, pad)
    return AvgPool(*window, bool(ceil_mode), bool(count_include_pad))(x, name=name)


@function
def global_avg_pool(x: Operand, *, name: str | None = None) -> Symbol:
    """Global average pooling: the mean of each channel.

    Args:
        x: (batch, channels, *spatial).

    Returns:
        (batch, channels).

    Example:
        >>> sym.global_avg_pool(sym.variable("x", shape=(8, 16, 7, 7))).shape
        (8, 16)
    """
    return GlobalAvgPool()(x, name=name)


@function
def global_max_pool(x: Operand, *, name: str | None = None) -> Symbol:
    """Global max pooling: the maximum of each channel. Equal elements share the gradient.

    Args:
        x: (batch, channels, *spatial).

    Returns:
        (batch, channels).

    Example:
        >>> sym.global_max_pool(sym.variable("x", shape=(8, 16, 7, 7))).shape
        (8, 16)
    """
    return GlobalMaxPool()(x, name=name)


@function
def adaptive_avg_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """Average pooling to a fixed output size.

    Args:
        x: (batch, channels, *spatial), with 1, 2 or 3 spatial axes.
        size: The output size: one number, or one for each spatial axis. Bins overlap if it does not divide the input.

    Returns:
        (batch, channels, *size).

    Example:
        >>> sym.adaptive_avg_pool(sym.variable("x", shape=(8, 16, 7, 9)), 2).shape
        (8, 16, 2, 2)
    """
    return AdaptiveAvgPool(check_ints(size, "size", 1))(x, name=name)


@function
def adaptive_max_pool(x: Operand, size: int | Sequence[int], *, name: str | None = None) -> Symbol:
    """Max pooling to a fixed output size.

    Args:
        x: (batch, channels, *spatial), with 1, 2 or 3 spatial axes.
        size: The output size: one number, or one for each spatial axis. Bins overlap if it does not divide the input.

    Returns:
        (batch, channels, *size).

    Example:
        >>> sym.adaptive_max_pool(sym.variable("x", shape=(8, 16, 7, 9)), (2, 3)).shape
        (8, 16, 2, 3)
    """
    return AdaptiveMaxPool(check_ints(size, "size", 1))(x, name=name)
