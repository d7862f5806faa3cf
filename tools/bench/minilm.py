"""Fine-tuning a real ONNX file, all-MiniLM-L6-v2, beside the same model in PyTorch. Every weight is trained."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from bench.contenders import CONTENDERS
from bench.measure import SETTLE_SECONDS, check_losses
from bench.worker import TOOLS, peak_memory
from bench.workloads import Array

ROWS, LENGTH, CLASSES, RATE = 16, 64, 4, 2e-5
HEAD = np.random.default_rng(0).standard_normal((CLASSES, 384), np.float32) / 20
Step = Callable[[Array, Array], float]


def with_fei() -> Callable[[], Step]:
    import fei

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    def load() -> Step:
        net, optimizer = fei.load_onnx(path), fei.optim.Adam(RATE)
        logits = fei.sym.fully_connected(net.outputs["last_hidden_state"].mean(1), CLASSES, bias=False, name="head")
        loss = fei.sym.softmax_cross_entropy(logits, fei.sym.variable("label"))
        module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params | {"head.weight": HEAD})

        def step(ids: Array, labels: Array) -> float:
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            return module.train_step(inputs | {"label": labels}, optimizer)["loss"]

        return step

    return load


def with_torch() -> Callable[[], Step]:
    import torch
    from transformers import BertModel, logging

    name = "sentence-transformers/all-MiniLM-L6-v2"
    hf_hub_download(name, "config.json")
    folder = Path(hf_hub_download(name, "model.safetensors")).parent
    torch.set_flush_denormal(True)
    logging.set_verbosity_error()  # it would report the pooler that is left out
    logging.disable_progress_bar()

    def load() -> Step:
        model = BertModel.from_pretrained(folder, add_pooling_layer=False).eval()  # the ONNX file has no dropout
        head = torch.tensor(HEAD, requires_grad=True)
        optimizer = torch.optim.Adam([*model.parameters(), head], RATE, fused=True)

        def step(ids: Array, labels: Array) -> float:
            optimizer.zero_grad()
            hidden = model(torch.from_numpy(ids), torch.ones(ids.shape, dtype=torch.int64)).last_hidden_state
            loss = torch.nn.functional.cross_entropy(hidden.mean(1) @ head.T, torch.from_numpy(labels))
            loss.backward()
            optimizer.step()
            return loss.item()

        return step

    return load


def serve(name: str) -> None:
    """Take one step for each line that arrives, and answer with its loss, its time and the peak memory."""
    load, rng, step = {"fei": with_fei, "torch": with_torch}[name](), np.random.default_rng(0), None
    for _ in sys.stdin:
        started = time.perf_counter()
        step = step or load()
        loss = step(rng.integers(1000, 30000, (ROWS, LENGTH)), rng.integers(CLASSES, size=ROWS))
        print(json.dumps([loss, time.perf_counter() - started, peak_memory()]), flush=True)


def report() -> None:
    """Print each contender's figures. PyTorch runs twice, because its faster setting takes more memory."""
    runs = {"fei": ("fei", False), "torch": ("torch", False), "torch, tuned malloc": ("torch", True)}
    answers: dict[str, list[list[float]]] = {title: [] for title in runs}
    with ExitStack() as stack:
        cache, workers = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
        for _ in range(8):
            for title, (name, tuned) in runs.items():
                if title not in workers:
                    command = [sys.executable, "-m", "bench.minilm", name]
                    environment = CONTENDERS[name].environment(cache, tuned)
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
                    workers[title] = stack.enter_context(subprocess.Popen(command, cwd=TOOLS, env=environment, **pipes))
                time.sleep(SETTLE_SECONDS)
                print(file=workers[title].stdin, flush=True)
                answers[title].append(json.loads(workers[title].stdout.readline()))
    check_losses("fei", *([loss for loss, *_ in answers[name]] for name in ("fei", "torch")))
    for title, rows in answers.items():
        step, peak = statistics.median(row[1] for row in rows[1:]), rows[-1][2] / 2**20
        print(f"{title}: loads and takes a step in {rows[0][1]:.1f} s, then {step * 1e3:.0f} ms a step, {peak:.0f} MiB")


if __name__ == "__main__":
    serve(sys.argv[1])
