import struct
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym
from fei.config import check_config, load_config, load_data, read_model
from fei.errors import ConfigError

CONFIGS = Path(__file__).parents[2] / "configs"


def write_mnist(folder, rows=20):
    folder.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (rows, 28, 28), np.uint8)
    labels = np.arange(rows, dtype=np.uint8) % 10
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, rows, 28, 28) + pixels.tobytes())
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, rows) + labels.tobytes())


def test_a_config_and_its_python_twin_train_to_the_same_weights(write_config):
    experiment = load_config(write_config("- relu", "- relu\n    - dropout: {rate: 0.1}"))
    history = experiment.run(progress=False)

    hidden = sym.relu(sym.fully_connected(sym.flatten(sym.variable("data")), 16, name="hidden"))
    logits = sym.fully_connected(sym.dropout(hidden, 0.1), 10)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    twin = fei.Module(logits, loss, data={"data": (None, 1, 8, 8)}, labels=["label"], seed=3)
    train, val = fei.data.digits(batch_size=64, shuffle=True, seed=3).split(0.2, seed=3)
    optimizer = fei.optim.SGD(0.1, momentum=0.9)
    assert twin.fit_dataset(train, val, optimizer=optimizer, epochs=2, metrics=["accuracy"], progress=False) == history
    np.testing.assert_equal(experiment.module.get_params(), twin.get_params())


def test_the_digits_config_reaches_97_percent():
    assert load_config(CONFIGS / "digits.yaml").run(progress=False)[-1]["val_accuracy"] >= 0.97


def test_the_lenet_config_fits_images_of_its_size(tmp_path):
    write_mnist(tmp_path / "idx")
    paths = [f"data.{part}.fashion_mnist.path={tmp_path / 'idx'}" for part in ("train", "val")]
    assert load_config(CONFIGS / "lenet.yaml", paths).module.predict(np.zeros((2, 1, 28, 28))).shape == (2, 10)


@pytest.mark.parametrize("source", ["mnist", "fashion_mnist"])
def test_a_path_starts_from_the_config(write_config, tmp_path, source):
    write_mnist(tmp_path / "idx")
    experiment = load_config(write_config("digits: {split: train}", source + ": {path: idx}"))
    assert (experiment.train.rows, experiment.val.rows) == (16, 4)


def test_val_may_be_a_source_or_left_out(write_config):
    experiment = load_config(write_config("0.2", "{digits: {split: test}}"))
    assert (experiment.train.rows, experiment.train.shuffle, experiment.train.seed) == (1442, True, 3)
    assert (experiment.val.rows, experiment.val.shuffle, experiment.val.batch_size) == (355, False, 64)
    assert load_config(write_config(), ["data.val="]).val is None


def test_a_source_keeps_the_settings_that_it_is_given(write_config):
    train = load_config(write_config("split: train", "shuffle: false, batch_size: 5")).train
    assert (train.shuffle, train.batch_size) == (False, 5)


def test_layers_take_numbers_and_dtypes_as_in_python(write_config):
    path = write_config()
    layers = "model.layers=[flatten, {multiply: {b: 2}}, {cast: {dtype: float32}}, {fully_connected: {units: 10}}]"
    module = load_config(path, [layers]).module
    module.set_params({name: np.ones_like(value) for name, value in module.get_params().items()})
    np.testing.assert_allclose(module.predict(np.ones((1, 1, 8, 8))), np.full((1, 10), 2 * 64 + 1))


def test_val_of_another_shape_is_refused_before_training(write_config, tmp_path):
    write_mnist(tmp_path / "idx")
    with pytest.raises(fei.FeiError, match=r"not data\.val: .*784(.|\n)*small\.yaml:3 "):
        load_config(write_config("0.2", "{mnist: {path: idx}}"))


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("momentum", "momentun", 18, "Did you mean 'momentum'"),
        ("model:", "modle:", 5, "Did you mean 'model'"),
        ("epochs", "epoch", 20, "Did you mean 'epochs'"),
        ("units: 16", "unit: 16", 9, "Did you mean 'units'"),
        ("- relu", "- rellu", 11, "Did you mean 'relu'"),
        ("digits", "digit", 2, "Did you mean 'digits'"),
        ("sgd", "sdg", 15, "no optimizer named 'sdg'"),
        ("accuracy", "acuracy", 19, "Did you mean 'accuracy'"),
        ("split: train", "split: tset", 2, "'train' or 'test'"),
        ("digits: {split: train}", "mnist: {path: nowhere}", 2, "nowhere"),
        ("  epochs: 2\n", "", 14, "needs the key 'epochs'"),
        ("{units: 10}", "{}", 12, "needs the argument 'units'"),
        ("{units: 10}", "10", 12, "arguments by name"),
        (" {units: 10}", "\n      units: 10", 13, "Indent the arguments"),
        ("units: 16", "units: many", 9, "cannot be 'many'"),
        ("units: 16", "units: true", 9, "must be a number"),
        ("units: 16", "units: 0", 8, "1 or more"),
        ("lr: 1e-1", "lr: -1", 15, "0 or more"),
        ("epochs: 2", "epochs: 2.5", 20, "whole number"),
        ("batch_size: 64", "batch_size: 0", 4, "1 or more"),
        ("val: 0.2", "val: 20", 3, "share between 0 and 1"),
        ("val: 0.2", "val: 0.00001", 3, "no rows"),
        ("[accuracy]", "accuracy", 19, "must be a list"),
        ("[accuracy]", "[accuracy, accuracy]", 19, "two scores"),
        ("- relu", "- 3", 11, "must be written `name`"),
        ("- relu", "- relu: {y: 1}", 11, "no argument 'y'"),
        ("softmax_cross_entropy", "relu", 13, "cannot be used here"),
        ("- relu", "- convolution: {filters: 4, kernel: 3}", 11, r"hidden \(N, 16\)"),
        ("- flatten", "- identity", 13, "label"),
        ("units: 10", "units: 3", 13, "not a class id"),
        ("units: 10", "units: 10, name: hidden", 12, "hidden"),
    ],
)
def test_a_mistake_is_reported_at_its_line(write_config, old, new, line, message):
    path = write_config(old, new)
    with pytest.raises(fei.FeiError, match=message) as caught:
        load_config(path)
    assert caught.value.location.startswith(f"{path}:{line} ")


def test_a_mistake_in_an_override_blames_the_override(write_config):
    with pytest.raises(fei.FeiError, match="Did you mean 'epochs'") as caught:
        load_config(write_config(), ["train.epoch=3"])
    assert caught.value.location == "the override train.epoch=3"


def test_divergence_points_at_the_train_section(write_config):
    with pytest.raises(fei.errors.Diverged, match=r"small\.yaml:14 "):
        load_config(write_config("1e-1", "1e30")).run(progress=False)


def test_arrays_and_dtypes_reach_a_layer_as_written(write_config):
    layers = "[{constant: {value: [1, 2], dtype: float32, name: c}}, {constant: {value: 3, name: d}}, "
    layers += "flatten, {fully_connected: {units: 2}}, {add: {b: c}}, {add: {b: d}}, {multiply: {b: [0.5, 2]}}, "
    layers += "{fully_connected: {units: 10}}]"
    module = load_config(write_config(), [f"model.layers={layers}"]).module
    assert module.predict(np.zeros((1, 1, 8, 8))).dtype == np.float32


def test_precision_reaches_the_device(write_config):
    assert load_config(write_config(), ["train.precision=tf32"]).module.binding.device.precision == "tf32"
    with pytest.raises(ConfigError, match="float32 or tf32"):
        load_config(write_config(), ["train.precision=[half]"])


def test_a_count_may_be_written_with_a_point(write_config):
    assert load_config(write_config(), ["train.epochs=2e1"]).epochs == 20


def test_a_sorted_table_trains_on_every_class_and_is_scored_with_its_saved_steps(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("x,label\n" + "".join(f"{row},{3 + row // 10 * 2}\n" for row in range(50)))
    changes = [f"data.train.csv.path={table}", "data.batch_size=50", "model.inputs=[x]", "model.labels=[y]"]
    experiment = load_config(CONFIGS / "table.yaml", changes)
    assert set(next(experiment.train.batches())["y"]) == set(range(5))
    steps = experiment.train.preprocessing
    table.write_text(table.read_text() + "999,3\n")
    assert load_data(CONFIGS / "table.yaml", changes, like=steps).val.preprocessing == steps


@pytest.mark.parametrize("name", ["digits", "lenet", "mlp", "resnet20", "table", "char_lstm", "gpt"])
def test_the_examples_pass_the_check_with_no_download(name, monkeypatch, tmp_path):
    monkeypatch.setenv("FEI_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("fei.data.sources.mnist.download", lambda *_: pytest.fail("downloaded"))
    model, notes = check_config(CONFIGS / f"{name}.yaml")
    assert (list(model.data), model.labels) == (["data"], ("label",))
    assert name == "lenet" or bool(notes) == (name != "digits")  # a system package may hold lenet's data


def test_the_gpt_example_takes_its_vocabulary_from_the_text(tmp_path):
    (tmp_path / "a.txt").write_text("abcde" * 300)
    model = read_model(CONFIGS / "gpt.yaml", [f"data.train.text.path={tmp_path / 'a.txt'}"])
    assert model.outputs.infer_shape(data=(2, 9)).outputs == {"logits": (2, 9, 5)}
