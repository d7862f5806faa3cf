"""Compare `fei.load_pretrained` with transformers: outputs, and the gradient of every parameter, on a padded batch.

With no arguments it checks tiny random checkpoints of every family and variant. Give names to check published models.
Needs `pip install -e '.[bench]'`.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import transformers

import fei

Arrays = dict[str, np.ndarray]

TOLERANCE = 1e-3  # of the largest value of an output, or of a gradient
_TEXT = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
_DISTIL = {"vocab_size": 50, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24}
_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]}
_LLAMA = _TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GPT2 = {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}
TINY: list[tuple[str, dict[str, Any]]] = [
    ("BertModel", _TEXT),
    ("BertForSequenceClassification", _TEXT | {"num_labels": 3, "hidden_act": "gelu_new"}),
    ("BertForTokenClassification", _TEXT | {"num_labels": 5, "hidden_act": "relu"}),
    ("RobertaForSequenceClassification", _TEXT | {"type_vocab_size": 1}),
    ("XLMRobertaModel", _TEXT | {"hidden_act": "silu"}),
    ("DistilBertForSequenceClassification", _DISTIL),
    ("DistilBertForTokenClassification", _DISTIL | {"activation": "relu"}),
    ("ViTForImageClassification", _VIT | {"intermediate_size": 24, "qkv_bias": False}),
    ("Dinov2Model", _VIT | {"use_swiglu_ffn": True, "image_size": 24}),
    ("Dinov2ForImageClassification", _VIT | {"mlp_ratio": 2}),
    ("ResNetModel", _RESNET | {"layer_type": "basic", "hidden_act": "silu", "downsample_in_first_stage": True}),
    ("ResNetForImageClassification", _RESNET | {"downsample_in_bottleneck": True}),
    ("GPT2LMHeadModel", _GPT2),
    ("GPT2LMHeadModel", _GPT2 | {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu"}),
    ("GPT2Model", _GPT2 | {"tie_word_embeddings": False}),
    ("LlamaForCausalLM", _LLAMA | {"tie_word_embeddings": True, "pad_token_id": 7}),
    ("LlamaForCausalLM", _LLAMA | {"head_dim": 16, "rope_parameters": _LLAMA3}),
    ("LlamaForCausalLM", _LLAMA | {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}}),
    ("LlamaModel", _LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    ("Qwen2ForCausalLM", _LLAMA | {"tie_word_embeddings": True}),
    ("Qwen3ForCausalLM", _LLAMA | {"head_dim": 8, "attention_bias": True}),
]


def write_tiny(architecture: str, settings: dict[str, Any], folder: Path) -> None:
    """Every tensor is random, so that no bias or norm can be left out unnoticed."""
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if name.endswith("running_var") else tensor.normal_(0, 0.3)
    model.save_pretrained(folder)


def make_batch(net: Any) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    if shape := net.inputs.get("pixel_values"):
        return {"pixel_values": rng.normal(size=(2, *(size or 32 for size in shape[1:]))).astype("float32")}
    mask = np.arange(9) < np.array([[9], [4], [6]])
    if "pooled" not in net.outputs:  # a language model's rows may also be padded on the left
        mask[2] = mask[2, ::-1]
    ids = np.where(mask, rng.integers(5, net.config["vocab_size"], mask.shape), net.config.get("pad_token_id") or 0)
    batch = {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": mask * (np.arange(9) > 2) * 1}
    return {name: batch[name] for name in net.inputs}


def reference_outputs(model: Any, batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    feed = {name: torch.from_numpy(array) for name, array in batch.items()}
    feed = {name: x.to(model.dtype) if x.is_floating_point() else x for name, x in feed.items()}
    base, outputs = model.base_model(**feed), {}
    hidden = base.last_hidden_state
    if "input_ids" in feed:
        mask = feed["attention_mask"][..., None]
        outputs = {"last_hidden_state": hidden, "pooled": (hidden * mask).sum(1) / mask.sum(1)}
    elif type(model).__name__ == "Dinov2ForImageClassification":
        outputs["pooled"] = torch.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1)
    else:
        outputs["pooled"] = base.pooler_output.flatten(1) if hidden.ndim == 4 else hidden[:, 0]
    return outputs | ({"logits": model(**feed).logits} if model.base_model is not model else {})


def reference_gradients(model: Any) -> dict[str, np.ndarray]:
    """By the checkpoint's names, which transformers restores when it saves."""
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    with tempfile.TemporaryDirectory() as folder:
        model.float().save_pretrained(folder)
        return safetensors.numpy.load_file(Path(folder, "model.safetensors"))


def worst_error(found: Arrays, expected: Arrays, floor: float = 0) -> float:
    """The largest difference in any array, as a share of that array's largest value."""
    return max(abs(found[key] - array).max() / max(abs(array).max(), floor) for key, array in expected.items())


def compare(name: str | Path) -> list[float]:
    """The errors in the outputs and in the gradients. If the latter is too large, also those from float64."""
    net = fei.load_pretrained(name)
    kind = getattr(transformers, net.config["architectures"][0]) if "logits" in net.outputs else transformers.AutoModel
    executor, batch = fei.bind(net.outputs, data=net.inputs, params=net.params), make_batch(net)
    outputs, rng = executor.forward(batch), np.random.default_rng(1)
    # A language model's padding may have no token to attend to, where transformers' result is arbitrary.
    counted = np.ones(1, "float32") if "pooled" in outputs else batch["attention_mask"][..., None].astype("float32")
    outputs = {key: array * counted for key, array in outputs.items()}
    cotangents = {key: rng.normal(size=array.shape).astype("float32") * counted for key, array in outputs.items()}
    gradients = executor.backward(cotangents)

    def reference(dtype: torch.dtype) -> tuple[Arrays, Arrays]:
        model = kind.from_pretrained(name, attn_implementation="eager", dtype=dtype).eval()
        results = reference_outputs(model, batch)
        assert results.keys() | {"pooled"} == outputs.keys() | {"pooled"}
        sum((results[key] * torch.from_numpy(array)).sum() for key, array in cotangents.items()).backward()
        saved = reference_gradients(model)
        by_our_names = {key: saved.get(key, saved.get(key.partition(".")[2])) for key in gradients}
        return {key: results[key].detach().numpy() * counted for key in outputs}, by_our_names

    expected, wanted = reference(torch.float32)
    # The keys' biases have no effect, so their gradients are only rounding.
    floor = 1e-3 * np.median([abs(array).max() for array in wanted.values()])
    errors = [worst_error(outputs, expected), worst_error(gradients, wanted, floor)]
    if errors[1] >= TOLERANCE:  # rounding can flip a ReLU, in either framework
        exact = reference(torch.float64)[1]
        errors += [worst_error(gradients, exact, floor), worst_error(wanted, exact, floor)]
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Hugging Face names or folders")
    names, worst = parser.parse_args().names, 0.0
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    for title, settings in [(name, None) for name in names] or TINY:
        with tempfile.TemporaryDirectory() as folder:
            if settings:
                write_tiny(title, settings, Path(folder))
            errors = compare(folder if settings else title)
        drift = "  (from float64: fei {:.1e}, transformers {:.1e})".format(*errors[2:]) if errors[2:] else ""
        print(f"{title:45} outputs {errors[0]:.1e}  gradients {errors[1]:.1e}{drift}", flush=True)
        worst = np.max([worst, *errors[:2]])
    sys.exit(0 if worst < TOLERANCE else 1)


if __name__ == "__main__":
    main()
