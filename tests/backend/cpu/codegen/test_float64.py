"""float64 in generated loops: accuracy against NumPy, layouts, and loops that mix precisions."""

import math

import numpy as np
import onnx
import pytest

import fei
from fei import sym
from fei.backend.cpu import step

UNARY = ["sin", "cos", "tan", "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh"]
UNARY += ["exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "floor", "ceil", "round", "abs", "sign"]
BINARY = ["add", "subtract", "multiply", "divide", "power", "arctan2", "maximum", "minimum"]
BINARY += ["equal", "less", "less_equal", "greater", "greater_equal"]
EDGES = [0.0, -0.0, 1, -1, 0.5, 2.5, 1000, math.pi, 1e22, 5e-324, 1e-310, -740, 1e308, np.inf, -np.inf, np.nan]


@pytest.fixture
def graphs(monkeypatch):
    """The operator types of each step that is compiled."""
    found, original = [], step.open_session

    def spy(model, *others):
        found.append([node.op_type for node in onnx.load_from_string(model).graph.node])
        return original(model, *others)

    monkeypatch.setenv("FEI_KERNELS", "1")
    monkeypatch.setattr(step, "open_session", spy)
    return found


def test_every_function_is_within_four_ulps_of_numpy(rng, graphs):
    def formulas(m, a, b):
        return {name: getattr(m, name)(a) for name in UNARY} | {name: getattr(m, name)(a, b) for name in BINARY}

    spread = rng.standard_normal((2, 601)) * 10 ** rng.uniform(-4, 3, (2, 601))
    a, b = np.concatenate([spread, np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))], axis=1)
    actual = fei.evaluate(lambda a, b: formulas(sym, a, b) | {"erf": sym.erf(a), "sigmoid": sym.sigmoid(a)})(a, b)
    with np.errstate(all="ignore"):
        expected = formulas(np, a, b) | {"erf": np.vectorize(math.erf)(a), "sigmoid": 1 / (1 + np.exp(-a))}
    for name, values in expected.items():
        assert actual[name].dtype == values.dtype
        np.testing.assert_allclose(actual[name], values, rtol=4 * 2.0**-52, atol=0, err_msg=name)
    assert set(graphs[0]) == {"Kernel", "Kernel64", "Cast"}  # the booleans leave the loops as float32


def test_layouts_and_mixed_precisions_are_exact_in_one_step_for_all_shapes(rng, graphs, every_width):
    def formulas(m, x, row, column, single):
        y = x * row + column  # a fused multiply-add would round differently
        masked = m.where(y > 0, single, 0)
        return {
            "y": y,
            "moved": y.T[::-1] - 1,
            "narrow": y.astype("float32") - single,
            "count": (y > column).astype("float32").sum(0),
            "wide": m.where(single > 0, y, masked.astype("float64")) + (x < 0).astype("float64"),
        }

    dtypes = {"x": "float64", "row": "float64", "column": "float64", "single": "float32"}
    outputs = formulas(sym, *(sym.variable(name, dtype=dtype) for name, dtype in dtypes.items()))
    shapes = {"x": (None, None), "row": (None,), "column": (None, 1), "single": (None, None)}
    executor = fei.bind(outputs, data=shapes, threads=3)
    for n, c in [(5, 3), (900, 3), (300, 20), (7, 64), (9, 9001)]:
        sizes = dict(zip(dtypes, [(n, c), (c,), (n, 1), (n, c)], strict=True))
        arrays = {name: rng.standard_normal(sizes[name], dtype) for name, dtype in dtypes.items()}
        actual = executor.forward(arrays)
        for name, expected in formulas(np, *arrays.values()).items():
            np.testing.assert_array_equal(actual[name], expected, name, strict=True)
    assert len(graphs) == 1


def test_a_chain_and_its_gradient_take_fewer_nodes_than_it_has_sines(graphs):
    def chain(x):
        for _ in range(200):
            x = sym.sin(x)
        return x.sum()

    x = y = np.linspace(0.1, 1, 5)
    slope = np.ones(5)
    for _ in range(200):
        slope, y = slope * np.cos(y), np.sin(y)
    np.testing.assert_allclose(fei.value_and_grad(chain)(x)[1][0], slope, rtol=1e-13)
    assert len(graphs[0]) < 100
