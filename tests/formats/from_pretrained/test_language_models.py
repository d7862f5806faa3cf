"""The language model families against their NumPy formulas, and the settings that are refused."""

import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import fei
from fei import sym
from fei.errors import ModelFileError
from tests import tiny_models
from tests.formats.from_pretrained.test_load import assert_same, predict
from tests.runtime.test_step_cache import compiled  # noqa: F401
from tests.tiny_models import LANGUAGE_MODELS, Weights, batch_for


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_outputs_and_gradients_match_the_formula(family, tmp_path, path):
    weights, batch, formula = tiny_models.write(family, tmp_path), batch_for(family), LANGUAGE_MODELS[family]
    net = fei.load_pretrained(tmp_path)
    assert (net.params.keys(), net.inputs.keys()) == (weights.keys(), batch.keys())
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    outputs = executor.forward(batch)
    assert_same(outputs, formula(weights, **batch))

    rng = np.random.default_rng(0)
    cotangent = rng.normal(size=outputs["logits"].shape)
    gradients = executor.backward({"logits": cotangent})
    direction = {name: rng.normal(size=array.shape) for name, array in gradients.items()}

    def moved(step):
        changed = Weights(weights | {name: weights[name] + step * array for name, array in direction.items()})
        return (formula(changed, **batch)["logits"] * cotangent).sum()

    slope = sum((gradients[name] * array).sum() for name, array in direction.items())
    assert slope == pytest.approx((moved(1e-8) - moved(-1e-8)) / 2e-8, rel=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_checkpoint_and_an_export_keep_the_model(family, tmp_path):
    weights, batch = tiny_models.write(family, tmp_path / "base"), batch_for(family)
    net = fei.load_pretrained(tmp_path / "base")
    fei.Module(net.outputs, data=net.inputs, params=net.params).save(tmp_path / "m.fei")
    module = fei.Module.load(tmp_path / "m.fei")
    module.export_onnx(tmp_path / "m.onnx")
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"]).run(None, batch)
    assert_same(dict(zip(module.outputs, results, strict=True)), LANGUAGE_MODELS[family](weights, **batch))


SPEEDS = 100 ** -(np.arange(4) / 4)
LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
# In 32 positions the first pair turns 5.1 times, the second 1.6 times, and the others less than once.
BLEND = (32 * SPEEDS[1] / (2 * np.pi) - 1) / 3
LLAMA3_SPEEDS = SPEEDS * [1, BLEND + (1 - BLEND) / 8, 1 / 8, 1 / 8]


@pytest.mark.parametrize(
    ("settings", "frequencies"),
    [
        ({"rope_scaling": None}, SPEEDS),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, SPEEDS / 4),
        ({"rope_scaling": LLAMA3 | {"rope_type": "llama3"}}, LLAMA3_SPEEDS),
        ({"rope_theta": 7, "rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 100}}, LLAMA3_SPEEDS),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 10000}}, SPEEDS**2),
        ({"sliding_window": 2, "use_sliding_window": True, "max_window_layers": 2}, SPEEDS),  # which no layer uses
    ],
)
def test_rotary_settings(settings, frequencies, tmp_path):
    weights, batch = tiny_models.write("llama", tmp_path, **settings), batch_for("llama")
    assert_same(predict(tmp_path, batch), tiny_models.llama(weights, **batch, frequencies=frequencies))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 4}}, "low_freq_factor"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 3}, "kv_heads must divide"),
        ("llama", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"scale_attn_weights": False}, "scale_attn_weights"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(family, settings, reason, tmp_path):
    tiny_models.write(family, tmp_path, **settings)
    with pytest.raises(ModelFileError, match=reason):
        fei.load_pretrained(tmp_path)


def test_gpt2_without_its_prefix_and_with_its_mask_buffers(tmp_path):
    weights, batch = tiny_models.write("gpt2", tmp_path), batch_for("gpt2")
    tensors = {name.removeprefix("transformer."): array for name, array in weights.items()}
    buffers = {"h.0.attn.bias": np.tri(256, dtype="f"), "h.0.attn.masked_bias": np.array(-1e4, "f")}
    safetensors.numpy.save_file(tensors | buffers, tmp_path / "model.safetensors")
    assert_same(predict(tmp_path, batch), tiny_models.gpt2(weights, **batch))
    assert fei.load_pretrained(tmp_path).max_length == 256


def test_a_stored_output_layer_is_tied_only_if_it_equals_the_embedding(tmp_path):
    weights, batch = tiny_models.write("llama", tmp_path), batch_for("llama")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    assert "lm_head.weight" not in fei.load_pretrained(tmp_path).params
    weights["lm_head.weight"][-1] += 1
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match="both are kept"):
        assert_same(predict(tmp_path, batch), tiny_models.llama(weights, **batch, tied=False))


@pytest.mark.parametrize(
    ("family", "settings", "is_random"),
    [
        ("llama", {}, False),
        ("llama", {"attention_dropout": 0.5}, True),
        ("gpt2", {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}, False),
        ("gpt2", {"embd_pdrop": 0, "resid_pdrop": 0}, True),
        ("gpt2", {"embd_pdrop": 0, "attn_pdrop": 0}, True),
    ],
)
def test_dropout_follows_the_config(family, settings, is_random, tmp_path):
    tiny_models.write(family, tmp_path, **settings)
    net, batch = fei.load_pretrained(tmp_path), batch_for(family)
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    same = np.allclose(executor.forward(batch, train=True)["logits"], executor.forward(batch)["logits"], atol=1e-4)
    assert same != is_random


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_one_step_serves_every_shape(family, tmp_path, compiled):  # noqa: F811
    tiny_models.write(family, tmp_path, attention_dropout=0.1)
    net = fei.load_pretrained(tmp_path)
    loss = sym.softmax_cross_entropy(net.outputs["logits"], sym.variable("label"))
    module = fei.Module(net.outputs["logits"], loss, data=net.inputs, labels=["label"], params=net.params)
    for shape in [(3, 7), (2, 11), (5, 9)]:
        module.forward_backward(dict.fromkeys(("input_ids", "attention_mask", "label"), np.ones(shape, int)))
    assert len(compiled) == 1
