import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import fei
from fei import sym
from fei.graph.core import Op
from tests.ops.test_table import ROWS, case, relative_error
from tests.zoo.small import SMALL

RNG = np.random.default_rng(0)


def opened(path):
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} <= {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def dims(value):
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]


def classifier(rate=0.5, rows=None):
    x = sym.relu(sym.batch_norm(sym.convolution(sym.variable("image"), 3, 3, bias=False, name="conv"), name="norm"))
    logits = sym.fully_connected(sym.dropout(sym.flatten(sym.max_pool(x, 2)), rate), 4, name="logits")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"image": (rows, 1, 6, 6)}, labels=["label"], threads=1)


def batch(rows):
    return {"image": RNG.standard_normal((rows, 1, 6, 6), np.float32), "label": RNG.integers(4, size=rows)}


def test_an_operator_with_no_inputs_is_expanded(tmp_path):
    class Offsets(Op):
        def expand(self):
            return sym.arange(3) * 2.0

    fei.Module({"y": sym.variable("x") + Offsets()()}, data={"x": (None, 3)}).export_onnx(tmp_path / "m.onnx")
    assert_allclose(opened(tmp_path / "m.onnx")({"x": np.ones((1, 3), "f")})["y"], [[1, 3, 5]])


def test_holds_only_the_predictions_under_their_names(tmp_path):
    module = classifier(rows=32)
    module.train_step(batch(32), fei.optim.SGD(0.1))
    module.preprocessing = {"classes": ["é", "b"]}
    module.export_onnx(tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    graph = model.graph
    assert [node.op_type for node in graph.node] == ["Conv", "BatchNormalization", "Relu", "MaxPool", "Flatten", "Gemm"]
    assert [(x.name, dims(x)) for x in (*graph.input, *graph.output)] == [
        ("image", ["N", 1, 6, 6]),
        ("logits", ["N", 4]),
    ]
    assert {x.name: dims(x) for x in graph.value_info}["norm"] == ["N", 3, 4, 4]
    assert {x.name for x in graph.initializer} == set(module.get_params())
    assert json.loads(model.metadata_props[0].value) == module.preprocessing
    for image in (batch(1)["image"], batch(50)["image"]):
        assert_allclose(opened(tmp_path / "m.onnx")({"image": image})["logits"], module.predict(image), atol=1e-5)


@pytest.mark.parametrize("name", ROWS)
def test_every_operator_exports(name, tmp_path):
    c = case(name)
    graph = {key: output for key, output in c.graph("float32").items() if key.startswith("y")}
    used = sym.group(graph).get_internals()
    arrays = {k: x.astype("float32") if k in c.floats else x for k, x in c.arrays.items() if k in used}
    feed = {k: x for k, x in arrays.items() if k not in (c.row.params or {})}
    module = fei.Module(graph, data={k: x.shape for k, x in feed.items()}, params=arrays if c.row.params else None)
    module.export_onnx(tmp_path / "m.onnx")
    actual = opened(tmp_path / "m.onnx")(feed)
    for i, expected in enumerate(module.predict_batch(feed).values() if c.row.train else c.expected):
        assert relative_error(actual[f"y{i}"].astype(float), expected.astype(float)) < 1e-5


@pytest.mark.parametrize("name", ["resnet", "unet", "lstm_language_model", "gpt"])
def test_dynamic_lengths(name, tmp_path):
    build, shape, _ = SMALL[name]
    is_text = len(shape) == 2
    module = fei.Module(build(sym.variable("x")), data={"x": (None, None) if is_text else (None, 3, None, None)})
    module.export_onnx(tmp_path / "m.onnx")
    run = opened(tmp_path / "m.onnx")
    for rows, size in [(1, 1 if is_text else 4), (3, 7)]:
        x = RNG.integers(12, size=(rows, size)) if is_text else RNG.standard_normal((rows, 3, size, 9), np.float32)
        assert_allclose(*run({"x": x}).values(), module.predict(x), atol=1e-5)


def test_a_batch_size_that_is_built_in_stays_fixed(tmp_path):
    y = sym.fully_connected(sym.reshape(sym.variable("x"), (1, -1)), 2)
    fei.Module(y, data={"x": (1, 3, 2)}).export_onnx(tmp_path / "m.onnx")
    assert dims(onnx.load(tmp_path / "m.onnx").graph.input[0]) == [1, 3, 2]


def test_inputs_of_different_lengths_noise_and_repeated_outputs(tmp_path):
    a, b = sym.variable("a"), sym.variable("b")
    outputs = {"pairs": a @ b.T, "a": a, "copy": a, "noise": sym.uniform([sym.size(b, 0)]), "one": sym.constant(1.0)}
    fei.Module(outputs, data={"a": (None, 2), "b": (None, 2)}).export_onnx(tmp_path / "m.onnx")
    run, feed = opened(tmp_path / "m.onnx"), {"a": np.ones((3, 2), "f"), "b": np.ones((5, 2), "f")}
    actual = run(feed)
    assert {name: x.shape for name, x in actual.items()} == {
        "pairs": (3, 5),
        "a": (3, 2),
        "copy": (3, 2),
        "noise": (5,),
        "one": (),
    }
    assert (actual["noise"] != run(feed)["noise"]).all()


def test_external_data(tmp_path):
    module = fei.Module(fei.zoo.mlp(sym.variable("x"), hidden=[300, 70]), data={"x": (None, 90)})
    module.export_onnx(tmp_path / "m.onnx", external_data=True)
    assert (tmp_path / "m.onnx").stat().st_size < 5000 < (tmp_path / "m.onnx.data").stat().st_size
    x = RNG.standard_normal((2, 90), np.float32)
    assert_allclose(opened(tmp_path / "m.onnx")({"x": x})["fc3"], module.predict(x), atol=1e-5)


def test_gradients_of_the_loss(tmp_path):
    module = classifier(rate=0)
    module.export_gradients(tmp_path / "g.onnx", ["conv", "logits.bias"], train=True)
    for feed in (batch(2), batch(7)):
        actual, loss = opened(tmp_path / "g.onnx")(feed), module.forward_backward(feed)["loss"]
        assert list(actual) == ["logits", "loss", "grad/conv.weight", "grad/logits.bias"]
        assert_allclose(actual["loss"], loss, rtol=1e-5)
        for name in ("conv.weight", "logits.bias"):
            assert_allclose(actual[f"grad/{name}"], module.get_gradients()[name], atol=1e-5)


def test_gradients_from_cotangents(tmp_path):
    fei.Module(sym.sin(sym.variable("x"), name="y"), data={"x": (None,)}).export_gradients(tmp_path / "g.onnx", "x")
    x, head = np.float32([0, 1, 2]), np.float32([3, 4, 5])
    assert_allclose(opened(tmp_path / "g.onnx")({"x": x, "head/y": head})["grad/x"], head * np.cos(x), rtol=1e-6)


def test_a_training_step_runs_without_fei(tmp_path):
    module, optimizer, rows = classifier(rate=0), fei.optim.Adam(0.01), batch(40)
    module.train_step(rows, optimizer)
    module.export_training_step(tmp_path / "step.onnx", optimizer)
    np.savez(tmp_path / "rows.npz", **rows)
    script = Path(__file__).parents[3] / "examples" / "train_without_fei.py"
    without_fei = f"import runpy, sys; sys.modules['fei'] = None; runpy.run_path({str(script)!r}, run_name='__main__')"
    subprocess.run([sys.executable, "-c", without_fei, "step.onnx", "rows.npz"], cwd=tmp_path, check=True)
    module.fit_dataset(fei.data.ArrayDataset(rows, batch_size=32), optimizer=optimizer, epochs=10, progress=False)
    trained = np.load(tmp_path / "trained.npz")
    for name, value in module.get_params().items():
        assert_allclose(trained[name], value, atol=1e-4)


def test_an_exported_step_draws_new_dropout_masks(tmp_path):
    module, feed = classifier(), batch(8)
    module.export_training_step(tmp_path / "step.onnx", fei.optim.SGD(0))
    run = opened(tmp_path / "step.onnx")
    first = run(feed)
    assert_allclose(first["loss"], module.forward_backward(feed)["loss"], rtol=1e-5)
    assert abs(run(feed | {"key": first["next/key"]})["loss"] - first["loss"]) > 1e-3
