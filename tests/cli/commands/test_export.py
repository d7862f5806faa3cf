import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import fei
from fei.config import load_data
from fei.formats.onnx_int8 import quantize
from fei.formats.onnx_writer import OnnxModel, build, write
from fei.train.export.graphs import predictions
from tests import tiny_models

PAGE = Path(__file__).parents[3] / "docs" / "export.md"
FINE_TUNE = """\
data: {{train: {{csv: {{path: "{folder}/flowers.csv", label: species, ignore: [id]}}}}}}
model:
  from: {{path: model.onnx, cut: fc}}
  layers: [relu, {{fully_connected: {{units: 3, name: head}}}}]
  fixed: [{{up_to: fc}}]
  loss: softmax_cross_entropy
train: {{optimizer: {{adam: {{lr: 0.1}}}}, epochs: 2}}
"""


def run(path, x):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"data": x})[0]


def test_export_then_look_at_it_and_fine_tune_it(cli, flowers):
    assert cli("export", flowers / "run", "-o", "model.onnx").code == 0
    x, first = np.eye(3, dtype="f"), fei.Module.load(flowers / "run")
    np.testing.assert_allclose(run("model.onnx", x), first.predict(x), rtol=1e-5)
    assert json.loads(onnx.load("model.onnx").metadata_props[0].value)["classes"] == ["iris", "rose", "Æble"]
    assert "Gemm" in cli("summary", "model.onnx").out
    assert cli("draw", "model.onnx", "-o", "net.dot").code == 0

    Path("tune.yaml").write_text(FINE_TUNE.format(folder=flowers.as_posix()))
    result = cli("train", "tune.yaml", "--out", "tuned")
    assert result.code == 0, result.err
    np.testing.assert_equal(fei.Module.load("tuned").get_params()["fc.weight"], first.get_params()["fc.weight"])
    assert "GFLOP/s" in cli("profile", "tune.yaml", "--steps", 1).out


def test_export_never_replaces_a_checkpoint(cli, flowers):
    assert "would be lost" in cli("export", flowers / "run", "-o", flowers / "run" / "last.fei").err


def test_an_mxnet_graph_needs_its_shape(cli):
    variables = [{"op": "null", "name": name, "inputs": []} for name in ("data", "fc_weight", "fc_bias")]
    layer = {"op": "FullyConnected", "name": "fc", "attrs": {"num_hidden": "7"}, "inputs": [[0, 0], [1, 0], [2, 0]]}
    Path("m-symbol.json").write_text(
        json.dumps({"nodes": [*variables, layer], "arg_nodes": [0, 1, 2], "heads": [[3, 0]]})
    )
    assert "--input" in cli("summary", "m-symbol.json").err
    assert "42" in cli("summary", "m-symbol.json", "--input", "data=N,5").out
    assert "no .params file" in cli("export", "m-symbol.json", "--input", "data=N,5").err


def test_an_export_says_how_to_call_it(cli, flowers):
    lines = cli("export", flowers / "run").out.splitlines()
    assert lines[1:4] == ["input    data: N×3", "output   fc: N×3", "classes  iris, rose, Æble"]


@pytest.mark.parametrize("channels", [1, 3])
def test_the_manuals_recipe_for_exported_image_models_matches_predict(cli, write_images, channels):
    write_images(Path("pets"))
    assert cli("init", "pets").code == 0
    changes = ["train.epochs=1", f"data.train.image_folder.channels={channels}"]
    assert cli("train", "pets.yaml", *changes, "--out", "run").code == 0
    assert cli("export", "run").code == 0
    [recipe] = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (13, 21, 4), np.uint8))
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode, format in [("RGBA", "PNG"), ("P", "PNG"), ("L", "JPEG"), ("CMYK", "JPEG")]:
        noise.convert(mode).save("photo.jpg", format, exif=turned)
        exec(recipe, namespace := {})
        [row] = cli("predict", "run", "photo.jpg").rows
        expected = [float(row[f"probability_{name}"]) for name in namespace["preprocessing"]["classes"]]
        np.testing.assert_allclose(namespace["probabilities"], expected, atol=1e-5)


PETS = """\
data: {train: {image_folder: {path: pets, size: 8}}, val: 0.25}
model:
  layers:
    - convolution: {filters: 8, kernel: 3}
    - batch_norm
    - relu
    - flatten
    - fully_connected: {units: 2}
  loss: softmax_cross_entropy
train: {optimizer: {adam: {lr: 0.01}}, epochs: 12}
"""


def lines_of(result):
    assert (result.code, result.err) == (0, "")
    return dict(line.split(None, 1) for line in result.out.splitlines())


def test_raw_and_int8_files_of_an_image_run_give_its_predictions(cli, write_images, tmp_path, monkeypatch):
    write_images(Path("pets"))
    Path("pets.yaml").write_text(PETS)
    assert cli("train", "pets.yaml", "--out", "run").code == 0
    rows = cli("predict", "run", "pets").rows
    images = np.stack([Image.open(Path("pets", row["file"].lstrip("'"))).convert("RGB") for row in rows])
    expected = [[float(row[f"probability_{name}"]) for name in ("=light", "dark")] for row in rows]
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "out"))
    for options, tolerance in [([], 1e-3), (["--int8"], 0.05)]:
        lines = lines_of(cli("export", "run", "--raw", *options, "-o", "out/pets.onnx"))
        onnx.checker.check_model("out/pets.onnx", full_check=True)
        session = onnxruntime.InferenceSession("out/pets.onnx", providers=["CPUExecutionProvider"])
        labels, probabilities = session.run(["label", "probabilities"], {"image": images})
        assert labels.tolist() == [row["prediction"].lstrip("'") for row in rows]
        np.testing.assert_allclose(probabilities, expected, atol=tolerance)
    assert lines["input"] == "image: N×height×width×3" and "note" not in lines
    assert lines["int8"] == "static, calibrated on 15 training rows"
    assert lines["accuracy"] == "1, original 1, on 5 validation rows"
    assert [file.name for file in Path("out").iterdir()] == ["pets.onnx"]

    Path("pets").rename("gone")
    assert "calibrates convolutions on the training data" in cli("export", "run", "--int8").err


def test_int8_scores_are_those_of_the_files(cli, flowers, monkeypatch):
    """Quantizing is made to zero the weights, so that the two scores must differ."""

    def spoiled(network):
        proto, arrays = quantize(network)
        return OnnxModel(proto, {name: x * (x.dtype != np.int8) for name, x in arrays.items()})

    monkeypatch.setattr("fei.cli.int8_export.quantize", spoiled)
    lines, (_, val, _) = lines_of(cli("export", flowers / "run", "--int8")), load_data(flowers / "flowers.yaml")
    batch = next(val.rebatch(100).batches())
    accuracy = (run("model.onnx", batch["data"]).argmax(1) == batch["label"]).mean()
    original = json.loads(cli("eval", flowers / "run", "--json").out)["accuracy"]
    assert accuracy < original and lines["accuracy"].startswith(f"{accuracy:.4g}, original {original:.4g}, on 24")
    assert lines["size"].startswith(f"{Path('model.onnx').stat().st_size / 1000:.1f} kB, original")


def test_a_refitted_table_model_as_int8(cli, flowers):
    changes = ["model.layers=[{tabm: {units: 3, members: 2, width: 8}}]", "train.refit=true", "train.epochs=1"]
    assert cli("train", flowers / "flowers.yaml", *changes, "-o", "run").code == 0
    assert "trained on these rows" in lines_of(cli("export", "run", "--int8"))["refit"]
    assert "refit" not in lines_of(cli("export", "run", "--int8", "--best"))


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("shape", [(8,), (3, 8, 5), (1, 8, 5)])
def test_int8_takes_weights_that_are_not_one_matrix(shape, calibrated):
    y = fei.sym.fully_connected(fei.sym.variable("data"), 8) @ fei.sym.variable("w", shape=shape)
    rng = np.random.default_rng(0)
    module, x = fei.Module(y, data={"data": (None, 6)}, params={"w": rng.normal(size=shape)}), rng.random((4, 6), "f")
    write(Path("int8.onnx"), quantize(build(predictions(module, None)), [{"data": x}] if calibrated else None))
    np.testing.assert_allclose(run("int8.onnx", x), module.predict(x), atol=0.1)


def test_a_tuned_text_model_as_int8_and_as_safetensors(cli):
    tiny_models.write("bert", Path("bert"))
    net, batch = fei.load_pretrained("bert"), tiny_models.batch_for("bert")
    logits = fei.sym.fully_connected(net.outputs["pooled"], 2, name="head")
    module = fei.Module(logits, fei.sym.mean(logits * logits), data=net.inputs, params=net.params)
    module.train_step(batch, fei.optim.SGD(0.01))
    module.save("tuned.fei")

    lines = lines_of(cli("export", "tuned.fei", "--int8"))
    assert lines["int8"] == "dynamic" and lines["score"].startswith("not measured")
    assert "MatMulInteger" in {node.op_type for node in onnx.load("model.onnx").graph.node}
    [scores] = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"]).run(None, batch)
    np.testing.assert_allclose(scores, module.predict(batch), atol=0.1)

    assert "not part of the model" in lines_of(cli("export", "tuned.fei", "--format", "safetensors"))["head"]
    tuned = {name: x for name, x in module.get_params().items() if not name.startswith("head.")}
    np.testing.assert_equal(dict(fei.load_pretrained("model").params), tuned)
    assert "is a file" in cli("export", "tuned.fei", "--format", "safetensors", "-o", "model.onnx").err


def test_options_that_do_not_fit_the_run(cli, flowers):
    assert "not tuned from a Hugging Face model" in cli("export", flowers / "run", "--format", "safetensors").err
    assert "--int8 is for ONNX" in cli("export", flowers / "run", "--format", "safetensors", "--int8").err
    assert not list(Path().iterdir())
