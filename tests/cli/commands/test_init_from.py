"""`fei init --from`, and what `fei init` suggests without it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym
from fei.cli.commands.init.backbone import Cut
from fei.cli.commands.init.recipe import choose_recipe
from fei.config import load_data
from fei.config.loader import read_config
from tests import tiny_models


def reviews(count=60):
    rng = np.random.default_rng(0)
    for row in range(count):
        # Mostly the class's word, so that a frozen model with random weights separates the classes on any split.
        text = " ".join([*rng.choice(tiny_models.WORDS[4:10], 3), *[["awful", "great"][row % 2]] * 10])
        yield {"id": row + 7, "review": text, "stars": 1 + 4 * (row % 2), "price": 500 + 300 * (row % 2) + row / 7}


def write_table(rows, name="reviews.csv"):
    rows = list(rows)
    lines = [",".join(rows[0]), *(",".join(map(str, row.values())) for row in rows)]
    Path(name).write_text("\n".join(map(json.dumps, rows) if name.endswith("jsonl") else lines))
    return name


@pytest.fixture
def bert():
    tiny_models.write("bert", Path("bert"))
    return "bert"


def init(cli, *arguments):
    result = cli("init", *arguments, "-o", "c.yaml")
    assert result.code == 0, result.err
    return read_config("c.yaml").plain(), result.out


def train(cli):
    result = cli("train", "c.yaml", "-o", "run")
    assert result.code == 0, result.err
    return json.loads(cli("eval", "run", "--json").out)


def test_three_commands_work_and_outlive_the_base_model(cli, bert):
    config, printed = init(cli, write_table(reviews()), "--from", bert)
    assert config["data"]["train"]["texts"].items() >= {"text": "review", "label": "stars", "max_length": 16}.items()
    assert config["model"]["fixed"] == [{"up_to": "pooled"}] and "too few" in printed
    assert cli("train", "c.yaml", "train.epochs=10").code == 0
    shutil.rmtree(bert)
    resumed = cli("train", "c.yaml", "--resume")
    assert resumed.code == 0 and resumed.err.count("goes on with") == 1  # train.epochs, and not the model's path
    assert json.loads(cli("eval", "runs/c-1", "--json").out)["accuracy"] > 0.9
    assert len(cli("predict", "runs/c-1", "reviews.csv").rows) == 60
    for command in ("predict", "eval"):
        assert "unknown= is for a table's features" in cli(command, "runs/c-1", "reviews.csv", "unknown=warn").err


@pytest.mark.parametrize("option", ["unknown=warn", "day_first=true", "scaling=robust", "max_categories=9"])
def test_options_for_features_do_not_go_with_texts(cli, option):
    assert "is for a table's features" in cli("init", write_table(reviews()), option, "--from", "bert").err
    advice = cli("init", "reviews.csv", option, "separator=,", "--text", "review").err
    assert "separator=," in advice and option not in advice


def test_a_folder_with_only_an_onnx_file_names_it(cli, bert):
    Path(bert, "model.safetensors").rename(Path(bert, "model.onnx"))
    assert "only model.onnx. Give the path" in cli("init", write_table(reviews()), "--from", bert).err


def test_safetensors_leave_an_onnx_files_tokenizer_alone(cli, bert):
    init(cli, write_table(reviews(10)), "--from", bert)
    assert cli("train", "c.yaml", "train.epochs=1", "-o", "run").code == 0
    assert cli("export", "run", "--raw", "-o", "out/model.onnx").code == 0
    before = Path("out/tokenizer.json").read_bytes()
    assert "needs the tokenizer.json" in cli("export", "run", "--format", "safetensors", "-o", "out").err
    assert Path("out/tokenizer.json").read_bytes() == before


def test_a_number_is_predicted_in_its_own_units(cli, bert):
    init(cli, write_table(reviews(), "reviews.jsonl"), "--from", bert, "--label", "price")
    assert train(cli)["rmse"] < 140  # its mean is 650, and predicting that gives 150 or more


def test_the_whole_model_trains_at_a_lower_rate_than_the_head(cli, bert):
    init(cli, write_table(reviews()), "--from", bert, "--no-freeze")
    train(cli)
    tuned = fei.Module.load("run").get_params()
    moved = [abs(tuned[name] - value).max() for name, value in fei.load_pretrained(bert).params.items()]
    assert 0 < np.median(moved) <= max(moved) < abs(tuned["scores.weight"]).max() / 10


@pytest.mark.parametrize(
    ("columns", "arguments", "expected"),
    [
        (lambda i: {"tags": ["a", "b", "a|b"][i % 3]}, [], {"label": "tags", "task": "multilabel"}),
        (lambda i: {"tags": ["a|c", "b|c"][i % 2]}, [], {"task": "multilabel"}),
        (lambda i: {"town": ["Paris, TX", "Waco, TX"][i % 2]}, [], {"task": "classification"}),
        (lambda i: {"a": i % 2, "b": i % 3 % 2}, [], {"label": ["a", "b"], "task": "multilabel"}),
        (lambda i: {"a": i / 3, "b": i % 5}, ["--label", "a,b"], {"label": ["a", "b"], "task": "regression"}),
        (lambda i: {"reply": f"it is a film {i}", "y": i % 2}, [], {"text": ["review", "reply"], "label": "y"}),
        (lambda i: {"mood": ["not very good", "very good"][i % 2]}, [], {"text": "review", "label": "mood"}),
        (lambda i: {"y": ["a", "b", ""][i % 3]}, [], {"label": "y", "drop_unlabelled": True}),
    ],
)
def test_columns_and_task(cli, bert, columns, arguments, expected):
    table = write_table({"review": row["review"], **columns(i)} for i, row in enumerate(reviews()))
    config, _ = init(cli, table, "--from", bert, *arguments)
    assert config["data"]["train"]["texts"].items() >= expected.items()
    assert cli("check", "c.yaml").code == 0


def test_images(cli, write_images):
    tiny_models.write("resnet", Path("resnet"))
    for split in ("train", "val"):
        write_images(Path("photos", split))
    init(cli, "photos", "--from", "resnet")
    assert train(cli)["accuracy"] == 1


@pytest.mark.parametrize("last", ["dense", "convolution"])
def test_an_onnx_classifier_is_cut_before_its_last_layer(cli, write_images, last):
    x = sym.relu(sym.convolution(sym.variable("image"), 6, 3, name="conv"))
    if last == "dense":
        x = sym.fully_connected(x.mean((2, 3)), 11, name="old")
    else:
        x = sym.relu(sym.convolution(x, 11, 1, name="old")).mean((2, 3))
    fei.Module(sym.softmax(x), data={"image": (None, 3, 8, 8)}).export_onnx("m.onnx")
    write_images(Path("photos"))
    _, printed = init(cli, "photos", "--from", "m.onnx")
    assert "6 features" in printed and "assumes ImageNet" in printed
    assert train(cli)["accuracy"] == 1
    Path("preprocessor_config.json").write_text(json.dumps(tiny_models.PREPROCESSOR))
    config, _ = init(cli, "photos", "--from", "m.onnx", "--force")
    assert config["data"]["train"]["image_folder"]["std"] == tiny_models.PREPROCESSOR["image_std"]


def test_an_onnx_encoder_is_pooled_over_its_tokens_alone(cli, bert):
    net = fei.load_pretrained(bert)
    hidden = {"last_hidden_state": net.outputs["last_hidden_state"]}
    fei.Module(hidden, data=net.inputs, params=net.params).export_onnx("m.onnx")
    assert "tokenizer.json beside it" in cli("init", write_table(reviews()), "--from", "m.onnx").err
    shutil.copy("bert/tokenizer.json", ".")
    init(cli, "reviews.csv", "--from", "m.onnx")
    model = fei.config.read_model("c.yaml")
    pooled = {"pooled": model.outputs.get_internals()["mean_features"]}
    batch = tiny_models.batch_for("bert")
    expected = tiny_models.bert(tiny_models.write("bert", Path("again")), **batch)["pooled"]
    module = fei.Module(pooled, data=model.data, params=model.params)
    np.testing.assert_allclose(module.predict_batch(batch)["pooled"], expected, atol=1e-5)


def test_wrong_pairings(cli, bert, write_images, flowers):
    tiny_models.write("vit", Path("vit"))
    write_images(Path("photos"))
    assert "is a model of text" in cli("init", "photos", "--from", bert).err
    assert "is a model of images" in cli("init", write_table(reviews()), "--from", "vit").err
    assert "none of its columns holds sentences" in cli("init", flowers / "flowers.csv", "--from", bert).err
    assert not list(Path().glob("*.yaml"))


def test_without_from_a_model_is_suggested(cli, write_images):
    suggestion = "fei init reviews.csv --label stars --from sentence-transformers/all-MiniLM-L6-v2"
    write_table({key: row[key] for key in ("id", "review", "stars")} for row in reviews())
    assert suggestion in cli("init", "reviews.csv", "--label", "stars").err
    assert suggestion in init(cli, write_table(reviews()), "--label", "stars")[1]
    write_images(Path("photos"))
    assert "fei init photos --from timm/" in cli("init", "photos").out


def test_the_model_is_tuned_only_with_enough_rows_and_time():
    small, large = Cut("", "", 384, 10**9, 22 * 10**6), Cut("", "", 768, 17 * 10**9, 86 * 10**6)
    cases = [(500, small), (5000, small), (5000, large), (10**6, small)]
    assert [choose_recipe(*case, True, False, None).frozen for case in cases] == [True, False, True, True]


def test_check_summary_and_draw_take_a_pretrained_folder(cli, bert):
    assert "bert is valid: a model of" in cli("check", bert).out
    assert "pooled" in cli("summary", bert).out
    assert cli("draw", bert, "-o", "m.dot").code == 0 and "encoder" in Path("m.dot").read_text("utf-8")
    assert "--from bert" in cli("train", bert).err


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_of_texts_is_held_out_in_proportion(cli, bert, seed):
    rows = [row | {"stars": "rare" if number < 5 else "usual"} for number, row in enumerate(reviews())]
    init(cli, write_table(rows), "--from", bert)
    val = load_data("c.yaml", [f"train.seed={seed}"]).val
    assert np.bincount(next(val.rebatch(60).batches())["label"]).tolist() == [1, 11]
    assert "stratify" not in init(cli, "reviews.csv", "--from", bert, "--label", "price", "--force")[0]["data"]


@pytest.mark.parametrize("base", [["--from", "resnet"], []])
def test_images_are_split_by_class_without_being_decoded(cli, write_images, monkeypatch, base):
    tiny_models.write("resnet", Path("resnet"))
    write_images(Path("photos"))
    assert init(cli, "photos", *base)[0]["data"]["stratify"]
    photos = fei.data.image_folder("photos", mean=0.5, std=0.2).select(range(5, 20))
    with monkeypatch.context() as patch:
        patch.delattr("fei.data.io.image_loader.ImageLoader.load")
        _, val = photos.split(0.2, stratify=True)
    assert next(val.batches())["label"].tolist() == [0, 1, 1]
