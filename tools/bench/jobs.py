"""Whole jobs, from the command to the validation loss, with loading, tracing and saving. Each is its own process."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bench.pretrained import MODELS
from bench.worker import TOOLS

JOBS = {"minilm": "write_texts", "resnet": "write_photos", "smollm": "write_chats"}
RUNNERS = {"fei": ("fei", {}), "torch": ("torch", {}), "torch by length": ("torch", {"by_length": True})}
IMPORTS = {"fei": "import fei.train.module, onnxruntime", "torch": "import torch, transformers.modeling_utils"}


class Process(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


def run(*arguments: str | Path, cwd: Path = TOOLS) -> Process:
    """Run Python with these arguments. Its peak memory starts from this process's, so this one must stay small."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        output, (_, status, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return Process(
        time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), output
    )


def call(module: str, function: str, folder: Path, *more: object) -> str:
    """Call a function of this package in a new process, and return its result as text."""
    expression = f"bench.{module}.{function}(pathlib.Path({str(folder)!r}), *{more!r})"
    return run("-c", f"import pathlib, bench.{module}; print({expression})").output.strip()


def write_data(function: str, folder: Path, *more: object) -> None:
    call("job_data", function, folder, *more)


def report(names: Sequence[str] = tuple(JOBS)) -> None:
    """Print each job's figures. fei's first run only downloads the model and fills the kernel cache."""
    base, speed_ups = {name: run("-c", code).peak_mib for name, code in IMPORTS.items()}, []
    for job in names:
        with tempfile.TemporaryDirectory() as scratch:
            write_data(JOBS[job], Path(scratch))
            order = ["fei", "torch", "fei", "torch by length"][: 3 if MODELS[job].kind == "image" else 4]
            results = {name: run("-m", "bench.jobs", name, job, scratch) for name in order}
        for name, (seconds, peak, loss) in results.items():
            print(
                f"{job}, {name}: {seconds:.1f} s ({seconds / results['fei'].seconds:.2f}× fei's), {peak:.0f} MiB "
                f"({peak - base[RUNNERS[name][0]]:.0f} above the import), validation loss {float(loss):.3f}",
                flush=True,
            )
        speed_ups.append(results["torch"].seconds / results["fei"].seconds)
    print(f"speed-up over PyTorch: {statistics.geometric_mean(speed_ups):.2f}× (geometric mean)")


if __name__ == "__main__":
    framework, options = RUNNERS[sys.argv[1]]
    run_job = importlib.import_module(f"bench.tune_with_{framework}").run_job
    with tempfile.TemporaryDirectory() as out:
        print(run_job(MODELS[sys.argv[2]], Path(sys.argv[3]), Path(out), **options))
