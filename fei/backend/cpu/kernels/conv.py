"""Convolution and its gradients: the dispatch rule, and the choice of GEMM, implicit GEMM, depthwise or Winograd."""

import os
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod
from typing import Any

from fei.backend.cpu.kernel import UNBOUNDED, Bounds, Dims, Kernel, check_fits, epilogue_params, float_kernel, floats
from fei.backend.cpu.kernels.matmul import matmul
from fei.backend.cpu.kernels.window import Ints, Pads, window_params
from fei.backend.cpu.passes.channels_last import IMAGE_INPUTS, ChannelsLastConv
from fei.backend.cpu.registry import Selection, TilingSpec, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim, differ, nominal
from fei.graph.types import static_shape
from fei.ops.nn.convolution import Conv, ConvBase, ConvInputGrad, ConvWeightGrad

_WINOGRAD: dict[Dims, str] = {(3, 3): "winograd3", (5, 5): "winograd5"}


@kernel_for(ChannelsLastConv)
def _select(wrapper: ChannelsLastConv, *inputs: Symbol) -> Selection:
    op, result = wrapper.op, wrapper.shape
    assert isinstance(op, ConvBase)
    tiling = TilingSpec(inputs[0].shape[0], IMAGE_INPUTS[type(op)], reduces=isinstance(op, ConvWeightGrad))

    def make(rows: Dim = tiling.batch, **options: Any) -> Kernel:
        first, second = tiling.tile_shapes(inputs, rows)
        options |= {"strides": op.window.strides, "pads": op.window.pads, "dilations": op.window.dilations}
        options |= {"groups": op.groups, "direct": wrapper.direct}
        if isinstance(op, ConvInputGrad):
            return conv_input_grad((first[0], *result[1:]), second, **options)
        return conv(first, second, **options) if isinstance(op, Conv) else conv_weight_grad(first, result, **options)

    return Selection(make, inputs, has_epilogue=isinstance(op, Conv), tiling=tiling)


def conv(x: Dims, w: Dims, bias: bool = False, bounds: Bounds = UNBOUNDED, **options: Any) -> Kernel:
    """Inputs `(x, w[, bias])`. The `options` are those of `_plan`, here and in the gradients."""
    algorithm, window, y = _plan(x, w, **options)
    if algorithm == "pointwise":
        return replace(matmul(_pixels(x), w[:2], transpose_b=True, bias=bias, bounds=bounds), outputs=(tuple(y),))
    params = (*window, *epilogue_params(bias, bounds))
    return _conv_kernel(algorithm, "forward", params, [x, w, *[w[:1]] * bias], w, y, y)


def conv_input_grad(x: Dims, w: Dims, **options: Any) -> Kernel:
    """Inputs `(dy, w)`. The result has shape `x`."""
    algorithm, window, y = _plan(x, w, **options)
    if algorithm == "pointwise":
        return replace(matmul(_pixels(y), w[:2]), outputs=(tuple(x),))
    return _conv_kernel(algorithm, "input_grad", (*window, *epilogue_params()), [y, w], w, y, x)


def conv_weight_grad(x: Dims, w: Dims, **options: Any) -> Kernel:
    """Inputs `(x, dy)`. The result has shape `w`."""
    algorithm, window, y = _plan(x, w, **options)
    filters, channels = static_shape(tuple(w[:2]))
    if algorithm == "pointwise" and channels >= min(filters, 16):  # as a plain GEMM, channels must fill the SIMD lanes
        gemm = matmul(_pixels(y), _pixels(x), transpose_a=True)
        return replace(gemm, function="matmul_swapped", inputs=floats(x, y), outputs=(tuple(w),))
    algorithm = "conv" if algorithm == "pointwise" else algorithm
    return _conv_kernel(algorithm, "weight_grad", (*window, *epilogue_params()), [x, y], w, y, w)


def _plan(
    x: Dims, w: Dims, strides: Ints, pads: Pads, dilations: Ints, groups: int, direct: bool = False
) -> tuple[str, Dims, Dims]:
    """The algorithm for a convolution, the fields of its C `Window` up to `groups`, and the shape of its result.

    `direct` rules out Winograd's algorithm, whose rounding errors spread over a tile.
    """
    filters, _, *taps = static_shape(tuple(w))
    fits = groups > 0 and not differ(x[-1], w[1] * groups) and filters % groups == 0
    check_fits(fits, f"weights of shape {w} in {groups} groups do not fit images of shape {x}")
    geometry, outputs = window_params(x, taps, strides, pads, dilations)
    direct = direct or os.environ.get("FEI_WINOGRAD") == "0"
    if groups == 1 and prod(w[2:]) == prod(strides) == 1 and not any(map(any, pads)):
        algorithm = "pointwise"
    elif groups == 1 and prod(strides) == prod(dilations) == 1 and tuple(w[2:]) in _WINOGRAD and not direct:
        algorithm = _WINOGRAD[tuple(w[2:])]
    elif groups > 1 and w[1] == 1 and 0 < filters < 8 * groups:  # with more, a group's GEMM fills the SIMD lanes
        algorithm = "depthwise_wide" if taps[-1] in (5, 7) and strides[-1] == dilations[-1] == 1 else "depthwise"
    else:
        algorithm = "conv"
    return algorithm, (*geometry, x[-1], w[0], groups), (*outputs, w[0])


def _conv_kernel(
    algorithm: str, part: str, params: Dims, inputs: Sequence[Dims], w: Dims, y: Dims, result: Dims
) -> Kernel:
    """The kernel for one pass, given the shapes `w` and `y`. Uses Winograd's algorithm only if it costs less."""
    if algorithm not in _WINOGRAD.values():
        return float_kernel(f"{algorithm}_{part}", params, inputs, result)
    direct = float_kernel(f"conv_{part}", params, inputs, result)  # also Winograd's fallback for non-finite results
    tiled = {part: result if part == "input_grad" else y}  # for each kernel, the images that its tiles cover
    if part == "input_grad" and algorithm == "winograd5" and nominal(y[0]) >= 8:  # its threads take whole images
        tiled["scatter"] = y
    costs = {name: _winograd_cost(w, images, scatters=name == "scatter") for name, images in tiled.items()}
    best = min(costs, key=costs.__getitem__)
    return replace(direct, driver=f"{algorithm}_{best}") if 0 < costs[best] < _direct_cost(w, y) else direct


def _direct_cost(w: Dims, y: Dims) -> float:
    """The estimated cost in scalar multiplications. The constants here and below were tuned by measurement."""
    return 1.1 * nominal(prod(y[:-1]) * prod(w))


def _winograd_cost(w: Dims, tiled: Dims, scatters: bool) -> float:
    filters, channels, taps, _ = map(nominal, w)
    images, height, width, _ = map(nominal, tiled)
    side, pairs = 7 - taps, filters * channels
    tiles = images * ceil(height / side) * ceil(width / side)
    transforms = 2400 * (ceil(channels / 8) * (2 if scatters else 1) + ceil(filters / 8))
    return tiles and tiles * (36 * pairs + transforms) + 110 * pairs


def _pixels(images: Dims) -> Dims:
    return prod(images[:-1]), images[-1]
