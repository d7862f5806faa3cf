import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym, zoo
from fei.backend.cpu import jit

TASKS = Path("/proc/self/task")
counts_threads = pytest.mark.skipif(not TASKS.exists(), reason="this system does not list a process's threads")


@pytest.fixture(autouse=True)
def _kernels(monkeypatch):
    monkeypatch.delenv("FEI_KERNELS", raising=False)


def test_every_task_runs_once_with_several_callers_sleeping_workers_and_a_fork(tmp_path):
    source, program = Path(__file__).with_name("thread_pool_driver.c"), tmp_path / "driver"
    compiler, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "FEI_CFLAGS"))
    subprocess.run(
        [*(compiler or ["cc"]), "-O2", *flags, "-pthread", f"-I{jit.SOURCES}", source, "-o", program], check=True
    )
    assert subprocess.run([program], env={}).returncode == 0


def convolutions(x):
    """It has no ReLU, whose gradient would jump where rounding changes a sign."""
    for filters, size, options in ((16, 3, {}), (16, 3, {}), (16, 3, {"groups": 16, "stride": 2}), (32, 1, {})):
        x = sym.tanh(sym.batch_norm(sym.convolution(x, filters, size, pad=size // 2, bias=False, **options)))
    return sym.fully_connected(sym.global_avg_pool(x), 10)


NETWORKS = {
    "mlp": (lambda x: zoo.mlp(x, hidden=[300, 200]), (61, 500), ()),
    "convolutions": (convolutions, (61, 3, 12, 12), ()),
    "lstm": (lambda x: zoo.lstm_language_model(x, 1000, width=32, hidden=64), (13, 8), (8,)),
    "gpt": (lambda x: zoo.gpt(x, 1000, context=32, width=64, heads=4, layers=1), (13, 32), (32,)),
}


def make(name, threads):
    network, shape, label_shape = NETWORKS[name]
    rng = np.random.default_rng(0)
    data = rng.integers(0, 900, shape) if label_shape else rng.normal(size=shape).astype("f")
    logits = network(sym.variable("data"))
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"data": (None, *shape[1:])}, labels=["label"], threads=threads, seed=0)
    return module, {"data": data, "label": rng.integers(0, 10, (shape[0], *label_shape))}


def trained(name, threads, steps=1):
    module, batch = make(name, threads)
    optimizer = fei.optim.SGD(0.1, momentum=0.9)
    for _ in range(steps):
        module.train_step(batch, optimizer)
    return module.get_params()


@pytest.mark.parametrize("name", NETWORKS)
def test_many_threads_give_the_results_of_one(name):
    expected = trained(name, 1)
    for threads in (8, 16, 64):
        for key, value in trained(name, threads).items():
            np.testing.assert_allclose(value, expected[key], rtol=1e-5, atol=1e-6, err_msg=f"{key}, {threads} threads")


def test_steps_that_run_at_once_give_their_own_results_bit_for_bit():
    counts = [2, 3, 8, 2]
    alone = [trained("mlp", threads, steps=5) for threads in counts]
    with ThreadPoolExecutor(len(counts)) as pool:
        together = list(pool.map(lambda threads: trained("mlp", threads, steps=5), counts))
    np.testing.assert_equal(together, alone)


@counts_threads
def test_further_steps_and_modules_add_no_threads():
    trained("gpt", 4)
    before = set(TASKS.iterdir())
    module, batch = make("gpt", 4)
    module.train_step(batch, fei.optim.Adam())
    module.predict(batch["data"])
    assert set(TASKS.iterdir()) <= before


@counts_threads
def test_heavy_standard_nodes_get_threads():
    x = sym.variable("data", dtype="float64")
    module = fei.Module(x @ x, data={"data": (256, 256)}, threads=3)
    before = set(TASKS.iterdir())
    module.predict(np.eye(256))
    assert len(set(TASKS.iterdir()) - before) == 2
