"""`model.from: {pretrained: ...}`, and runs that outlive their base model."""

import shutil

import numpy as np
import pytest
from PIL import Image

import fei
from fei import hub
from fei.config import load_data
from fei.errors import ConfigError
from tests import tiny_models

ROWS = ["great,5", "the plot was very dull,1", "a good film,5", "bad,1", "not a fun film,1", "very very fun,5"] * 2
TEXTS = """\
data:
  train: {texts: {path: reviews.csv, text: review, label: stars, max_length: 12}}
  val: {texts: {path: reviews.csv}}
  batch_size: 4
model:
  from: {pretrained: base, cut: pooled}
  layers: [{fully_connected: {units: $classes, name: head}}]
  loss: softmax_cross_entropy
train: {optimizer: {sgd: {lr: 0.1}}, epochs: 2}
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    monkeypatch.chdir(tmp_path)
    tiny_models.write("bert", (folder := tmp_path / "project") / "base")
    (folder / "reviews.csv").write_text("\n".join(["review,stars", *ROWS]))
    (folder / "c.yaml").write_text(TEXTS)
    return folder / "c.yaml"


def test_the_tokenizer_is_the_models_and_the_length_stays_dynamic(config):
    experiment = fei.load_config(config)
    assert experiment.module.binding.inputs.shapes["input_ids"] == (None, None)
    assert next(experiment.val.batches())["input_ids"][0, :3].tolist() == [2, tiny_models.WORDS.index("great"), 3]
    assert experiment.module.get_params()["head.weight"].shape == (2, 8)


def test_lr_mult_scales_the_step_of_the_chosen_parameters(config):
    def step(*overrides):
        experiment = fei.load_config(config, overrides)
        before = experiment.module.get_params()
        experiment.module.train_step(next(experiment.val.batches()), experiment.optimizer)
        return {name: value - before[name] for name, value in experiment.module.get_params().items()}

    plain, scaled = step(), step('model.lr_mult={"head.*": 3, "*": 0.5}', "model.lr_mult.head.bias=0")
    assert list(plain) == list(scaled) and plain["head.bias"].any()
    for name, change in plain.items():
        factor = {"head.weight": 3, "head.bias": 0}.get(name, 0.5)
        np.testing.assert_allclose(scaled[name], factor * change, atol=1e-6)


@pytest.mark.parametrize("override", ['model.lr_mult={"head.*": 3}', "model.fixed=[{up_to: pooled}]"])
def test_a_run_resumes_exactly_and_is_evaluated_without_its_base(config, override):
    whole = fei.load_config(config, [override])
    whole.run("whole", progress=False)
    fei.load_config(config, [override, "train.epochs=1"]).run("run", progress=False)
    shutil.rmtree(config.parent / "base")
    resumed = fei.load_config(config, [override], resume_from="run")
    resumed.run("run", resume=True, progress=False)
    for name, value in whole.module.get_params().items():
        np.testing.assert_array_equal(resumed.module.get_params()[name], value)
    val = load_data("run/config.yaml", like=resumed.module.preprocessing).val
    assert resumed.module.score(val) == whole.module.score(whole.val)


def test_a_changed_model_section_is_not_taken_from_the_run(config):
    fei.load_config(config, ["train.epochs=1"]).run("run", progress=False)
    changed = fei.load_config(config, ["model.fixed=[{up_to: pooled}]"], resume_from="run")
    assert set(changed.module.binding.trained) == {"head.weight", "head.bias"}


def test_a_name_is_pinned_to_its_revision_and_loaded_once(config, monkeypatch, tmp_path):
    snapshot, asked = (config.parent / "base").rename(tmp_path / ("1" * 40)), []

    def download(self, name):
        asked.append(name)
        if not (snapshot / name).exists():
            raise hub._MissingFile(name)
        return snapshot / name

    monkeypatch.setattr(hub.Repository, "_download", download)
    overrides = ["model.from.pretrained=owner/tiny"]
    fei.load_config(config, [*overrides, "train.epochs=1"]).run("run", progress=False)
    assert asked.count("model.safetensors") == 1
    asked.clear()
    fei.load_config(config, overrides, resume_from="run").run("run", resume=True, progress=False)
    assert not asked
    assert f"revision: '{snapshot.name}'" in (tmp_path / "run/config.yaml").read_text()


def test_images_are_prepared_as_the_model_says(config):
    tiny_models.write("vit", config.parent / "vit")
    for name in "ab":
        (config.parent / "photos" / name).mkdir(parents=True)
        Image.new("RGB", (30, 20), (255, 0, 255)).save(config.parent / "photos" / name / "1.png")
    overrides = [f"data.{key}={{image_folder: {{path: photos}}}}" for key in ("train", "val")]
    experiment = fei.load_config(config, [*overrides, "model.from.pretrained=vit"])
    for dataset in (experiment.train, experiment.val):
        pixels = next(dataset.batches())["pixel_values"]
        assert pixels.shape == (2, 3, 8, 8)
        np.testing.assert_allclose(pixels[0, :, 0, 0], [0.6 / 0.2, -0.5 / 0.3, 0.4 / 0.4], rtol=1e-5)
    with pytest.raises(ConfigError, match="is a model of text"):
        fei.load_config(config, overrides)
    with pytest.raises(ConfigError, match="is a model of images"):
        fei.load_config(config, ["model.from.pretrained=vit"])


def test_the_loss_leaves_out_the_label_that_the_source_marks(config, monkeypatch):
    def marked(path, *, tokenizer=None, like=None):
        ids = np.array([[2, 5, 3]])
        arrays = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        dataset = fei.data.ArrayDataset(arrays | {"label": np.array([[1, -1, -1]])})
        dataset.preprocessing = {"ignore_label": -1, "classes": ["a", "b"]}
        return dataset

    monkeypatch.setitem(fei.data.SOURCES._constructors, "marked", marked)
    overrides = ["data.train={marked: {path: x}}", "data.val=null", "model.from.cut=last_hidden_state"]
    experiment = fei.load_config(config, overrides)
    first = experiment.module.predict(experiment.train)[0, 0]
    expected = np.log(np.exp(first).sum()) - first[1]
    assert experiment.module.score(experiment.train)["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.from={cut: pooled}", "'path' for a file, or 'pretrained'"),
        ("model.from.path=a.onnx", "has no key 'path'"),
        ("model.from.cut=poled", "pooled"),
        ("model.from.pretrained=./nowhere", "not a folder"),
        ("model.lr_mult={hed: 2}", "model.lr_mult"),
        ("model.lr_mult={head.bias: -1}", "lr_mult of head.bias"),
    ],
)
def test_mistakes_are_named(config, override, message):
    with pytest.raises(fei.errors.FeiError, match=message):
        fei.load_config(config, [override])
