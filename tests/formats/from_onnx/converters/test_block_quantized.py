"""Quantized weights in ONNX files, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import fei
from fei import sym

RNG = np.random.default_rng(0)


def model_of(nodes, x, arrays):
    code = helper.np_dtype_to_tensor_dtype(x.dtype)
    graph = helper.make_graph(
        nodes,
        "quantized",
        [helper.make_tensor_value_info("x", code, ["n", *x.shape[1:]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def reference(model, x):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {"x": x})[0]


def compare(model, x):
    net = fei.load_onnx(model)
    module = fei.Module(net.outputs, data=net.inputs, params=net.params)
    assert set(module.binding.trained) <= {"bias"}
    np.testing.assert_allclose(module.predict_batch({"x": x})["y"], reference(model, x), atol=2e-4, rtol=1e-5)
    if x.dtype.kind == "f":  # the model is affine, so ONNX Runtime's outputs give its Jacobian
        basis = np.eye(x.shape[1] + 1, x.shape[1], dtype=np.float32)
        *rows, offset = reference(model, basis).sum(1)
        (variable,) = (y for name, y in net.outputs.get_internals().items() if name == "x")
        module = fei.Module({"dx": sym.grad(net.outputs["y"].sum(), variable)}, data=net.inputs, params=net.params)
        np.testing.assert_allclose(module.predict_batch({"x": x})["dx"][0], np.array(rows) - offset, atol=1e-3)


def codes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def scales(*shape):
    return RNG.uniform(0.002, 0.01, shape).astype(np.float32)


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, "packed"), (4, None), (4, "packed"), (4, "float"), (8, None), (8, "packed")]
)
def test_matmul_nbits(path, bits, zeros):
    units, width, blocks = 50, 77, 3
    arrays = {"w": codes(units, blocks, 4 * bits), "s": scales(units * blocks), "bias": scales(units)}
    if zeros:
        arrays["z"] = codes(units * -(-blocks * bits // 8)) if zeros == "packed" else 900 * scales(units * blocks)
    inputs, sizes = ["x", "w", "s", "z" * bool(zeros), "", "bias"], {"K": width, "N": units, "block_size": 32}
    node = helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", bits=bits, **sizes)
    x = RNG.normal(size=(3, width)).astype(np.float32)
    compare(model_of([node], x, arrays), x)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [("uint8", 4), ("uint8", 8), (ml_dtypes.uint4, 4), (ml_dtypes.int4, 4)])
def test_gather_block_quantized(path, dtype, bits, has_zeros):
    per_element = 8 // bits if dtype == "uint8" else 1
    arrays = {"w": codes(40, 64 // per_element).astype(dtype), "s": scales(40, 4)}
    arrays |= {"z": codes(40, 4 // per_element).astype(dtype)} if has_zeros else {}
    inputs = ["w", "x", *list(arrays)[1:]]
    node = helper.make_node("GatherBlockQuantized", inputs, ["y"], domain="com.microsoft", bits=bits, block_size=16)
    x = RNG.integers(-40, 40, (3, 5))
    compare(model_of([node], x, arrays), x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", ml_dtypes.int4])
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((), {}),
        ((77,), {"axis": 0}),
        ((70,), {"axis": 1}),
        ((3, 70), {"axis": 0, "block_size": 32}),
        ((77, 7), {"axis": 1, "block_size": 10}),
    ],
)
def test_dequantized_weights(path, dtype, shape, settings):
    arrays = {"w": codes(77, 70).astype(dtype), "s": scales(*shape), "z": codes(*shape).astype(dtype)}
    nodes = [helper.make_node("DequantizeLinear", list(arrays), ["v"], **settings)]
    x = RNG.normal(size=(3, 77)).astype(np.float32)
    compare(model_of([*nodes, helper.make_node("MatMul", ["x", "v"], ["y"])], x, arrays), x)
