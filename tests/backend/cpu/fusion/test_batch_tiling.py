"""Batch-tiled groups of kernels give the same outputs and gradients as plain ONNX."""

import os

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu import lowering
from fei.backend.cpu.fusion.schedule import KernelCall, outputs_of
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size
from tests.backend.cpu.test_networks import compare, convolve, normal


@pytest.fixture
def groups(monkeypatch):
    """The batch-tiled groups that are compiled, so that a test can assert that there were some."""
    compiled, generate_group = [], lowering.generate_group
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setattr(
        lowering, "generate_group", lambda group, needed: compiled.append(group) or generate_group(group, needed)
    )
    return compiled


def is_recomputing(group):
    return any(not group.outputs.issuperset(outputs_of(stage.work)) for stage in group.stages)


def inverted_residual(x, widen, depthwise, narrow, channels=(8, 20)):
    y = sym.relu(sym.batch_norm(convolve(x, widen, channels[1], 1)))
    y = sym.square(sym.batch_norm(convolve(y, depthwise, channels[1], 3, pad=1, groups=channels[1])))
    return x + sym.batch_norm(convolve(y, narrow, channels[0], 1))


def block_weights(rng):
    return normal(rng, widen=(20, 8, 1, 1), depthwise=(20, 1, 3, 3), narrow=(8, 20, 1, 1))


@pytest.mark.parametrize(("rows", "tile_size"), [(2, 1), (7, 1), (12, 9000), (45, 1)])
def test_norms_between_convolutions(monkeypatch, every_width, groups, rows, tile_size):
    rng = np.random.default_rng(rows)
    with batch_tiling_at_any_size(tile_size):
        compare(monkeypatch, rng, inverted_residual, normal(rng, x=(rows, 8, 7, 9)) | block_weights(rng))
    assert any(map(is_recomputing, groups))


def test_strides_and_pooling(monkeypatch, every_width, groups):
    def network(x, first, second):
        y = sym.max_pool(convolve(x, first, 24, 3, pad=1) * 0.1, 2)
        return sym.avg_pool(convolve(y, second, 5, 3, stride=2, pad=1), 2)

    rng = np.random.default_rng(0)
    with batch_tiling_at_any_size():
        compare(monkeypatch, rng, network, normal(rng, x=(6, 3, 24, 20), first=(24, 3, 3, 3), second=(5, 24, 3, 3)))
    assert max(len(group.stages) for group in groups) > 4


@pytest.mark.parametrize("value", [1, np.nan, np.inf])
def test_winograd_hands_an_odd_tile_to_the_direct_kernel(monkeypatch, every_width, groups, value):
    rng = np.random.default_rng(0)
    arrays = normal(rng, x=(6, 24, 24, 20), w=(40, 24, 3, 3))
    arrays["x"][4, 7, 6, 3] = value
    with batch_tiling_at_any_size():
        compare(monkeypatch, rng, lambda x, w: -convolve(-x, w, 40, 3, pad=1) * 0.1, arrays)
    calls = [
        (stage.work, group.tiles) for group in groups for stage in group.stages if isinstance(stage.work, KernelCall)
    ]
    assert "winograd3_forward" in {call.make(rows=6 // tiles).driver for call, tiles in calls}


def two_layers(x, w, v):
    return sym.softmax(sym.tanh(x @ w) @ v.T + 1)


def shifted_gram_matrix(x, w, v):
    return sym.relu(sym.tanh(x).T @ x + v[0, :6]) @ w  # the bias and the bound are for the whole sum


def rows_that_meet(x, w, v):
    y = sym.tanh(x @ w)
    return (y - y.mean(0)) * y.max(0) + sym.flip(y, 0) + y[:1] + sym.sin(y).reshape(9, -1).T @ v[:1].T


def parts_of_rows(x, w, v):
    y = sym.tanh(x @ w)
    return sym.flip(y, 1)[:, ::2] * y[:, 4:] + y.sum(1, keepdims=True) + v[0, :5]


@pytest.mark.parametrize("network", [two_layers, shifted_gram_matrix, rows_that_meet, parts_of_rows])
@pytest.mark.parametrize(("rows", "tile_size"), [(5, 1), (36, 1), (36, 300)])
def test_matmuls(monkeypatch, groups, network, rows, tile_size):
    rng = np.random.default_rng(rows)
    with batch_tiling_at_any_size(tile_size):
        compare(monkeypatch, rng, network, normal(rng, x=(rows, 6), w=(6, 9), v=(4, 9)))
    assert groups


LAYERS = [
    lambda y, old, n: sym.convolution(y, n, 1),
    lambda y, old, n: sym.convolution(y, n, 3, pad=1),
    lambda y, old, n: sym.convolution(y, y.shape[1], 3, pad=1, groups=y.shape[1]),
    lambda y, old, n: sym.convolution(sym.relu(sym.batch_norm(y)), n, 3, pad=1),
    lambda y, old, n: sym.convolution(sym.clip(sym.batch_norm(y), -1, 1), n, 1),
    lambda y, old, n: sym.avg_pool(y, 3, stride=1, pad=1),
    lambda y, old, n: sym.layer_norm(sym.fully_connected(y, y.shape[-1])),
    lambda y, old, n: sym.dropout(y, 0.2),
    lambda y, old, n: y * sym.sigmoid(y.mean((2, 3), keepdims=True)),
    lambda y, old, n: y + sym.convolution(old, y.shape[1], 1),
    lambda y, old, n: y * old[:, :1] - old[:1, -1:],
    lambda y, old, n: sym.concatenate([y, sym.tanh(old)], 1),
    lambda y, old, n: y - sym.flip(y, n % 4) * 0.5 + y.mean(n % 3, keepdims=True),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("FEI_EXAMPLES", 8))))
def test_random_network(monkeypatch, groups, seed):
    rng = np.random.default_rng(seed)
    shape = (int(rng.choice([2, 3, 6, 8, 35])), *rng.integers(4, 12, size=3).tolist())
    values = [sym.convolution(sym.variable("x", shape=shape), 7, 1)]
    for layer in rng.choice(LAYERS, 7):
        values.append(layer(values[-1], values[rng.integers(len(values))], int(rng.integers(2, 20))))
    x, threads, results = rng.standard_normal(shape, np.float32), int(rng.integers(1, 6)), []
    for kernels in "10":
        monkeypatch.setenv("FEI_KERNELS", kernels)
        module = fei.Module(values[-1], sym.sin(values[-1]).mean(), data={"x": shape}, threads=threads)
        with batch_tiling_at_any_size(int(rng.choice([1, 3000, 30_000]))):
            results.append([module.fit(x), module.get_gradients(), module.forward_only(x)])
    assert groups
    for tuned, plain in zip(*results, strict=True):
        scale = max(np.abs(value).max() for value in plain.values())
        for name in plain:
            np.testing.assert_allclose(tuned[name], plain[name], rtol=0, atol=1e-5 * scale, err_msg=name)


def test_folding_a_norm_into_the_weights_does_not_end_a_group(groups):
    y = sym.variable("x")
    for _ in range(4):
        y = sym.relu(sym.batch_norm(sym.convolution(y, 32, 1)))
    fei.bind(y, data={"x": (8, 32, 48, 48)}, threads=2).forward(np.ones((8, 32, 48, 48)))
    assert [sum(isinstance(stage.work, KernelCall) for stage in group.stages) for group in groups] == [4]


def test_a_large_batch_is_tiled_and_repeats_bit_for_bit(groups):
    rng = np.random.default_rng(0)
    weights, x = block_weights(rng), rng.standard_normal((24, 8, 40, 40), np.float32)
    y = inverted_residual(sym.variable("x"), **{name: sym.variable(name) for name in weights})
    module = fei.Module(y, sym.mean(y * y), data={"x": x.shape}, params=weights, threads=3)
    runs = []
    for _ in range(4):
        module.fit(x)
        runs.append(module.get_gradients())
    assert any(map(is_recomputing, groups))
    for run in runs[1:]:
        np.testing.assert_equal(run, runs[0])
