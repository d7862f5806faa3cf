"""`_foreach`, `_while_loop` and `_cond`, laid out as MXNet 1.9 saves them."""

import numpy as np
import pytest

import fei
from fei.errors import ModelFileError
from tests.formats.from_mxnet.mxnet_files import Model, run, run_export

RNG = np.random.default_rng(0)
PARAMS = {"fc_weight": RNG.normal(size=(3, 3)).astype("float32"), "fc_bias": RNG.normal(size=3).astype("float32")}
X = RNG.normal(size=(4, 2, 3)).astype("float32")


def dense(model, x):
    return model.add("FullyConnected", x, "fc_weight", "fc_bias", num_hidden=3, name="fc")


def affine(x, w=PARAMS["fc_weight"]):
    return x @ w.T + PARAMS["fc_bias"]


def branch(model, x, condition):
    """fc(x) if the condition holds, and otherwise -x."""
    test, yes, no = Model(), Model(), Model()
    test.add("_copy", "c"), dense(yes, "x"), no.add("negative", "x")
    places = {"cond_input_locs": [0], "then_input_locs": [1, 2, 3], "else_input_locs": [1]}
    graphs = [test.text(), yes.text(), no.text()]
    return model.add("_cond", condition, x, *PARAMS, subgraphs=graphs, num_outputs=1, name="if", **places)


def recurrent(**changes):
    step, model = Model(), Model()
    state = step.add("null", name="state")
    row = step.add("null", name="row")
    chosen = branch(step, row, step.add("_greater_scalar", step.add("sum", row), scalar=0))
    state = step.add("tanh", step.add("elemwise_add", chosen, state))
    graph = step.text([step.add("_mul_scalar", state, scalar=2), state])
    attrs = {"in_data_locs": [1], "in_state_locs": [0], "remain_locs": [2, 3], "num_out_data": 1, "num_outputs": 2}
    zeros = model.add("_zeros", shape=(0, 3))
    loop = model.add("_foreach", "data", zeros, *PARAMS, subgraphs=[graph], name="loop", **attrs | changes)
    return model, [(loop, 0), (loop, 1)]


def recurrent_formula(x, w=PARAMS["fc_weight"]):
    states = [0]
    for row in x:
        states.append(np.tanh((affine(row, w) if row.sum() > 0 else -row) + states[-1]))
    return 2 * np.array(states[1:]), states[-1]


def doubling():
    """While i < data[0, 0, 0], it gives h and goes on with fc(h)."""
    test, step, model = Model(), Model(), Model()
    test.add("broadcast_lesser", "i", "bound")
    heads = [step.add("_copy", "h"), None, dense(step, "h")]
    heads[1] = step.add("_plus_scalar", "i", scalar=1)
    bound = model.add("Reshape", model.add("slice", "data", begin=(0, 0, 0), end=(1, 1, 1)), shape=(1,))
    inputs = [model.add("_zeros", shape=(1,)), bound, model.add("sum", "data", axis=0), *PARAMS]
    attrs = {"cond_input_locs": [0, 1], "func_input_locs": [2, 3, 4, 0], "func_var_locs": [3, 0], "max_iterations": 4}
    graphs = [test.text(), step.text(heads)]
    loop = model.add("_while_loop", *inputs, subgraphs=graphs, num_out_data=1, num_outputs=3, name="loop", **attrs)
    return model, [(loop, 0), (loop, 2)]


def doubling_formula(x, w=PARAMS["fc_weight"]):
    rows, h = np.zeros((4, *x.shape[1:])), x.sum(0)
    for i in (i for i in range(4) if i < x[0, 0, 0]):
        rows[i], h = h, affine(h, w)
    return rows, h


@pytest.mark.parametrize(("build", "formula"), [(recurrent, recurrent_formula), (doubling, doubling_formula)])
def test_values_and_gradients(build, formula, path, tmp_path):
    model, heads = build()
    net = model.load(tmp_path, PARAMS, heads)
    assert list(net.outputs) == [f"loop_output{index}" for _, index in heads]
    executor = fei.bind(net.outputs, data={"data": (None, None, 3)}, params=net.params)
    for first in (-1, 1.5, 9):
        x, direction = X.copy(), RNG.normal(size=(3, 3))
        x[0, 0, 0] = first
        outputs = executor.forward({"data": x}, train=True)
        for actual, expected in zip(outputs.values(), formula(x), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5)
        gradient = executor.backward({name: np.ones_like(y) for name, y in outputs.items()})["fc_weight"]
        moved = [sum(y.sum() for y in formula(x, PARAMS["fc_weight"] + h * direction)) for h in (1e-6, -1e-6)]
        np.testing.assert_allclose((gradient * direction).sum(), np.subtract(*moved) / 2e-6, 1e-3, 1e-4)


@pytest.mark.parametrize("build", [recurrent, doubling])
def test_a_graph_alone_infers_its_shapes_and_exports(build, tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    model, heads = build()
    net = model.load(tmp_path, heads=heads)
    assert (list(net.inputs), net.labels) == (["data"], ())
    module, x = fei.Module(net.outputs, data={"data": (None, 2, 3)}), abs(X)
    assert {name: array.shape for name, array in module.get_params().items()} == {"fc_weight": (3, 3), "fc_bias": (3,)}
    exported = run_export(module, tmp_path, {"data": x})
    loaded = run(fei.load_onnx(tmp_path / "m.onnx"), {"data": x})
    for actual, again, expected in zip(exported, loaded, module.predict(x).values(), strict=True):
        np.testing.assert_allclose([actual, again], [expected, expected], atol=1e-5)


@pytest.mark.parametrize(
    "changes", [{"in_state_locs": [1]}, {"remain_locs": [2]}, {"num_out_data": 2}, {"in_data_locs": [-1]}]
)
def test_attributes_that_do_not_fit_the_subgraph_are_refused(changes, tmp_path):
    model, heads = recurrent(**changes)
    with pytest.raises(ModelFileError, match="of 'loop'"):
        model.load(tmp_path, PARAMS, heads)
