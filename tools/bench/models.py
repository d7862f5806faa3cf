"""One training step of each published model on a batch with no padding, beside PyTorch and `torch.compile`."""

import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from bench.contenders import CONTENDERS
from bench.measure import SETTLE_SECONDS
from bench.pretrained import MODELS, Tuning
from bench.worker import TOOLS, peak_memory
from bench.workloads import Array

ROUNDS = 5


def make_batch(tuning: Tuning, rng: np.random.Generator) -> dict[str, Array]:
    shape = tuning.step_shape
    if tuning.kind == "image":
        return {"pixel_values": rng.standard_normal(shape, np.float32), "label": np.arange(shape[0]) % tuning.classes}
    ids, label = rng.integers(1000, 30000, (2, *shape))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return batch | {"label": label if tuning.kind == "language" else label[:, 0] % tuning.classes}


def serve(contender: str, model: str) -> None:
    """Take one step for each line that arrives, and answer with its loss, its time and the peak memory."""
    make_step = importlib.import_module(CONTENDERS[contender].module.replace("with_", "tune_with_")).make_step
    rng, step = np.random.default_rng(0), None
    for _ in sys.stdin:
        batch, started = make_batch(MODELS[model], rng), time.perf_counter()
        step = step or make_step(MODELS[model], **CONTENDERS[contender].options)
        print(json.dumps([step(batch), time.perf_counter() - started, peak_memory()]), flush=True)


def report(names: Sequence[str] = tuple(MODELS), contenders: Sequence[str] = ("fei", "torch", "torch.compile")) -> None:
    """Print each contender's figures. They take turns, and each starts with an empty cache of compiled code."""
    for model in names:
        answers: dict[str, list[list[float]]] = {name: [] for name in contenders}
        with ExitStack() as stack:
            cache, workers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
            for name in contenders * (2 + ROUNDS):
                if name not in workers:
                    command = [sys.executable, "-m", "bench.models", name, model]
                    environment = CONTENDERS[name].environment(cache, tune_malloc=name != "fei")
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    workers[name] = stack.enter_context(subprocess.Popen(command, cwd=TOOLS, env=environment, **pipes))
                time.sleep(SETTLE_SECONDS)
                print(file=workers[name].stdin, flush=True)
                answers[name].append(json.loads(workers[name].stdout.readline()))
        steps = {name: statistics.median(row[1] for row in rows[2:]) for name, rows in answers.items()}
        for name, rows in answers.items():
            print(
                f"{model}, {name}: {steps[name] * 1e3:.0f} ms a step ({steps[name] / steps[contenders[0]]:.2f}× "
                f"{contenders[0]}'s), first step {rows[0][1]:.1f} s, {rows[-1][2] / 2**20:.0f} MiB, "
                f"last loss {rows[-1][0]:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    serve(*sys.argv[1:])
