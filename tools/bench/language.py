"""Language models: the memory of `fei train` with LoRA, the time to the first step, and generation."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from bench.jobs import run, write_data
from bench.pretrained import LORA, MODELS

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PROMPT, TOKENS = "Once upon a time, in a village by the sea,", 48


def train(folder: Path, name: str, weights: str, recompute: bool) -> str:
    """Run `fei train` for an epoch of 4 rows of up to 256 tokens. Describes its peak memory and validation loss."""
    data = {split: {"chats": {"path": f"{split}.jsonl", "max_length": 256}} for split in ("train", "val")}
    model = {
        "from": {"pretrained": name, "weights": weights, "recompute": recompute},
        "lora": LORA | {"targets": [f"*.{target}" for target in LORA["targets"]]},
        "loss": "softmax_cross_entropy",
    }
    config = {
        "data": data | {"batch_size": 4},
        "model": model,
        "train": {"optimizer": {"adamw": {"lr": 1e-3}}, "epochs": 1},
    }
    (folder / "config.json").write_text(json.dumps(config))
    out = Path(tempfile.mkdtemp(dir=folder))
    seconds, peak, _ = run("-m", "fei", "train", "config.json", "--out", out, cwd=folder)
    loss, size = json.loads((out / "metrics.jsonl").read_text())["val_loss"], (out / "last.fei").stat().st_size
    return f"{peak:.0f} MiB, validation loss {loss:.3f}, {seconds:.0f} s, a checkpoint of {size / 1e6:.1f} MB"


def first_step() -> float:
    """The seconds from loading to the end of the first step, less those of a later step."""
    import numpy as np

    from bench.models import make_batch
    from bench.tune_with_fei import make_step

    batch, started = make_batch(MODELS["smollm"], np.random.default_rng(0)), time.perf_counter()
    step = make_step(MODELS["smollm"])
    step(batch)
    middle = time.perf_counter()
    step(batch)
    return (middle - started) - (time.perf_counter() - middle)


def token_seconds(framework: str, weights: str) -> float:
    """The time for each token of a greedy answer, prompt included, after one answer to warm up."""
    if framework == "fei":
        import fei

        net = fei.load_pretrained(SMALL, weights=weights)
        module = fei.Module(net.outputs["logits"], data=net.inputs, params=net.params, fixed="*")
        generate = lambda: fei.generate(module, PROMPT, max_tokens=TOKENS)  # noqa: E731
    else:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
        model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=weights)
        inputs = tokenizer(PROMPT, return_tensors="pt")
        generate = lambda: tokenizer.decode(model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0])  # noqa: E731
    times = []
    for _ in range(4):
        started = time.perf_counter()
        if len(generate().split()) < TOKENS / 2:
            raise SystemExit("The answer ended early, so its time cannot be compared.")
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:]) / TOKENS


def report() -> None:
    """Print the figures. Each comes from a new process."""
    with tempfile.TemporaryDirectory() as scratch:
        write_data("write_chats", folder := Path(scratch), (60, 250))
        lines = (folder / "train.jsonl").read_text().splitlines(keepends=True)
        (folder / "train.jsonl").write_text("".join(lines[:24]))
        for name, weights, recompute in [(SMALL, "int4", True), (SMALL, "float32", False), (LARGE, "int4", True)]:
            print(
                f"{name}, {weights}{', recompute' * recompute}: {train(folder, name, weights, recompute)}", flush=True
            )
    extra = [float(run("-m", "bench.language", "first_step").output) for _ in range(2)][-1]
    print(f"loading and the first step take {extra:.1f} s more than a later step")
    for contender in [("transformers", "float32"), ("fei", "float32"), ("transformers", "bfloat16"), ("fei", "int4")]:
        seconds = float(run("-m", "bench.language", "token_seconds", *contender).output)
        print(f"{', '.join(contender)}: {seconds * 1e3:.1f} ms a token", flush=True)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]))
