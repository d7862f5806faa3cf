"""Compare `fei.lora` with peft, and check that both exports give fei's loss and greedy tokens there.

    python tools/compare_lora.py [--weights int4] [MODEL ...]

A MODEL is a Hugging Face name, a folder, or one of the tests' tiny families. Needs torch, transformers and peft.
Set FEI_KERNELS=0 for the plain path.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import fei
from fei import sym
from fei.cli.commands.export import Format, export

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests import tiny_models

TINY = ("llama", "qwen2", "qwen3", "gpt2", "bert", "roberta", "distilbert", "vit", "dinov2")
TOLERANCE = 1e-3


def error(mine, theirs):
    """The largest difference, relative to the largest value."""
    theirs = theirs.detach().numpy()
    return float(abs(mine - theirs).max() / abs(theirs).max())


def greedy(logits_of, ids, count=4):
    for _ in range(count):
        ids = np.append(ids, [[logits_of(ids)[0, -1].argmax()]], 1)
    return ids.tolist()


def compare(name, weights, folder):
    """The errors by name. With a quantized base, peft has other weights, so only the merged model is compared."""
    if name in TINY:
        tiny_models.write(name, name := folder / "base")
    net, rng = fei.lora(fei.load_pretrained(name, weights=weights)), np.random.default_rng(0)
    is_language = "logits" in net.outputs and "pooled" not in net.outputs
    if "input_ids" in net.inputs:
        batch = {key: np.ones((2, 12), "int64") for key in net.inputs}
        batch["input_ids"] = rng.integers(2, min(net.config["vocab_size"], 5000), (2, 12))
    else:
        batch = {"pixel_values": rng.normal(size=(2, *net.inputs["pixel_values"][1:])).astype("float32")}
    output = next(key for key in ("logits", "last_hidden_state", "pooled") if key in net.outputs)
    y, label = net.outputs[output], sym.variable("label")
    module = fei.Module(
        {"y": y}, sym.softmax_cross_entropy(y, label), data=net.inputs, labels=["label"], params=net.params
    )
    trained = module.binding.trained
    module.set_params({key: rng.normal(0, 0.02, x.buffer.type.shape) for key, x in trained.items() if "lora_B" in key})
    mine = module.predict(batch)
    labels = rng.integers(0, mine.shape[-1], mine.shape[:-1])
    loss = module.score(batch | {"label": labels})["loss"]
    module.save(folder / "m.fei")
    # Gradients are taken in inference mode, since the two draw different dropout masks.
    executor = fei.bind(
        module.loss, data=net.inputs, labels=["label"], params=net.params | {k: x.value for k, x in trained.items()}
    )
    executor.forward(batch | {"label": labels}, train=False)
    gradients = executor.backward()

    auto = transformers.AutoModel
    if output == "logits":
        task = (
            "CausalLM" if is_language else "SequenceClassification" if "input_ids" in batch else "ImageClassification"
        )
        auto = getattr(transformers, f"AutoModelFor{task}")
    errors = {}
    for format in [Format.safetensors, *[Format.adapter] * (weights == "float32")]:
        with contextlib.redirect_stdout(io.StringIO()):
            export(folder / "m.fei", folder / format, format=format)
        model = auto.from_pretrained(name if format is Format.adapter else folder / format, dtype=torch.float32)
        if format is Format.adapter:
            model = peft.PeftModel.from_pretrained(model, folder / format, is_trainable=True)
        result = model.eval()(**{key: torch.tensor(x) for key, x in batch.items()})
        theirs = result["pooler_output" if output == "pooled" else output]
        their_loss = torch.nn.functional.cross_entropy(theirs.flatten(0, -2), torch.tensor(labels).flatten())
        errors |= {f"{format} outputs": error(mine, theirs), f"{format} loss": error(loss, their_loss)}
        if format is Format.adapter:
            their_loss.backward()
            # transformers renames some layers, so an adapter is found by its values.
            found = {x.detach().numpy().tobytes(): x.grad for x in model.parameters() if x.requires_grad}
            errors["gradients"] = max(error(gradients[key], found[x.value.tobytes()]) for key, x in trained.items())
        if is_language:
            prompt = batch["input_ids"][:1]
            tokens = greedy(lambda ids: module.predict({"input_ids": ids, "attention_mask": np.ones_like(ids)}), prompt)
            is_same = tokens == greedy(lambda ids, model=model: model(input_ids=torch.tensor(ids)).logits, prompt)
            errors[f"{format} greedy"] = float(not is_same)
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=TINY)
    parser.add_argument("--weights", default="float32")
    arguments, worst = parser.parse_args(), 0.0
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            errors = compare(name, arguments.weights, Path(folder))
        print(f"{name}:", ", ".join(f"{key} {value:.1e}" for key, value in errors.items()), flush=True)
        worst = np.max([worst, *errors.values()])
    sys.exit(not worst <= TOLERANCE)


if __name__ == "__main__":
    main()
