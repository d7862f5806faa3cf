import json

import numpy as np
import pytest

import fei
from fei import sym
from tests.formats.from_mxnet.mxnet_files import Model, run, run_export


@pytest.fixture(autouse=True)
def plain_path(monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def classifier():
    model = Model()
    x = model.add("Convolution", "data", "conv_weight", kernel=(1, 1), num_filter=4, no_bias=True, name="conv")
    x = model.add("BatchNorm", x, "bn_gamma", "bn_beta", name="bn")  # as in old files, without statistics
    x = model.add("Flatten", model.add("Pooling", x, global_pool=True, pool_type="avg"), name="flat")
    x = model.add("FullyConnected", x, "fc_weight", "fc_bias", num_hidden=3, name="fc")
    model.add("SoftmaxOutput", x, "softmax_label", name="softmax")
    return model


def test_fine_tuning(tmp_path):
    rng = np.random.default_rng(0)
    params = {"conv_weight": rng.normal(size=(4, 2, 1, 1)), "fc_weight": rng.normal(size=(3, 4)), "fc_bias": [1, 2, 3]}
    params |= {f"bn_{name}": rng.uniform(0.5, 1, 4) for name in ("gamma", "beta", "moving_mean", "moving_var")}
    net = classifier().load(tmp_path, params)
    assert (list(net.outputs), net.inputs, net.labels) == (["softmax_output"], {"data": None}, ("softmax_label",))

    x = rng.normal(size=(32, 2, 3, 3)).astype("float32")
    pooled = x.mean((2, 3)) @ params["conv_weight"][:, :, 0, 0].T
    pooled = (pooled - params["bn_moving_mean"]) / np.sqrt(params["bn_moving_var"] + 1e-3) + params["bn_beta"]
    np.testing.assert_allclose(run(net, {"data": x})[0], softmax(pooled @ params["fc_weight"].T + [1, 2, 3]), atol=1e-5)

    features = net.outputs.get_internals()["flat_output"]
    logits = sym.fully_connected(features, 2, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("y"))
    module = fei.Module(logits, loss, data={"data": (None, 2, 3, 3)}, labels=["y"], params=net.params, fixed=[features])
    adam, metrics = fei.optim.Adam(0.2), [fei.metrics.Accuracy()]
    for _ in range(60):
        scores = module.fit_and_eval((x, x.mean((1, 2, 3)) > 0), adam, metrics)
    assert scores["accuracy"] > 0.9
    module.save(tmp_path / "tuned")
    loaded = fei.Module.load(tmp_path / "tuned")
    trained = loaded.get_params()
    for name in trained.keys() & params.keys():
        np.testing.assert_array_equal(trained[name], net.params[name])
    expected = pooled @ trained["head.weight"].T + trained["head.bias"]
    np.testing.assert_allclose(loaded.predict(x), expected, atol=1e-4)
    np.testing.assert_allclose(run_export(loaded, tmp_path, {"data": x[:5]})[0], expected[:5], atol=1e-4)


def test_the_graph_alone_gets_its_shapes_and_defaults_from_the_data(tmp_path):
    net = classifier().load(tmp_path)
    assert net.outputs.list_auxiliary_states() == ["bn_moving_mean", "bn_moving_var"]
    params = fei.Module(net.outputs, net.loss, data={"data": (None, 5, 3, 3)}, labels=net.labels).get_params()
    assert params["conv_weight"].shape == (4, 5, 1, 1) and params["conv_weight"].any()
    assert (params["bn_moving_var"] == 1).all() and not params["fc_bias"].any()


def test_attributes_carry_over(tmp_path):
    model = Model()
    model.add("null", name="data", __shape__=(1, 3))
    xavier = json.dumps(["xavier", {"rnd_type": "gaussian", "factor_type": "in", "magnitude": 4}])
    model.add("null", name="w", __shape__=(500, 0), lr_mult=0.5, __init__=xavier)
    model.add("null", name="b", __wd_mult__=2, __init__="Constant_b_1404")
    model.add("FullyConnected", "data", "w", "b", num_hidden=500)
    net = model.load(tmp_path)
    attrs = net.outputs.attr_dict()
    assert (net.inputs, attrs["w"]["__lr_mult__"], attrs["b"]) == ({"data": (1, 3)}, "0.5", {"__wd_mult__": "2.0"})
    assert fei.Module(net.outputs, data={"data": (8, 3)}).get_params()["w"].var() == pytest.approx(4 / 3, rel=0.15)


@pytest.mark.parametrize(
    ("op", "attrs", "label", "gradient"),
    [
        ("SoftmaxOutput", {"grad_scale": 2}, [0, 2], lambda x: 2 * (softmax(x) - [[1, 0, 0], [0, 0, 1]])),
        ("Softmax", {"smooth_alpha": 0.2}, [0, 0], lambda x: softmax(x) - [0.8, 0.1, 0.1]),
        ("LinearRegressionOutput", {}, np.ones((2, 3)), lambda x: (x - 1) / 3),
        ("LogisticRegressionOutput", {}, np.zeros((2, 3)), lambda x: 1 / (1 + np.exp(-x)) / 3),
        ("MAERegressionOutput", {}, np.zeros((2, 3)), lambda x: np.sign(x) / 3),
        ("SVMOutput", {"use_linear": 1, "margin": 9}, [1, 1], lambda x: np.array([[1, -1, 1]] * 2)),
    ],
)
def test_a_loss_head_trains_with_its_gradient_over_the_batch_size(tmp_path, op, attrs, label, gradient):
    model, x = Model(), np.random.default_rng(0).normal(size=(2, 3))
    model.add(op, "data", "answer", **attrs)
    net = model.load(tmp_path)
    executor = fei.bind(net.loss, data={"data": x.shape}, labels=net.labels, input_grads=["data"])
    executor.forward({"data": x, "answer": label})
    np.testing.assert_allclose(executor.backward()["data"], gradient(x) / 2, atol=1e-6)


@pytest.mark.parametrize("knows_rank", [True, False])
def test_metrics_follow_a_segmentation_loss_head(tmp_path, knows_rank):
    model, rng = Model(), np.random.default_rng(0)
    logits = model.add("Reshape", "data", shape=(0, 0, 0, 0)) if knows_rank else "data"
    model.add("SoftmaxOutput", logits, "y", multi_output=True, use_ignore=True, ignore_label=3, normalization="valid")
    net, x, y = model.load(tmp_path), rng.normal(size=(2, 3, 4, 5)), rng.integers(0, 4, (2, 4, 5))
    module = fei.Module(net.outputs, net.loss, data={"data": x.shape}, labels=net.labels)
    # With no layer to give the rank, metrics find the class axis but not the ignored label.
    scores = module.score([{"data": x, "y": y}], [fei.metrics.Accuracy(ignore_label=None if knows_rank else 3)])
    assert scores["accuracy"] == pytest.approx((x.argmax(1) == y)[y != 3].mean())


def test_a_deep_unrolled_network_with_a_state_of_unknown_batch_size(tmp_path):
    model = Model()
    state = model.add("_zeros", shape=(0, 2))
    steps = model.add("SliceChannel", "data", num_outputs=2, squeeze_axis=1, name="steps")
    for i in range(2):
        joined = model.add("Concat", (steps, i), state, dim=1)
        state = model.add("FullyConnected", joined, "w", no_bias=True, num_hidden=2)
    for _ in range(1800):
        state = model.add("_copy", state, name="fwd")
    x, w = np.arange(6.0).reshape(3, 2, 1), np.arange(6.0).reshape(2, 3)
    net = model.load(tmp_path, {"w": w})
    assert {"steps_output1", "fwd_output", "fwd_output#1800"} <= set(net.outputs.get_internals())
    expected = np.hstack([x[:, 1], x[:, 0] @ w[:, :1].T]) @ w.T
    module = fei.Module(net.outputs, data={"data": (None, 2, 1)}, params=net.params)
    np.testing.assert_allclose(run_export(module, tmp_path, {"data": x})[0], expected)


def test_gluon_rnn_weights_get_their_shapes(tmp_path):
    model = Model()
    names = [f"l{i}_{source}_{kind}" for kind in ("weight", "bias") for i in range(2) for source in ("i2h", "h2h")]
    flat = model.add("_rnn_param_concat", *[model.add("Reshape", name, shape=-1) for name in names], dim=0)
    state = model.add("_zeros", shape=(2, 0, 3))
    rnn = model.add("RNN", "data", flat, state, mode="rnn_tanh", state_size=3, num_layers=2, state_outputs=1, name="r")
    net = model.load(tmp_path, heads=[(rnn, 0), (rnn, 1)])
    assert list(net.outputs) == ["r_output", "r_state"]
    module = fei.Module(net.outputs, data={"data": (None, None, 5)})
    p, x = module.get_params(), np.random.default_rng(0).normal(size=(4, 2, 5))
    h = np.zeros((2, 2, 3))
    for y in x:
        for i in range(2):
            y = h[i] = np.tanh(y @ p[f"l{i}_i2h_weight"].T + h[i] @ p[f"l{i}_h2h_weight"].T)
    np.testing.assert_allclose(module.forward_only({"data": x})["r_state"], h, atol=1e-5)
    np.testing.assert_allclose(run_export(module, tmp_path, {"data": x})[1], h, atol=1e-5)
