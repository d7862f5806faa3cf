"""Every hand-written kernel against a float64 NumPy formula, over seeded random shapes and thread counts."""

import numpy as np
import pytest

from fei.backend.cpu import jit
from fei.backend.cpu.kernel import Kernel
from fei.backend.cpu.kernels import gemm_conv_pool
from fei.errors import BackendError
from tests.backend.cpu.kernel_runner import every_width, random_bounds, run  # noqa: F401

THREADS = (1, 2, 3, 7, 32)


@pytest.fixture(autouse=True)
def compiled(every_width):  # noqa: F811
    """Builds the files side by side, instead of one in each test."""
    functions = ("conv_forward", "matmul", "depthwise_forward", "pool_max", "transpose")
    jit.addresses(Kernel(function, (), ()) for function in functions)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, shape, poison=False):
    values = rng.standard_normal(shape, np.float32)
    if poison and values.size:
        values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
    return values


def check(rng, kernel, inputs, expected, tolerance=2e-6, bounds=None):
    """Errors are measured against the largest result before any bounds, since a sum may cancel."""
    threads = pick(rng, *THREADS)
    (got,) = run(kernel, *inputs, threads=threads)
    assert got.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    expected = np.clip(expected, *bounds) if bounds else expected
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=f"{kernel}, {threads} threads")


def check_matmul(rng, rows, columns, depth, a_batch=(), b_batch=(), poison=False, flips=None):
    a, b = normal(rng, (*a_batch, rows, depth), poison), normal(rng, (*b_batch, depth, columns), poison)
    (flip_a, flip_b, biased), bounds = map(bool, rng.integers(2, size=3)), random_bounds(rng)
    flip_a, flip_b = flips or (flip_a, flip_b)
    bias = [normal(rng, columns)] * biased
    with np.errstate(invalid="ignore"):
        expected = a.astype(float) @ b.astype(float) + sum(bias)
    a, b = a.mT.copy() if flip_a else a, b.mT.copy() if flip_b else b
    kernel = gemm_conv_pool.matmul(a.shape, b.shape, transpose_a=flip_a, transpose_b=flip_b, bias=biased, bounds=bounds)
    check(rng, kernel, [a, b, *bias], expected, bounds=bounds)


def test_matmul(rng):
    for case in range(120):
        check_matmul(rng, *(int(rng.integers(pick(rng, 4, 20, 70, 300))) for _ in range(3)), poison=case % 5 == 0)


@pytest.mark.parametrize(
    "sizes",
    [(420, 600, 300), (1, 1100, 700), (3, 9, 3000), (100, 700, 5), (9, 5, 60_000), (3000, 16, 24), (64, 128, 784)],
)
def test_matmul_in_many_blocks(rng, sizes):
    for _ in range(6):
        check_matmul(rng, *sizes)


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_matmul_in_each_form(rng, flips):
    """Sizes on which packing, prefetching and dot products start."""
    for sizes in [(70, 260, 512), (290, 130, 330), (7, 21, 2300), (37, 10, 1030), (17, 40, 17_000)]:
        check_matmul(rng, *sizes, flips=flips, poison=sizes[0] > 20)
    for sizes in [
        (205, 650, 270),
        (13, 300, 250),
        (1400, 100, 20),
        (1700, 70, 130),
        (3, 2101, 531),
        (2, 130, 0),
        (101, 333, 1100),
        (101, 9, 15_000),
    ]:
        check_matmul(rng, *sizes, flips=flips)


def test_matmul_broadcasts(rng):
    batches = [((3,), ()), ((), (3,)), ((2, 1), (5,)), ((1, 1), (1,)), ((2, 1, 3), (4, 3)), ((0,), (1,)), ((2,), (2,))]
    for a_batch, b_batch in batches:
        for sizes in [(5, 7, 3), (40, 70, 90), (4, 4, 9000)]:
            check_matmul(rng, *sizes, a_batch, b_batch)


class Windows:
    """Which input pixel lies under each tap of each window. One more pixel, the last, stands for all padding."""

    def __init__(self, size, kernel, strides, pads, dilations):
        self.size, self.pixels = size, int(np.prod(size))
        numbers = np.pad(np.arange(self.pixels).reshape(size), pads, constant_values=self.pixels)
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
        views = np.lib.stride_tricks.sliding_window_view(numbers, spans)
        views = views[tuple(slice(None, None, step) for step in (*strides, *dilations))]
        self.output = views.shape[: len(size)]
        self.index = views.reshape(-1, np.prod(kernel))

    def gather(self, x, fill):
        """An array of (image, window, tap, channel)."""
        flat = x.astype(float).reshape(len(x), self.pixels, x.shape[-1])
        return np.pad(flat, [(0, 0), (0, 1), (0, 0)], constant_values=fill)[:, self.index]

    def scatter(self, patches):
        images, _, taps, channels = patches.shape
        total = np.zeros((images, self.pixels + 1, channels))
        for tap in range(taps):
            total[:, self.index[:, tap]] += patches[:, :, tap]
        return total[:, :-1].reshape(images, *self.size, channels)


def random_window(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)
    largest = {1: 700, 2: 26, 3: 8}[rank]
    kernel = [pick(rng, 1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    strided, padded, dilated = rng.random(3) < (0.5, 0.7, 0.3)
    strides = [pick(rng, 1, 2, 3) if strided else 1 for _ in kernel]
    dilations = [pick(rng, 1, 2, 3) if dilated else 1 for _ in kernel]
    pads = [tuple(rng.integers(taps + 1, size=2).tolist()) if padded else (0, 0) for taps in kernel]
    smallest = [
        (taps - 1) * dilation + 1 - sum(pad) for taps, dilation, pad in zip(kernel, dilations, pads, strict=True)
    ]
    size = [max(int(rng.integers(1, largest)), least) for least in smallest]
    return size, kernel, {"strides": strides, "pads": pads, "dilations": dilations}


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
    heads = dy.astype(float).reshape(count, groups, filters).swapaxes(0, 1)
    window = window | {"groups": groups}

    biased, bounds = bool(rng.integers(2)), random_bounds(rng)
    bias = [normal(rng, groups * filters)] * biased
    y = (patches @ matrix.mT).swapaxes(0, 1).reshape(dy.shape) + sum(bias)
    forward = gemm_conv_pool.conv(x.shape, w.shape, **window, bias=biased, bounds=bounds)
    check(rng, forward, [x, w, *bias], y, bounds=bounds)
    if groups > 1:  # depthwise kernels skip the padding, where this formula would multiply zero by NaN
        dy_for_weights, heads_for_weights = (np.where(np.isfinite(each), each, 0) for each in (dy, heads))
    else:
        dy_for_weights, heads_for_weights = dy, heads
    dw = (heads_for_weights.mT @ patches).reshape(w.shape)
    check(rng, gemm_conv_pool.conv_weight_grad(x.shape, w.shape, **window), [x, dy_for_weights], dw)
    spread = (heads @ matrix).reshape(groups, count, channels, taps).transpose(1, 3, 0, 2)
    dx = windows.scatter(spread.reshape(batch, len(windows.index), taps, groups * channels))
    check(rng, gemm_conv_pool.conv_input_grad(x.shape, w.shape, **window), [dy, w], dx)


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


def square(taps, stride=1, pad=0):
    return (taps, taps), {"strides": (stride, stride), "pads": ((pad, pad), (pad, pad)), "dilations": (1, 1)}


@pytest.mark.parametrize(
    "case",
    [
        (4, (9, 7), *square(1), 1, 24, 100),  # pointwise
        (4, (29, 7), *square(1), 1, 100, 24),
        (1, (5, 5), *square(3, 1, 1), 1, 130, 280),  # more weights than pixels
        (1, (5, 5), *square(3, 2, 1), 1, 130, 280),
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


@np.errstate(invalid="ignore")
def check_pool(rng, batch, size, kernel, window, channels, poison=False):
    windows = Windows(size, kernel, **window)
    x = normal(rng, (batch, *size, channels), poison).round()  # many ties
    if poison:
        x[x < 1] = -np.inf  # ties with the padding
    dy = normal(rng, (batch, *windows.output, channels), poison)
    heads = dy.astype(float).reshape(batch, len(windows.index), 1, channels)
    window = window | {"kernel": kernel}

    patches = windows.gather(x, -np.inf)
    best = patches.max(axis=2, keepdims=True)
    check(rng, gemm_conv_pool.max_pool(x.shape, **window), [x], best.reshape(dy.shape), tolerance=0)
    wins = ((patches == best) | np.isnan(patches)) & (windows.index < windows.pixels)[..., None]
    dx = windows.scatter(np.where(wins & (wins.cumsum(axis=2) == 1), heads, 0))
    check(rng, gemm_conv_pool.max_pool_grad(x.shape, **window), [x, dy], dx)

    x = normal(rng, x.shape, poison) + 1
    check(rng, gemm_conv_pool.sum_pool(x.shape, **window), [x], windows.gather(x, 0).sum(axis=2).reshape(dy.shape))
    check(
        rng,
        gemm_conv_pool.sum_pool_grad(x.shape, **window),
        [dy],
        windows.scatter(np.broadcast_to(heads, patches.shape)),
    )


def test_pool(rng):
    for case in range(50):
        check_pool(rng, pick(rng, 1, 2, 5), *random_window(rng), pick(rng, 1, 3, 16, 20, 50), poison=case % 3 == 0)


@pytest.mark.parametrize(
    "case",
    [
        (3, (24, 24), *square(2, 2), 20),
        (3, (9, 7), *square(2, 2), 20),
        (2, (9, 9), *square(3, 3, 2), 5),
        (1, (90, 90), *square(90), 5),
        (1, (90, 90), *square(3, 2, 1), 40),
        (0, (4, 4), *square(2, 2), 3),
    ],
)
def test_pool_at_the_extremes(rng, case):
    check_pool(rng, *case)


def test_transpose(rng):
    shapes = [(), (0, 3), (3, 0, 2), (300, 211), (2, 3, 5000), (5000, 2, 3), (4, 64, 16, 16), (1, 1)]
    shapes += [tuple(pick(rng, 1, 2, 3, 7, 17) for _ in range(rng.integers(1, 6))) for _ in range(30)]
    for shape in shapes:
        x = normal(rng, shape)
        for _ in range(3):
            axes = rng.permutation(len(shape)).tolist()
            check(rng, gemm_conv_pool.transpose(shape, axes), [x], x.transpose(axes), tolerance=0)


def test_partial_sums_repeat_bit_for_bit(rng):
    x, dy = normal(rng, (2, 8, 32, 32, 16))
    _, window = square(3, 1, 1)
    kernels = [
        gemm_conv_pool.conv_weight_grad(x.shape, (16, 16, 3, 3), **window, groups=1),
        gemm_conv_pool.conv_weight_grad(x.shape, (16, 1, 3, 3), **window, groups=16),
        gemm_conv_pool.matmul((8192, 16), (8192, 16), transpose_a=True),
    ]
    for kernel in kernels:
        assert len({run(kernel, x, dy, threads=7)[0].tobytes() for _ in range(4)}) == 1


def test_more_tasks_than_a_queue_has_shares(rng):
    a, b = normal(rng, (2, 300, 30, 30))
    (found,) = run(gemm_conv_pool.matmul(a.shape, b.shape), a, b, threads=45)
    np.testing.assert_allclose(found, a.astype(float) @ b, atol=2e-5)


def test_shapes_that_do_not_fit_never_reach_the_c_code():
    with pytest.raises(BackendError, match="cannot be multiplied"):
        gemm_conv_pool.matmul((2, 3), (4, 5))
    with pytest.raises(BackendError, match="do not fit"):
        gemm_conv_pool.conv((1, 5, 5, 3), (4, 2, 3, 3), **square(3)[1], groups=1)
    with pytest.raises(BackendError, match="permutation"):
        gemm_conv_pool.transpose((2, 3), (0, 0))
