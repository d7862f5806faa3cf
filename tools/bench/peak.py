"""The most that this machine can compute, and how much each workload asks of it."""

import ctypes
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fei
from bench.with_fei import build
from bench.workloads import WORKLOADS
from fei.backend.cpu import jit
from fei.backend.device import usable_cores


def peak_flops() -> float:
    """Operations a second in float32 on all cores: the best of some tries."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.c")
        jit.toolchain().compile(source.read_text("utf-8"), library)
        function = ctypes.CDLL(str(library)).multiply_add
    function.restype, cores = ctypes.c_double, usable_cores()

    def work(_: int) -> float:
        return function(ctypes.c_long(50_000_000), ctypes.c_float(0.5), ctypes.byref(ctypes.c_float()))

    with ThreadPoolExecutor(cores) as pool:
        rates = []
        for _ in range(10):
            started = time.perf_counter()
            rates.append(sum(pool.map(work, range(cores))) / (time.perf_counter() - started))
    return max(rates)


def step_flops(workload: str) -> int:
    """The operations of a step's products and convolutions, counted as the direct method does them."""
    module, optimizer = build(WORKLOADS[workload])
    return fei.profile(module, next(WORKLOADS[workload].batches()), optimizer, steps=1).flops
