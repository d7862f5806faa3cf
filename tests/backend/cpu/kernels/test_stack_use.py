"""Kernels keep nothing on the stack that grows with their inputs. If one did, the process would crash here."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fei
from fei import sym


def test_large_images_and_long_sequences_train_on_a_small_stack(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "1")
    image = sym.convolution(sym.variable("image"), 2, 3, pad=1)
    image = sym.convolution(sym.max_pool(sym.convolution(image, 2, 3, pad=1, groups=2), 2), 3, 1)
    sequence = sym.lstm(sym.variable("sequence"), 2)
    loss = sym.mean(image * image) + sym.mean(sequence * sequence)
    batch = {"image": np.ones((1, 1, 6, 100_000), "float32"), "sequence": np.ones((1, 40_000, 1), "float32")}
    module = fei.Module(loss, loss, data={name: x.shape for name, x in batch.items()}, threads=1)
    expected = module.fit(batch)["loss"]

    usual = threading.stack_size(256 << 10)
    try:
        with ThreadPoolExecutor(1) as pool:
            actual = pool.submit(module.fit, batch).result()["loss"]
    finally:
        threading.stack_size(usual)
    assert actual == expected > 0
