"""Attention over a key-value cache, against NumPy at double precision."""

import numpy as np
import pytest

from fei.backend.cpu import lowering  # noqa: F401 (registers the kernels)
from fei.backend.cpu.registry import select_kernel
from fei.graph.tracer import Tracer
from fei.graph.types import TensorType
from fei.ops.nn.cached_attention import CachedAttention
from tests.backend.cpu.kernel_runner import run


def expected(q, k, v, keys, values, used, heads):
    batch, tokens, _ = q.shape
    kv_heads = keys.shape[1]
    keys, values = (
        np.concatenate(
            [old[:, :, :used], new.reshape(batch, tokens, kv_heads, -1).swapaxes(1, 2)], 2, dtype=float
        ).repeat(heads // kv_heads, 1)
        for old, new in ((keys, k), (values, v))
    )
    scores = np.einsum("bqhd,bhkd->bhqk", q.reshape(batch, tokens, heads, -1), keys) / keys.shape[3] ** 0.5
    weights = np.exp(scores) * np.tri(tokens, used + tokens, used)
    return np.einsum("bhqk,bhkd->bqhd", weights / weights.sum(-1, keepdims=True), values).reshape(batch, tokens, -1)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(seed, every_width):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.integers(1, [3, 4, 7]).tolist()
    tokens, used, spare = (int(rng.choice(sizes)) for sizes in ([1, 2, 7, 33], [0, 1, 5, 130], [1, 9]))
    width, value_width = rng.choice([1, 6, 16, 20, 64, 83, 128], 2).tolist()
    shapes = [(batch, tokens, kv_heads * size) for size in (group * width, width, value_width)]
    shapes += [(batch, kv_heads, used + spare, size) for size in (width, value_width)]
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    arrays[3][:, :, used:] = arrays[4][:, :, used:] = np.nan
    inputs = [*arrays, np.array(used)]
    symbols = [Tracer().input("x", TensorType(x.shape, x.dtype)) for x in inputs]
    (actual,) = run(select_kernel(CachedAttention(kv_heads * group), symbols).make(), *inputs, threads=1 + seed % 3)
    np.testing.assert_allclose(actual, expected(*arrays, used, kv_heads * group), atol=1e-5)
