"""What other shapes cost: a new batch size, ten times the batch, and many sequence lengths."""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import fei
from bench.with_fei import build
from bench.worker import peak_memory, seconds_of
from bench.workloads import WORKLOADS, Array


def repeated(name: str, times: int) -> tuple[Array, ...]:
    """A multiple of a workload's batch."""
    return tuple(np.concatenate([array] * times) for array in next(WORKLOADS[name].batches()))


def time_growth(name: str) -> float:
    """How many times longer ten times the batch takes. The two take turns, since the machine's speed drifts."""
    (module, optimizer), batches = build(WORKLOADS[name]), [repeated(name, times) for times in (1, 10)]

    def step(batch: tuple[Array, ...]) -> float:
        return statistics.median(seconds_of(partial(module.train_step, batch, optimizer)) for _ in range(3))

    return statistics.median(step(batches[1]) / step(batches[0]) for _ in range(11))


def scaled(name: str, times: int) -> tuple[int, float]:
    """At a multiple of the batch: the memory that training adds, and the seconds that one row fewer costs."""
    (module, optimizer), before = build(WORKLOADS[name]), peak_memory()
    batch = repeated(name, times)
    step = statistics.median(seconds_of(lambda: module.train_step(batch, optimizer)) for _ in range(7))
    memory = peak_memory() - before
    return memory, seconds_of(lambda: module.train_step(tuple(x[1:] for x in batch), optimizer)) - step


def over_lengths(name: str, lengths: range) -> tuple[int, float]:
    """The peak memory after training on each length, and the slowest first step after the very first."""
    (module, optimizer), ids = build(WORKLOADS[name]), np.random.default_rng(0).integers(96, size=(32, 64))
    times = [seconds_of(partial(module.train_step, (ids[:, :n], ids[:, :n]), optimizer)) for n in lengths]
    return peak_memory(), max(times[1:], default=0)


def new_shapes() -> float:
    """How many times longer 30 new shapes take than the same steps repeated, on a 12-layer GPT of width 192."""
    logits = fei.zoo.gpt(fei.sym.variable("data"), 96, context=128, width=192, heads=6, layers=12)
    loss = fei.sym.softmax_cross_entropy(logits, fei.sym.variable("label"))
    module, optimizer = fei.Module(logits, loss, data={"data": (None, None)}, labels=["label"]), fei.optim.AdamW()
    ids = np.random.default_rng(0).integers(96, size=(8, 128))
    steps = [partial(module.train_step, (x, x), optimizer) for x in (ids[: 2 + n % 7, : 16 + 2 * n] for n in range(31))]
    steps.pop(0)()
    new, repeated = np.sum([(seconds_of(step), seconds_of(step)) for step in steps], axis=0)
    return float(new / repeated)


def report() -> None:
    """Print the figures. Each comes from a new process, since peak memory never falls."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print(f"30 new shapes take {pool.submit(new_shapes).result():.2f}× the time of the same steps repeated")
        for name in WORKLOADS:
            (memory, new), (large, _) = (pool.submit(scaled, name, times).result() for times in (1, 10))
            growth = f"{pool.submit(time_growth, name).result():.1f}× the time and {large / memory:.1f}× the memory"
            print(f"{name}: a new batch size costs {new:.2f} s; ten times the batch takes {growth}")
        for name in ("lstm", "transformer"):
            (one, _), (fifty, new) = (pool.submit(over_lengths, name, range(64, n, -1)).result() for n in (63, 14))
            print(f"{name}: a new length costs up to {new:.2f} s; 50 take {fifty / one:.2f}× the longest's memory")
