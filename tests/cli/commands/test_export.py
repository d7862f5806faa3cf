import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import fei

PAGE = Path(__file__).parents[3] / "docs" / "data.md"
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
