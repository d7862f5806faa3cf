"""An export is a drop-in replacement for the ONNX file that its model was loaded from."""

import numpy as np
import onnx
import onnx.parser
import pytest
from numpy.testing import assert_allclose
from onnx import TensorProto, numpy_helper
from typer.testing import CliRunner

import fei
from fei import sym
from fei.cli.app import app
from fei.errors import BadInput
from tests.formats.from_onnx.batching.test_batch_of_one import exported, module_of, session

RNG = np.random.default_rng(0)
METADATA = {"names": "{0: 'é'}\nb", "license": "MIT"}


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {graph}')


def signature(model):
    """The name, type and axes of each input and output."""
    values = [(x.name, x.type.tensor_type) for x in (*model.graph.input, *model.graph.output)]
    return [(name, x.elem_type, [axis.dim_param or axis.dim_value for axis in x.shape.dim]) for name, x in values]


def encoder():
    model = parse("""(float16[batch,time,3] x, double[batch,1,1] gain, int32[batch] unused)
        => (float16[batch,kept,200] h) {
        wide = Cast<to=1>(gain) g = Cast<to=10>(wide) a = Mul(x, g) b = MatMul(a, w) h = Slice(b, one, end, one) }""")
    arrays = {"w": RNG.standard_normal((3, 200)).astype(np.float16), "one": np.array([1]), "end": np.array([2**62])}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.helper.set_model_props(model, METADATA)
    model.doc_string, model.model_version = "An encoder.", 7
    return model


@pytest.mark.parametrize("external_data", [False, True])
def test_declarations_and_float16_weights_survive_a_checkpoint(external_data, tmp_path):
    model = encoder()
    net = fei.load_onnx(model)
    fei.Module(net.outputs, data={"x": (2, 5, 3), "gain": (2, 1, 1)}, params=net.params).save(tmp_path / "m.fei")
    fei.Module.load(tmp_path / "m.fei").export_onnx(tmp_path / "m.onnx", external_data=external_data)
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    copy = onnx.load(tmp_path / "m.onnx")
    assert signature(copy) == signature(model)
    assert METADATA.items() <= {entry.key: entry.value for entry in copy.metadata_props}.items()
    assert (copy.doc_string, copy.model_version) == ("An encoder.", 7)
    assert [(x.name, x.data_type) for x in copy.graph.initializer] == [("w", TensorProto.FLOAT16)]
    feed = {"x": RNG.random((4, 7, 3)).astype(np.float16), "gain": RNG.random((4, 1, 1)), "unused": np.zeros(4, "i4")}
    assert_allclose(session(copy).run(None, feed)[0], session(model).run(None, feed)[0], atol=4e-3, strict=True)
    assert_allclose(fei.load_onnx(tmp_path / "m.onnx").params["w"], net.params["w"])


def test_a_weight_that_outgrew_float16_is_stored_wider(tmp_path):
    module = module_of(encoder())
    module.set_params({"w": np.full((3, 200), 1e5)})
    module.export_onnx(tmp_path / "m.onnx")
    assert (numpy_helper.to_array(onnx.load(tmp_path / "m.onnx").graph.initializer[0]) == 1e5).all()


@pytest.mark.parametrize(("head", "time"), [("{mean: {axis: 1}}", "time"), ("flatten", 5)])
def test_a_config_keeps_the_axes_that_its_head_allows(head, time, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "m.onnx")
    np.savez("d.npz", x=RNG.random((4, 5, 3)), gain=np.ones((4, 1, 1)), label=np.array([0, 1, 0, 1]))
    (tmp_path / "c.yaml").write_text(f"""
data: {{train: {{npz: {{path: d.npz}}}}}}
model: {{from: m.onnx, layers: [{head}, {{fully_connected: {{units: 2, name: out}}}}], loss: softmax_cross_entropy}}
train: {{optimizer: adam, epochs: 1}}""")
    for command in ("train c.yaml --out run", "export run -o o.onnx"):
        result = CliRunner().invoke(app, command.split())
        assert result.exit_code == 0, result.output
    copy = onnx.load("o.onnx")
    assert signature(copy) == [("x", 10, ["batch", time, 3]), ("gain", 11, ["batch", 1, 1]), ("out", 10, ["batch", 2])]
    assert {x.data_type for x in copy.graph.initializer} == {TensorProto.FLOAT16}
    assert METADATA.items() <= {entry.key: entry.value for entry in copy.metadata_props}.items()


def test_a_length_at_the_limit_of_a_position_table_is_still_dynamic(tmp_path):
    net = fei.load_onnx(
        parse("""(float[B,T] x) => (float[B,T] y) <float[4] table = {1,2,3,4}, int64[1] zero = {0}> {
            t = Shape<start=1>(x) places = Slice(table, zero, t) y = Add(x, places) }""")
    )
    runtime = exported(fei.Module(net.outputs, data={"x": (None, 4)}, params=net.params), tmp_path)
    assert_allclose(runtime.run(None, {"x": np.zeros((1, 3), "f")})[0], [[1, 2, 3]])


def test_shapes_given_to_the_export_win(tmp_path):
    module_of(encoder()).export_onnx(tmp_path / "m.onnx", data={"x": (2, 5, 3), "gain": (2, 1, 1)})
    assert signature(onnx.load(tmp_path / "m.onnx"))[-1] == ("h", 10, [2, 4, 200])


def test_the_command_keeps_a_length_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "m.onnx")
    assert CliRunner().invoke(app, ["export", "m.onnx", "-o", "o.onnx", "--input", "x=N,5,3"]).exit_code == 0
    assert signature(onnx.load("o.onnx"))[0] == ("x", 10, ["batch", 5, 3])


def test_float16_statistics_of_a_batch_norm_do_not_train_when_loaded_back(tmp_path):
    model = parse("(float16[B,2] x) => (float16[B,2] y) { y = BatchNormalization(x, gamma, beta, mean, variance) }")
    for i, name in enumerate(["gamma", "beta", "mean", "variance"]):
        model.graph.initializer.append(numpy_helper.from_array(np.float16([1, 2]) + i, name))
    module_of(model).export_onnx(tmp_path / "m.onnx")
    assert {x.data_type for x in onnx.load(tmp_path / "m.onnx").graph.initializer} == {TensorProto.FLOAT16}
    assert set(module_of(tmp_path / "m.onnx").binding.trained) == {"gamma", "beta"}


def test_decomposed_attention_at_fixed_shapes(tmp_path):
    model = parse("""(float[1,2,5,8] q) => (float[1,2,5,8] y) {
        k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) p = Softmax<axis=-1>(s) y = MatMul(p, q) }""")
    module_of(model).export_onnx(tmp_path / "m.onnx", data={"q": (1, 2, 5, 8)})
    feed = {"q": RNG.standard_normal((1, 2, 5, 8), np.float32)}
    assert_allclose(session(onnx.load(tmp_path / "m.onnx")).run(None, feed), session(model).run(None, feed), atol=1e-5)


@pytest.mark.parametrize("batch", ["B", "1"])
def test_an_empty_key_value_cache(batch, path, tmp_path):
    model = parse(f"""(float[{batch},T,2] x, float[{batch},P,2] past)
        => (float[{batch},T,2] y, float[{batch},S,2] present) <float[2,2] w = {{1,0.5,-1,0.25}}> {{
        new = MatMul(x, w) old = Tanh(past) present = Concat<axis=1>(old, new)
        k = Transpose<perm=[0,2,1]>(present) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, present) }}""")
    net = fei.load_onnx(model)
    module = fei.Module(net.outputs, sym.square(net.outputs["y"]), data=net.inputs, params=net.params)
    feed = {"x": RNG.standard_normal((2, 3, 2), np.float32), "past": np.zeros((2, 0, 2), "f")}
    rows = [session(model).run(None, {name: x[i : i + 1] for name, x in feed.items()}) for i in range(2)]
    expected = [np.concatenate(parts) for parts in zip(*rows, strict=True)]
    for actual in (module.predict(feed).values(), exported(module, tmp_path).run(None, feed)):
        assert_allclose(list(actual), expected, atol=1e-5)
    assert_allclose(module.forward_backward(feed)["loss"].mean(), np.square(expected[0]).mean(), rtol=1e-5)
    with pytest.raises(BadInput, match="x is empty"):
        module.predict_batch({name: x[:0] for name, x in feed.items()})
