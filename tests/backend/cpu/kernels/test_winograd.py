"""Winograd's method against a float64 NumPy formula, and against the direct kernels where values are not finite."""

from dataclasses import replace

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu import jit
from fei.backend.cpu.kernel import UNBOUNDED, Kernel, functions_of
from fei.backend.cpu.kernels import conv
from tests.backend.cpu.kernel_runner import run

WINDOW = {"strides": (1, 1), "dilations": (1, 1), "groups": 1}
SAME = ((1, 1), (1, 1))


@pytest.fixture
def always(every_width, monkeypatch):
    """Chooses Winograd's method even where it is slower, so that small shapes can test it."""
    monkeypatch.setattr(conv, "_direct_cost", lambda *_: np.inf)
    jit.addresses(Kernel(f"{family}_forward", (), ()) for family in ("conv", "winograd3", "winograd5"))


def passes(rng, taps, batch, size, channels, filters, pads):
    """The kernel, inputs and float64 result of the forward pass and of both gradients."""
    x = rng.standard_normal((batch, *size, channels), np.float32)
    w = rng.standard_normal((filters, channels, taps, taps), np.float32)
    padded = np.pad(x.astype(float), ((0, 0), *pads, (0, 0)))
    height, width = padded.shape[1] - taps + 1, padded.shape[2] - taps + 1
    dy = rng.standard_normal((batch, height, width, filters), np.float32)
    biased, bounded = map(bool, rng.integers(2, size=2))
    bias = [rng.standard_normal(filters, np.float32)] * biased
    y, dx, dw = np.zeros(dy.shape) + sum(bias), np.zeros(padded.shape), np.zeros(w.shape)
    for i, j in np.ndindex(taps, taps):
        under, tap = np.s_[:, i : i + height, j : j + width], w[:, :, i, j].astype(float)
        y += padded[under] @ tap.T
        dx[under] += dy @ tap
        dw[:, :, i, j] = dy.reshape(-1, filters).T @ padded[under].reshape(-1, channels)
    dx = dx[:, pads[0][0] :, pads[1][0] :][:, : size[0], : size[1]]
    bounds = (0, float(np.float32(np.abs(y).max(initial=0) * 0.75))) if bounded else UNBOUNDED
    forward = conv.conv(x.shape, w.shape, pads=pads, **WINDOW, bias=biased, bounds=bounds)
    backward = conv.conv_input_grad(x.shape, w.shape, pads=pads, **WINDOW)
    drivers = ["winograd3_input_grad"] if taps == 3 else ["winograd5_input_grad", "winograd5_scatter"]
    return [
        (forward, [x, w, *bias], np.clip(y, *bounds)),
        *((replace(backward, driver=driver), [dy, w], dx) for driver in drivers),
        (conv.conv_weight_grad(x.shape, w.shape, pads=pads, **WINDOW), [x, dy], dw),
    ]


def random_case(rng):
    taps = int(rng.choice([3, 3, 5]))
    pads = rng.integers(taps + 2, size=(2, 2)).tolist() if rng.random() < 0.6 else SAME
    size = [max(int(rng.integers(1, 27)), taps - sum(pad)) for pad in pads]
    return taps, int(rng.integers(1, 4)), size, *rng.choice([3, 8, 13, 16, 20, 32, 50, 70], size=2).tolist(), pads


def check(rng, *case):
    for kernel, inputs, expected in passes(rng, *case):
        threads = int(rng.choice([1, 2, 3, 7, 32]))
        (got,) = run(kernel, *inputs, threads=threads)
        assert kernel.driver.startswith("winograd")
        limit = 4e-6 * np.abs(expected).max()
        np.testing.assert_allclose(got, expected, rtol=0, atol=limit, err_msg=f"{kernel}, {threads} threads")


def test_random_shapes(always):
    rng = np.random.default_rng(0)
    for _ in range(30):
        check(rng, *random_case(rng))


def test_many_slices_and_long_sums(always):
    rng = np.random.default_rng(1)
    check(rng, 5, 2, (7, 6), 70, 139, SAME)
    check(rng, 5, 9, (12, 10), 139, 70, SAME)
    check(rng, 3, 2, (7, 6), 261, 139, SAME)
    check(rng, 3, 9, (13, 14), 70, 139, SAME)
    check(rng, 3, 2, (150, 130), 8, 9, SAME)


@pytest.mark.parametrize("taps", [3, 5])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_values_that_are_not_finite_come_out_as_by_the_direct_method(always, taps, value):
    rng = np.random.default_rng(2)
    for case in range(4):
        for kernel, inputs, _ in passes(rng, taps, 2, (9, 6), 11, 21, SAME):
            poisoned = inputs[case % 2]
            poisoned.flat[rng.integers(poisoned.size) if case < 2 else -1] = value
            direct = replace(kernel, driver="")
            np.testing.assert_array_equal(run(kernel, *inputs, threads=3), run(direct, *inputs, threads=3))


def test_results_repeat_bit_for_bit(always):
    for kernel, inputs, _ in passes(np.random.default_rng(3), 3, 8, (16, 16), 16, 24, SAME):
        assert len({run(kernel, *inputs, threads=7)[0].tobytes() for _ in range(3)}) == 1


@pytest.mark.parametrize(
    ("x", "filters", "chosen"),
    [
        ((64, 32, 32, 16), 16, True),
        ((1, 7, 7, 512), 512, True),
        ((64, 32, 32, 3), 16, False),
        ((32, 2, 2, 256), 256, False),
        ((1, 3, 3, 512), 512, False),
        ((0, 32, 32, 16), 16, False),
        ((4, 32, 32, 0), 16, False),
    ],
)
def test_it_is_chosen_only_where_it_pays(x, filters, chosen):
    assert bool(conv.conv(x, (filters, x[-1], 3, 3), pads=SAME, **WINDOW).driver) == chosen


@pytest.mark.parametrize(("pad", "driver"), [(0, "winograd5_scatter"), (2, "winograd5_input_grad")])
def test_the_input_gradient_takes_the_fewer_tiles(pad, driver):
    assert conv.conv_input_grad((32, 14, 10, 24), (40, 24, 5, 5), pads=[(pad, pad)] * 2, **WINDOW).driver == driver


@pytest.fixture
def tiled(monkeypatch):
    """The parts of a convolution that have been compiled for Winograd's method."""
    parts, original = set(), jit.addresses

    def record(kernels):
        kernels = list(kernels)
        names = (address.function for kernel in kernels for address in functions_of(kernel))
        parts.update(name.partition("_")[2] for name in names if name.startswith("winograd"))
        return original(kernels)

    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setattr(jit, "addresses", record)
    return parts


def box_filter(weight=lambda w: w, taps=3, **options):
    """Sums of integers, and their gradient, which the direct method gives exactly. A trained scale follows."""
    x = np.zeros((16, 16, 24, 24), np.float32)
    x[:, :, 5:10, 9:14] = np.random.default_rng(1).integers(1000, size=(16, 16, 5, 5))
    ones = np.ones((16, 16, taps, taps), np.float32)
    y = sym.convolution(sym.variable("x"), 16, taps, pad=taps // 2, bias=False, weight=weight(sym.variable("w")))
    y = y * sym.variable("scale")
    params = {"w": ones, "scale": np.ones((16, 1, 1), np.float32)}
    params = {name: value for name, value in params.items() if name in y.list_arguments()}
    executor = fei.bind({"y": y}, data={"x": x.shape}, params=params, input_grads="x", **options)
    padded = np.pad(x.sum(1, keepdims=True), [(0, 0), (0, 0), *[(taps // 2, taps // 2)] * 2])
    expected = np.lib.stride_tricks.sliding_window_view(padded, (taps, taps), (2, 3)).sum((4, 5)).repeat(16, 1)
    return executor.forward({"x": x})["y"], executor.backward({"y": x})["x"], expected


@pytest.mark.parametrize(
    "options",
    [
        {"weight": lambda w: sym.constant(np.ones((16, 16, 3, 3), np.float32))},
        {"weight": sym.stop_gradient},
        {"weight": lambda w: w * w, "fixed": "w"},
        {"fixed": "w", "taps": 5},
        {"trainable": False},
    ],
)
def test_a_filter_that_does_not_train_is_exact(tiled, path, options):
    y, dx, expected = box_filter(**options)
    np.testing.assert_array_equal(y, expected)
    np.testing.assert_array_equal(dx, expected)
    assert not tiled


def test_a_filter_that_trains_takes_it_in_prediction_too(tiled):
    y = sym.convolution(sym.variable("x"), 16, 3, pad=1)
    fei.Module(y, data={"x": (None, 16, 24, 24)}).predict(np.ones((16, 16, 24, 24)))
    assert tiled == {"forward"}
    box_filter(lambda w: w * w)
    assert tiled == {"forward", "input_grad", "weight_grad"}


def test_a_frozen_filter_takes_it_before_a_batch_norm(tiled):
    rng = np.random.default_rng(2)
    x, w = (rng.standard_normal(shape, np.float32) for shape in [(16, 16, 24, 24), (16, 16, 3, 3)])
    y = sym.batch_norm(sym.convolution(sym.variable("x"), 16, 3, bias=False, weight=sym.constant(w)), eps=3)
    actual = fei.Module(y, data={"x": (None, 16, 24, 24)}, fixed=["*"]).predict(x)
    windows = np.lib.stride_tricks.sliding_window_view(x.astype(float), (3, 3), (2, 3))
    np.testing.assert_allclose(actual, np.einsum("nchwij,fcij->nfhw", windows, w, optimize=True) / 2, atol=2e-4)
    assert tiled == {"forward"}


def test_one_switch_turns_it_off(tiled, monkeypatch):
    monkeypatch.setenv("FEI_WINOGRAD", "0")
    y, dx, expected = box_filter()
    np.testing.assert_array_equal([y, dx], [expected] * 2)
    assert not tiled


@pytest.mark.parametrize("taps", [3, 5])
def test_the_manuals_bound_holds_for_a_filter_of_one_tap(always, taps):
    """That is the worst case found, since no other terms share the error."""
    rng, w = np.random.default_rng(4), np.eye(32, 4 * taps * taps, dtype=np.float32).reshape(32, 4, taps, taps)
    x = (rng.uniform(0.9, 1, (8, 24, 24, 4)) * rng.choice([-1, 1], (8, 24, 24, 4))).astype(np.float32)
    tiled, exact = (run(conv.conv(x.shape, w.shape, pads=SAME, **WINDOW, direct=flag), x, w)[0] for flag in (0, 1))
    assert 0 < np.abs(tiled - exact).max() < 1e-5
