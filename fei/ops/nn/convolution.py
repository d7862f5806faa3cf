"""Convolution and transposed convolution.

The primitives are the convolution and its VJPs for the input and the weight. The VJPs of each are the other two.
"""

import dataclasses
import math
from collections.abc import Sequence

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import is_known, nominal
from fei.graph.types import FLOAT64, Shape, TensorType, element_count
from fei.graph.validation import check_int, check_ints
from fei.ops.base.reshape import along, reshape, transpose
from fei.ops.base.size import DimSize, length, lengths, product
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.matmul import Gemm
from fei.ops.nn.linear import BIAS
from fei.ops.nn.window import Padding, PaddingLike, PerAxis, Window, check_window, per_axis
from fei.ops.tensor.gather_scatter import GatherRows
from fei.ops.tensor.slicing import concatenate, flip_axis, interleave_zeros, pad_axes, slice_axis

WEIGHT = Slot("weight", Role.WEIGHT, '["xavier", {"fan": "in"}]')
# The weight's gradient takes as many taps at a time as keep its im2col matrix within this many elements.
_MAX_COLUMNS = 1 << 25


class ConvBase(Op):
    """Base class for the convolution primitives.

    ONNX Runtime has no float64 convolution, so in float64 they are decomposed before differentiation.
    """

    window: Window
    groups: int
    operands = "float"
    emits_float64 = False

    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64


class Conv(ConvBase):
    """Convolution without a bias. Its decomposition is im2col and a matmul."""

    def infer(self, x: Symbol, w: Symbol) -> TensorType:
        return TensorType((x.shape[0], w.shape[0], *self.window.positions(x.shape[2:])), x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, w: Symbol) -> str:
        return onnx.node("Conv", x, w, group=self.groups, **self.window.attributes())

    def expand(self, x: Symbol, w: Symbol) -> Symbol:
        batch, channels, taps = length(x, 0), length(x, 1), list(self.window.taps(x))
        positions = lengths(taps[0])[2:]
        columns = concatenate([reshape(tap, (batch, channels, 1, product(positions))) for tap in taps], 2)
        depth = product(lengths(w)[1:])
        y = reshape(w, (self.groups, -1, depth)) @ reshape(columns, (batch, self.groups, depth, product(positions)))
        return reshape(y, (batch, length(w, 0), *positions))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, w: Symbol) -> list[Symbol]:
        dx = ConvInputGrad(self.window, self.groups, self.window.leftover(x.shape[2:]))(cotangent, w)
        return [dx, ConvWeightGrad(self.window, self.groups)(x, cotangent)]


class ConvInputGrad(ConvBase):
    """The VJP of `Conv` for its input, which is a transposed convolution.

    `leftover` is the output padding: it distinguishes the input sizes that give the same output size.
    """

    leftover: tuple[int, ...]

    def infer(self, dy: Symbol, w: Symbol) -> TensorType:
        if any(left >= stride for left, stride in zip(self.leftover, self.window.strides, strict=True)):
            raise ShapeError("the output padding must be smaller than the stride")
        image = self.window.image(dy.shape[2:], self.leftover)
        return TensorType((dy.shape[0], w.shape[1] * self.groups, *image), dy.dtype)

    def emit(self, onnx: Emitter, dy: Symbol, w: Symbol) -> str:
        attributes = self.window.attributes()
        return onnx.node("ConvTranspose", dy, w, group=self.groups, output_padding=self.leftover, **attributes)

    def expand(self, dy: Symbol, w: Symbol) -> Symbol:
        window, rank = self.window, dy.ndim - 2
        for axis, stride in enumerate(window.strides, 2):
            dy, w = interleave_zeros(dy, axis, stride), flip_axis(w, axis)
        pads = tuple((span - 1, span - 1 + left) for span, left in zip(window.spans, self.leftover, strict=True))
        w = _swap_within_groups(w, self.groups)
        x = Conv(Window(window.kernel, (1,) * rank, pads, window.dilations), self.groups)(dy, w)
        for axis, (before, after) in enumerate(window.pads, 2):
            x = slice_axis(x, axis, before, length(x, axis) - before - after)
        return x

    def gradient(self, cotangent: Symbol, y: Symbol, dy: Symbol, w: Symbol) -> list[Symbol]:
        return [Conv(self.window, self.groups)(cotangent, w), ConvWeightGrad(self.window, self.groups)(cotangent, dy)]


class ConvWeightGrad(ConvBase):
    """The VJP of `Conv` for its weight. ONNX has no such operator, so it decomposes into im2col and a GEMM."""

    def infer(self, x: Symbol, dy: Symbol) -> TensorType:
        return TensorType((dy.shape[1], x.shape[1] // self.groups, *self.window.kernel), x.dtype)

    def expand(self, x: Symbol, dy: Symbol) -> Symbol:
        taps, tap_size = math.prod(self.window.kernel), element_count((*x.shape[:2], *dy.shape[2:]))
        at_once, im2col_gemm = taps, self._with_batch_last
        if is_known(tap_size):
            at_once = max(1, _MAX_COLUMNS // max(1, nominal(tap_size)))
            # A gather is fast if it copies long rows, so the longer of these two axes goes last.
            if nominal(x.shape[0]) < nominal(x.shape[1]) // self.groups:
                im2col_gemm = self._with_channels_last
        padded = pad_axes(x, dict(enumerate(self.window.pads, 2)))
        indices, shape = self.window.tap_indices(lengths(padded)[2:]), (length(dy, 1), length(x, 1) // self.groups)
        blocks = [slice_axis(indices, 0, first, min(at_once, taps - first)) for first in range(0, taps, at_once)]
        parts = [im2col_gemm(padded, dy, block) for block in blocks]
        if len(parts) > 1:
            parts = [reshape(part, (*shape, length(block, 0))) for part, block in zip(parts, blocks, strict=True)]
        return reshape(concatenate(parts, -1), (*shape, *self.window.kernel))

    def _with_batch_last(self, x: Symbol, dy: Symbol, indices: Symbol) -> Symbol:
        """The gradient of the taps whose `indices` in the padded x are given, in the weight's order of elements."""
        batch, channels, *image = lengths(x)
        order, depth = (*range(1, x.ndim), 0), length(indices, 1) * batch
        columns = self._gathered(reshape(transpose(x, order), (channels, product(image), batch)), 1, indices)
        columns = self._matrices(columns, channels // self.groups * length(indices, 0), depth)
        rows = self._matrices(transpose(dy, order), length(dy, 1) // self.groups, depth)
        if self.groups == 1:
            return Gemm(False, True)(rows, columns)
        return transpose(Gemm(False, True)(columns, rows), (0, 2, 1))  # a batched MatMul copies what it transposes

    def _with_channels_last(self, x: Symbol, dy: Symbol, indices: Symbol) -> Symbol:
        """The same as `_with_batch_last`."""
        batch, channels, (taps, positions) = length(x, 0), length(x, 1) // self.groups, lengths(indices)
        pixels = transpose(reshape(x, (batch, self.groups, channels, product(lengths(x)[2:]))), (1, 0, 3, 2))
        columns = self._matrices(self._gathered(pixels, 2, indices.T), batch * positions, taps * channels)
        rows = self._matrices(
            transpose(dy, (1, 0, *range(2, dy.ndim))), length(dy, 1) // self.groups, batch * positions
        )
        return transpose(reshape(Gemm()(rows, columns), (length(dy, 1), taps, channels)), (0, 2, 1))

    def _gathered(self, pixels: Symbol, axis: int, indices: Symbol) -> Symbol:
        return pixels if self.window.is_pointwise else GatherRows(axis)(pixels, indices)

    def _matrices(self, x: Symbol, *shape: DimSize) -> Symbol:
        """A matrix for each group. One alone has no batch axis, so that it takes a plain GEMM."""
        return reshape(x, shape if self.groups == 1 else (self.groups, *shape))

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, dy: Symbol) -> list[Symbol]:
        dx = ConvInputGrad(self.window, self.groups, self.window.leftover(x.shape[2:]))(dy, cotangent)
        return [dx, Conv(self.window, self.groups)(x, cotangent)]


def _swap_within_groups(w: Symbol, groups: int) -> Symbol:
    filters, channels, *kernel = lengths(w)
    swapped = transpose(reshape(w, (groups, filters // groups, channels, -1)), (0, 2, 1, 3))
    return reshape(swapped, (groups * channels, filters // groups, *kernel))


class Convolution(Op, kind="convolution"):
    filters: int
    kernel: PerAxis
    stride: PerAxis = 1
    pad: Padding = 0
    dilation: PerAxis = 1
    groups: int = 1
    operands = "float"
    emits_float64 = False
    slots = (None, WEIGHT, BIAS)

    def window(self, x: Symbol) -> Window:
        return Window.over(x, self.kernel, self.stride, self.pad, self.dilation)

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        if x is None:
            return [None, None, (self.filters,)]
        kernel, channels = self.window(x).kernel, x.shape[1]
        if self.filters % self.groups or (isinstance(channels, int) and channels % self.groups):
            raise ShapeError(f"{self.groups} groups must divide its {channels} channels and {self.filters} filters")
        return [None, (self.filters, channels // self.groups, *kernel), (self.filters,)]

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        y = Conv(self.window(x), self.groups)(x, weight)
        return y if bias is None else y + along(bias, 1, y.ndim)

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        return onnx.node("Conv", x, *parameters, group=self.groups, **self.window(x).attributes())


class ConvTranspose(Convolution, kind="conv_transpose"):
    output_pad: PerAxis = 0

    def end_pads(self, x: Symbol) -> tuple[int, ...]:
        """The output padding of each spatial axis."""
        window, extras = self.window(x), per_axis(self.output_pad, x.ndim - 2, "output_pad")
        if any(extra >= max(steps) for extra, *steps in zip(extras, window.strides, window.dilations, strict=True)):
            raise ShapeError("output_pad must be smaller than the stride or the dilation")
        return extras

    def fits_strides(self, x: Symbol) -> bool:
        """Whether some convolution of the output would give the shape of x."""
        return all(pad < stride for pad, stride in zip(self.end_pads(x), self.window(x).strides, strict=True))

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        shapes = super().infer_inputs(x)
        if x is not None:
            shapes[1] = (x.shape[1], self.filters // self.groups, *self.window(x).kernel)
        return shapes

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        window, extras = self.window(x), self.end_pads(x)
        if self.fits_strides(x):
            y = ConvInputGrad(window, self.groups, extras)(x, weight)
        else:
            # Output padding first restores what `pad` cropped from the end. The rest is zeros, which no window reaches.
            ends = [after - extra for (_, after), extra in zip(window.pads, extras, strict=True)]
            pads = tuple((before, max(end, 0)) for (before, _), end in zip(window.pads, ends, strict=True))
            y = ConvInputGrad(dataclasses.replace(window, pads=pads), self.groups, (0,) * len(extras))(x, weight)
            y = pad_axes(y, {axis: (0, max(-end, 0)) for axis, end in enumerate(ends, 2)})
        return y if bias is None else y + along(bias, 1, y.ndim)

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and self.fits_strides(inputs[0])

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        attributes = self.window(x).attributes() | {"output_padding": self.end_pads(x)}
        return onnx.node("ConvTranspose", x, *parameters, group=self.groups, **attributes)


@function
def convolution(
    x: Operand,
    filters: int,
    kernel: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    pad: PaddingLike = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    bias: bool | Operand = True,
    weight: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """A 1-D, 2-D or 3-D convolution layer (cross-correlation), channels first.

    Args:
        x: (batch, channels, *spatial).
        filters: The number of output channels.
        kernel: The kernel size: one number, or one for each spatial axis.
        stride: The stride, in the same forms.
        dilation: The spacing of the kernel's elements, in the same forms.
        groups: The number of channel groups. It must divide `channels` and `filters`.
        bias: True to create a bias, False for none, or a value to use.
        weight: A value to use instead of creating the weight.
        pad: The zero padding: one number, or one for each spatial axis, which may be a pair (before, after).

    Parameters created:
        <name>.weight: (filters, channels / groups, *kernel), with Xavier initialization by fan-in.
        <name>.bias: (filters,), initially 0, without weight decay.

    Returns:
        (batch, filters, *spatial), where a size n becomes (n + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1.

    Example:
        >>> sym.convolution(sym.variable("x", shape=(8, 3, 32, 32)), 16, 3, stride=2, pad=1).shape
        (8, 16, 16, 16)
    """
    filters, window = check_int(filters, "filters", 1), check_window(kernel, stride, pad)
    op = Convolution(filters, *window, check_ints(dilation, "dilation", 1), check_int(groups, "groups", 1))
    return layer(op, [x], [weight, bias], name)[0]


@function
def conv_transpose(
    x: Operand,
    filters: int,
    kernel: int | Sequence[int],
    *,
    stride: int | Sequence[int] = 1,
    pad: PaddingLike = 0,
    output_pad: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    bias: bool | Operand = True,
    weight: Operand | None = None,
    name: str | None = None,
) -> Symbol:
    """A 1-D, 2-D or 3-D transposed convolution layer, channels first.

    Args:
        x: (batch, channels, *spatial).
        filters: The number of output channels.
        kernel: The kernel size: one number, or one for each spatial axis.
        stride: The stride, in the same forms.
        dilation: The spacing of the kernel's elements, in the same forms.
        groups: The number of channel groups. It must divide `channels` and `filters`.
        bias: True to create a bias, False for none, or a value to use.
        weight: A value to use instead of creating the weight.
        pad: How much to crop from the output, in the forms that `convolution` takes.
        output_pad: Extra size at the end of each spatial axis. It must be below the stride or the dilation.

    Parameters created:
        <name>.weight: (channels, filters / groups, *kernel), with Xavier initialization by fan-in.
        <name>.bias: (filters,), initially 0, without weight decay.

    Returns:
        (batch, filters, *spatial).
        A size n becomes (n - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + output_pad.

    Example:
        >>> sym.conv_transpose(sym.variable("x", shape=(8, 16, 7, 7)), 4, 2, stride=2).shape
        (8, 4, 14, 14)
    """
    filters, window = check_int(filters, "filters", 1), check_window(kernel, stride, pad)
    dilation, groups = check_ints(dilation, "dilation", 1), check_int(groups, "groups", 1)
    op = ConvTranspose(filters, *window, dilation, groups, check_ints(output_pad, "output_pad", 0))
    return layer(op, [x], [weight, bias], name)[0]
