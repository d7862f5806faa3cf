"""Sliding-window geometry, shared by the convolution and pooling kernels."""

from collections.abc import Sequence

from fei.backend.cpu.kernel import Dims, check_fits
from fei.graph.symbolic_dim import Dim, exceeds

Ints = Sequence[int]
Pads = Sequence[tuple[int, int]]


def window_params(x: Dims, kernel: Ints, strides: Ints, pads: Pads, dilations: Ints) -> tuple[Dims, Dims]:
    """The leading fields of `Window` in `csrc/conv/window.h`, and the result's shape without its channels."""
    check_fits(1 <= len(x) - 2 <= 3, f"images of shape {x} do not have one to three spatial axes")
    spatial = (x[1:-1], kernel, strides, pads, dilations)
    check_fits(len(set(map(len, spatial))) == 1, f"a window of {kernel} does not fit images of shape {x}")
    check_fits(min(*kernel, *strides, *dilations) > 0, "a window's sizes, strides and dilations must be positive")
    sizes = [
        0 if exceeds(0, room := size + sum(pad) - (taps - 1) * dilation - 1) else room // stride + 1
        for size, taps, stride, pad, dilation in zip(*spatial, strict=True)
    ]

    def four_axes(first: Dim, spatial: Dims, missing: int = 1) -> list[Dim]:
        return [first, *[missing] * (3 - len(spatial)), *spatial]

    geometry = four_axes(x[0], x[1:-1]) + four_axes(x[0], sizes) + four_axes(1, kernel) + four_axes(1, strides)
    geometry += four_axes(0, [before for before, _ in pads], missing=0) + four_axes(1, dilations)
    return geometry, (x[0], *sizes)
