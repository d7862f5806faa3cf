import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym
from fei.cli.prediction_csv import escape_formula

X = np.array([[1, -2], [-3, 0.5], [0.25, 4]], np.float32)
W = np.array([[1, 0], [0, 1], [-1, -1]], np.float32)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def numbers(rows, *headers):
    return np.array([[float(row[header]) for header in headers] for row in rows])


def column(rows, header="prediction"):
    return [row[header] for row in rows]


@pytest.fixture
def predict(cli):
    """The rows for a model whose logits are X @ W[:units].T. Its inputs are not named as files name them."""

    def predict(units, loss, outputs=lambda logits: logits, classes=None):
        logits = sym.fully_connected(sym.variable("x"), units, bias=False, name="fc")
        module = fei.Module(
            outputs(logits),
            loss(logits, sym.variable("y")),
            data={"x": (None, 2)},
            labels=["y"],
            params={"fc.weight": W[:units]},
        )
        module.preprocessing = classes and {"source": "npy", "classes": classes}
        module.save("model.fei")
        np.save("x.npy", X)
        return cli("predict", "model.fei", "x.npy").rows

    return predict


def test_columns_are_taken_by_name_and_prepared_as_in_training(cli, flowers):
    Path("new.csv").write_text("Soil;note;length\nsand;a;20,5\nclay;b;0\nclay;c;10\n")
    rows = cli("predict", flowers / "run", "new.csv", "--keep", "note").rows
    module = fei.Module.load(flowers / "run")
    length, weights = module.preprocessing["columns"][0], module.get_params()
    x = np.c_[(np.array([20.5, 0, 10]) - length["mean"]) / length["scale"], [0, 1, 1], [1, 0, 0]]
    expected = softmax(x @ weights["fc.weight"].T + weights["fc.bias"])
    actual = numbers(rows, "probability_iris", "probability_rose", "probability_Æble")
    np.testing.assert_allclose(actual, expected, rtol=1e-4)
    assert column(rows) == [["iris", "rose", "Æble"][index] for index in expected.argmax(1)]
    assert column(rows, "note") == ["a", "b", "c"]


@pytest.mark.parametrize("outputs", [lambda x: x, sym.softmax, sym.log_softmax])
def test_softmax_is_applied_exactly_once(predict, outputs):
    rows = predict(3, sym.softmax_cross_entropy, outputs, ["a", "b", "c"])
    actual = numbers(rows, "probability_a", "probability_b", "probability_c")
    np.testing.assert_allclose(actual, softmax(X @ W.T), rtol=1e-5)
    assert column(rows) == ["a", "c", "b"]


@pytest.mark.parametrize("outputs", [lambda x: x, sym.sigmoid, lambda x: sym.reshape(x, (-1,))])
def test_one_logit_gives_both_classes(predict, outputs):
    rows = predict(1, sym.sigmoid_cross_entropy, outputs, ["no", "yes"])
    expected = np.c_[sigmoid(-X[:, 0]), sigmoid(X[:, 0])]
    np.testing.assert_allclose(numbers(rows, "probability_no", "probability_yes"), expected, rtol=1e-5)
    assert column(rows) == ["yes", "no", "yes"]


def test_several_labels_get_independent_probabilities(predict):
    rows = predict(2, sym.sigmoid_cross_entropy)
    np.testing.assert_allclose(numbers(rows, "probability_0", "probability_1"), sigmoid(X), rtol=1e-5)
    assert column(rows) == ["0", "1", "0|1"]


def test_a_regression_gives_numbers_even_where_the_labels_looked_like_classes(predict):
    rows = predict(1, sym.mean_squared_error, classes=["0", "1"])
    assert rows == [{"prediction": "1.0"}, {"prediction": "-3.0"}, {"prediction": "0.25"}]


def test_other_outputs_are_named_after_themselves(predict):
    def outputs(logits):
        return {"=twice": logits[:, :1] * 2, "scores": logits, "top": sym.argmax(logits, -1)}

    rows = predict(3, sym.softmax_cross_entropy, outputs, ["a", "b", "c"])
    assert column(rows) == column(rows, "top_prediction") == ["a", "c", "b"]
    assert column(rows, "'=twice_prediction") == ["2.0", "-6.0", "0.5"]


def test_class_names_stay_text_and_numbers_stay_numbers(predict):
    rows = predict(3, sym.softmax_cross_entropy, classes=["=1+1", "-1", 'a,"b"\rc'])
    assert column(rows) == ["'=1+1", 'a,"b"\rc', "-1"]
    for formula in ["+A1", "-2+3", "@x", "\t=1", " =1", "-inf"]:
        assert escape_formula(formula) == f"'{formula}"
    for harmless in ["-1.5e-07", "+3", "-", "a=b", ""]:
        assert escape_formula(harmless) == harmless


def test_nan_does_not_pass_for_the_first_class(predict, cli):
    predict(3, sym.softmax_cross_entropy)
    np.save("x.npy", [[1, 2], [np.nan, 1]])
    result = cli("predict", "model.fei", "x.npy")
    assert (result.code, result.out) == (1, "")
    assert "row 2" in result.err


def test_no_input_is_overwritten_under_any_name(cli, flowers):
    shutil.copy(flowers / "flowers.csv", "new.csv")
    Path("link.csv").symlink_to("new.csv")
    for out in ["new.csv", "link.csv", flowers / "run/last.fei", flowers / "run/best.fei"]:
        result = cli("predict", flowers / "run", "new.csv", "-o", out)
        assert result.code == 1
        assert "would be lost" in result.err
    assert Path("new.csv").read_bytes() == (flowers / "flowers.csv").read_bytes()


def test_a_gap_leaves_the_old_file_until_it_is_filled(cli, flowers):
    Path("new.csv").write_text("length,soil\n1,clay\n,sand\n")
    Path("out.csv").write_text("old")
    arguments = ["predict", flowers / "run", "new.csv", "-o", "out.csv"]
    assert "line 3" in cli(*arguments).err
    assert "none can be dropped" in cli(*arguments, "missing=drop").err
    assert Path("out.csv").read_text() == "old"
    assert cli(*arguments, "missing=mean").out == "wrote 2 predictions to out.csv\n"
    assert sorted(path.name for path in Path().iterdir()) == ["new.csv", "out.csv"]


def test_a_closed_pipe_ends_it_quietly(flowers):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "fei", "predict", flowers / "run", flowers / "flowers.csv"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, timeout=120)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_best_takes_the_other_checkpoint(cli, flowers):
    shutil.copytree(flowers / "run", "run")
    module = fei.Module.load("run")
    module.set_params({name: 0 * values for name, values in module.get_params().items()})
    module.save("run/best.fei")
    rows = cli("predict", "run", flowers / "flowers.csv", "--best").rows
    assert {row["probability_iris"] for row in rows} == {"0.33333334"}


def test_predict_and_eval_prepare_images_as_the_config_did(cli, write_images):
    write_images(Path("pets"))
    Path("pets.yaml").write_text("""\
data:
  train: {image_folder: {path: pets, size: 4, resize: 7, interpolation: bicubic, mean: [0.1, 0.2, 0.3], std: 0.2}}
  val: {image_folder: {path: pets}}
  transforms: [random_resized_crop, {color_jitter: {hue: 0.1}}]
model: {layers: [flatten, {fully_connected: {units: $classes}}], loss: softmax_cross_entropy}
train: {optimizer: {sgd: {lr: 0.0001}}, epochs: 1}
""")
    assert cli("train", "pets.yaml", "--out", "run").code == 0
    photos = fei.data.image_folder("pets", 4, resize=7, interpolation="bicubic", mean=[0.1, 0.2, 0.3], std=0.2)
    batch, classes = photos.read(np.arange(photos.rows)), photos.preprocessing["classes"]
    logits = fei.Module.load("run").predict(photos)
    expected = np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
    found = [[float(row[f"probability_{name}"]) for name in classes] for row in cli("predict", "run", "pets").rows]
    np.testing.assert_allclose(found, expected, atol=1e-5)
    loss = -np.log(expected[np.arange(photos.rows), batch["label"]]).mean()
    for file in [], ["pets"]:
        assert json.loads(cli("eval", "run", *file, "--json").out)["loss"] == pytest.approx(loss, rel=1e-4)
    assert "already normalized" in cli("check", "pets.yaml", "data.transforms=[{normalize: {mean: 0, std: 2}}]").err
