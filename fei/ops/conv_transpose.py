"""Transposed convolution: the gradient of a convolution with respect to its image, used as a layer."""

import dataclasses
from collections.abc import Sequence

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.op import function
from fei.graph.types import FLOAT64, Shape
from fei.graph.validation import whole, wholes
from fei.ops.base.reshape import along
from fei.ops.base.variables import layer
from fei.ops.math.matmul import check_parameters
from fei.ops.nn.convolution import ConvInputGrad, Convolution
from fei.ops.nn.window import PaddingLike, PerAxis, as_padding, per_axis
from fei.ops.tensor.slicing import pad_axes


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
        whole(filters, "filters", 1),
        wholes(kernel, "kernel", 1),
        wholes(stride, "stride", 1),
        as_padding(pad),
        wholes(dilation, "dilation", 1),
        whole(groups, "groups", 1),
        wholes(output_pad, "output_pad", 0),
    )
    return layer(op, [x], [weight, bias], name)[0]
