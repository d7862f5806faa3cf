"""Small convolutional networks give the same outputs and gradients on the tuned path as on plain ONNX."""

import numpy as np
import pytest

import fei
from fei import sym


def compare(monkeypatch, rng, network, arrays):
    """Checks the network's output, and a gradient for each of its arguments."""
    inputs = {name: sym.variable(name) for name in arrays}
    y = network(**inputs)
    outputs = {"y": y, **{f"d{name}": grad for name, grad in sym.grad(y, inputs, sym.variable("dy")).items()}}
    shapes = {name: array.shape for name, array in arrays.items()}
    (shape,) = y.infer_shape(shapes).outputs.values()
    dy = rng.standard_normal(shape, np.float32)
    threads, results = int(rng.integers(1, 6)), []
    for kernels in "10":
        monkeypatch.setenv("FEI_KERNELS", kernels)
        # As parameters, since only filters that train take Winograd's method.
        executor = fei.bind(outputs, data={"dy": dy.shape}, params=arrays, threads=threads)
        results.append(executor.forward({"dy": dy}, train=True))
    tuned, plain = results
    for name in outputs:
        scale = np.abs(plain[name][np.isfinite(plain[name])]).max(initial=1)
        np.testing.assert_allclose(tuned[name], plain[name], rtol=0, atol=1e-5 * scale, err_msg=f"{name}, {shapes}")


def normal(rng, **shapes):
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def convolve(x, w, filters, taps, **window):
    return sym.convolution(x, filters, taps, weight=w, bias=False, **window)


@pytest.mark.parametrize(("taps", "stride", "pad"), [(2, 2, 0), (3, 2, 1)])
def test_relu_then_max_pool(monkeypatch, every_width, taps, stride, pad):
    rng = np.random.default_rng(taps)
    for channels in (3, 20, 32):
        x = (rng.standard_normal((3, channels, 13, 18), np.float32) - 0.5).round()  # ties, and windows of zeros
        x.flat[rng.integers(x.size, size=4)] = np.inf, np.inf, -np.inf, -np.inf
        compare(monkeypatch, rng, lambda x: sym.max_pool(sym.relu(x), taps, stride=stride, pad=pad), {"x": x})


@pytest.mark.parametrize("channels", [(16, 32), (12, 27)])
def test_residual_block(monkeypatch, every_width, channels):
    rng, (narrow, wide) = np.random.default_rng(0), channels

    def block(x, first, second, shortcut):
        y = sym.relu(sym.batch_norm(convolve(x, first, wide, 3, stride=2, pad=1)))
        y = sym.batch_norm(convolve(y, second, wide, 3, pad=1))
        return sym.relu(y + sym.batch_norm(convolve(x, shortcut, wide, 1, stride=2)))

    weights = normal(rng, first=(wide, narrow, 3, 3), second=(wide, wide, 3, 3), shortcut=(wide, narrow, 1, 1))
    compare(monkeypatch, rng, block, normal(rng, x=(4, narrow, 15, 24)) | weights)


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
@pytest.mark.parametrize(("taps", "pad"), [(3, 1), (5, 0)])
def test_one_odd_pixel_spreads_as_on_the_plain_path(monkeypatch, every_width, taps, pad, value):
    rng = np.random.default_rng(0)
    arrays = normal(rng, x=(8, 24, 12, 14), w=(40, 24, taps, taps))
    arrays["x"][5, 7, 6, 3] = value
    compare(monkeypatch, rng, lambda x, w: convolve(x, w, 40, taps, pad=pad), arrays)
