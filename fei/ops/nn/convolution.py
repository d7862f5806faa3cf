"""Convolution and its two gradients. Each of the three has the other two as its own gradients."""

import dataclasses
from collections.abc import Sequence

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT64, Shape, TensorType
from fei.graph.validation import check_int, check_ints
from fei.ops.base.reshape import along, reshape, transpose
from fei.ops.base.size import length, lengths, product
from fei.ops.base.variables import check_parameters, layer
from fei.ops.nn.linear import BIAS
from fei.ops.nn.window import Padding, PaddingLike, PerAxis, Window, as_padding, per_axis
from fei.ops.tensor.slicing import concatenate, flip_axis, interleave_zeros, pad_axes, slice_axis

WEIGHT = Slot("weight", Role.WEIGHT, '["xavier", {"fan": "in"}]')


class ConvBase(Op):
    """The runtime has no convolutions in float64, so there they become slices and products before any gradient."""

    window: Window
    groups: int
    operands = "float"
    emits_float64 = False

    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64


class Conv(ConvBase):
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

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, w: Symbol) -> list[Symbol]:
        for_x = ConvInputGrad(self.window, self.groups, self.window.leftover(x.shape[2:]))(head, w)
        return [for_x, ConvWeightGrad(self.window, self.groups)(x, head)]


class ConvInputGrad(ConvBase):
    """Also known as transposed convolution. `leftover` tells apart the images that give the same output size."""

    leftover: tuple[int, ...]

    def infer(self, dy: Symbol, w: Symbol) -> TensorType:
        if any(left >= stride for left, stride in zip(self.leftover, self.window.strides, strict=True)):
            raise ShapeNotAgree("the output padding must be smaller than the stride")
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

    def gradient(self, head: Symbol, y: Symbol, dy: Symbol, w: Symbol) -> list[Symbol]:
        return [Conv(self.window, self.groups)(head, w), ConvWeightGrad(self.window, self.groups)(head, dy)]


class ConvWeightGrad(ConvBase):
    def infer(self, x: Symbol, dy: Symbol) -> TensorType:
        return TensorType((dy.shape[1], x.shape[1] // self.groups, *self.window.kernel), x.dtype)

    def expand(self, x: Symbol, dy: Symbol) -> Symbol:
        def by_group(images: Symbol) -> Symbol:
            shape = (length(images, 0), self.groups, length(images, 1) // self.groups, product(lengths(images)[2:]))
            return reshape(images, shape)

        # A product for each tap runs about twice as fast in ONNX Runtime as one Conv with the batch as channels.
        head = by_group(dy)
        taps = [(head @ transpose(by_group(tap), (0, 1, 3, 2))).sum(0) for tap in self.window.taps(x)]
        stacked = concatenate([reshape(tap, (-1, 1)) for tap in taps], 1)
        return reshape(stacked, (length(dy, 1), length(x, 1) // self.groups, *self.window.kernel))

    def gradient(self, head: Symbol, y: Symbol, x: Symbol, dy: Symbol) -> list[Symbol]:
        for_x = ConvInputGrad(self.window, self.groups, self.window.leftover(x.shape[2:]))(dy, head)
        return [for_x, Conv(self.window, self.groups)(x, head)]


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
            raise ShapeNotAgree(f"{self.groups} groups must divide its {channels} channels and {self.filters} filters")
        return [None, (self.filters, channels // self.groups, *kernel), (self.filters,)]

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        y = Conv(self.window(x), self.groups)(x, weight)
        return y if bias is None else y + along(bias, 1, y.ndim)

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        return onnx.node("Conv", x, *parameters, group=self.groups, **self.window(x).attributes())


class ConvTranspose(Convolution, kind="conv_transpose"):
    output_pad: PerAxis = 0

    def extra(self, x: Symbol) -> tuple[int, ...]:
        """The output padding of each spatial axis."""
        window, extra = self.window(x), per_axis(self.output_pad, x.ndim - 2, "output_pad")
        if any(each >= max(steps) for each, *steps in zip(extra, window.strides, window.dilations, strict=True)):
            raise ShapeNotAgree("output_pad must be smaller than the stride or the dilation")
        return extra

    def fits_strides(self, x: Symbol) -> bool:
        """Whether some convolution of the output would give the shape of x."""
        return all(each < stride for each, stride in zip(self.extra(x), self.window(x).strides, strict=True))

    def infer_inputs(self, x: Symbol | None, *parameters: Symbol | None) -> list[Shape | None]:
        shapes = super().infer_inputs(x)
        if x is not None:
            shapes[1] = (x.shape[1], self.filters // self.groups, *self.window(x).kernel)
        return shapes

    def expand(self, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
        check_parameters(self, [x, weight] if bias is None else [x, weight, bias])
        window, extra = self.window(x), self.extra(x)
        if self.fits_strides(x):
            y = ConvInputGrad(window, self.groups, extra)(x, weight)
        else:
            # Output padding first gives back what `pad` cut from the end. No window reaches any further.
            ends = [after - each for (_, after), each in zip(window.pads, extra, strict=True)]
            pads = tuple((before, max(end, 0)) for (before, _), end in zip(window.pads, ends, strict=True))
            y = ConvInputGrad(dataclasses.replace(window, pads=pads), self.groups, (0,) * len(extra))(x, weight)
            y = pad_axes(y, {axis: (0, max(-end, 0)) for axis, end in enumerate(ends, 2)})
        return y if bias is None else y + along(bias, 1, y.ndim)

    def can_emit(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype != FLOAT64 and self.fits_strides(inputs[0])

    def emit(self, onnx: Emitter, x: Symbol, *parameters: Symbol) -> str:
        attributes = self.window(x).attributes()
        return onnx.node("ConvTranspose", x, *parameters, group=self.groups, output_padding=self.extra(x), **attributes)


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
    """Cross-correlation over the 1, 2 or 3 axes after (batch, channels). `weight` is (filters, in/groups, *kernel).

    `pad` is one number, or one for each axis, which may be a pair (before, after).
    """
    op = Convolution(
        check_int(filters, "filters", 1),
        check_ints(kernel, "kernel", 1),
        check_ints(stride, "stride", 1),
        as_padding(pad),
        check_ints(dilation, "dilation", 1),
        check_int(groups, "groups", 1),
    )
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
    """Transposed convolution over 1, 2 or 3 spatial axes. `weight` is (in, filters/groups, *kernel).

    A length n becomes (n - 1) * stride - 2 * pad + dilation * (kernel - 1) + 1 + output_pad.
    """
    op = ConvTranspose(
        check_int(filters, "filters", 1),
        check_ints(kernel, "kernel", 1),
        check_ints(stride, "stride", 1),
        as_padding(pad),
        check_ints(dilation, "dilation", 1),
        check_int(groups, "groups", 1),
        check_ints(output_pad, "output_pad", 0),
    )
    return layer(op, [x], [weight, bias], name)[0]
