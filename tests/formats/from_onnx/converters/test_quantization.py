"""Gradients through the int8 files that ONNX Runtime's own tools write, against those of the float file."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnxruntime import quantization

import fei

RNG = np.random.default_rng(0)
X = RNG.normal(size=(6, 3, 8, 8)).astype("float32")
COTANGENT = RNG.normal(size=(6, 5)).astype("float32")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"x": X}])

    def get_next(self):
        return next(self.batches, None)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    g (float[N,3,8,8] x) => (float[N,5] y) <int64[2] rows = {0, -1}> {
      c = Conv<pads = [1, 1, 1, 1]>(x, filters, bias)
      r = Relu(c)
      p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
      t = Transpose<perm = [0, 2, 3, 1]>(p)
      f = Reshape(t, rows)
      y = MatMul(f, w) }""")
    for name, shape in {"filters": (4, 3, 3, 3), "bias": (4,), "w": (64, 5)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(RNG.normal(0, 0.2, shape).astype("f"), name))
    onnx.save(proto, file := tmp_path_factory.mktemp("quantized") / "float.onnx")
    return file


def output_and_gradient(file):
    net = fei.load_onnx(file)
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params, input_grads=["x"])
    return executor.forward({"x": X})["y"], executor.backward({"y": COTANGENT})


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["dynamic", "QDQ", "QOperator"])
def test_the_gradient_passes_straight_through(original, tmp_path, form, per_channel, path):
    file, options = tmp_path / "int8.onnx", {"per_channel": per_channel, "weight_type": quantization.QuantType.QUInt8}
    if form == "dynamic":
        quantization.quantize_dynamic(original, file, **options)
    else:
        options |= {"quant_format": quantization.QuantFormat[form], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(original, file, Calibration(), **options)
    y, gradients = output_and_gradient(file)
    expected = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, {"x": X})[0]
    np.testing.assert_allclose(y, expected, atol=np.ptp(expected) / 250)  # one step of the output's grid
    assert gradients.keys() <= {"x", "bias"}  # and no scale
    true = output_and_gradient(original)[1]["x"]
    # Rounding changes a few of the pool's maxima, and nothing else by much.
    assert np.linalg.norm(gradients["x"] - true) < 0.25 * np.linalg.norm(true)
    assert np.median(abs(gradients["x"] - true)) < 0.03 * np.median(abs(true))
