"""The hand-written kernels in the folder `c`. Each function turns shapes and settings into a `Kernel`.

Tensors are contiguous float32. Images are channels-last, `(batch, *spatial, channels)`, with one to three spatial axes.
Convolution weights are `(filters, channels / groups, *kernel)`. `pads` holds `(before, after)` for each spatial axis.
"""

import os
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import ceil, inf, prod
from typing import Any

import numpy as np

from fei.backend.cpu.kernel import Kernel, floats
from fei.errors import BackendError

Shape = Sequence[int]
Pads = Sequence[tuple[int, int]]
Bounds = tuple[float, float]  # what results are clipped to: the lower first, and neither is NaN

UNBOUNDED: Bounds = (-inf, inf)

_WINOGRAD: dict[Shape, str] = {(3, 3): "winograd", (5, 5): "winograd5"}  # the family for each window


def matmul(
    a: Shape,
    b: Shape,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: bool = False,
    bounds: Bounds = UNBOUNDED,
) -> Kernel:
    """Inputs `(a, b[, bias])`. A transpose swaps the last two stored axes, and the leading axes broadcast."""
    rows, depth = (a[-1], a[-2]) if transpose_a else a[-2:]
    b_depth, columns = (b[-1], b[-2]) if transpose_b else b[-2:]
    _require(depth == b_depth, f"matrices of shapes {a} and {b} cannot be multiplied")
    batch = np.broadcast_shapes(a[:-2], b[:-2])
    result = (*batch, rows, columns)
    if prod(b[:-2]) == 1 and not transpose_a:  # one tall product, which packs b once
        rows, batch = rows * prod(batch), ()
    axes = (*batch, *_batch_strides(a, len(batch)), *_batch_strides(b, len(batch)))
    settings = (rows, columns, depth, transpose_a, transpose_b, *_finish(bias, bounds), prod(batch), len(batch), *axes)
    return _kernel("matmul", settings, [a, b, *[(columns,)] * bias], result)


def conv(
    x: Shape,
    w: Shape,
    *,
    strides: Shape,
    pads: Pads,
    dilations: Shape,
    groups: int,
    bias: bool = False,
    bounds: Bounds = UNBOUNDED,
    direct: bool = False,
) -> Kernel:
    """Inputs `(x, w[, bias])`. `direct` rules out Winograd's method, whose rounding errors spread over a tile."""
    family, window, y = _convolution(x, w, strides, pads, dilations, groups, direct)
    if family == "pointwise":
        return _reshaped(matmul(_pixels(x), w[:2], transpose_b=True, bias=bias, bounds=bounds), y)
    return _sliding(family, "forward", (*window, *_finish(bias, bounds)), [x, w, *[w[:1]] * bias], w, y, y)


def conv_input_grad(
    x: Shape, w: Shape, *, strides: Shape, pads: Pads, dilations: Shape, groups: int, direct: bool = False
) -> Kernel:
    """Inputs `(dy, w)`. The result has shape `x`."""
    family, window, y = _convolution(x, w, strides, pads, dilations, groups, direct)
    if family == "pointwise":
        return _reshaped(matmul(_pixels(y), w[:2]), x)
    return _sliding(family, "input_grad", (*window, *_finish()), [y, w], w, y, x)


def conv_weight_grad(
    x: Shape, w: Shape, *, strides: Shape, pads: Pads, dilations: Shape, groups: int, direct: bool = False
) -> Kernel:
    """Inputs `(x, dy)`. The result has shape `w`."""
    family, window, y = _convolution(x, w, strides, pads, dilations, groups, direct)
    if family == "pointwise" and w[1] >= min(w[0], 16):  # here the channels have to fill the vectors
        return _kernel("matmul_swapped", matmul(_pixels(y), _pixels(x), transpose_a=True).settings, [x, y], w)
    return _sliding("conv" if family == "pointwise" else family, "weight_grad", (*window, *_finish()), [x, y], w, y, w)


def max_pool(x: Shape, *, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> Kernel:
    """Input `x`. Padding never wins, and a window that holds nothing else gives minus infinity."""
    return _pool("pool_max", x, kernel, strides, pads, dilations)


def max_pool_grad(x: Shape, *, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> Kernel:
    """Inputs `(x, dy)`. Each window's gradient goes to its first maximum, or its first NaN."""
    forward = _pool("pool_max", x, kernel, strides, pads, dilations)
    return _kernel("pool_max_grad", forward.settings, [x, *forward.outputs], x)


def sum_pool(x: Shape, *, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> Kernel:
    """Input `x`."""
    return _pool("pool_sum", x, kernel, strides, pads, dilations)


def sum_pool_grad(x: Shape, *, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> Kernel:
    """Input `dy`. The result has shape `x`."""
    forward = _pool("pool_sum", x, kernel, strides, pads, dilations)
    return _kernel("pool_sum_grad", forward.settings, forward.outputs, x)


def transpose(shape: Shape, axes: Sequence[int]) -> Kernel:
    """One input, whose axes are permuted as by `numpy.transpose`."""
    _require(sorted(axes) == list(range(len(shape))), f"{axes} is no permutation of the axes of {shape}")
    result = [shape[axis] for axis in axes]
    # Each axis of the result as (size, stride in the input, stride in the result), merged where they stay neighbours.
    merged: list[tuple[int, int, int]] = []
    for position, axis in enumerate(axes):
        size, source, target = shape[axis], prod(shape[axis + 1 :]), prod(result[position + 1 :])
        if size != 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == size * source else 1
            merged.append((outer * size, source, target))
    if len(merged) < 2 or 0 in shape:
        merged = [(1, 0, 0), (prod(shape), 1, 1)]
    transposed = merged[-1][1] != 1
    columns = merged.pop([source for _, source, _ in merged].index(1) if transposed else -1)
    rows = merged.pop()
    matrix = (rows[0], columns[0], rows[1], columns[2] if transposed else rows[2], transposed)
    outer_axes = [axis[field] for field in range(3) for axis in merged]
    return _kernel("transpose", (*matrix, prod(axis[0] for axis in merged), len(merged), *outer_axes), [shape], result)


def _convolution(
    x: Shape, w: Shape, strides: Shape, pads: Pads, dilations: Shape, groups: int, direct: bool
) -> tuple[str, Shape, Shape]:
    """The family of kernels that suits a convolution, its `Window` up to `groups`, and the shape of its result."""
    fits = groups > 0 and x[-1] == w[1] * groups and w[0] % groups == 0
    _require(fits, f"weights of shape {w} in {groups} groups do not fit images of shape {x}")
    geometry, outputs = _slide(x, w[2:], strides, pads, dilations)
    direct = direct or os.environ.get("FEI_WINOGRAD") == "0"
    if groups == 1 and prod(w[2:]) == prod(strides) == 1 and not any(map(any, pads)):
        family = "pointwise"
    elif groups == 1 and prod(strides) == prod(dilations) == 1 and tuple(w[2:]) in _WINOGRAD and not direct:
        family = _WINOGRAD[tuple(w[2:])]
    else:
        # With many filters for each channel, a group is a matrix product that fills the vectors.
        family = "depthwise" if groups > 1 and w[1] == 1 and 0 < w[0] < 8 * groups else "conv"
    return family, (*geometry, x[-1], w[0], groups), (*outputs, w[0])


def _sliding(
    family: str, part: str, settings: Sequence[int], inputs: Sequence[Shape], w: Shape, y: Shape, result: Shape
) -> Kernel:
    """The kernel for one part of a convolution whose weights and outputs have the shapes `w` and `y`."""
    if family not in _WINOGRAD.values():
        return _kernel(f"{family}_{part}", settings, inputs, result)
    direct = _kernel(f"conv_{part}", settings, inputs, result)  # Winograd's kernels call it if a result is not finite
    tiled = {part: result if part == "input_grad" else y}  # for each kernel, the images that its tiles cover
    if part == "input_grad" and family == "winograd5" and y[0] >= 8:  # its threads take whole images
        tiled["scatter"] = y
    costs = {name: _winograd_cost(w, images, scatters=name == "scatter") for name, images in tiled.items()}
    best = min(costs, key=costs.__getitem__)
    return replace(direct, driver=f"{family}_{best}") if 0 < costs[best] < _direct_cost(w, y) else direct


def _direct_cost(w: Shape, y: Shape) -> float:
    """Costs are counted in multiplications of single floats. The constants are measured."""
    return 1.1 * prod(y[:-1]) * prod(w)


def _winograd_cost(w: Shape, tiled: Shape, scatters: bool) -> float:
    filters, channels, taps, _ = w
    images, height, width, _ = tiled
    side, pairs = 7 - taps, filters * channels
    tiles = images * ceil(height / side) * ceil(width / side)
    transforms = 2400 * (ceil(channels / 8) * (2 if scatters else 1) + ceil(filters / 8))
    return tiles and tiles * (36 * pairs + transforms) + 110 * pairs


def _pool(function: str, x: Shape, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> Kernel:
    geometry, outputs = _slide(x, kernel, strides, pads, dilations)
    return _kernel(function, (*geometry, x[-1], x[-1], x[-1], *_finish()), [x], (*outputs, x[-1]))


def _slide(x: Shape, kernel: Shape, strides: Shape, pads: Pads, dilations: Shape) -> tuple[Shape, Shape]:
    """The arrays that `Window` in `csrc/conv/window.h` starts with, and the result's shape without its channels."""
    _require(1 <= len(x) - 2 <= 3, f"images of shape {x} do not have one to three spatial axes")
    spatial = (x[1:-1], kernel, strides, pads, dilations)
    _require(len(set(map(len, spatial))) == 1, f"a window of {kernel} does not fit images of shape {x}")
    _require(min(*kernel, *strides, *dilations) > 0, "a window's sizes, strides and dilations must be positive")
    sizes = [
        max((size + sum(pad) - (taps - 1) * dilation - 1) // stride + 1, 0)
        for size, taps, stride, pad, dilation in zip(*spatial, strict=True)
    ]

    def four_axes(first: int, spatial: Shape, missing: int = 1) -> list[int]:
        return [first, *[missing] * (3 - len(spatial)), *spatial]

    geometry = four_axes(x[0], x[1:-1]) + four_axes(x[0], sizes) + four_axes(1, kernel) + four_axes(1, strides)
    geometry += four_axes(0, [before for before, _ in pads], missing=0) + four_axes(1, dilations)
    return geometry, (x[0], *sizes)


def _finish(bias: bool = False, bounds: Bounds = UNBOUNDED) -> Shape:
    """The settings for what follows a sum: whether it has a bias, and `Bounds` as in `csrc/simd/copy.h`."""
    return bias, bounds != UNBOUNDED, *struct.unpack("q", struct.pack("ff", *bounds))


def _batch_strides(shape: Shape, rank: int) -> list[int]:
    """The strides of the `rank` axes before the last two, with zero where the tensor broadcasts."""
    padded = (*[1] * rank, *shape)[-rank - 2 :]
    return [0 if padded[axis] == 1 else prod(padded[axis + 1 :]) for axis in range(rank)]


def _pixels(images: Shape) -> Shape:
    return prod(images[:-1]), images[-1]


def _kernel(function: str, settings: Iterable[Any], inputs: Sequence[Shape], result: Shape) -> Kernel:
    return Kernel(function, tuple(map(int, settings)), (tuple(result),), inputs=floats(*inputs))


def _reshaped(kernel: Kernel, result: Shape) -> Kernel:
    return replace(kernel, outputs=(tuple(result),))


def _require(condition: bool, problem: str) -> None:
    """The C code trusts its settings, so a mistake here would read past a buffer."""
    if not condition:
        raise BackendError(f"No kernel fits: {problem}.")
