"""Convolutions, and the geometry of ONNX's sliding windows."""

import dataclasses
import itertools
from collections.abc import Sequence

from fei.formats.from_onnx.converters.registry import Unconverted, converts, static_list
from fei.formats.from_onnx.converters.shape_tensors import lengths_in
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol
from fei.graph.types import static_shape
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.nn.convolution import Convolution, ConvTranspose
from fei.ops.nn.window import Window
from fei.ops.tensor.dims import max_dim
from fei.ops.tensor.slicing import pad_axes, slice_axis, unslice_axis

Pads = Sequence[tuple[DimSize, DimSize]]


def window_of(node: NodeDef, kernel: Sequence[int]) -> Window:
    """The window that a node's attributes describe. With `auto_pad` its padding is zero: see `padding`."""
    rank = len(kernel)
    pads = (node.get("auto_pad", "NOTSET") in ("NOTSET", "") and node.get("pads")) or [0] * 2 * rank
    if min(pads) < 0:
        raise Unconverted("negative pads")
    strides, dilations = (tuple(node.get(key) or [1] * rank) for key in ("strides", "dilations"))
    return Window(tuple(kernel), strides, tuple(zip(pads[:rank], pads[rank:], strict=True)), dilations)


def padding(node: NodeDef, window: Window, x: Symbol) -> Pads:
    """The padding of each spatial axis. With `auto_pad` it can depend on symbolic dimensions."""
    if not 3 <= x.ndim <= 5:
        raise Unconverted(f"{x.ndim - 2} spatial axes")
    if not _keeps_size(node):
        return window.pads
    totals = [
        max_dim((size - 1) // stride * stride + span - size, 0) if stride > 1 else span - 1
        for size, stride, span in zip(lengths(x)[2:], window.strides, window.spans, strict=True)
    ]
    return [_halves(node, total) for total in totals]


def fixed(pads: Pads) -> tuple[tuple[int, int], ...] | None:
    """The padding as ints, or None if any of it is symbolic."""
    numbers = tuple((before, after) for before, after in pads if isinstance(before, int) and isinstance(after, int))
    return numbers if len(numbers) == len(pads) else None


def unpadded(window: Window) -> Window:
    """The same window without padding, for an input that is already padded."""
    return dataclasses.replace(window, pads=((0, 0),) * len(window.kernel))


def _keeps_size(node: NodeDef) -> bool:
    return node.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def _halves(node: NodeDef, total: DimSize) -> tuple[DimSize, DimSize]:
    half = total // 2
    return (half, total - half) if node.get("auto_pad") == "SAME_UPPER" else (total - half, half)


@converts("Conv")
def _conv(node: NodeDef, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    filters, _, *kernel = static_shape(weight.shape)
    window = window_of(node, kernel)
    pads = padding(node, window, x)
    if not fixed(pads):
        x = pad_axes(x, dict(enumerate(pads, 2)))
    op = Convolution(filters, window.kernel, window.strides, fixed(pads) or 0, window.dilations, node.get("group", 1))
    return op(x, weight) if bias is None else op(x, weight, bias)


@converts("ConvTranspose")
def _conv_transpose(node: NodeDef, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    _, filters, *kernel = static_shape(weight.shape)
    window, groups, rank = window_of(node, kernel), node.get("group", 1), len(kernel)
    extra, wanted = list(node.get("output_padding") or [0] * rank), node.get("output_shape")
    pads: list[tuple[DimSize, DimSize]] = list(window.pads)
    for i, (size, stride, span) in enumerate(zip(lengths(x)[2:], window.strides, window.spans, strict=True)):
        if wanted:
            total = (size - 1) * stride + span + extra[i] - wanted[i - rank]
            if isinstance(total, int) and total < 0:
                extra[i], total = extra[i] - total, 0
            pads[i] = _halves(node, total)
        elif _keeps_size(node):
            pads[i] = _halves(node, span + extra[i] - stride)
    numbers = fixed(pads)
    if rank > 3 or not numbers or min(map(min, numbers)) < 0:
        raise Unconverted("this output shape")
    if any(amount >= max(steps) for amount, *steps in zip(extra, window.strides, window.dilations, strict=True)):
        raise Unconverted("output padding as large as the stride")
    op = ConvTranspose(filters * groups, window.kernel, window.strides, numbers, window.dilations, groups, tuple(extra))
    return op(x, weight) if bias is None else op(x, weight, bias)


@converts("Col2Im")
def _col2im(node: NodeDef, x: Symbol, image_shape: Symbol, block_shape: Symbol) -> Symbol:
    """Sums one strided scatter into the padded image for each kernel offset."""
    window, image = window_of(node, static_list(block_shape, "block shape")), lengths_in(image_shape)
    padded = [size + sum(pad) for size, pad in zip(image, window.pads, strict=True)]
    counts = [(size - span) // step + 1 for size, span, step in zip(padded, window.spans, window.strides, strict=True)]
    places = list(itertools.product(*map(range, window.kernel)))
    leading = [length(x, 0), length(x, 1) // len(places)]
    blocks, parts = reshape(x, [*leading, len(places), *counts]), []
    for number, place in enumerate(places):
        part = reshape(slice_axis(blocks, 2, number, 1), [*leading, *counts])
        for i, offset in enumerate(place):
            part = unslice_axis(part, i + 2, offset * window.dilations[i], padded[i], window.strides[i])
        parts.append(part)
    y = sum(parts[1:], parts[0])
    for i, size in enumerate(image):
        y = slice_axis(y, i + 2, window.pads[i][0], size)
    return y
