"""The weight's gradient on plain ONNX, in each of its forms."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import fei
from fei import sym
from fei.backend import lower_onnx
from fei.ops.nn import convolution


def weight_gradient(x, dy, kernel, stride, pad, dilation, groups):
    padded = np.pad(x, [(0, 0), (0, 0), *pad])
    result = np.zeros((dy.shape[1], x.shape[1] // groups, *kernel))
    for index in np.ndindex(*result.shape):
        f, c, *tap = index
        axes = zip(tap, dilation, stride, dy.shape[2:], strict=True)
        window = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes]
        channel = f // (dy.shape[1] // groups) * result.shape[1] + c
        result[index] = (padded[:, channel, *window] * dy[:, f]).sum()
    return result


def slope(x_shape, filters, kernel, **settings):
    y = sym.convolution(sym.variable("x", shape=x_shape), filters, kernel, bias=False, name="c", **settings)
    dy = sym.variable("dy", shape=y.shape)
    return sym.grad((y * dy).sum(), dict(y.get_internals())["c.weight"]), y.shape


@pytest.mark.parametrize("seed", range(30))
def test_the_weights_gradient_matches_its_definition(seed, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    monkeypatch.setattr(convolution, "_MAX_COLUMNS", int(10 ** rng.uniform(1, 5)))
    batch, groups, channels, filters = rng.integers(1, 4, 4).tolist()
    most = 2 if seed % 5 == 0 else 4  # some are pointwise
    kernel, stride, dilation = rng.integers(1, most, (3, rank)).tolist()
    settings = {"stride": stride, "pad": rng.integers(0, 3, (rank, 2)).tolist(), "dilation": dilation, "groups": groups}
    x = rng.standard_normal((batch, groups * channels, *rng.integers(7, 10, rank).tolist()))
    gradient, shape = slope(x.shape, groups * filters, kernel, **settings)
    dy = rng.standard_normal(shape)
    (actual,) = fei.bind({"dw": gradient}, data={"x": x.shape, "dy": shape}).forward({"x": x, "dy": dy}).values()
    assert_allclose(actual, weight_gradient(x, dy, kernel, **settings), atol=2e-4)


@pytest.mark.parametrize(("limit", "products"), [(1 << 25, 1), (20 * 4 * 3 * 6 * 6, 3)])
def test_it_is_one_product_unless_its_columns_would_be_too_large(limit, products, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.setattr(convolution, "_MAX_COLUMNS", limit)
    lower, lowered = lower_onnx.lower, []
    monkeypatch.setattr(lower_onnx, "lower", lambda program: lowered.append(lower(program)) or lowered[-1])
    gradient, shape = slope((4, 3, 12, 12), 5, 7)
    arrays = {"x": np.ones((4, 3, 12, 12)), "dy": np.ones(shape)}
    fei.bind(gradient, data={name: x.shape for name, x in arrays.items()}).forward(arrays)
    kinds = [node.op_type for node in lowered[-1].emitter.nodes]
    assert kinds.count("Gemm") == kinds.count("Gather") == products and len(kinds) <= 10 * products


@pytest.mark.parametrize("groups", [1, 2])
def test_its_export_takes_any_batch_and_image(groups, tmp_path):
    y = sym.convolution(sym.variable("x"), 4, 3, pad=1, groups=groups, bias=False, name="c")
    gradient = sym.grad(y.sum(), dict(y.get_internals())["c.weight"])
    fei.Module(gradient, data={"x": (None, 6, None, None)}).export_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"])
    for batch, *image in [(1, 5, 4), (3, 2, 7)]:
        x = np.random.default_rng(0).standard_normal((batch, 6, *image), np.float32)
        expected = weight_gradient(x, np.ones((batch, 4, *image)), (3, 3), (1, 1), [(1, 1)] * 2, (1, 1), groups)
        assert_allclose(session.run(None, {"x": x})[0], expected, atol=1e-4)
