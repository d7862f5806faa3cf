import json

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers
from PIL import Image

import fei
from fei import sym
from fei.errors import BadArgument, ShapeError
from tests import tiny_models

SIZES = [(6, 6), (1, 1), (3, 17), (10, 13), (10, 15), (15, 10), (47, 31), (20, 20), (100, 12), (160, 90)]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEI_KERNELS", "0")


def exported(module, path="raw.onnx", raw=True):
    module.export_onnx(path, raw=raw)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda **inputs: dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True))


def image_module(outputs, loss=None, shape=(3, 6, 6), **preprocessing):
    module = fei.Module(outputs, loss, data={"image": (None, *shape)}, labels=["label"] if loss is not None else [])
    module.preprocessing = {"source": "image_folder", "size": [6, 6], "channels": shape[0]} | preprocessing
    return module


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"channels": 1},
        {"resize": 10, "interpolation": "bicubic", "crop_rounding": "even", "mean": [0.1, 0.2, 0.3], "std": [1, 2, 4]},
        {"resize": [9, 11], "interpolation": "bicubic", "channels": 1},
        *({"resize": 10, "interpolation": name} for name in ("bilinear", "nearest", "box", "hamming", "lanczos")),
        {"transforms": [{"normalize": {"mean": 0.5, "std": 2}}, {"random_crop": {"size": [9, 3], "pad": 2}}]},
        {"mean": [0.5], "std": [2], "transforms": [{"random_crop": {"size": 7, "pad": 1}}, {"random_flip": {}}]},
        {"size": [70, 80]},
        {"size": [65, 65], "resize": 74, "interpolation": "bicubic", "channels": 1},
        {"transforms": [{"random_resized_crop": {"size": 3}}, {"color_jitter": {}}]},
    ],
)
def test_images_of_any_size_are_prepared_as_for_prediction(settings):
    preprocessing, rng = {"source": "image_folder", "size": [6, 6], "channels": 3} | settings, np.random.default_rng(0)
    images, expected = [rng.integers(0, 256, (*size, 3), np.uint8) for size in SIZES], []
    for image in images:
        Image.fromarray(image).save("photo.png")
        expected.append(next(fei.data.for_prediction(preprocessing, "photo.png").batches())["data"][0])
    run = exported(image_module(sym.flatten(sym.variable("image")), shape=expected[0].shape, **settings))
    pixels = [run(image=np.stack([image[::-1], image]))["prediction"][1] for image in images]
    levels = abs(np.array(pixels) - np.reshape(expected, (len(images), -1))) * 255
    assert levels.max() < 0.01


@pytest.mark.parametrize(
    ("loss", "classes", "units"),
    [
        ("softmax_cross_entropy", ["a", "Æ", "c"], 3),
        ("sigmoid_cross_entropy", ["no", "yes"], 1),
        ("sigmoid_cross_entropy", list("abcde"), 5),
        ("mean_squared_error", [], 1),
        ("mean_squared_error", [], 2),
    ],
)
def test_answers(loss, classes, units):
    scores = sym.fully_connected(sym.flatten(sym.variable("image") - 0.5), units, name="probabilities")
    module = image_module(scores, getattr(sym, loss)(scores, sym.variable("label")), classes=classes)
    images = np.random.default_rng(0).integers(0, 256, (100, 6, 6, 3), np.uint8)
    logits, results = module.predict(images.transpose(0, 3, 1, 2) / 255), exported(module)(image=images)
    if not classes:
        assert list(results) == ["prediction"]
        np.testing.assert_allclose(results["prediction"], logits.squeeze(), atol=1e-5)
        return
    if units == 5:
        probabilities = 1 / (1 + np.exp(-logits))
        labels = ["|".join(np.array(classes)[row > 0]) for row in logits]
        assert {"", "a|e"} < set(labels)
    else:
        powers = np.exp(logits if units > 1 else np.hstack([0 * logits, logits]))
        probabilities, labels = powers / powers.sum(1, keepdims=True), [classes[i] for i in powers.argmax(1)]
    assert list(results) == ["label", "probabilities"] and results["label"].tolist() == labels
    np.testing.assert_allclose(results["probabilities"], probabilities, atol=1e-5)
    assert {x.key: json.loads(x.value) for x in onnx.load("raw.onnx").metadata_props} == {"fei.classes": classes}


def test_what_has_no_raw_form_is_refused(tmp_path):
    image = sym.variable("image")
    for module, error, message in [
        (image_module(image, transforms=[{"mine": {}}]), BadArgument, "'mine' has no ONNX form"),
        (image_module(image, shape=(3, 5, 6)), ShapeError, "gives images of shape"),
        (image_module(sym.softmax(image, axis=1)), ShapeError, "one row of scores"),
        (image_module(sym.argmax(sym.flatten(image), 1)), ShapeError, "integers"),
        (fei.Module(image * 2, data={"image": (None, 3)}), BadArgument, "preparation was not saved"),
    ]:
        with pytest.raises(error, match=message):
            module.export_onnx("raw.onnx", raw=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", tiny_models.FORMULAS)
def test_every_family_exports_with_a_dynamic_batch_and_length(family, tmp_path):
    weights, net = tiny_models.write(family, tmp_path), fei.load_pretrained(tmp_path)
    run = exported(fei.Module(net.outputs, data=net.inputs, params=net.params), raw=False)
    for part in (np.s_[:], np.s_[:1, :3]):
        batch = {k: x[part].astype("f" if x.ndim == 4 else "i8") for k, x in tiny_models.batch_for(family).items()}
        results = run(**batch)
        for name, expected in tiny_models.FORMULAS[family](weights, **batch).items():
            np.testing.assert_allclose(results[name], expected, atol=1e-4 * abs(expected).max())


def text_module(folder, max_length):
    tiny_models.write("bert", folder / "bert")
    (folder / "texts.csv").write_text("text,mood\nthe film was very very good,up\nbad,down\nnot fun,down\n")
    net = fei.load_pretrained(folder / "bert")
    with pytest.warns(UserWarning, match="cut"):
        texts = fei.data.texts(folder / "texts.csv", "text", "mood", tokenizer=net, max_length=max_length)
    logits = sym.fully_connected(net.outputs["pooled"], 2)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params)
    module.preprocessing = texts.preprocessing
    return module, texts


def test_texts_go_through_the_tokenizer_beside_the_file(tmp_path):
    module, texts = text_module(tmp_path, 5)
    run = exported(module)
    rows = tokenizers.Tokenizer.from_file("tokenizer.json").encode_batch(texts.table.cells[:, 0].tolist())
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    results = run(**{name: np.array([getattr(row, field) for row in rows]) for name, field in fields.items()})
    powers = np.exp(module.predict(texts))
    np.testing.assert_allclose(results["probabilities"], powers / powers.sum(1, keepdims=True), atol=1e-5)
    assert results["label"].tolist() == [["down", "up"][i] for i in powers.argmax(1)]


def test_only_the_replaced_models_own_tokenizer_is_replaced(tmp_path):
    (first, _), (second, _) = text_module(tmp_path, 5), text_module(tmp_path, 6)
    first.export_onnx("a.onnx", raw=True)
    second.export_onnx("a.onnx", raw=True)
    second.export_onnx("b.onnx", raw=True)
    before = {file: file.read_bytes() for file in [*tmp_path.glob("*.onnx"), *tmp_path.rglob("tokenizer.json")]}
    for path in ("a.onnx", "c.onnx", "bert/model.onnx"):
        with pytest.raises(BadArgument, match="another model's tokenizer"):
            first.export_onnx(path, raw=True)
    assert before == {
        file: file.read_bytes() for file in [*tmp_path.rglob("*.onnx"), *tmp_path.rglob("tokenizer.json")]
    }
    assert tokenizers.Tokenizer.from_file("tokenizer.json").truncation["max_length"] == 6
