"""Convolution, pooling and resizing."""

import math
from typing import Literal

import numpy as np

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet.converters.registry import Attrs, Ints, Shapes, Slots, converts
from fei.graph.core import Symbol
from fei.graph.types import static_shape
from fei.ops.base.size import DimSize, length, lengths
from fei.ops.nn.convolution import WEIGHT, Convolution
from fei.ops.nn.pooling import ReduceWindowSum
from fei.ops.nn.window import Window
from fei.ops.tensor.slicing import slice_axis

ChannelsFirst = Literal["NCW", "NCHW", "NCDHW"]
Layout = Literal[ChannelsFirst, "NWC", "NHWC", "NDHWC"]


def _is_last(layout: str | None) -> bool:
    return layout is not None and layout.endswith("C")


def _from_layout(x: Symbol, layout: str | None) -> Symbol:
    return sym.moveaxis(x, -1, 1) if _is_last(layout) else x


def _to_layout(x: Symbol, layout: str | None) -> Symbol:
    return sym.moveaxis(x, 1, -1) if _is_last(layout) else x


def _filter_slots(attrs: Attrs) -> Slots:
    return Convolution.slots[: 3 - attrs.no_bias]


def _filter_shapes(attrs: Attrs, x: Symbol, *_: Symbol | None) -> Shapes:
    if _is_last(attrs.layout):
        return [(attrs.num_filter, *attrs.kernel, x.shape[-1] // attrs.num_group), (attrs.num_filter,)]
    return [(attrs.num_filter, x.shape[1] // attrs.num_group, *attrs.kernel), (attrs.num_filter,)]


@converts("Convolution Convolution_v1 _npx_convolution", slots=_filter_slots, shapes=_filter_shapes)
def convolution(
    x: Symbol,
    weight: Symbol,
    bias: Symbol | bool = False,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_group: int = 1,
    no_bias: bool = False,
    layout: Layout | None = None,
) -> Symbol:
    x, weight = _from_layout(x, layout), _from_layout(weight, layout)
    y = sym.convolution(
        x,
        num_filter,
        kernel,
        stride=stride or 1,
        pad=pad or 0,
        dilation=dilate or 1,
        groups=num_group,
        weight=weight,
        bias=bias,
    )
    return _to_layout(y, layout)


@converts(
    "Deconvolution _npx_deconvolution",
    slots=_filter_slots,
    shapes=lambda attrs, x, *_: [(x.shape[1], attrs.num_filter // attrs.num_group, *attrs.kernel), (attrs.num_filter,)],
)
def deconvolution(
    x: Symbol,
    weight: Symbol,
    bias: Symbol | bool = False,
    *,
    kernel: Ints,
    num_filter: int,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_group: int = 1,
    no_bias: bool = True,
    layout: ChannelsFirst | None = None,
) -> Symbol:
    if any(target_shape):
        full = Window.over(x, kernel, stride or 1, 0, dilate or 1).image(x.shape[2:], [0] * len(kernel))
        excess = [size - wanted for size, wanted in zip(static_shape(full), target_shape, strict=True)]
        pad, adj = tuple((size + 1) // 2 for size in excess), tuple(size % 2 for size in excess)
    # Output padding gives back what `pad` cuts from the end, which also works where it is not below the stride.
    pads = list(zip(pad or [0] * len(kernel), adj or [0] * len(kernel), strict=True))
    return sym.conv_transpose(
        x,
        num_filter,
        kernel,
        stride=stride or 1,
        pad=[(cut, max(cut - extra, 0)) for cut, extra in pads],
        output_pad=[max(extra - cut, 0) for cut, extra in pads],
        dilation=dilate or 1,
        groups=num_group,
        weight=weight,
        bias=bias,
    )


@converts("Pooling Pooling_v1 _npx_pooling")
def pooling(
    x: Symbol,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum", "lp"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
    p_value: int = 2,
    count_include_pad: bool = True,
    layout: Layout | None = None,
) -> Symbol:
    x = _from_layout(x**p_value if pool_type == "lp" else x, layout)
    if global_pool:
        y = {"max": x.max, "avg": x.mean}.get(pool_type, x.sum)(tuple(range(2, x.ndim)), keepdims=True)
    else:
        if min((*kernel, *stride), default=0) < 1 or min(pad, default=0) < 0:
            raise ShapeError("its kernel and stride must be 1 or more, and its pad 0 or more")
        window = Window.over(x, kernel, stride or 1, pad or 0)
        y = _pool(x, window, pool_type, pooling_convention == "full", count_include_pad)
    return _to_layout(y ** (1 / p_value) if pool_type == "lp" else y, layout)


def _pool(x: Symbol, window: Window, kind: str, rounds_up: bool, counts_pad: bool) -> Symbol:
    kernel, strides = window.kernel, window.strides
    # How far the last window hangs over the padded image; or for a length that is not known, how far it may.
    rooms = zip(window.travel(x.shape[2:]), strides, strict=True)
    overhangs = [rounds_up * (-room % step if isinstance(room, int) else step - 1) for room, step in rooms]
    pads = [(before, after + extra) for (before, after), extra in zip(window.pads, overhangs, strict=True)]
    if kind in ("max", "avg") and all(max(pad) < size for pad, size in zip(pads, kernel, strict=True)):
        if kind == "max":
            return sym.max_pool(x, kernel, stride=strides, pad=pads)
        return sym.avg_pool(
            x, kernel, stride=strides, pad=window.pads, ceil_mode=any(overhangs), count_include_pad=counts_pad
        )

    # Unlike fei, MXNet keeps a window that holds only padding.
    if kind == "max":
        padded = sym.pad(x, [(0, 0), (0, 0), *pads], constant_values=float(np.finfo("float32").min))
        return sym.max_pool(padded, kernel, stride=strides)
    window_sum = ReduceWindowSum(Window.over(x, kernel, strides, 0))
    total = window_sum(sym.pad(x, [(0, 0), (0, 0), *pads]))
    if kind != "avg":
        return total
    counted = sym.pad(
        sym.ones((1, 1, *lengths(x)[2:]), x.dtype), [(0, 0), (0, 0), *window.pads], "constant", counts_pad
    )
    return total / sym.maximum(window_sum(sym.pad(counted, [(0, 0), (0, 0), *((0, extra) for extra in overhangs)])), 1)


@converts("_contrib_AdaptiveAvgPooling2D")
def adaptive_avg_pooling(x: Symbol, *, output_size: Ints = ()) -> Symbol:
    return sym.adaptive_avg_pool(x, output_size if len(output_size) > 1 else (output_size or (1,)) * 2)


@converts("_contrib_BilinearResize2D", slots=lambda attrs: [None] * (1 + (attrs.mode == "like")))
def bilinear_resize(
    x: Symbol,
    *like: Symbol,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Literal["size", "like", "odd_scale", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"] = "size",
    align_corners: bool = True,
) -> Symbol:
    def resized(old: DimSize, new: int, scale: float | None) -> DimSize:
        if mode.startswith("to_"):
            return old + (old + ("odd" in mode)) % 2 * (1 if mode.endswith("up") else -1)
        if scale is None:
            return new
        odd = old % 2 if mode == "odd_scale" else 0
        if isinstance(old, int) and isinstance(odd, int):
            return int(np.float32(scale) * np.float32(old - odd)) + odd
        return sym.cast(sym.cast(old - odd, "float32") * scale, "int64") + odd

    sizes = [resized(length(x, 2), height, scale_height), resized(length(x, 3), width, scale_width)]
    return sym.resize(x, lengths(like[0])[2:] if like else sizes, mode="linear", align_corners=align_corners)


def _bilinear_kernel(scale: int) -> Ints:
    return (2 * scale - scale % 2,) * 2


@converts(
    "UpSampling",
    slots=lambda attrs: (None, WEIGHT) if attrs.sample_type == "bilinear" else (),
    shapes=lambda attrs, x, *_: [(x.shape[1], 1, *_bilinear_kernel(attrs.scale))] * (attrs.sample_type == "bilinear"),
)
def upsampling(
    x: Symbol,
    *others: Symbol,
    scale: int,
    sample_type: Literal["nearest", "bilinear"],
    num_filter: int = 0,
    multi_input_mode: Literal["concat", "sum"] = "concat",
) -> Symbol:
    if sample_type == "bilinear":
        (channels,), kernel, pad = static_shape(x.shape[1:2]), _bilinear_kernel(scale), math.ceil((scale - 1) / 2)
        return sym.conv_transpose(
            x, channels, kernel, stride=scale, pad=pad, groups=channels, weight=others[0], bias=False
        )
    first = sym.resize(x, scale=scale)
    rest = [sym.resize(image, lengths(first)[2:]) for image in others]
    return sym.concatenate([first, *rest], 1) if rest and multi_input_mode == "concat" else sum(rest, first)


@converts("Crop")
def crop(
    x: Symbol, like: Symbol | None = None, *, offset: Ints = (0, 0), h_w: Ints = (0, 0), center_crop: bool = False
) -> Symbol:
    for axis, start, size in zip((2, 3), offset, h_w if like is None else lengths(like)[2:], strict=True):
        spare = length(x, axis) - size
        if isinstance(spare, int) and not 0 <= (0 if center_crop else start) <= spare:
            raise ShapeError("the part to keep reaches outside the image")
        x = slice_axis(x, axis, spare // 2 if center_crop else start, size)
    return x


@converts("depth_to_space", rearranges=True)
def depth_to_space(x: Symbol, *, block_size: int) -> Symbol:
    (batch, channels, height, width), b = lengths(x), block_size
    blocks = x.reshape(batch, b, b, channels // (b * b), height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, channels // (b * b), height * b, width * b)


@converts("space_to_depth", rearranges=True)
def space_to_depth(x: Symbol, *, block_size: int) -> Symbol:
    (batch, channels, height, width), b = lengths(x), block_size
    blocks = x.reshape(batch, channels, height // b, b, width // b, b).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(batch, channels * b * b, height // b, width // b)
