"""Scalar functions over their whole range, and values and gradients at singular and boundary points."""

import math

import numpy as np
import pytest

import fei
from fei import sym

INF, NAN = np.inf, np.nan
NAMES = (
    *("exp", "expm1", "log", "log1p", "log2", "log10", "sqrt", "sign", "ceil", "sin", "cos", "tan"),
    *("sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh"),
)
FUNCTIONS = {name: (getattr(sym, name), getattr(np, name)) for name in NAMES} | {
    "erf": (sym.erf, np.vectorize(math.erf)),
    "softplus": (sym.softplus, lambda x: np.logaddexp(0, x)),
    "clip": (lambda x: sym.clip(x, -1, 2), lambda x: np.clip(x, -1, 2)),
    "clip below": (lambda x: sym.clip(x, 0), lambda x: np.maximum(x, 0)),
    "base": (lambda x: x**2.75,) * 2,
    "cube": (lambda x: x**3,) * 2,
    "exponent": (lambda x: 1.5**x,) * 2,
}


@pytest.fixture(params=[("float64", "0"), ("float32", "0"), ("float32", "1")], ids=["double", "plain", "tuned"])
def dtype(request, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", request.param[1])
    return request.param[0]


def everywhere(dtype):
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    overflow, steps = np.log(limits.max), np.geomspace(limits.eps, 0.1, 200)
    quarter_turns = np.concatenate([np.arange(300), np.geomspace(300, 1e17, 1000).round()])
    sizes = np.concatenate(
        [
            *(np.geomspace(limits.tiny * 8, limits.max / 2, 2000), np.geomspace(1e-9, 1e17, 2000)),
            *(rng.uniform(0, 4, 2000), rng.uniform(0, overflow, 1000), overflow + np.linspace(-1, 1, 50)),
            *(1 + steps, 1 - steps, quarter_turns * (np.pi / 2), [0, 1, INF, NAN]),
        ]
    )
    return np.concatenate([sizes, -sizes]).astype(dtype)


def assert_within_ulps(actual, reference, *inputs, name=""):
    limits = np.finfo(inputs[0].dtype)
    with np.errstate(all="ignore"):
        expected = reference(*(x.astype("float64") for x in inputs)).astype(limits.dtype)
    assert actual.dtype == limits.dtype
    np.testing.assert_allclose(actual, expected, rtol=5 * limits.eps, atol=limits.tiny, err_msg=name)


def gradient(f):
    return lambda x: sym.grad(f(x).sum(), x)


def test_functions_have_relative_accuracy_everywhere(dtype):
    x = everywhere(dtype)
    results = fei.evaluate(lambda x: {name: f(x) for name, (f, _) in FUNCTIONS.items()})(x)
    for name, (_, reference) in FUNCTIONS.items():
        assert_within_ulps(results[name], reference, x, name=name)


def test_arctan2_in_every_direction(dtype):
    sizes = np.array([0, 1e-30, 1e-5, 0.4, 0.42, 1, 2.5, 1e30, INF, NAN], dtype)
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    assert_within_ulps(fei.evaluate(sym.arctan2)(y, x), np.arctan2, y, x)


def test_logarithms_are_exact_at_powers_of_their_base(dtype):
    n = np.arange(31, dtype=dtype)
    twos, tens = fei.evaluate(lambda a, b: (sym.log2(a), sym.log(b, 10)))(2**n, (10 ** np.arange(11)).astype(dtype))
    np.testing.assert_array_equal(twos, n)
    np.testing.assert_array_equal(tens, n[:11])


def test_activations_are_linear_far_from_zero(dtype):
    slopes = {
        sym.softplus: (0, 1),
        sym.gelu: (0, 1),
        lambda x: sym.gelu(x, "tanh"): (0, 1),
        sym.silu: (0, 1),
        sym.leaky_relu: (0.01, 1),
        sym.elu: (0, 1),
        sym.selu: (0, 1.050701),
        sym.hard_sigmoid: (0, 0),
        sym.hard_swish: (0, 1),
    }
    x = np.array([-INF, -1e38, -1e3, 1e3, 1e38, INF], dtype)
    results = fei.evaluate(lambda x: [(gradient(f)(x), gradient(gradient(f))(x)) for f in slopes])(x)
    for (first, second), expected in zip(results, slopes.values(), strict=True):
        np.testing.assert_allclose(first, np.repeat(expected, 3), rtol=1e-6, atol=1e-30)
        np.testing.assert_allclose(second[1:-1], 0, atol=1e-30)


@pytest.mark.parametrize(
    ("f", "x", "value", "slope"),
    [
        (sym.norm, [0, 0], 0, [0, 0]),
        (lambda x: sym.norm(x, 3), [0, 0], 0, [0, 0]),
        (lambda x: sym.norm(x, 0.5), [0, 4], 4, [0, 1]),
        (lambda x: sym.norm(x, 50), [1e30, 1], 1e30, [1, 0]),
        (sym.std, [2, 2], 0, [0, 0]),
        (sym.prod, [1e-200, 1e-200], 0, [1e-200, 1e-200]),
        (sym.logsumexp, [-INF, -INF], -INF, [0, 0]),
        (sym.logsumexp, [-INF, 1e300, 1e300], 1e300, [0, 0.5, 0.5]),
        (lambda x: (x**1.5).sum(), [0, 4], 8, [0, 3]),
        (lambda x: (x ** np.arange(4.0)).sum(), [0, 0, 0, -2], -7, [0, 1, 0, 12]),
        (lambda x: (0**x).sum(), [0, 2], 1, [0, 0]),
        (lambda x: sym.clip(x, 0, 1).sum(), [-1, 0, 1, 2], 2, [0, 1, 1, 0]),
        (lambda x: sym.arctan2(x, x), 0, 0, 0),
        (lambda x: sym.arctan2(x, 1e200), 0, 0, 1e-200),
    ],
)
def test_gradients_at_singular_points(f, x, value, slope):
    results, (grad,) = fei.value_and_grad(f)(np.array(x, float))
    np.testing.assert_allclose(results, value, rtol=1e-14)
    np.testing.assert_allclose(grad, slope, rtol=1e-14)


def test_prelu_starts_at_a_quarter_and_is_not_decayed():
    y = sym.prelu(sym.variable("x"), name="act")
    results = fei.bind(sym.group({"y": y}), data={"x": (1, 3)}).forward({"x": np.array([[-4.0, 2.0, -8.0]])})
    np.testing.assert_array_equal(results["y"], [[-1, 2, -2]])
    assert y.attr_dict()["act.slope"]["__wd_mult__"] == "0"


@pytest.mark.parametrize("f", [sym.prod, sym.std, sym.norm, sym.logsumexp, sym.cumsum, lambda x: sym.top_k(x, 2, 0)[0]])
def test_gradients_have_shapes_when_the_batch_is_unknown(f):
    x = sym.variable("x")
    assert sym.group({"slope": gradient(f)(x)}).infer_shape(x=(None, 3)).outputs == {"slope": (None, 3)}


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda x: x**-1, "negative integer"),
        (lambda x: x**x, "negative integer"),
        (lambda x: sym.log(x, 1), "base must be"),
        (lambda x: sym.gelu(x, "fast"), "approximate must be"),
        (lambda x: sym.norm(x, 2), "no norm with"),
        (lambda x: sym.top_k(x, 3), "only 2 elements"),
    ],
)
def test_bad_arguments(f, reason):
    with pytest.raises(fei.FeiError, match=reason):
        fei.evaluate(f)(np.array([[1, -2], [3, 4]]))
