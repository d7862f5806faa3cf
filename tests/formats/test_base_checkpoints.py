"""Checkpoints that name their base model in place of its frozen weights."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fei
from fei import sym
from fei.backend import packed_array
from fei.errors import CheckpointError
from fei.formats import checkpoint
from tests import tiny_models

DATA = Path(__file__).parent / "data"
BATCH = tiny_models.batch_for("llama")
BATCH["label"] = np.roll(BATCH["input_ids"], -1, 1)
NORM = "model.norm.weight"


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    tiny_models.write("llama", tmp_path / "base", attention_dropout=0.1)
    return tmp_path / "base"


def module_of(net, **params):
    loss = sym.softmax_cross_entropy(net.outputs["logits"], sym.variable("label"))
    return fei.Module(net.outputs["logits"], loss, data=net.inputs, labels=["label"], params=net.params | params)


def tuned(base, weights="float32", **params):
    return module_of(fei.lora(fei.load_pretrained(base, weights=weights), rank=2), **params)


def stored(file):
    with safetensors.safe_open(file, "numpy") as opened:
        return opened.metadata()["version"], {x for x in checkpoint.read(file).group("param") if ".lora_" not in x}


def assert_same(a, b):
    np.testing.assert_equal(a.get_params(), b.get_params())


@pytest.mark.parametrize("weights", ["float32", "int4"])
def test_only_the_adapter_is_stored_and_training_resumes_exactly(base, weights, tmp_path):
    def fit(folder, epochs):
        module, options = tuned(base, weights), {"run_dir": tmp_path / folder, "resume": True, "progress": False}
        module.fit_dataset([BATCH], optimizer=fei.optim.Adam(0.01), epochs=epochs, metrics=["accuracy"], **options)
        return module

    whole, _ = fit("whole", 3), fit("parts", 2)
    assert stored(tmp_path / "parts/last.fei") == ("2", set())
    loaded = fei.Module.load(tmp_path / "parts")
    loaded.train_step(BATCH, loaded.optimizer)
    assert_same(loaded, whole)
    assert_same(fit("parts", 3), whole)
    loaded.save(tmp_path / "again.fei")
    assert stored(tmp_path / "again.fei") == ("2", set())


def test_a_model_without_lora_stays_whole_in_version_1(base, tmp_path):
    net = fei.load_pretrained(base)
    fei.Module(net.outputs, data=net.inputs, params=net.params, fixed="*").save(tmp_path / "m.fei")
    assert stored(tmp_path / "m.fei") == ("1", set(net.params))


@pytest.mark.parametrize("way", ["set_params", "params", "before lora"])
def test_a_frozen_parameter_that_was_changed_is_stored(base, way, tmp_path):
    file, net, ones = tmp_path / "m.fei", fei.load_pretrained(base), {NORM: np.ones(32, "float32")}
    if way == "before lora":
        net.params.update(ones)
    module = module_of(fei.lora(net), **(ones if way == "params" else {}))
    if way == "set_params":
        module.save(file)
        module.set_params(ones)
    module.save(file)
    assert stored(file) == ("2", {NORM})
    assert_same(fei.Module.load(file), module)


def test_load_params_brings_back_the_bases_weights(base, tmp_path):
    (module := tuned(base)).save(tmp_path / "m.fei")
    other = tuned(base, **{NORM: np.ones(32)})
    other.load_params(tmp_path / "m.fei", ignore=NORM)
    assert (other.get_params()[NORM] == 1).all()
    other.load_params(tmp_path / "m.fei")
    assert_same(other, module)
    with pytest.raises(CheckpointError, match=r"extra in the checkpoint.*model\.norm\.weight"):
        fei.Module(sym.variable("w", shape=(1,)), data={}).load_params(tmp_path / "m.fei", ignore="model.layers")


def test_a_base_that_moved_or_changed(base, tmp_path, monkeypatch):
    file, moved = tmp_path / "m.fei", tmp_path / "moved"
    (module := tuned(base)).save(file)
    base.rename(moved)
    with pytest.raises(CheckpointError, match=r"(?s)needs its base model.*not a folder.*FEI_BASE_MODEL"):
        fei.Module.load(file)
    module.restore(file)  # which has the weights already
    assert fei.profile(module, BATCH, steps=1).layers
    fei.Module.load(file, base=moved).save(tmp_path / "again.fei")
    assert_same(fei.Module.load(tmp_path / "again.fei"), module)

    shutil.copytree(moved, base)
    tensors = safetensors.numpy.load_file(base / "model.safetensors")
    tensors[NORM][3] += 1e-3
    safetensors.numpy.save_file(tensors, base / "model.safetensors")
    with pytest.raises(CheckpointError, match=rf"has changed.*1 of the 20 weights differ, such as '{NORM}'"):
        fei.Module.load(file)
    monkeypatch.setenv("FEI_BASE_MODEL", str(moved))
    assert_same(fei.Module.load(file), module)


def test_quantized_weights_are_named_without_lora_too(base, tmp_path):
    (module := module_of(fei.load_pretrained(base, weights="int8"))).save(tmp_path / "m.fei")
    version, names = stored(tmp_path / "m.fei")
    assert version == "2" and NORM in names and "model.embed_tokens.weight" not in names
    assert_same(fei.Module.load(tmp_path / "m.fei"), module)


def test_a_base_that_is_quantized_differently_opens_with_a_warning(base, tmp_path, monkeypatch):
    tuned(base, "int8").save(tmp_path / "m.fei")
    monkeypatch.setitem(packed_array._BLOCKS, 8, 16)
    with pytest.warns(UserWarning, match="quantizes it differently"):
        fei.Module.load(tmp_path / "m.fei").save(tmp_path / "again.fei")
    assert stored(tmp_path / "again.fei") == ("2", set())


def test_quantized_weights_are_never_widened(base, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_array.PackedArray, "__array__", None)
    module = tuned(base, "int4")
    module.train_step(BATCH, fei.optim.Adam(), metrics=["accuracy"])
    module.save(tmp_path / "m.fei")
    module.restore(tmp_path / "m.fei")
    assert fei.profile(fei.Module.load(tmp_path / "m.fei"), BATCH, steps=1).layers


def test_a_session(base, tmp_path):
    first, second = tuned(base), tuned(base)
    with fei.Session(tmp_path / "run", {"model": first}) as session:
        first.train_step(BATCH, fei.optim.Adam(0.01))
        session.save()
    assert stored(tmp_path / "run/session.fei")[0] == "2"
    with fei.Session(tmp_path / "run", {"model": second}, resume=True):
        assert_same(first, second)


def test_format_2_still_opens_and_trains_on():
    """The base is y = x @ [[1, 2], [3, 4], [5, 6]], and the adapter's A and B are [[1, 0, -1]] and [[1], [2]]."""
    module = fei.Module.load(DATA / "format2.fei", base=DATA / "format2_base.onnx")
    assert module.predict(np.array([[2.0, 1, 1]])).tolist() == [[10 + 2, 14 + 4]]
    assert module.train_step({"x": [[2.0, 1, 1]]}, module.optimizer) == {"loss": 30}
    assert module.num_updates == 2


def test_an_onnx_array_that_was_changed_in_place_is_stored(tmp_path):
    net = fei.load_onnx(DATA / "format2_base.onnx")
    net.params["fc.weight"][0] = 7
    net = fei.lora(net, targets="fc")
    fei.Module(net.outputs, data=net.inputs, params=net.params).save(tmp_path / "m.fei")
    assert stored(tmp_path / "m.fei") == ("1", {"fc.weight"})
