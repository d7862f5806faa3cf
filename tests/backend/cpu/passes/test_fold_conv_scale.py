"""Scales, shifts and bounds that a convolution takes over give the plain path's results, with no pass of their own."""

import math

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import fei
from fei import sym
from fei.backend.cpu import lowering

SHAPE = (5, 10, 13, 18)
FILTERS = 20
WINDOWS = {
    "pointwise": {"kernel": 1},
    "winograd": {"kernel": 3, "pad": 1},
    "strided": {"kernel": 3, "stride": 2, "groups": 2},
    "depthwise": {"kernel": 5, "pad": 2, "groups": 10},
}


@pytest.fixture
def passes(monkeypatch):
    """Collects the shape of each loop over something as large as an image."""
    shapes, generate = [], lowering.generate

    def record(loop, *rest):
        shapes.extend([loop.shape] * (math.prod(loop.shape) > 2000))
        return generate(loop, *rest)

    monkeypatch.setattr(lowering, "generate", record)
    return shapes


def assert_same(tuned, plain):
    scale = np.abs(plain[np.isfinite(plain)]).max(initial=10)
    np.testing.assert_allclose(tuned, plain, rtol=0, atol=1e-5 * scale)


def compare(monkeypatch, network, window, poison=False):
    """`network` takes a convolution and a function that makes a variable with a positive number for each filter."""
    rng, window = np.random.default_rng(0), WINDOWS[window]
    weights = (FILTERS, SHAPE[1] // window.get("groups", 1), window["kernel"], window["kernel"])
    shapes = {"x": SHAPE, "w": weights}

    def numbers(shape=(FILTERS, 1, 1)):
        shapes[name := f"numbers{len(shapes)}"] = shape
        return sym.variable(name)

    y = sym.convolution(sym.variable("x"), FILTERS, weight=sym.variable("w"), bias=False, **window)
    outputs, executors = {"y": network(y, numbers)}, []
    for _ in range(2):  # the second run has other weights
        arrays = {name: rng.uniform(0.5, 2, shape).astype(np.float32) for name, shape in shapes.items()}
        arrays |= {name: rng.standard_normal(shapes[name], np.float32) for name in "xw"}
        if poison:
            arrays["x"].flat[rng.integers(arrays["x"].size, size=3)] = np.nan, np.inf, -np.inf
            for filter, name in enumerate(list(shapes)[2:]):
                arrays[name].flat[filter] = np.nan
        results = []
        for index, kernels in enumerate("10"):
            monkeypatch.setenv("FEI_KERNELS", kernels)
            if len(executors) == index:
                executors.append(fei.bind(outputs, data=shapes, threads=2))
            results.append(executors[index].forward(arrays)["y"])
        assert_same(*results)


def affine(y, numbers):
    return (y - numbers()) * (numbers() - 1) + numbers()


@pytest.mark.parametrize("poison", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_no_pass_remains(monkeypatch, passes, window, poison):
    compare(monkeypatch, lambda y, numbers: sym.clip(affine(y, numbers), 0, 6), window, poison)
    assert not passes


FOLDED = {
    "scale alone": lambda y, numbers: numbers() * y,
    "one number": lambda y, numbers: sym.relu(y * 0.5 - 1),
    "bias first": lambda y, numbers: (numbers() + y) / numbers() * numbers(()),
    "bounds in any order": lambda y, numbers: sym.maximum(-1, sym.minimum(y, 2)),
    "crossed bounds": lambda y, numbers: sym.clip(sym.relu(y), -3, -1),
}
UNFOLDED = {
    "second reader": lambda y, numbers: affine(y, numbers) + y,
    "second reader midway": lambda y, numbers: (z := y * numbers()) * (z + numbers()),
    "square": lambda y, numbers: y * y,
    "subtracted": lambda y, numbers: numbers() - y * numbers(),
    "divisor": lambda y, numbers: numbers() / (sym.relu(y) + numbers()),
    "scale for each column": lambda y, numbers: y * numbers((SHAPE[-1],)),
    "scale for each image": lambda y, numbers: y * numbers((SHAPE[0], FILTERS, 1, 1)),
    "shift after bounds": lambda y, numbers: sym.clip(y, 0, 1) + numbers(),
    "variable bound": lambda y, numbers: sym.minimum(y, numbers(())),
    "bound of NaN": lambda y, numbers: sym.maximum(y, np.nan),
}


@pytest.mark.parametrize("name", FOLDED | UNFOLDED)
def test_other_formulas(monkeypatch, passes, name):
    compare(monkeypatch, (FOLDED | UNFOLDED)[name], "pointwise")
    assert bool(passes) == (name in UNFOLDED)


def test_gradients_pass_through_a_folded_scale(monkeypatch):
    def gradient(y, numbers):
        return sym.grad(sym.tanh(affine(y, numbers) * 0.1).sum(), {"x": y.node.inputs[0]})["x"]

    compare(monkeypatch, gradient, "winograd")


def test_imported_batch_norm(monkeypatch, passes):
    rng = np.random.default_rng(0)
    arrays = {name: rng.uniform(0.5, 2, FILTERS) for name in ("b", "gamma", "beta", "mean", "variance")}
    arrays |= {"w": rng.standard_normal((FILTERS, SHAPE[1], 3, 3)), "low": np.array(0), "high": np.array(6)}
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["c"]),
        helper.make_node("BatchNormalization", ["c", "gamma", "beta", "mean", "variance"], ["n"]),
        helper.make_node("Clip", ["n", "low", "high"], ["y"]),
    ]
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in (("x", SHAPE), ("y", None))
    )
    weights = [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()]
    graph = helper.make_graph(nodes, "block", [x], [y], weights)
    net = fei.load_onnx(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]))
    images, results = rng.standard_normal(SHAPE, np.float32), []
    for kernels in "10":
        monkeypatch.setenv("FEI_KERNELS", kernels)
        results.append(fei.Module(net.outputs["y"], data={"x": SHAPE}, params=net.params).predict(images))
    assert_same(*results)
    assert not passes
