"""Random graphs of per-token layers, attention and selections give the plain path's results when rows are skipped."""

import numpy as np
import pytest

import fei
from fei import sym
from tests.passes.test_unpadding import steps  # noqa: F401

WIDTH = 8


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def attend(rng, x, source, mask, name):
    """Attention from x to a source whose keys have this mask, as a layer or as exporters write it."""
    q, k, v = (
        sym.fully_connected(z, WIDTH, name=name + part) for z, part in zip((x, source, source), "qkv", strict=True)
    )
    earlier = sym.arange(sym.size(source, 1)) <= sym.arange(sym.size(x, 1))[:, None]
    allowed = pick(rng, mask[:, None] > 0, earlier[None], earlier & (mask[:, None] > 0), mask[:1, None] > 0)
    if rng.random() < 0.4:
        options = {"causal": pick(rng, False, True), "mask": pick(rng, None, allowed), "dropout": pick(rng, 0, 0.3)}
        return sym.attention(q, k, v, 2, name=name, **options)
    scores, hidden = q @ k.transpose(0, 2, 1) / 3, pick(rng, -1e30, -3.0)
    scores = pick(rng, sym.where(allowed, scores, hidden), scores + sym.where(allowed, 0.0, hidden), scores)
    return sym.softmax(scores) @ v


def random_layer(rng, x, inputs, name):
    mask = inputs["mask"]
    return pick(
        rng,
        lambda: x + attend(rng, x, x, mask, name),
        lambda: x + attend(rng, x, x, mask, name),
        lambda: (
            x + attend(rng, x, sym.fully_connected(inputs["memory"], WIDTH, name=name), inputs["known"], name + "m")
        ),
        lambda: sym.layer_norm(x + sym.sin(sym.arange(sym.size(x, 1)) * 1.0)[:, None] * x, name=name),
        lambda: sym.dropout(sym.tanh(sym.fully_connected(x, WIDTH, name=name)), 0.3, name=name + "drop"),
        lambda: sym.log(sym.exp(sym.tanh(x)) * mask[..., None] + 1),
        lambda: x - x.mean(pick(rng, 0, 1, 2), keepdims=True) / 2,
        lambda: sym.concatenate([x[..., 3:], sym.softmax(x[..., :3])], 2) + x[:, :1],
        lambda: sym.where(mask[..., None] > 0, x, sym.fully_connected(x, WIDTH, name=name)),
    )()


def random_loss(rng, x, inputs):
    mask, tags = inputs["mask"][..., None], inputs["tags"]
    last = sym.cast(mask.sum(1, keepdims=True), "int64") - 1
    if rng.random() < 0.25:
        ids = sym.cast(sym.maximum(tags, 0), "int64").reshape(-1, 1)
        picked = sym.take_along_axis(sym.log_softmax(x.reshape(-1, WIDTH)), ids, 1)
        return sym.where(tags.reshape(-1, 1) < 0, 0, -picked).mean()
    pooled = pick(
        rng,
        (x * mask).sum(1),
        sym.where(mask == 0, -2, x).max(1),
        x[:, pick(rng, 0, 1, -1)],
        sym.take(x, np.array([1, 0, 1]), 1).sum(1),
        sym.take_along_axis(x, last, 1)[:, 0],
    )
    return sym.softmax_cross_entropy(pooled, inputs["label"], ignore_label=pick(rng, None, 1))


def random_batch(rng, samples, length, keys):
    def mask(size):
        prefix = np.arange(size) < rng.integers(size + 1, size=(samples, 1))
        return pick(rng, prefix, prefix, prefix[:, ::-1], rng.random(prefix.shape) < 0.5) * 1

    batch = {"x": rng.normal(size=(samples, length, 3)), "memory": rng.normal(size=(samples, keys, 3))}
    tags = np.where(mask(length), rng.integers(WIDTH, size=(samples, length)), -1)
    return batch | {"mask": mask(length), "known": mask(keys), "tags": tags, "label": rng.integers(3, size=samples)}


@pytest.mark.parametrize("seed", range(6))
def test_random_graphs(seed, steps, monkeypatch):  # noqa: F811
    rng = np.random.default_rng(seed)
    batches = [random_batch(rng, *sizes) for sizes in [(4, 37, 21), (3, 5, 110), (2, 101, 3)]]
    inputs = {name: sym.variable(name) for name in batches[0]}
    x = sym.fully_connected(inputs["x"], WIDTH, name="first")
    for i in range(3):
        x = random_layer(rng, x, inputs, f"layer{i}")
    loss, threads = random_loss(rng, sym.fully_connected(x, WIDTH, name="last"), inputs), pick(rng, 1, 2, 7)
    shapes = {name: (None, None, 3)[: array.ndim] for name, array in batches[0].items()}
    shapes = {name: shape for name, shape in shapes.items() if name in loss.list_arguments()}

    def results():
        module = fei.Module({"loss": loss}, loss, data=shapes, threads=threads)
        feeds = [{name: batch[name] for name in shapes} for batch in batches]
        return [module.forward_backward(feed) | module.get_gradients() for feed in feeds]

    found = results()
    assert len(steps) == 1
    monkeypatch.setenv("FEI_KERNELS", "0")
    for tuned, plain in zip(found, results(), strict=True):
        for key, expected in plain.items():
            np.testing.assert_allclose(tuned[key], expected, atol=2e-4 * max(np.abs(expected).max(), 0.1), err_msg=key)
