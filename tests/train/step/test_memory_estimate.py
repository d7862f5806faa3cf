"""The memory of a compiled step, and the refusal of training that cannot fit."""

import sys

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.memory import available_bytes
from fei.errors import BackendError
from fei.train.step import memory_estimate

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is available")
WIDTH, ROWS = 64, 512
ACTIVATION = 4 * WIDTH * ROWS


def deep(wrap, depth):
    def block(x):
        for _ in range(4):
            x = sym.dropout(sym.tanh(sym.fully_connected(x, WIDTH)), 0.1)
        return x

    x = sym.variable("x")
    for _ in range(depth):
        x = wrap(block)(x)
    return fei.Module(x, sym.mean(x * x), data={"x": (None, WIDTH)})


def peak(module):
    module.train_step({"x": np.ones((ROWS, WIDTH), "float32")}, fei.optim.SGD(0.1))
    return module.binding.latest_step.step.peak_bytes()


def test_a_recomputed_block_keeps_only_its_input(path):
    def per_block(wrap):
        return (peak(deep(wrap, 4)) - peak(deep(wrap, 2))) / 2 / ACTIVATION

    gradients = 4 * (WIDTH + 1) / ROWS
    assert per_block(sym.recompute) <= 1.05 + gradients
    assert per_block(lambda block: block) >= 4


@linux
def test_training_that_cannot_fit_its_longest_batch_is_refused_before_any_step(monkeypatch):
    y = sym.tanh(sym.embedding(sym.variable("data"), 2, 256))
    module = fei.Module(y, sym.mean(sym.fully_connected(y, 1)), data={"data": (None, None)})
    rows = [[1] * 4] * 2 + [[1] * 4096] * 2
    monkeypatch.setattr(memory_estimate, "available_bytes", lambda: 2**20)
    with pytest.raises(BackendError, match=r"training needs about .*batch_size.*max_length.*recompute.*lora.*int4"):
        module.fit_dataset(
            fei.data.buckets({"data": rows}, [4, 4096], batch_size=2), optimizer=fei.optim.Adam(), epochs=1
        )
    assert module.steps.updater.num_updates == 0
    module.fit_dataset(fei.data.buckets({"data": rows[:2]}, [4], batch_size=2), optimizer=fei.optim.Adam(), epochs=1)
    assert module.steps.updater.num_updates == 1


@linux
def test_check_prints_an_estimate_that_grows_with_the_batch(tmp_path):
    (config := tmp_path / "net.yaml").write_text("""
data: {train: digits, batch_size: 2}
model: {layers: [flatten, {fully_connected: {units: 2048}}, tanh, {fully_connected: {units: 10}}],
  loss: softmax_cross_entropy}
train: {optimizer: adam, epochs: 1}
""")

    def step_size(*overrides):
        (note,) = fei.config.check_config(config, overrides, memory=True)[1]
        return int(note.split(" MiB for a step")[0].split()[-1])

    assert step_size() <= 2
    assert 16 <= step_size("data.batch_size=1024") <= 40  # two to four tensors of 8 MiB


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/job", {"job/memory.max": "9000", "job/memory.current": "5000", "memory.max": "max"}),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "9000", "memory/job/memory.usage_in_bytes": "5000"}),
    ],
)
def test_a_cgroup_limits_the_available_memory_but_its_file_cache_does_not(tmp_path, cgroup, files):
    stat = "active_file 100\ninactive_file 200\ntotal_active_file 100\ntotal_inactive_file 200"
    files = files | {f"{next(iter(files)).rpartition('/')[0]}/memory.stat": stat}
    texts = {"proc/self/cgroup": cgroup, "proc/meminfo": "MemAvailable: 50 kB\nSwapFree: 1 kB"}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 4300
    (tmp_path / "proc/self/cgroup").write_text("0::/")
    assert available_bytes(tmp_path) == 51 * 1024
