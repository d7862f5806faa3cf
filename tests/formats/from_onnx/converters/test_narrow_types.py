"""Rounding to low-precision types, against ml_dtypes at every value and every tie."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

import fei
from tests.formats.from_onnx.converters.test_layers import model_of

FLOATS = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ", "FLOAT6E2M3", "FLOAT6E3M2", "FLOAT4E2M1"]


def casting(name, x, opset=25, **attributes):
    node = helper.make_node("Cast", ["x"], ["y"], to=getattr(TensorProto, name), **attributes)
    model = model_of([node], opset, {"x": x.shape}, ["y"])
    model.graph.input[0].type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(x.dtype)
    net = fei.load_onnx(model)
    return fei.bind(net.outputs, data=net.inputs, input_grads=["x"] * (x.dtype.kind == "f"))


def cast(name, x, **settings):
    return casting(name, x, **settings).forward({"x": x})["y"]


def dtype(name):
    return helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))


@pytest.mark.parametrize("name", FLOATS)
def test_floats_round_half_to_even(name, path):
    info = ml_dtypes.finfo(dtype(name))
    values = np.arange(1 << info.bits, dtype="uint8").view(dtype(name)).astype("f")
    values = np.unique(values[np.isfinite(values)])
    values = np.append(values, 2 * values[-1] - values[-2])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2])
    x = np.concatenate([points, np.nextafter(points, 1e9), np.nextafter(points, -1e9), [3e38, np.inf, -np.inf]])
    x, largest = x.astype("f"), float(info.max)
    np.testing.assert_array_equal(cast(name, x), np.clip(x, -largest, largest).astype(dtype(name)).astype("f"))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(cast(name, x, saturate=0), x.astype(dtype(name)).astype("f"))


def test_an_infinity_saturates_in_a_type_without_negative_zero_only_from_opset_24():
    x = np.array([np.inf, 1e9], "f")
    np.testing.assert_array_equal([cast("FLOAT8E4M3FNUZ", x, opset=n) for n in (23, 24)], [[np.nan, 240], [240, 240]])


@pytest.mark.parametrize(
    ("mode", "expected"), [("up", [1, 2, 2, 2, 2]), ("nearest", [1, 1, 1, 2, 2]), ("down", [1, 1, 1, 1, 1])]
)
def test_a_scale_rounds_to_a_power_of_two(mode, expected, path):
    powers = 2.0 ** np.arange(-126, 127)[:, None]
    x = (powers * [1, 1 + 2**-23, 1.5 - 2**-23, 1.5, 2 - 2**-23]).astype("f")
    np.testing.assert_array_equal(cast("FLOAT8E8M0", x, round_mode=mode), powers * expected)
    outside = np.array([0, np.inf, np.nan], "f")
    np.testing.assert_array_equal(cast("FLOAT8E8M0", outside, round_mode=mode), [2.0**-127, 2.0**127, np.nan])
    assert np.isnan(cast("FLOAT8E8M0", outside, round_mode=mode, saturate=0)).all()


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "UINT2"])
def test_integers_wrap(name):
    x = np.arange(-40, 40)
    np.testing.assert_array_equal(cast(name, x), x.astype(dtype(name)).astype(int))


def test_the_gradient_passes_straight_through_within_the_range():
    executor = casting("FLOAT8E4M3FN", x := np.array([-500, -0.3, 0, 17, 449], "f"))
    executor.forward({"x": x})
    assert executor.backward({"y": np.full(5, 2, "f")})["x"].tolist() == [0, 2, 2, 2, 0]
