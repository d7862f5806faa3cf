"""Exported files in ONNX Runtime on one thread: what int8 saves, and what resizing inside a raw export costs."""

import statistics
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from bench.jobs import JOBS, run, write_data
from bench.models import make_batch
from bench.pretrained import MODELS
from bench.worker import seconds_of
from bench.workloads import Array


def export(folder: Path, *options: str) -> Path:
    path = Path(tempfile.mkdtemp(dir=folder), "model.onnx")
    run("-m", "fei", "export", "run", "-o", path, *options, cwd=folder)
    return path


def milliseconds(path: Path, batch: dict[str, Array]) -> float:
    """The median time of a run, on those arrays of the batch that the file takes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {x.name: batch[x.name] for x in session.get_inputs()}
    return 1e3 * statistics.median(seconds_of(lambda: session.run(None, inputs)) for _ in range(9))


def report() -> None:
    """Train a head on each model, as `fei init` proposes it, and print the figures of its exports."""
    rng = np.random.default_rng(0)
    for model, data in {"minilm": ("train.jsonl", "--label", "topic"), "resnet": ("train",)}.items():
        with tempfile.TemporaryDirectory() as scratch:
            write_data(JOBS[model], folder := Path(scratch))
            run("-m", "fei", "init", *data, "--from", MODELS[model].name, "--freeze", "-o", "job.yaml", cwd=folder)
            run("-m", "fei", "train", "job.yaml", "--out", "run", cwd=folder)
            batch = make_batch(MODELS[model], rng)
            for kind, path in {"float32": export(folder), "int8": export(folder, "--int8")}.items():
                print(f"{model}, {kind}: {path.stat().st_size / 1e6:.0f} MB, {milliseconds(path, batch):.0f} ms")
            if MODELS[model].kind == "image":
                raw = export(folder, "--raw")
                for height, width in [(224, 224), (375, 500), (3000, 4000)]:
                    photo = {"image": rng.integers(0, 256, (1, height, width, 3), np.uint8)}
                    print(f"{model}, raw, one photo of {width}×{height}: {milliseconds(raw, photo):.0f} ms", flush=True)
