"""Files with a batch of 1, given several samples. The reference is ONNX Runtime on one sample at a time."""

import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import fei
from fei import sym
from fei.errors import ShapeNotAgree

ROWS = 3


def parse(inputs, nodes, opset=18, outputs=("y",), **arrays):
    """A tuple is the shape of a random weight, and a list holds integers."""
    results = ", ".join(f"float[?] {name}" for name in outputs)
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => ({results}) {{{nodes}}}'
    )
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    rng, read = np.random.default_rng(1), {name for node in model.graph.node for name in node.input}
    for name in sorted(read & arrays.keys()):
        value = arrays[name]
        array = rng.standard_normal(value, np.float32) / 2 if isinstance(value, tuple) else np.asarray(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def module_of(model):
    net = fei.load_onnx(model)
    return fei.Module(net.outputs, data=net.inputs, params=net.params, threads=1)


def exported(module, folder):
    module.export_onnx(folder / "export.onnx")
    return session(onnx.load(folder / "export.onnx"))


def per_sample(model, input_axes=None):
    """A batch, and for each output the results of its samples."""
    runtime, rng = session(model), np.random.default_rng(0)
    shapes = {x.name: [size if isinstance(size, int) else 6 for size in x.shape] for x in runtime.get_inputs()}
    rows = [{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(ROWS)]
    batch = {name: np.concatenate([row[name] for row in rows], (input_axes or {}).get(name, 0)) for name in shapes}
    return batch, list(zip(*(runtime.run(None, row) for row in rows), strict=True))


def check(model, folder, input_axes=None, output_axes=(0,), dynamic=True):
    batch, results = per_sample(model, input_axes)
    module, expected = module_of(model), list(map(np.concatenate, results, output_axes))
    for found, wanted in zip(module.forward_only(batch).values(), expected, strict=True):
        assert_allclose(found, wanted, atol=2e-5, strict=True)
    runtime = exported(module, folder)
    assert ("N" in runtime.get_inputs()[0].shape) == dynamic
    if not dynamic:
        batch, expected = {name: x[:1] for name, x in batch.items()}, [rows[0] for rows in results]
    for found, wanted in zip(runtime.run(None, batch), expected, strict=True):
        assert_allclose(found, wanted, atol=2e-5, strict=True)


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_stacked_recurrent_layers_with_a_stored_state(kind, gates, directions, path, tmp_path):
    settings = f'hidden_size=4, direction="{["forward", "bidirectional"][directions - 1]}"'
    settings += ", linear_before_reset=1" * (kind == "GRU")
    states = "state, state" if kind == "LSTM" else "state"
    nodes = f"""steps = Transpose<perm=[1,0,2]>(x)
        a = {kind}<{settings}>(steps, w0, r, , , {states})
        b = Transpose<perm=[0,2,1,3]>(a)
        c = Reshape(b, shape)
        d, last = {kind}<{settings}>(c, w1, r, , , {states})
        e = Transpose<perm=[2,0,1,3]>(d)
        y = Reshape(e, flat)"""
    weights = {name: (directions, 4 * gates, size) for name, size in (("w0", 2), ("w1", 4 * directions), ("r", 4))}
    shapes = {"state": (directions, 1, 4), "shape": [5, 1, 4 * directions], "flat": [1, -1]}
    check(parse("float[1,5,2] x", nodes, outputs=("y", "last"), **weights, **shapes), tmp_path, output_axes=(0, 1))


def test_a_time_major_model_with_its_state_as_an_input(path, tmp_path):
    nodes = "a, last = GRU<hidden_size=4>(x, w, r, , , h) y = Reshape(a, shape)"
    model = parse(
        "float[5,1,2] x, float[1,1,4] h", nodes, 18, ("y", "last"), w=(1, 12, 2), r=(1, 12, 4), shape=[5, 1, 4]
    )
    check(model, tmp_path, {"x": 1, "h": 1}, (1, 1))


def test_a_time_major_model_that_merges_the_batch_with_time(tmp_path):
    nodes = "a = Reshape(x, merged) b = Gemm(a, w) c = Reshape(b, apart) y = Softmax<axis=0>(c)"
    check(parse("float[5,1,2] x", nodes, merged=[5, 2], w=(2, 4), apart=[5, 1, 4]), tmp_path, {"x": 1}, (1,))


def detector(image="1,3,4,4"):
    nodes = """a = Conv(x, w) b = Conv<strides=[2,2]>(x, w)
        c = Transpose<perm=[0,2,3,1]>(a) d = Transpose<perm=[0,2,3,1]>(b)
        e = Reshape(c, shape) f = Reshape(d, shape) y = Concat<axis=1>(e, f)"""
    return parse(f"float[{image}] x", nodes, w=(4, 3, 1, 1), shape=[1, -1, 2])


@pytest.mark.parametrize("image", ["1,3,4,4", "1,3,H,W", "1,3,N,N"])
def test_a_detector_keeps_its_images_apart(image, path, tmp_path):
    batch, (results,) = per_sample(detector(image))
    module = module_of(detector(image))
    module.save(tmp_path / "saved.fei")
    assert_allclose(fei.Module.load(tmp_path / "saved.fei").predict(batch), np.concatenate(results), atol=1e-5)
    assert_allclose(exported(module, tmp_path).run(None, batch)[0], np.concatenate(results), atol=1e-5)


def test_the_gradient_of_a_batch_is_the_mean_over_its_samples(path):
    net, (batch, _) = fei.load_onnx(detector()), per_sample(detector())
    loss = sym.tanh(net.outputs["y"]).sum((1, 2))
    module = fei.Module(net.outputs, loss, data=net.inputs, params=net.params, threads=1)

    def gradient(x):
        module.fit(x)
        return module.get_gradients()["w"]

    assert_allclose(gradient(batch["x"]), np.mean([gradient(row[None]) for row in batch["x"]], 0), atol=1e-5)


def test_a_batch_norm_saved_in_training_mode_sees_the_whole_batch():
    nodes = "y, m, v = BatchNormalization<training_mode=1>(x, gamma, beta, mean, variance)"
    arrays = {"gamma": np.float32([1, 1]), "beta": np.float32([0, 0]), "mean": (2,), "variance": np.float32([1, 2])}
    net = fei.load_onnx(parse("float[1,2,4] x", nodes, **arrays))
    module = fei.Module(net.outputs, net.outputs["y"].sum(), data=net.inputs, params=net.params)
    x = np.random.default_rng(0).standard_normal((ROWS, 2, 4))
    expected = (x - x.mean((0, 2), keepdims=True)) / x.std((0, 2), keepdims=True)
    assert_allclose(module.fit(x)["y"], expected, atol=1e-4)


ARRAYS = {
    **{"zero": np.int64(0), "first": [0], "second": [1], "pair": [2, 0], "ends": [1, 3], "flat": [1, -1]},
    **{"token": (1, 1, 4), "matrix": (4, 4), "vector": (4,), "tall": (5, 1, 1), "one": [1, 1, 4], "twice": [2, 1, 2]},
    **{"pads": [0, 1, 0, 0, 0, 2], "more": [1, 0, 0, 0, 0, 0], "sizes": [1, 3, 8], "other": [2, 3, 4], "k": [2]},
    "places": [[[0, 2], [0, -3]]],
    **{
        "scales": np.float32([1, 1, 2]),
        "scale": np.float32(0.1),
        "rows": [3, 4],
        "whole": (1, 3, 4),
        "wide": [2, 1, 1],
    },
}
# Each takes x of (1, 3, 4), and gives the samples on axis 0.
BATCHED = {
    "class token": "a = Expand(token, one) y = Concat<axis=1>(a, x)",
    "token by shape": """s = Shape<end=1>(x) t = Concat<axis=0>(s, second, second)
        a = Tile(token, t) y = Concat<axis=1>(x, a)""",
    "flatten": "y = Reshape(x, flat)",
    "flatten all": "y = Flatten<axis=0>(x)",
    "first sample": "a = Gather(x, zero) b = MatMul(a, matrix) y = Unsqueeze(b, first)",
    "squeeze all": "a = Squeeze(x) b = Softmax<axis=0>(a) y = Unsqueeze(b, first)",
    "mean of all": "m = ReduceMean<keepdims=0>(x) n = Neg(m) y = Sub(x, n)",
    "size": "s = Size(x) f = Cast<to=1>(s) y = Div(x, f)",
    "broadcast over the batch axis": "y = Mul(x, tall)",
    "concat on the batch axis": "a = Neg(x) b = Concat<axis=0>(x, a) y = ReduceMax(b, first)",
    "tile": "y = Tile(x, twice)",
    "expand": "y = Expand(x, wide)",
    "slice of the batch axis": "y = Slice(x, first, second, first)",
    "pad": "y = Pad(x, pads)",
    "resize to sizes": "y = Resize(x, , , sizes)",
    "resize by scales": "y = Resize(x, , scales)",
    "gram matrix": "a = Reshape(x, rows) b = Transpose(a) y = MatMul(b, a)",
    "weights first": "a = Transpose<perm=[0,2,1]>(x) y = MatMul(matrix, a)",
    "vector": "y = MatMul(x, vector)",
    "einsum": 'y = Einsum<equation="btc,bsc,c->ts">(x, x, vector)',
    "norm over all": "y = LayerNormalization<axis=0>(x, whole)",
    "lookup": "i = ArgMax<axis=2, keepdims=0>(x) y = Gather(matrix, i)",
    "coordinates": "y = GatherND(x, places)",
    "top": "v, i = TopK(x, k) y = GatherElements<axis=2>(x, i)",
    "quantized": "q = QuantizeLinear(x, scale) y = DequantizeLinear(q, scale)",
    "cast like": "a = CastLike(second, x) y = Add(x, a)",
}
ONE_AT_A_TIME = {
    "pad of the batch axis": "y = Pad(x, more)",
    "resize of the batch axis": "y = Resize(x, , , other)",
    "own indices": "a = ReduceSum<keepdims=0>(x, pair) i = ArgMax<keepdims=0>(a) y = Gather<axis=1>(x, i)",
    "own limit": "m = ReduceMean<keepdims=0>(x) y = Clip(x, m)",
    "own range": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "sequence": "s = SplitToSequence<axis=1>(x) y = SequenceAt(s, zero)",
    "branch": """m = ReduceMean<keepdims=0>(x) c = Greater(m, scale)
        y = If(c) <then_branch = a () => (float[1,3,4] p) {p = Neg(x)},
            else_branch = b () => (float[1,3,4] q) {q = Abs(x)}>""",
}


@pytest.mark.filterwarnings("ignore:in the ONNX model")  # which arrays train does not matter here
@pytest.mark.parametrize("name", [*BATCHED, *ONE_AT_A_TIME])
def test_each_sample_gets_what_it_would_get_alone(name, path, tmp_path):
    model = parse("float[1,3,4] x", (BATCHED | ONE_AT_A_TIME)[name], **ARRAYS)
    check(model, tmp_path, dynamic=name in BATCHED)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("order", ["0,1,2", "1,0,2", "2,1,0"])
def test_operators_along_any_axis_with_the_batch_on_any_axis(order, axis, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    nodes = [
        f"Softmax<axis={axis}>(t)",
        f"Concat<axis={axis - 3}>(t, t)",
        f"Flatten<axis={axis}>(t)",
        f"Gather<axis={axis}>(t, zero)",
        f"Gather<axis={axis}>(t, zeros)",
        f"LpNormalization<axis={axis}>(t)",
        "ReduceSum(t, axes)",
        "ReduceMax<keepdims=0>(t, axes)",
        "CumSum(t, axes)",
        "Slice(t, first, second, axes)",
        "Unsqueeze(t, axes)",
    ]
    body = " ".join(f"a{i} = {node} y{i} = Reshape(a{i}, flat)" for i, node in enumerate(nodes))
    names, arrays = [f"y{i}" for i in range(len(nodes))], ARRAYS | {"axes": [axis], "zeros": [[0, -1]]}
    model = parse("float[1,3,4] x", f"t = Transpose<perm=[{order}]>(x) {body}", outputs=names, **arrays)
    batch, results = per_sample(model)
    for node, found, rows in zip(nodes, module_of(model).forward_only(batch).values(), results, strict=True):
        assert_allclose(found, np.concatenate(rows), atol=1e-5, err_msg=node, strict=True)


def test_a_scalar_for_each_sample_becomes_a_vector_but_not_in_the_export(tmp_path):
    model = parse("float[1,3,4] x", "y = ReduceSum<keepdims=0>(x)")
    batch, (results,) = per_sample(model)
    assert_allclose(module_of(model).predict(batch), results, atol=1e-5)
    runtime = exported(module_of(model), tmp_path)
    assert (runtime.get_inputs()[0].shape, runtime.get_outputs()[0].shape) == ([1, 3, 4], [])


def test_results_whose_shape_depends_on_the_sample_are_refused():
    model = parse("float[1,6] x", "a = Floor(x) y = Unique(a)")
    with pytest.raises(ShapeNotAgree, match="one sample at a time"):
        module_of(model).predict(per_sample(model)[0])


def test_inputs_with_different_numbers_of_samples():
    module, x = module_of(parse("float[1,2] a, float[1,2] b", "y = Add(a, b)")), np.arange(6.0).reshape(3, 2)
    assert_allclose(module.forward_only({"a": x, "b": x[1:2]})["y"], x + x[1])
    with pytest.raises(ShapeNotAgree, match="3 samples, and another has 2"):
        module.forward_only({"a": x, "b": x[:2]})


@pytest.mark.parametrize("count", [2, ROWS])
def test_a_dynamic_input_beside_a_batch_of_1(count, tmp_path):
    nodes = "a = Reshape(x, flat) b = Gemm<transB=1>(a, prompts) y = Reshape(b, flat)"
    module, rng = module_of(parse("float[1,2,2] x, float[P,4] prompts", nodes, **ARRAYS)), np.random.default_rng(0)
    x, prompts = rng.random((ROWS, 2, 2)), rng.random((count, 4))
    assert_allclose(module.forward_only({"x": x, "prompts": prompts})["y"], x.reshape(ROWS, 4) @ prompts.T, atol=1e-5)
    assert [x.shape for x in exported(module, tmp_path).get_inputs()] == [[1, 2, 2], ["P", 4]]


def test_a_dynamic_input_as_long_as_the_batch_is_paired_with_it_or_refused():
    x, inputs = np.arange(6.0).reshape(ROWS, 2), "float[1,2] x, float[B,2] other"
    module = module_of(parse(inputs, "a = Mul(x, other) y = Reshape(a, flat)", flat=[1, -1]))
    assert_allclose(module.forward_only({"x": x, "other": x})["y"], x * x)
    with pytest.raises(ShapeNotAgree, match="not clear"):
        module_of(parse(inputs, "y = Concat<axis=0>(x, other)")).forward_only({"x": x, "other": x})


@pytest.mark.parametrize(("shape", "order"), [("2,3,4", "0,1,2"), ("1,3,4", "1,0,2")])
def test_a_stored_1_that_is_not_the_batch_stays(shape, order):
    model = parse(f"float[{shape}] x", f"t = Transpose<perm=[{order}]>(x) y = Resize(t, , , sizes)", sizes=[1, 1, 8])
    feed = {"x": per_sample(model)[0]["x"][: int(shape[0])]}
    assert_allclose(module_of(model).forward_only(feed)["y"], session(model).run(None, feed)[0], strict=True)


def test_a_stored_batch_of_another_size_stays_fixed_in_the_export(tmp_path):
    net = fei.load_onnx(parse("float[2,4,3] x", "y = Reshape(x, shape)", shape=[2, -1, 3]))
    for data in (net.inputs, {"x": (None, 4, 3)}):
        assert exported(fei.Module(net.outputs, data=data), tmp_path).get_inputs()[0].shape == [2, 4, 3]


def test_a_module_with_an_open_batch_exports_the_batch_that_it_can(tmp_path):
    net = fei.load_onnx(parse("float[1,3,4] x", ONE_AT_A_TIME["own limit"]))
    assert exported(fei.Module(net.outputs, data={"x": (None, 3, 4)}), tmp_path).get_inputs()[0].shape == [1, 3, 4]


def test_the_batch_is_followed_through_inserted_layers():
    model = parse("float[1,3,4] x", "a = Transpose<perm=[1,0,2]>(x) b = Neg(a) y = Reshape(b, flat)", **ARRAYS)
    outputs, (batch, (results,)) = fei.load_onnx(model).outputs, per_sample(model)
    outputs = outputs.substitute({"x": sym.variable("raw") * 2})
    outputs = outputs.substitute({"b": outputs.get_internals()["b"] * 3})
    found = fei.Module(outputs, data={"raw": (None, 3, 4)}).predict(batch["x"])
    assert_allclose(found, 6 * np.concatenate(results), atol=1e-5)


def test_a_graph_saved_with_no_record_of_its_batch_still_takes_a_batch():
    nodes = "a = Resize(x, , , sizes) y = Reshape(a, shape)"
    model = parse("float[1,3,4] x", nodes, sizes=[1, 3, 8], shape=[1, 24])
    saved = json.loads(fei.load_onnx(model).outputs.to_json())
    for node in saved["nodes"]:
        for key in ("batch_axes", "literal", "source"):
            node["settings"].pop(key, None)
    batch, (results,) = per_sample(model)
    module = fei.Module(sym.from_json(json.dumps(saved)), data={"x": (1, 3, 4)})
    assert_allclose(module.predict(batch), np.concatenate(results))


def test_a_state_stored_for_one_sample_serves_a_dynamic_batch(path):
    nodes = 'y = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, , , state, state)'
    model = parse("float[5,B,2] x", nodes, w=(2, 16, 2), r=(2, 16, 4), state=(2, 1, 4))
    x = np.random.default_rng(0).standard_normal((5, ROWS, 2), np.float32)
    expected = [session(model).run(None, {"x": x[:, i : i + 1]})[0] for i in range(ROWS)]
    assert_allclose(module_of(model).forward_only({"x": x})["y"], np.concatenate(expected, 2), atol=1e-5)
