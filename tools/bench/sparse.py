"""A step on a sparse embedding beside PyTorch's, with a small table and a large one."""

import itertools
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import fei
from bench.contenders import MALLOC_SETTINGS
from bench.measure import SETTLE_SECONDS, check_losses
from bench.worker import median_step_seconds
from bench.workloads import Array
from fei import sym

BATCH, FIELDS, WIDTH, CLASSES, LR = 256, 16, 64, 10, 0.01
OPTIMIZERS = {"SGD": "SGD", "Adagrad": "Adagrad", "Adam": "SparseAdam"}  # with PyTorch's for the table


def compare(name: str, rows: int) -> str:
    """Both times for a classifier on the mean of some rows. They take turns, since the machine's speed drifts."""
    import torch  # in the child, after its allocator is set

    vectors = sym.embedding(sym.variable("ids"), rows, WIDTH, sparse=True, name="table")
    logits = sym.fully_connected(vectors.mean(1), CLASSES, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data={"ids": (None, FIELDS)}, labels=["label"])
    optimizer = getattr(fei.optim, name)(LR)

    start = {key: torch.from_numpy(x).requires_grad_() for key, x in module.get_params().items()}
    table, head = start["table.weight"], [start["head.weight"], start["head.bias"]]
    theirs = getattr(torch.optim, OPTIMIZERS[name])([table], lr=LR), getattr(torch.optim, name)(head, lr=LR)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def torch_step(ids: Array, labels: Array) -> float:
        for part in theirs:
            part.zero_grad()
        mean = torch.nn.functional.embedding(torch.from_numpy(ids), table, sparse=True).mean(1)
        value = torch.nn.functional.cross_entropy(torch.nn.functional.linear(mean, *head), torch.from_numpy(labels))
        value.backward()
        for part in theirs:
            part.step()
        return value.item()

    steps = [lambda ids, labels: module.train_step((ids, labels), optimizer)["loss"], torch_step]
    rng = np.random.default_rng(0)
    batches = [(rng.integers(rows, size=(BATCH, FIELDS)), rng.integers(CLASSES, size=BATCH)) for _ in range(1000)]
    check_losses("fei", *([step(*batch) for batch in batches[:3] * 3] for step in steps))
    stream, times = itertools.cycle(batches), ([], [])
    for _ in range(7):
        for step, found in zip(steps, times, strict=True):
            time.sleep(SETTLE_SECONDS)
            found.append(median_step_seconds(step, stream, 0.15))
    ours, peer = map(statistics.median, times)
    return f"fei takes {ours * 1e3:.2f} ms and PyTorch {peer * 1e3:.2f} ms: {peer / ours:.1f}× as fast"


def report() -> None:
    """Print a line for each optimizer and size, each from a new process with the allocator that suits PyTorch."""
    os.environ.update(MALLOC_SETTINGS)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, rows in itertools.product(OPTIMIZERS, (10_000, 1_000_000)):
            print(f"{name}, {rows:,} rows: {pool.submit(compare, name, rows).result()}", flush=True)
