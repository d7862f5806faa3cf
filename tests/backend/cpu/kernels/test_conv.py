"""The convolution kernels against float64 NumPy, over seeded random shapes and thread counts."""

import numpy as np
import pytest

from fei.backend.cpu.kernels.conv import conv, conv_input_grad, conv_weight_grad
from fei.backend.cpu.kernels.matmul import matmul
from fei.errors import BackendError
from tests.backend.cpu.kernel_runner import random_bounds, run
from tests.backend.cpu.kernels.random_cases import Windows, check, normal, pick, random_window, square

pytestmark = pytest.mark.usefixtures("every_width")


@np.errstate(invalid="ignore")
def check_conv(rng, batch, size, kernel, window, groups, channels, filters, poison=False):
    """`channels` and `filters` are those of one group."""
    windows = Windows(size, kernel, **window)
    x = normal(rng, (batch, *size, groups * channels), poison)
    w = normal(rng, (groups * filters, channels, *kernel))
    dy = normal(rng, (batch, *windows.output, groups * filters), poison)
    count, taps = batch * len(windows.index), windows.index.shape[1]
    patches = windows.gather(x, 0).reshape(count, taps, groups, channels)
    patches = patches.transpose(2, 0, 3, 1).reshape(groups, count, channels * taps)
    matrix = w.astype(float).reshape(groups, filters, channels * taps)
    grads = dy.astype(float).reshape(count, groups, filters).swapaxes(0, 1)
    window = window | {"groups": groups}

    biased, bounds = bool(rng.integers(2)), random_bounds(rng)
    bias = [normal(rng, groups * filters)] * biased
    y = (patches @ matrix.mT).swapaxes(0, 1).reshape(dy.shape) + sum(bias)
    forward = conv(x.shape, w.shape, **window, bias=biased, bounds=bounds)
    check(rng, forward, [x, w, *bias], y, bounds=bounds)
    if groups > 1:  # depthwise kernels skip the padding, where this formula would multiply zero by NaN
        dy_for_weights, grads_for_weights = (np.where(np.isfinite(array), array, 0) for array in (dy, grads))
    else:
        dy_for_weights, grads_for_weights = dy, grads
    dw = (grads_for_weights.mT @ patches).reshape(w.shape)
    check(rng, conv_weight_grad(x.shape, w.shape, **window), [x, dy_for_weights], dw)
    spread = (grads @ matrix).reshape(groups, count, channels, taps).transpose(1, 3, 0, 2)
    dx = windows.scatter(spread.reshape(batch, len(windows.index), taps, groups * channels))
    check(rng, conv_input_grad(x.shape, w.shape, **window), [dy, w], dx)


def test_conv(rng):
    for case in range(60):
        widths = pick(rng, 1, 3, 8, 16, 20, 64), pick(rng, 1, 5, 16, 32, 50, 70)
        check_conv(rng, pick(rng, 1, 2, 5), *random_window(rng), 1, *widths, poison=case % 5 == 0)


def test_grouped_conv(rng):
    for _ in range(25):
        widths = pick(rng, 1, 2, 16, 19), pick(rng, 1, 8, 16, 21)
        check_conv(rng, pick(rng, 1, 3), *random_window(rng), pick(rng, 2, 4), *widths)


def test_depthwise_conv(rng):
    for case in range(40):
        groups, filters = pick(rng, 2, 7, 16, 35, 64), pick(rng, 1, 1, 1, 2, 3)
        check_conv(rng, pick(rng, 1, 2, 5), *random_window(rng), groups, 1, filters, poison=case % 5 == 0)


@pytest.mark.parametrize(
    "case",
    [
        (4, (9, 7), *square(1), 1, 24, 100),  # pointwise
        (4, (29, 7), *square(1), 1, 100, 24),
        (1, (5, 5), *square(3, 1, 1), 1, 130, 280),  # more weights than pixels
        (1, (5, 5), *square(3, 2, 1), 1, 130, 280),
        (3, (21, 19), *square(1, 2), 1, 256, 530),  # pixels that share cache sets, and sums that exceed the cache
        (2, (300, 300), *square(3, 1, 1), 1, 1, 2),  # long sums
        (2, (300, 300), *square(3, 1, 1), 2, 1, 1),
        (3, (9, 23), *square(3, 1, 1), 35, 1, 1),  # the usual depthwise windows
        (3, (9, 23), *square(3, 2, 1), 35, 1, 1),
        (2, (19, 23), *square(5, 2, 2), 20, 1, 1),
        (1, (9, 50), *square(7, 1, 3), 11, 1, 1),
        (1, (2, 700), *square(3, 2, 1), 100, 1, 1),  # lines that are shared out
        (0, (5, 5), *square(3, 2, 1), 1, 3, 4),  # empty tensors
        (0, (5, 5), *square(3, 1, 1), 4, 1, 1),
        (2, (5, 5), *square(3, 1, 1), 1, 0, 4),
        (2, (5, 5), *square(3, 2, 1), 1, 3, 0),
        (2, (0, 5), *square(2, 1, 1), 1, 3, 4),
    ],
)
def test_conv_at_the_extremes(rng, case):
    check_conv(rng, *case)


@pytest.mark.parametrize("taps", [5, 7])
def test_wide_depthwise_windows(rng, taps):
    for case in range(16):
        pads = ((1, 2), (pick(rng, 0, 2, 3, 9), pick(rng, 0, 3, 8)))
        window = {"strides": (pick(rng, 1, 2), 1), "pads": pads, "dilations": (pick(rng, 1, 2), 1)}
        size, kernel = (pick(rng, 6, 9), pick(rng, 7, 8, 14, 33, 70)), (pick(rng, 1, 3), taps)
        check_conv(rng, 2, size, kernel, window, pick(rng, 3, 16, 35), 1, pick(rng, 1, 1, 2), poison=case % 3 == 0)


def test_partial_sums_repeat_bit_for_bit(rng):
    x, dy = normal(rng, (2, 8, 32, 32, 16))
    _, window = square(3, 1, 1)
    kernels = [
        conv_weight_grad(x.shape, (16, 16, 3, 3), **window, groups=1),
        conv_weight_grad(x.shape, (16, 1, 3, 3), **window, groups=16),
        matmul((8192, 16), (8192, 16), transpose_a=True),
    ]
    for kernel in kernels:
        assert len({run(kernel, x, dy, threads=7)[0].tobytes() for _ in range(4)}) == 1


def test_shapes_that_do_not_fit_never_reach_the_c_code():
    with pytest.raises(BackendError, match="do not fit"):
        conv((1, 5, 5, 3), (4, 2, 3, 3), **square(3)[1], groups=1)
