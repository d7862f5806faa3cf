"""The vector helpers and elementary functions, against NumPy."""

import math

import numpy as np
import pytest

from fei.backend.cpu import jit
from fei.backend.cpu.kernel import Kernel
from tests.backend.cpu.kernel_runner import run

pytestmark = pytest.mark.usefixtures("every_width")

# Each function with its float64 reference, and its largest error in units in the last place.
FUNCTIONS = {
    "vsqrt": (np.sqrt, 0.5),
    "vexp": (np.exp, 2),
    "vlog": (np.log, 2),
    "vtanh": (np.tanh, 2),
    "vsigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "verf": (np.vectorize(math.erf), 3),
    "vsin": (np.sin, 3),
    "vcos": (np.cos, 3),
    "vfloor": (np.floor, 0),
    "vround": (np.rint, 0),
    "vabs": (np.abs, 0),
}
TINY = np.finfo(np.float32).tiny


def elementwise(name, expression, size):
    source = f"""
    void {name}(Call *call) {{
      for (int64_t i = 0; i < call->params[0]; i += LANES) {{
        int64_t n = call->params[0] - i < LANES ? call->params[0] - i : LANES;
        vec x = load_part((const float *)call->in[0] + i, n);
        vec y = load_part((const float *)call->in[call->inputs - 1] + i, n);
        store_part(call->out[0] + i, {expression}, n);
      }}
    }}"""
    return Kernel(name, (size,), ((size,),), source)


def arguments():
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 2**32, 40_000, dtype=np.uint32).view(np.float32)
    edges = np.array(
        [0, 0.5, 1, 1.5, 2.5, 0.625, 4, 88.72, 88.73, 2**23 - 0.5, 2**23 + 1, TINY, 3.4e38, np.inf, np.nan]
    )
    parts = [rng.normal(0, 2, 40_000), rng.uniform(-110, 110, 10_000), np.arange(25_000) * np.pi / 2, edges, -edges]
    return np.concatenate([anywhere[np.abs(anywhere) >= TINY], *parts], dtype=np.float32)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_is_accurate_everywhere(name):
    x = arguments()
    kernels = {function: elementwise(f"test_{function}", f"{function}(x)", x.size) for function in FUNCTIONS}
    jit.addresses(kernels.values())
    (got,) = run(kernels[name], x)
    reference, limit = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        exact = reference(x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite, flushed = np.isfinite(rounded), np.abs(exact) < TINY
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert np.all(np.abs(got[flushed]) <= TINY)
    np.testing.assert_array_equal(np.signbit(got[x == 0]), np.signbit(rounded[x == 0]))
    normal = finite & ~flushed
    assert np.max(np.abs(got[normal] - exact[normal]) / np.spacing(np.abs(rounded[normal]))) <= limit


def test_normal_distribution_and_gelu_slopes():
    x = arguments()
    names = ("vnormal_cdf", "vgelu_slope", "vtanh_gelu_slope")
    kernels = [elementwise(f"test_{name}", f"{name}(x)", x.size) for name in names]
    jit.addresses(kernels)
    cdf, slope, tanh_slope = (run(kernel, x)[0] for kernel in kernels)
    with np.errstate(invalid="ignore"):
        z = np.clip(x.astype(np.float64), -50, 50)
        exact = np.vectorize(math.erfc)(-z / math.sqrt(2)) / 2
    np.testing.assert_allclose(cdf, exact, rtol=0, atol=2e-7)
    np.testing.assert_allclose(cdf, exact, rtol=1e-5, atol=1e-37)  # also far into the lower tail
    np.testing.assert_allclose(slope, exact + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi), rtol=0, atol=3e-7)

    def tanh_gelu(z):
        return z * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))) / 2

    np.testing.assert_allclose(tanh_slope, (tanh_gelu(z + 1e-5) - tanh_gelu(z - 1e-5)) / 2e-5, rtol=0, atol=3e-6)


def test_extrema_propagate_nan():
    values = np.array([np.nan, -np.inf, -1, 0, 2, np.inf], np.float32)
    x, y = np.repeat(values, 6), np.tile(values, 6)
    kernels = [elementwise(f"test_{name}", f"{name}(x, y)", 36) for name in ("vmax", "vmin")]
    jit.addresses(kernels)
    np.testing.assert_array_equal(run(kernels[0], x, y)[0], np.maximum(x, y))
    np.testing.assert_array_equal(run(kernels[1], x, y)[0], np.minimum(x, y))


def test_lanes_are_gathered_reduced_and_scattered():
    source = """
    void test_lanes(Call *call) {
      const float *x = call->in[0];
      float *summary = call->out[0], *scattered = call->out[1];
      summary[0] = LANES;
      summary[1] = lane_sum(load(x));
      summary[2] = lane_max(load(x));
      summary[3] = lane_sum(load_part(x, 3));
      summary[4] = lane_sum(load_part(x, 0) + load_strided(x, 2, 3));
      for (int i = 0; i < 8; i++) scattered[i] = -1;
      store_strided(scattered, 2, __builtin_convertvector(lane_index(), vec), 3);
      store_part(scattered + 5, splat(7), 2);
      store_part(scattered, splat(9), 0);
    }"""
    kernel = Kernel("test_lanes", (), ((5,), (8,)), source)
    for poisoned in (None, 0, 1, 3):
        x = np.random.default_rng(0).permutation(16).astype(np.float32)
        if poisoned is not None:
            x[poisoned] = np.nan
        summary, scattered = run(kernel, x)
        first = x[: int(summary[0])]
        np.testing.assert_array_equal(summary[1:], [first.sum(), first.max(), x[:3].sum(), x[:6:2].sum()])
        np.testing.assert_array_equal(scattered, [0, -1, 1, -1, 2, 7, 7, -1])
