"""Which arrays of an ONNX file train, and which layers share one."""

import warnings

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import fei
from fei import sym
from fei.errors import ModelFileError

RNG = np.random.default_rng(0)


def rand(*shape):
    return RNG.normal(size=shape).astype("float32")


def model(body, inputs="float[N,4] x", literals=(), opset=17, producer="", **arrays):
    """The arrays that `literals` lists are stored in Constant nodes. In a name, `__` stands for a dot."""
    imports = f'"": {opset}, "own": 1, "ai.onnx.ml": 1'
    proto = onnx.parser.parse_model(f"<ir_version: 8, opset_import: [{imports}]> g ({inputs}) => (y) {{ {body} }}")
    for name, array in arrays.items():
        tensor = numpy_helper.from_array(np.asarray(array), name.replace("__", "."))
        if name in literals:
            proto.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))
        else:
            proto.graph.initializer.append(tensor)
    for node in proto.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace("__", ".") for name in names]
    proto.producer_name = producer
    return proto


def load_quietly(proto, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return fei.load_onnx(proto, **options)


def gradients(net, proto, x):
    """Those of the sum of the output, which must be ONNX Runtime's."""
    module = fei.Module(net.outputs, sym.sum(net.outputs["y"]), data=net.inputs, params=net.params)
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(module.predict(x), expected, rtol=1e-4, atol=1e-5)
    module.fit({"x": x})
    return module.get_gradients()


def test_weights_in_constant_nodes_train(path):
    arrays = {"w": rand(4, 3), "b": rand(3), "gain": rand(3), "half": np.float32(0.5)}
    proto = model("h = MatMul(x, w) a = Add(h, b) m = Mul(a, gain) y = Mul(m, half)", literals=arrays, **arrays)
    net, x = load_quietly(proto), rand(5, 4)
    found = gradients(net, proto, x)
    assert found.keys() == {"w", "b", "gain"}
    np.testing.assert_allclose(found["w"], np.outer(x.sum(0), arrays["gain"] / 2), atol=1e-5)
    without_params = fei.bind(net.outputs, data=net.inputs).forward({"x": x})["y"]
    np.testing.assert_allclose(without_params, (x @ arrays["w"] + arrays["b"]) * arrays["gain"] / 2, atol=1e-5)


def test_constant_nodes_in_a_branch_train():
    branch = "b () => (r) { w = Constant<value = float[4,1] {0.1, 0.2, 0.3, 0.4}>() r = MatMul(x, w) }"
    proto = model(f"y = If<then_branch = {branch}, else_branch = {branch}>(yes)", yes=True)
    x = rand(2, 4)
    np.testing.assert_allclose(sum(gradients(load_quietly(proto), proto, x).values()).ravel(), x.sum(0), atol=1e-6)


def test_a_constant_node_beside_initializers():
    def mixed(producer):
        body = "h = MatMul(x, w) y = MatMul(h, blur)"
        return model(body, literals=["blur"], producer=producer, w=rand(4, 3), blur=rand(3, 3))

    assert load_quietly(mixed("pytorch")).params.keys() == {"w"}
    with pytest.warns(UserWarning, match="may be constants: 'blur'"):
        assert fei.load_onnx(mixed("other")).params.keys() == {"w", "blur"}
    assert fei.summary(load_quietly(mixed("other"), constants="blur")).untrained == {"blur": "listed in constants"}


@pytest.mark.parametrize(
    "spelling",
    [
        "r = Sqrt(e) s = Div(p1, r) ms = Mul(p3, s) t = Sub(p2, ms) hs = Mul(h, s) y = Add(hs, t)",
        "r = Pow(e, power) s = Mul(r, p1) ms = Mul(s, p3) t = Sub(p2, ms) hs = Mul(h, s) y = Add(hs, t)",
        "r = Sqrt(e) c = Sub(h, p3) n = Div(c, r) g = Mul(n, p1) y = Add(g, p2)",
    ],
)
def test_a_frozen_batch_norm_is_known_by_its_arithmetic(spelling):
    arrays = {"p1": rand(3), "p2": rand(3), "p3": rand(3), "p4": abs(rand(3)), "w": rand(4, 3)}
    body = f"h = MatMul(x, w) v = Identity(p4) e = Add(v, eps) {spelling}"
    proto = model(body, **arrays, eps=np.float32(1e-5), power=np.float32(-0.5))
    net = load_quietly(proto)
    assert gradients(net, proto, rand(2, 4)).keys() == {"w", "p1", "p2"}
    assert fei.summary(net).untrained["p3"] == fei.summary(net).untrained["p4"] == "a statistic of a frozen batch norm"


@pytest.mark.parametrize(
    "spelling",
    [
        "c = Sub(x, p1) n = Div(c, p2)",
        "s = Div(x, full) c = Sub(s, p1) n = Mul(c, p2)",
        "c = Mul(x, p1) n = Add(c, p2)",
    ],
)
def test_the_normalization_of_an_input_does_not_train(spelling):
    arrays = {"p1": rand(1, 3, 1, 1), "p2": abs(rand(3, 1, 1)) + 1, "w": rand(3, 3, 1, 1), "p3": rand(3, 1, 1)}
    body = f"{spelling} h = Conv(n, w) y = Mul(h, p3)"
    proto = model(body, "float[N,3,2,2] x", **arrays, full=np.float32(255))
    assert gradients(load_quietly(proto), proto, rand(2, 3, 2, 2)).keys() == {"w", "p3"}
    assert gradients(load_quietly(proto, trainable="p1"), proto, rand(2, 3, 2, 2)).keys() == {"w", "p1", "p3"}


@pytest.mark.parametrize(
    ("name", "array", "trains"),
    [
        ("target_std", rand(4), False),
        ("policy__log_std", rand(4), True),
        ("encoder__pe", rand(4, 4), False),
        ("table", np.sin(np.arange(4)[:, None] / [1, 2, 3, 4], dtype="f"), False),
        ("causal", np.tri(4, dtype="f"), False),
        ("window", np.tri(4, dtype="f") * -100, False),
        ("pos_embed", rand(4, 4), True),
        ("attention__gamma", np.float32([0.3]), True),
        ("factor", np.float32([0.3]), False),
    ],
)
def test_names_and_values(name, array, trains):
    proto = model(f"h = MatMul(x, w) y = Mul(h, {name})", w=rand(4, 4), **{name: array})
    net, name = load_quietly(proto), name.replace("__", ".")
    assert (name in gradients(net, proto, rand(4, 4)), name in fei.summary(net).untrained) == (trains, not trains)


@pytest.mark.parametrize("value", [np.zeros((4, 4), "f"), rand(4, 4)])
def test_aliases_that_were_parameters_train_apart(value):
    body = "b__weight = Identity(a__weight) h = MatMul(x, a__weight) s = Add(h, x) y = MatMul(s, b__weight)"
    proto, x = model(body, a__weight=value), rand(3, 4)
    found = gradients(load_quietly(proto), proto, x)
    np.testing.assert_allclose(found["a.weight"], np.outer(x.sum(0), value.sum(1)), atol=1e-5)
    np.testing.assert_allclose(found["b.weight"], np.outer((x @ value + x).sum(0), np.ones(4)), atol=1e-5)


def test_an_alias_of_a_trained_norm_stays_shared():
    body = "b__weight = Identity(a__weight) h = LayerNormalization(x, a__weight) y = LayerNormalization(h, b__weight)"
    with pytest.warns(UserWarning, match="train as one.*'a.weight' and 'b.weight'"):
        assert fei.load_onnx(model(body, a__weight=rand(4))).params.keys() == {"a.weight"}
    assert load_quietly(model(body, a__weight=np.ones(4, "f"))).params.keys() == {"a.weight", "b.weight"}


def test_an_unnamed_alias_of_a_trained_weight_stays_shared():
    proto = model("t1 = Identity(w) h = MatMul(x, w) y = MatMul(h, t1)", w=rand(4, 4))
    with pytest.warns(UserWarning, match="train as one.*'w' and 't1'") as seen:
        assert fei.load_onnx(proto).params.keys() == {"w"}
    assert len(seen) == 1


def test_a_constant_filled_array_that_layers_share():
    body = "h = Gemm(x, w, zeros) y = Gemm(h, {}, zeros)"
    arrays = {"w": rand(4, 4), "v": rand(4, 4), "zeros": np.zeros(4, "f")}
    proto = model(body.format("v"), **arrays)
    with pytest.warns(UserWarning, match="'zeros' and 'zeros#2'"):
        found = gradients(fei.load_onnx(proto), proto, rand(3, 4))
    np.testing.assert_allclose([found["zeros"], found["zeros#2"]], [arrays["v"].sum(1) * 3, [3] * 4], atol=1e-5)
    with pytest.warns(UserWarning, match="one array in the file"):  # the same layer twice
        assert fei.load_onnx(model(body.format("w"), **arrays)).params.keys() == {"w", "zeros"}


@pytest.mark.parametrize("is_transposed", [True, False])
def test_an_embedding_stored_twice_is_tied(is_transposed, path):
    table, ids = rand(6, 3), np.array([1, 4, 1])
    last = "MatMul(h, head)" if is_transposed else "Gemm<transB = 1>(h, head)"
    head = table.T.copy() if is_transposed else table
    proto = model(f"h = Gather(embed, x) y = {last}", "int64[N] x", head=head, embed=table)
    expected = np.tile(table[ids].sum(0), (6, 1))
    np.add.at(expected, ids, table.sum(0))
    with pytest.warns(UserWarning, match="a Module trains them as one: 'embed' and 'head'"):
        net = fei.load_onnx(proto)

    def module(net, params=None, **options):
        y = net.outputs["y"]
        return fei.Module(y, y.sum(), data=net.inputs, params=net.params | (params or {}), **options)

    tied = module(net)
    tied.forward_backward({"x": ids})
    assert tied.get_params().keys() == {"embed"}
    np.testing.assert_allclose(tied.get_gradients()["embed"], expected, atol=1e-5)
    assert module(net, fixed="*").get_params().keys() == {"embed"}
    # An executor differentiates with respect to each of the file's arrays.
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    parts = executor.backward({"y": np.ones_like(executor.forward({"x": ids})["y"])})
    np.testing.assert_allclose(
        parts["embed"] + (parts["head"].T if is_transposed else parts["head"]), expected, atol=1e-5
    )
    for apart in (
        module(load_quietly(proto, trainable="head")),
        module(net, fixed="embed"),
        module(net, {"head": -head}),
    ):
        assert apart.get_params().keys() == {"embed", "head"}


def test_other_equal_weights_stay_apart():
    w = rand(4, 4)
    with pytest.warns(UserWarning, match="may be one tied weight: 'w' and 'v'"):
        assert fei.load_onnx(model("h = MatMul(x, w) y = MatMul(h, v)", w=w, v=w)).params.keys() == {"w", "v"}


def test_rounding_that_stops_a_gradient_is_a_warning():
    proto = model("h = MatMul(x, w) r = Round(h) y = Add(r, h)", w=rand(4, 4))
    with pytest.warns(UserWarning, match="pass no gradient.*'r'"):
        fei.load_onnx(proto)
    load_quietly(proto, constants="w")


def test_the_summary_says_why():
    net = fei.load_onnx(model("c = Sub(x, p) y = MatMul(c, w)", p=rand(4), w=rand(4, 2)))
    assert str(fei.summary(net)).splitlines()[-2:] == [
        "Trained        w",
        "Not trained    p (a mean or a deviation that normalizes an input)",
    ]


def test_a_file_is_cut_before_what_cannot_run():
    w, x = rand(4, 2), rand(3, 4)
    proto = model("logits = MatMul(x, w) a = own.Odd(logits) y = Gather(words, a)", w=w, words=np.array(["a"], object))
    net = fei.load_onnx(proto)
    cut = fei.Module(net.outputs.get_internals()["logits"], data=net.inputs, params=net.params)
    np.testing.assert_allclose(cut.predict(x), x @ w, atol=1e-6)
    with pytest.raises(ModelFileError, match=r"(?s)cut the model.*own\.Odd.*reads text"):
        fei.Module(net.outputs, data=net.inputs, params=net.params)


def test_a_classifiers_scores_stay_a_matrix_and_its_text_is_left_out():
    body = """p = MatMul(x, w) y = ai.onnx.ml.ZipMap<classlabels_strings = ["a", "b"]>(p)
    best = ArgMax<axis = 1>(p) label = ai.onnx.ml.ArrayFeatureExtractor(words, best)"""
    w, x = rand(4, 2), rand(3, 4)
    proto = model(body, w=w, words=np.array(["a", "b"], object))
    proto.graph.output[0].type.sequence_type.elem_type.map_type.key_type = onnx.TensorProto.STRING
    proto.graph.output.append(helper.make_tensor_value_info("label", onnx.TensorProto.STRING, [None]))
    with pytest.warns(UserWarning, match="left out: 'label'"):
        net = fei.load_onnx(proto)
    np.testing.assert_allclose(fei.Module(net.outputs, data=net.inputs, params=net.params).predict(x), x @ w, atol=1e-6)


@pytest.mark.parametrize(
    ("node", "formula"),
    [
        ("Add<broadcast = 1, axis = 1>", np.add),
        ("Div<broadcast = 1, axis = 1>", np.divide),
        ("Greater<broadcast = 1, axis = 1>", np.greater),
        ("PRelu", lambda x, b: np.where(x > 0, x, x * b)),
    ],
)
def test_broadcasting_before_opset_7(node, formula):
    x, b = rand(2, 3, 3, 3), rand(3)
    net = fei.load_onnx(model(f"y = {node}(x, b)", "float[2,3,3,3] x", opset=6, b=b))
    found = fei.bind(net.outputs, data=net.inputs, params=net.params).forward({"x": x})["y"]
    np.testing.assert_allclose(found, formula(x, b[:, None, None]), rtol=1e-5)


@pytest.mark.parametrize("node", ["Pad<paddings = [0, 1, 0, 1]>(x)", "Concat(x, x)", "Reshape<shape = [-1]>(x)"])
def test_the_first_opsets_are_refused_where_they_differ(node):
    with pytest.raises(ModelFileError, match=r"from opset|lacks the attribute"):
        fei.load_onnx(model(f"y = {node}", opset=1))


@pytest.mark.parametrize("is_model_shared", [True, False])
def test_external_data_among_a_hub_caches_shared_blobs(tmp_path, is_model_shared):
    w, snapshot = rand(4, 2), tmp_path / "hub/repo/snapshots/main/onnx"
    for folder in (snapshot, tmp_path / "hub/repo/blobs", tmp_path / "hub/blobs/ab"):
        folder.mkdir(parents=True)
    proto = model("y = MatMul(x, w)", w=w)
    onnx.save(proto, snapshot / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name, is_shared in (("m.onnx", is_model_shared), ("data", True)):
        blob = (snapshot / name).rename(tmp_path / "hub/repo/blobs" / f"{name}-hash")
        (snapshot / name).symlink_to(blob)
        if is_shared:
            blob.symlink_to(blob.rename(tmp_path / "hub/blobs/ab" / blob.name))
    (tmp_path / "link.onnx").symlink_to(snapshot / "m.onnx")
    for file in (snapshot / "m.onnx", tmp_path / "link.onnx"):
        assert (fei.load_onnx(file).params["w"] == w).all()
    blob.unlink()
    blob.symlink_to((tmp_path / "hub/blobs/ab" / blob.name).rename(tmp_path / "elsewhere"))
    with pytest.raises(ModelFileError, match="outside"):
        fei.load_onnx(snapshot / "m.onnx")


@pytest.mark.parametrize("labels", ["classlabels_int64s = [7, 9, 11]", 'classlabels_strings = ["a", "b", "c"]'])
def test_a_scaled_decision_tree(labels):
    tree = """nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2], nodes_featureids = [1, 0, 0],
    nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.5, 0.0, 0.0], nodes_truenodeids = [1, 0, 0],
    nodes_falsenodeids = [2, 0, 0], class_treeids = [0, 0], class_nodeids = [1, 2], class_ids = [0, 1],
    class_weights = [1.0, 1.0]"""
    body = f"""s = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(x)
    label, p = ai.onnx.ml.TreeEnsembleClassifier<{tree}, {labels}>(s) y = ai.onnx.ml.ArrayFeatureExtractor(p, second)"""
    net, x = fei.load_onnx(model(body, second=[1])), np.float32([[0, 1.2, 0, 0], [0, 1.3, 0, 0], [9, 0, 9, 9]])
    assert fei.Module(net.outputs, data=net.inputs).predict(x).tolist() == [[0], [1], [0]]
