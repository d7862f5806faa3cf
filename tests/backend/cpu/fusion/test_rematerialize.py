"""Rematerialization lowers a step's memory, and changes none of its bits."""

from contextlib import nullcontext

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu import step
from fei.backend.cpu.fusion import rematerialize
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size


def residual_network():
    def layer(x, name):
        return sym.batch_norm(sym.convolution(x, 8, 3, pad=1, name=name), name=f"{name}_norm")

    x = sym.relu(layer(sym.variable("data", shape=(None, 3, 12, 12)), "stem"))
    for block in range(4):
        x = sym.relu(x + layer(sym.relu(layer(x, f"first{block}")), f"second{block}"))
    return sym.fully_connected(sym.max(x, (2, 3)), 3, name="head")


def gelu_network():
    x = sym.variable("data", shape=(None, 3, 12, 12))
    for layer in range(8):
        x = sym.convolution(x, 8, 1, name=f"layer{layer}")
        x = sym.gelu(x - sym.mean(x), "tanh" if layer % 2 else "none")  # the mean ends a batch-tiled group
    return sym.fully_connected(sym.max(x, (2, 3)), 3, name="head")


def train(monkeypatch, network, wait):
    """The parameters after batches of two sizes, and the peak memory of each step that was compiled."""
    steps, start = [], step.CpuStep.__init__
    rng, logits = np.random.default_rng(0), network()
    with monkeypatch.context() as patch:
        patch.setattr(rematerialize, "_MIN_WAIT", wait)
        patch.setattr(rematerialize, "_MIN_SIZE", 1000)
        patch.setattr(step.CpuStep, "__init__", lambda self, *args: start(self, *args) or steps.append(self))
        module = fei.Module(
            logits, sym.softmax_cross_entropy(logits, sym.variable("label")), data=["data"], labels=["label"], seed=0
        )
        optimizer = fei.optim.SGD(0.1)
        for rows in (9, 12):
            batch = {"data": rng.standard_normal((rows, 3, 12, 12), np.float32), "label": np.arange(rows) % 3}
            module.train_step(batch, optimizer)
    return module.get_params(), [compiled.peak_bytes() for compiled in steps]


@pytest.mark.parametrize("tiling", [nullcontext, batch_tiling_at_any_size])
@pytest.mark.parametrize(("network", "wait"), [(residual_network, 60_000), (gelu_network, 20_000)])
def test_less_memory_for_the_same_bits(monkeypatch, tiling, network, wait):
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    with tiling():
        (expected, (stored,)), (actual, (repeated,)) = (train(monkeypatch, network, n) for n in (1 << 40, wait))
    assert repeated < 0.95 * stored
    np.testing.assert_equal(actual, expected)
