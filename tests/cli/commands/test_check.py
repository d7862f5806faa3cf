import numpy as np
import onnx
import onnx.parser

MODEL = """<ir_version: 8, opset_import: ["": 17, "own": 1]>
g (float[N,2] x) => (y) <float[2] centre = {0.3, 0.1}, float[2,1] w = {0.2, 0.7}, float[1] b = {0.1}> {
  c = Sub(x, centre) logits = Gemm(c, w, b) y = own.Odd(logits) }"""
CONFIG = """data: {train: {npz: {path: d.npz}}}
model: {from: {path: m.onnx, cut: logits%s}, loss: mean_squared_error}
train: {optimizer: sgd, epochs: 1}"""


def test_check_and_summary_say_what_trains(cli, tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "m.onnx")
    np.savez(tmp_path / "d.npz", x=np.eye(2), label=np.ones((2, 1)))
    summary = cli("summary", "m.onnx")
    assert "centre (a mean or a deviation" in summary.out and "logits" in summary.out and "own.Odd" in summary.err
    (tmp_path / "c.yaml").write_text(CONFIG % "")
    assert "of which 3 train.\nTrained: w, b\nNot trained: centre (a mean" in cli("check", "c.yaml").out
    (tmp_path / "c.yaml").write_text(CONFIG % ", trainable: centre, constants: [w]")
    assert "Trained: centre, b\nNot trained: w (listed in constants)" in cli("check", "c.yaml").out
