"""resnet20 on one and two MPI ranks of one thread each, and an estimate for more."""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

from bench.with_fei import build, random_dataset
from bench.worker import TOOLS, seconds_of
from bench.workloads import WORKLOADS
from fei import launcher

WORKLOAD, BATCHES, ROUNDS = WORKLOADS["resnet20"], 12, 5
BYTES_A_SECOND, LATENCY = 1.25e9, 50e-6  # assumed: 10 Gbit Ethernet
SMALL_MESSAGES = 2  # in each step: the loss's counts, and whether to stop


def serve() -> None:
    """One rank's life. The batch is the same 64 rows however many ranks there are."""
    (module, optimizer), dataset = build(WORKLOAD, threads=1), random_dataset(WORKLOAD.name, BATCHES)
    times = [
        seconds_of(lambda: module.fit_dataset(dataset, optimizer=optimizer, epochs=1, progress=False)) for _ in range(4)
    ]
    if launcher.rank() == 0:
        print(statistics.median(times[1:]) / BATCHES)


def step_seconds(ranks: int) -> float:
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(ranks), sys.executable, "-m", "bench.ranks"]
    return float(json.loads(subprocess.check_output(command, cwd=TOOLS, stdin=subprocess.DEVNULL)))


def report() -> None:
    """Print the measured speed-up, and the estimates."""
    pairs = [(step_seconds(1), step_seconds(2)) for _ in range(ROUNDS)]
    one, two = (statistics.median(column) * 1e3 for column in zip(*pairs, strict=True))
    ratios = sorted(first / second for first, second in pairs)
    spread = f"{statistics.median(ratios):.2f}× (from {ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(f"a step takes {one:.0f} ms on one rank and {two:.0f} ms on two: {spread}")

    module, optimizer = build(WORKLOAD, threads=1)
    size, (data, labels) = sum(array.nbytes for array in module.get_params().values()), next(WORKLOAD.batches())

    def compute(rows: int) -> float:
        batch = (data[:rows], labels[:rows])
        return statistics.median(seconds_of(lambda: module.train_step(batch, optimizer)) for _ in range(7))

    whole = compute(64)
    print(f"estimates, for a message of {size / 1e6:.2f} MB:")
    for ranks in (4, 16, 64):
        # A reduce-scatter and an all-gather by recursive halving, with nothing overlapping the computation.
        send = 2 * size * (1 - 1 / ranks) / BYTES_A_SECOND + (2 + SMALL_MESSAGES) * math.log2(ranks) * LATENCY
        share = compute(64 // ranks)
        print(
            f"{ranks} ranks: {send * 1e3:.1f} ms of messages; 64 rows in all, {share * 1e3:.1f} ms of work and "
            f"{whole / (share + send):.1f}×; 64 rows each, {ranks * whole / (whole + send):.1f}×"
        )


if __name__ == "__main__":
    serve()
