import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import fei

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
