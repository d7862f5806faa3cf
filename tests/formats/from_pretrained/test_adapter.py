"""`fei export --format adapter` and `--format safetensors` of a model tuned with LoRA."""

import json

import numpy as np
import pytest
import safetensors.numpy

import fei
from fei import sym
from fei.cli.commands.export import Format, export
from fei.errors import BadArgument
from tests import tiny_models


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.chdir(tmp_path)


def tuned(family, folder, targets=None, weights="float32", head=False):
    original = tiny_models.write(family, folder / "base")
    net = fei.lora(fei.load_pretrained(folder / "base", weights=weights), rank=2, alpha=3, targets=targets)
    y = sym.fully_connected(net.outputs["pooled"], 2, name="head") if head else net.outputs["logits"]
    module, rng = fei.Module(y, data=net.inputs, params=net.params), np.random.default_rng(0)
    module.set_params({name: rng.normal(0, 0.2, x.shape) for name, x in module.get_params().items() if "lora" in name})
    module.save(folder / "m.fei")
    return module, original


@pytest.mark.parametrize(
    ("family", "targets", "weights"),
    [("llama", None, "float32"), ("gpt2", None, "float32"), ("llama", "*", "float32"), ("gpt2", "*", "int4")],
)
def test_the_merged_model_gives_the_tuned_logits(family, targets, weights, tmp_path, capsys):
    module, _ = tuned(family, tmp_path, targets, weights)
    (tmp_path / "base/generation_config.json").write_text("{}")
    (tmp_path / "base/chat_template.jinja").write_text(tiny_models.CHAT_TEMPLATE)
    export(tmp_path / "m.fei", format=Format.safetensors)
    assert ("dequantized" in capsys.readouterr().out) == (weights != "float32")
    assert {x.name for x in (tmp_path / "model").iterdir()} == {x.name for x in (tmp_path / "base").iterdir()}
    net, batch = fei.load_pretrained(tmp_path / "model"), tiny_models.batch_for(family)
    merged = fei.Module(net.outputs["logits"], data=net.inputs, params=net.params)
    np.testing.assert_allclose(merged.predict(batch), module.predict(batch), atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_adapter_merged_by_pefts_formula_gives_the_tuned_logits(family, tmp_path):
    module, weights = tuned(family, tmp_path)
    export(tmp_path / "m.fei", format=Format.adapter)
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    tensors = safetensors.numpy.load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert config["task_type"] == "CAUSAL_LM" and config["base_model_name_or_path"] == str(tmp_path / "base")
    for layer in config["target_modules"]:
        a, b = (tensors.pop(f"base_model.model.{layer}.lora_{factor}.weight") for factor in "AB")
        delta = config["lora_alpha"] / config["r"] * b @ a
        weights[f"{layer}.weight"] += delta.T if config["fan_in_fan_out"] else delta
    assert not tensors
    expected = tiny_models.LANGUAGE_MODELS[family](weights, **(batch := tiny_models.batch_for(family)))["logits"]
    np.testing.assert_allclose(module.predict(batch)[0], expected[0], atol=1e-4)


def test_a_new_head_is_saved_beside_an_adapter_for_the_bare_model(tmp_path, capsys):
    tuned("distilbert", tmp_path, head=True)
    export(tmp_path / "m.fei", format=Format.adapter)
    assert "head.weight" in capsys.readouterr().out
    assert safetensors.numpy.load_file(tmp_path / "adapter/head.safetensors").keys() == {"head.weight", "head.bias"}
    config = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert config["target_modules"][0] == "transformer.layer.0.attention.q_lin"


def test_an_adapter_that_would_not_give_the_model_is_refused(tmp_path):
    module, _ = tuned("llama", tmp_path)
    module.set_params({"model.norm.weight": np.ones(32)})
    module.save("m.fei")
    with pytest.raises(BadArgument, match=r"model\.norm\.weight is no longer the base model's"):
        export(tmp_path / "m.fei", format=Format.adapter)
    net = fei.load_pretrained(tmp_path / "base")
    fei.Module(net.outputs, data=net.inputs, params=net.params).save("m.fei")
    with pytest.raises(BadArgument, match="trained without LoRA"):
        export(tmp_path / "m.fei", format=Format.adapter)


def test_export_follows_a_base_that_moved(tmp_path, monkeypatch):
    tuned("llama", tmp_path)
    monkeypatch.setenv("FEI_BASE_MODEL", str((tmp_path / "base").rename(tmp_path / "moved")))
    export(tmp_path / "m.fei", format=Format.adapter)
    assert str(tmp_path / "moved") in (tmp_path / "adapter/adapter_config.json").read_text()


def test_a_vit_adapter_has_the_names_of_transformers_4_and_5(tmp_path):
    tuned("vit", tmp_path, ["*.0.*.key", "*.1.output.dense"])
    export(tmp_path / "m.fei", format=Format.adapter)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"] == [
        *("vit.encoder.layer.0.attention.attention.key", "vit.layers.0.attention.k_proj"),
        *("vit.encoder.layer.1.output.dense", "vit.layers.1.mlp.fc2"),
    ]
