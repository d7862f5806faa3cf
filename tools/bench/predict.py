"""`predict` beside plain ONNX Runtime, with all its optimizations, on the exported model."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from bench.measure import SETTLE_SECONDS
from bench.with_fei import build
from bench.worker import median_step_seconds
from bench.workloads import WORKLOADS, Workload
from fei.backend.ort import runtime


def compare(workload: Workload, path: Path, repeat: bool) -> str:
    """Both times for one batch, and the median ratio of many short turns, since the machine's speed drifts."""
    (module, _), batches = build(workload), workload.batches()
    module.export_onnx(path)
    options = runtime().SessionOptions()
    options.intra_op_num_threads = module.binding.device.threads
    session = runtime().InferenceSession(path, options, providers=["CPUExecutionProvider"])
    steps = [lambda data, _: module.predict(data), lambda data, _: session.run(None, {"data": data})[0]]
    batch = next(batches)
    np.testing.assert_allclose(*(step(*batch) for step in steps), rtol=1e-3, atol=1e-4)
    if repeat:  # the batch then stays in the cache, and the fixed cost of a call weighs more
        batches = itertools.repeat(batch)
    times: list[list[float]] = [[], []]
    for _ in range(31):
        for step, found in zip(steps, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            found.append(median_step_seconds(step, batches, 0.1))
    ours, theirs = map(statistics.median, times)
    ratio = statistics.median(np.divide(*times))
    return f"predict takes {ours * 1e3:.3g} ms and ONNX Runtime {theirs * 1e3:.3g} ms: {ratio:.2f}×"


def report() -> None:
    """Print two lines for each workload."""
    with tempfile.TemporaryDirectory() as folder:
        for (name, workload), repeat in itertools.product(WORKLOADS.items(), (False, True)):
            title = f"{name}, {'one batch repeated' if repeat else 'changing batches'}"
            print(f"{title}: {compare(workload, Path(folder, 'model.onnx'), repeat)}")
