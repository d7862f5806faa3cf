"""GEMMs and gathers on matrices in half floats or quantized, against NumPy on the values that they stand for."""

import ml_dtypes
import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu import jit
from fei.backend.packed_array import as_stored, quantize

PACKERS = {
    "bfloat16": lambda w: as_stored(w.astype(ml_dtypes.bfloat16)),
    "float16": lambda w: as_stored(w.astype(np.float16)),
    "int8": lambda w: quantize(w, 8),
    "int4": lambda w: quantize(w, 4),
    "int4 columns": lambda w: quantize(w, 4, transpose=True),
}


def check(storage, units, width, rng):
    packed = PACKERS[storage](rng.normal(size=(units, width)).astype(np.float32))
    w, b = np.asarray(packed, np.float64), rng.normal(size=units)
    x, ids, weight = sym.variable("x"), sym.variable("ids", dtype="int64"), sym.variable("w")
    y = sym.relu(sym.fully_connected(x, units, weight=weight, bias=sym.variable("b")))
    outputs = {"y": y, "back": y @ weight, "rows": sym.embedding(ids, units, width, weight=weight)}
    data = {"x": (None, width), "ids": (None,)}
    module = fei.Module(outputs, data=data, params={"w": packed, "b": b}, fixed="w")
    for rows in (1, 2, 5, 7, 131):
        batch = {"x": rng.normal(size=(rows, width)), "ids": rng.integers(0, units, rows)}
        found, y = module.predict_batch(batch), np.maximum(batch["x"] @ w.T + b, 0)
        np.testing.assert_allclose(found["y"], y, atol=2e-5 * width**0.5)
        np.testing.assert_allclose(found["back"], y @ w, atol=2e-5 * (width * units) ** 0.5)
        np.testing.assert_array_equal(found["rows"], w[batch["ids"]])


@pytest.mark.parametrize("storage", PACKERS)
def test_products_and_gathers_at_every_simd_width(every_width, storage, rng):
    for units, width in [(3, 5), (203, 331), (64, 1280)]:
        check(storage, units, width, rng)


@pytest.mark.parametrize("storage", PACKERS)
def test_products_and_gathers_on_plain_onnx(monkeypatch, storage, rng):
    monkeypatch.setenv("FEI_KERNELS", "0")
    check(storage, 37, 77, rng)


def test_every_float16_is_widened_exactly(every_width):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16).reshape(-1, 32)
    for matrix in (halves, halves.reshape(-1, 2)):
        y = sym.variable("w") * sym.variable("x")
        module = fei.Module(y, data={"x": (1, 1)}, params={"w": as_stored(matrix)}, fixed="w")
        (found,) = module.predict_batch({"x": np.ones((1, 1))}).values()
        np.testing.assert_array_equal(found, matrix.astype(np.float32))


def test_training_widens_no_whole_matrix_and_compiles_one_step(monkeypatch, rng):
    monkeypatch.setenv("FEI_KERNELS", "1")
    steps, addresses = [], jit.addresses
    monkeypatch.setattr(jit, "addresses", lambda kernels: steps.append(list(kernels)) or addresses(steps[-1]))
    hidden = sym.fully_connected(sym.variable("x"), 64, name="first")
    loss = (sym.fully_connected(hidden, 48, name="frozen") ** 2).mean()
    params = {"frozen.weight": quantize(rng.normal(size=(48, 64)), 4)}
    module = fei.Module(hidden, loss, data={"x": (None, 8)}, params=params, fixed="frozen.*")
    for rows in (17, 30, 61):
        module.forward_backward({"x": rng.normal(size=(rows, 8))})
    (functions,) = ([kernel.function for kernel in step] for step in steps)
    assert functions.count("matmul_packed") == 2 and "dequantize" not in functions
