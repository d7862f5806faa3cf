"""What `fit_dataset` adds to bare steps, in time and in memory."""

import statistics

from bench.with_fei import build, random_dataset
from bench.worker import peak_memory, seconds_of
from bench.workloads import WORKLOADS


def report() -> None:
    """Print both figures."""
    (module, optimizer), dataset = build(WORKLOADS["mlp"]), random_dataset("mlp", 100)
    peaks = []
    for epochs in (10, 1000):
        module.fit_dataset(dataset, optimizer=optimizer, epochs=epochs, metrics=["accuracy"], progress=False)
        peaks.append(peak_memory() / 2**20)
    print(f"mlp: the peak memory is {peaks[0]:.1f} MiB after 1,000 steps, and {peaks[1]:.1f} after 100,000 more")

    (module, optimizer), dataset = build(WORKLOADS["lenet"]), random_dataset("lenet", 30)
    batches = list(dataset)
    ratios = [
        seconds_of(
            lambda: module.fit_dataset(dataset, optimizer=optimizer, epochs=1, metrics=["accuracy"], progress=False)
        )
        / seconds_of(lambda: [module.train_step(batch, optimizer) for batch in batches])
        for _ in range(21)
    ]
    print(f"lenet: fit_dataset, with shuffling and accuracy, takes {statistics.median(ratios):.3f}× the bare steps")
