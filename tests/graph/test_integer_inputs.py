"""Integers stay exact, whether or not their dtype is declared."""

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fei
from fei import sym
from fei.errors import BadInput

IDS = np.array([[123456789, 123456790, 20000001], [5, 2**40 + 1, 16777217]])
SMALL = np.array([[3, 200, 7], [255, 1, 90]])
HUGE = np.random.default_rng(0).integers(2**58, 2**59, (2, 3, 2))
TABLE = np.arange(1000, dtype="float32")


def predict(build, x, **declared):
    return fei.Module(build(sym.variable("x", **declared)), data={"x": (None, *x.shape[1:])}).predict(x)


EXACT = {
    "hashed": (lambda x: sym.take(TABLE, x % 1000), lambda x: x % 1000),
    "mixed": (lambda x: (x[:, 0] * 31 + x[:, 1]) // 7 % 1000, None),
    "gap": (lambda x: (x[:, 1] - x[:, 0]) / 2, lambda x: (x[:, 1] - x[:, 0]).astype("float32") / 2),
    "moved": (lambda x: x.reshape(-1, 1)[::-1], None),
    "cast": (lambda x: x.astype("float64"), None),
    "compared": (lambda x: x != 123456790, None),
    "matmul": (lambda x: x @ np.array([1, -1, 2]), None),
    "padded": (lambda x: sym.pad(x, ((0, 0), (1, 0))), lambda x: np.pad(x, ((0, 0), (1, 0)))),
    "filled": (lambda x: sym.pad(x, ((0, 0), (0, 1)), constant_values=-1)[:, 1:], lambda x: np.c_[x[:, 1:], [-1, -1]]),
    "joined": (lambda x: sym.concatenate([x[:, :0], x, x], 1), lambda x: np.tile(x, 2)),
    "chosen": (lambda x: sym.where(x > 5, x, 0).max(1), lambda x: x.max(1)),
    "running": (lambda x: sym.cumsum(x, 1), lambda x: x.cumsum(1)),
}


@pytest.mark.parametrize("declared", [{}, {"dtype": "int64"}], ids=["undeclared", "declared"])
@pytest.mark.parametrize("name", EXACT)
def test_integer_arithmetic_is_exact_with_an_open_batch(path, name, declared):
    build, reference = EXACT[name]
    assert_array_equal(predict(build, IDS, **declared), (reference or build)(IDS))


@pytest.mark.parametrize(
    "build",
    [
        lambda x: sym.fully_connected(x - 128, 2),
        lambda x: sym.batch_norm(x * x),
        lambda x: (x + 1) ** -1,
        lambda x: 2 ** (1 - x % 5),
        lambda x: sym.pad(x + 1, 1, constant_values=0.5),
        lambda x: sym.full_like(x + 1, 0.5),
        lambda x: sym.zeros_like(x).at[:, 0].set(0.5),
        lambda x: sym.resize((x + 1).reshape(-1, 1, 1, 3), (1, 7), mode="linear"),
        lambda x: sym.grad((x * x).sum(), x),
        lambda x: sym.grad(((y := x + 1) * y).sum(), y),
        lambda x: sym.custom_gradient(lambda y: (y * y, lambda head: head))(x + 1),
    ],
)
def test_operators_that_need_floats_get_them(build):
    assert_allclose(predict(build, SMALL.astype("uint8")), predict(build, SMALL.astype("float32")), rtol=1e-6)


def test_training_and_the_executor_read_the_right_rows(path):
    y = sym.embedding(sym.variable("ids") % 1000, 1000, 1, name="table")
    expected = np.bincount((IDS % 1000).ravel(), minlength=1000)[:, None]
    for context in ("cpu", ["cpu", "cpu"]):
        module = fei.Module(y, y.mean() * IDS.size, data={"ids": (None, 3)}, context=context)
        module.fit(IDS)
        assert_allclose(module.get_gradients()["table.weight"], expected, rtol=1e-6)
    executor = fei.bind(y.sum(), data={"ids": (None, 3)})
    executor.forward(IDS)
    assert_array_equal(executor.backward()["table.weight"], expected)


def test_value_and_grad_loses_no_digits():
    value, (for_table, for_ids) = fei.value_and_grad(lambda table, ids: table[ids % 1000].sum())(TABLE, IDS)
    assert (value, for_ids) == ((IDS % 1000).sum(), None)
    assert_array_equal(np.flatnonzero(for_table), np.unique(IDS % 1000))
    scaled_gap = fei.value_and_grad(lambda w, t: w * (t[1] - t[0]) ** 2)
    for start in (0, 1_700_000_000):
        value, (for_w, for_t) = scaled_gap(np.float32(2), np.array([start, start + 30]))
        assert (value, for_w, for_t.tolist()) == (1800, 900, [-120, 120])
    with pytest.raises(BadInput, match=r"2 \*\* 53"):
        scaled_gap(np.float32(2), np.array([2**60, 2**60 + 30]))


def test_what_int64_cannot_hold_is_an_error_unless_it_is_declared():
    with pytest.raises(BadInput, match=r"power0 gives \d+, which overflows int64"):
        predict(lambda x: x**2 / 2, IDS)
    assert_array_equal(predict(lambda x: x**2, IDS, dtype="int64"), IDS**2)
    with pytest.raises(BadInput, match="cannot hold 9223372036854775808"):
        predict(lambda x: x % 10, np.array([2**63], "uint64"))


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_sums_and_products_past_the_digits_of_float64(path, axis, keepdims):
    found = fei.evaluate(lambda x: (sym.sum(x, axis, keepdims), sym.prod(x, axis, keepdims)))(HUGE | 1)
    assert_array_equal(found[0], (HUGE | 1).sum(axis, keepdims=keepdims), strict=True)
    assert_array_equal(found[1], (HUGE | 1).prod(axis, keepdims=keepdims), strict=True)


def test_an_exported_sum_is_exact_for_any_length(tmp_path):
    module = fei.Module(sym.variable("x", dtype="int64").sum(1), data={"x": (None, None)})
    module.export_onnx(tmp_path / "sum.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "sum.onnx", providers=["CPUExecutionProvider"])
    for x in (HUGE[0], HUGE[0, :, :0]):
        assert_array_equal(session.run(None, {"x": x})[0], x.sum(1))
