"""Every family against its NumPy formula, the forms of a checkpoint, and what is refused."""

import json
from typing import Literal

import huggingface_hub.constants
import huggingface_hub.errors
import ml_dtypes
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy

import fei
from fei import sym
from fei.errors import ModelFileError
from fei.formats.from_pretrained.image_settings import ImageSettings, image_settings
from fei.formats.from_pretrained.load import origin_of
from tests import tiny_models
from tests.tiny_models import FORMULAS, Weights, batch_for


def predict(folder, batch):
    net = fei.load_pretrained(folder)
    return fei.Module(net.outputs, data=net.inputs, params=net.params).predict_batch(batch)


def assert_same(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(outputs[name], array, atol=1e-4 * abs(array).max())


@pytest.mark.parametrize("family", FORMULAS)
def test_outputs_and_gradients_match_the_formula(family, tmp_path, path):
    weights, batch = tiny_models.write(family, tmp_path), batch_for(family)
    net = fei.load_pretrained(tmp_path)
    assert (net.params.keys(), net.inputs.keys()) == (weights.keys(), batch.keys())
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    outputs = executor.forward(batch)
    assert_same(outputs, FORMULAS[family](weights, **batch))

    rng = np.random.default_rng(0)
    cotangent = rng.normal(size=outputs["pooled"].shape)
    gradients = executor.backward({"pooled": cotangent})
    direction = {name: rng.normal(size=array.shape) for name, array in gradients.items()}

    def moved(step):
        changed = Weights(weights | {name: weights[name] + step * array for name, array in direction.items()})
        return (FORMULAS[family](changed, **batch)["pooled"] * cotangent).sum()

    slope = sum((gradients[name] * array).sum() for name, array in direction.items())
    assert slope == pytest.approx((moved(1e-8) - moved(-1e-8)) / 2e-8, rel=1e-3)


@pytest.mark.parametrize("family", ["bert", "roberta", "dinov2"])
def test_a_checkpoint_and_an_export_keep_the_model(family, tmp_path):
    weights, batch = tiny_models.write(family, tmp_path / "base"), batch_for(family)
    net = fei.load_pretrained(tmp_path / "base")
    fei.Module(net.outputs, data=net.inputs, params=net.params).save(tmp_path / "m.fei")
    module = fei.Module.load(tmp_path / "m.fei")
    assert origin_of(module.outputs.values()) == (str(tmp_path / "base"), None)
    module.export_onnx(tmp_path / "m.onnx")
    feed = {name: array.astype("float32") if array.dtype == float else array for name, array in batch.items()}
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"]).run(None, feed)
    assert_same(dict(zip(module.outputs, results, strict=True)), FORMULAS[family](weights, **batch))


def test_the_embedding_of_padding_gets_no_gradient(tmp_path):
    tiny_models.write("bert", tmp_path)
    net = fei.load_pretrained(tmp_path)
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    hidden = executor.forward(batch := batch_for("bert"))["last_hidden_state"]
    gradient = executor.backward({"last_hidden_state": hidden})["embeddings.word_embeddings.weight"]
    assert set(np.flatnonzero(gradient.any(1))) == set(batch["input_ids"].flat) - {0}


@pytest.mark.parametrize(
    ("family", "settings", "is_random"),
    [
        ("bert", {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}, False),
        ("bert", {"hidden_dropout_prob": 0}, True),
        ("bert", {"attention_probs_dropout_prob": 0}, True),
        ("distilbert", {"dropout": 0}, True),
        ("dinov2", {}, False),
        ("dinov2", {"drop_path_rate": 0.5}, True),
    ],
)
def test_dropout_follows_the_config(family, settings, is_random, tmp_path):
    tiny_models.write(family, tmp_path, **settings)
    net, batch = fei.load_pretrained(tmp_path), batch_for(family)
    executor = fei.bind(net.outputs["pooled"], data=net.inputs, params=net.params)
    same = np.allclose(executor.forward(batch, train=True)["pooled"], executor.forward(batch)["pooled"], atol=1e-5)
    assert same != is_random


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_shards_in_each_dtype_and_old_names_of_norms(dtype, tmp_path):
    weights = tiny_models.write("bert", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    stored = {name.replace("Norm.weight", "Norm.gamma"): array.astype(dtype) for name, array in weights.items()}
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(stored)}
    for shard in set(shards.values()):
        safetensors.numpy.save_file({k: x for k, x in stored.items() if shards[k] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    rounded = Weights({name: array.astype(dtype) for name, array in weights.items()})
    assert_same(predict(tmp_path, batch_for("bert")), tiny_models.bert(rounded, **batch_for("bert")))
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(ModelFileError, match=r"part-1\.safetensors' is missing"):
        fei.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"model_type": "mpnet"}, "does not know its model_type 'mpnet'.*register_family"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"hidden_act": "mish"}, "hidden_act"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"pruned_heads": {"0": [1]}}, "pruned heads"),
        ("bert", {"auto_map": {"AutoModel": "mine.Model"}}, "never runs"),
        ("bert", {"quantization_config": {"bits": 4}}, "quantized"),
        ("bert", {"num_hidden_layers": 3}, r"calls for the tensor 'encoder\.layer\.2"),
        ("bert", {"num_hidden_layers": 10**9}, "only 37 tensors"),
        ("bert", {"intermediate_size": 13}, r"intermediate\.dense\.weight' has the shape \(12, 8\).*\(13, 8\)"),
        ("bert", {"num_attention_heads": 3}, "3 heads must divide"),
        ("vit", {"patch_size": 0}, "do not fit together"),
        ("resnet", {"depths": [2]}, "do not fit together"),
        ("timm", {"architecture": "resnet18d"}, "resnet18d.*resnet34"),
        ("timm", {"global_pool": "max"}, "global_pool"),
        ("timm", {"model_args": {"act_layer": "silu"}}, "model_args"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused(family, settings, message, tmp_path):
    tiny_models.write("resnet" if family == "timm" else family, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(tiny_models.CONFIGS[family] | settings))
    with pytest.raises(ModelFileError, match=message):
        fei.load_pretrained(tmp_path)


def test_tensors_that_the_config_leaves_out_are_a_warning(tmp_path):
    tiny_models.write("bert", tmp_path, num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"16 tensors .* 'encoder\.layer\.1"):
        fei.load_pretrained(tmp_path)


def test_damaged_and_pickled_weights(tmp_path):
    tiny_models.write("bert", tmp_path)
    file = tmp_path / "model.safetensors"
    for content, message in [(file.read_bytes()[:-4], "cut short"), (b"version https://git-lfs.github.com/", "LFS")]:
        file.write_bytes(content)
        with pytest.raises(ModelFileError, match=message):
            fei.load_pretrained(tmp_path)
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelFileError, match="a pickle"):
        fei.load_pretrained(tmp_path)
    with pytest.raises(ModelFileError, match="not a folder"):
        fei.load_pretrained(tmp_path / "typo")


def hub_error(kind, status):
    error = kind.__new__(kind)
    error.response = type("Response", (), {"status_code": status})
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_error(huggingface_hub.errors.GatedRepoError, 403), "Accept its terms"),
        (hub_error(huggingface_hub.errors.RepositoryNotFoundError, 401), "Check the spelling"),
        (hub_error(huggingface_hub.errors.RevisionNotFoundError, 404), "no revision 'v9'"),
        (huggingface_hub.errors.LocalEntryNotFoundError("offline"), "cannot be reached"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
    ids=["gated", "misspelt", "revision", "offline", "disk"],
)
def test_the_hubs_errors_say_what_to_do(error, message, monkeypatch):
    def download(*args, **options):
        raise error

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ModelFileError, match=message):
        fei.load_pretrained("owner/model", revision="v9")


def test_a_name_loads_from_the_cache_offline(tmp_path, monkeypatch):
    commit, cached = "a" * 40, tmp_path / "models--owner--model"
    weights = tiny_models.write("bert", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert_same(predict("owner/model", batch_for("bert")), tiny_models.bert(weights, **batch_for("bert")))
    assert origin_of(fei.load_pretrained("owner/model").outputs.values()) == ("owner/model", commit)


def test_a_users_family(tmp_path):
    @fei.register_family("test_norm")
    def norm_only(keys, *, width: int, kind: Literal["layer"] = "layer"):
        return {"pooled": sym.layer_norm(sym.variable("x", shape=(None, width)), eps=0, name="norm")}

    (tmp_path / "config.json").write_text('{"model_type": "test_norm", "width": 2, "comment": "ignored"}')
    tensors = {"norm.weight": np.float32([2, 3]), "norm.bias": np.float32([0, 1])}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    assert predict(tmp_path, [[5, 7]])["pooled"].tolist() == [[-2, 4]]


HALVES = (0.5,), (0.5,)


@pytest.mark.parametrize(
    ("model_type", "written", "expected"),
    [
        ("vit", {"size": 224}, ((224, 224), (224, 224), "bilinear", *HALVES)),
        ("vit", {"size": {"height": 8, "width": 6}, "do_normalize": False}, ((8, 6), (8, 6), "bilinear", (0,), (1,))),
        (
            "vit",
            {"size": 8, "do_rescale": False, "image_mean": 51, "image_std": 255},
            ((8, 8), (8, 8), "bilinear", (0.2,), (1,)),
        ),
        ("resnet", {"size": 224, "crop_pct": 0.875}, (256, (224, 224), "bicubic", *HALVES)),
        ("resnet", {"size": {"shortest_edge": 384}}, ((384, 384), (384, 384), "bicubic", *HALVES)),
        ("dinov2", {"size": {"shortest_edge": 256}, "crop_size": 224}, (256, (224, 224), "bicubic", *HALVES)),
    ],
)
def test_image_settings(model_type, written, expected):
    assert image_settings({"model_type": model_type}, written) == ImageSettings(*expected)


def test_timms_image_settings_and_an_unknown_processor():
    expected = ImageSettings(10, (8, 8), "bicubic", (0.4, 0.5, 0.6), (0.2, 0.3, 0.4), "even")
    assert image_settings(tiny_models.CONFIGS["timm"], None) == expected
    with pytest.raises(ModelFileError, match="Donut"):
        image_settings({"model_type": "vit"}, {"image_processor_type": "DonutImageProcessor"})
