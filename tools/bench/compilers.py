"""The workloads' steps with the kernels of Zig and Clang, beside GCC's. All three must be installed."""

import os
import statistics
import tempfile
import time
from unittest.mock import patch

from bench.with_fei import build
from bench.workloads import WORKLOADS, Workload

COMPILERS = {"GCC": {"CC": "gcc"}, "Zig": {"CC": "", "PATH": os.devnull}, "Clang": {"CC": "clang"}}
SECONDS = 2.0


def compare(workload: Workload) -> str:
    """CPU times on one thread, which other programs disturb least. The compilers take turns, step by step."""
    batch = dict(zip(("data", "label"), next(workload.batches()), strict=True))
    module, optimizer = build(workload, threads=1)
    module.train_step(batch, optimizer)  # so that the first compiler does not pay for Python's imports
    trainers, first = {}, {}
    for name, settings in COMPILERS.items():
        with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, settings, FEI_CACHE_DIR=cache):
            started = sum(os.times()[:4])
            module, optimizer = trainers[name] = build(workload, threads=1)
            module.train_step(batch, optimizer)
            first[name] = sum(os.times()[:4]) - started
    times: dict[str, list[float]] = {name: [] for name in COMPILERS}
    while sum(map(sum, times.values())) < SECONDS:
        for name, (module, optimizer) in trainers.items():
            started = time.thread_time()
            module.train_step(batch, optimizer)
            times[name].append(time.thread_time() - started)
    ratios = {name: statistics.median(a / b for a, b in zip(times[name], times["GCC"], strict=True)) for name in times}
    return "; ".join(f"{name} {ratios[name]:.2f}×, first step {first[name]:.1f} s" for name in COMPILERS)


def report() -> None:
    """Print a line for each workload."""
    os.environ["FEI_REQUIRE_KERNELS"] = "1"
    for name, workload in WORKLOADS.items():
        print(f"{name}: {compare(workload)}", flush=True)
