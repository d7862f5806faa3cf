"""What changes an export after it is built must reach into its subgraphs."""

import numpy as np
import onnx
import onnx.parser

import fei
from fei import sym
from fei.formats.onnx_int8 import quantize
from fei.formats.onnx_writer import build, write
from fei.graph.onnx.protos import all_nodes
from fei.train.export.graphs import predictions
from tests.formats.from_onnx.converters.test_control_flow import batch, run
from tests.train.export.test_raw import exported, image_module, in_empty_folder  # noqa: F401


def last_state(x):
    def step(h, row):
        return sym.tanh(row + sym.fully_connected(h, 3, name="label")), None

    return sym.scan(step, sym.zeros_like(x[:, 0]), sym.swapaxes(x, 0, 1))[0]


def test_a_raw_export_takes_no_name_from_a_body():
    module = image_module(last_state(sym.variable("image").reshape(-1, 36, 3)))
    images = np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)
    expected = module.predict(images.transpose(0, 3, 1, 2) / 255)
    np.testing.assert_allclose(exported(module)(image=images)["prediction"], expected, atol=1e-5)
    names = [name for node in all_nodes(onnx.load("raw.onnx").graph.node) for name in node.output]
    assert len(names) == len(set(names))


def test_the_weights_of_a_body_become_int8():
    module, x = fei.Module(last_state(sym.variable("x")), data={"x": (None, None, 3)}), batch(2, 4)
    write("int8.onnx", quantize(build(predictions(module, None))))
    model = onnx.load("int8.onnx")
    assert {node.op_type for node in all_nodes(model.graph.node)} & {"Gemm", "MatMul", "MatMulInteger"} == {
        "MatMulInteger"
    }
    np.testing.assert_allclose(run(model, x), module.predict(x), atol=0.05)


def test_the_float16_weights_of_a_body_keep_their_type():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float16[T,N,3] x) => (float16[N,3] y) <int64 zero = {0}> {
            first = Gather(x, zero)
            y = Scan<num_scan_inputs = 1, body = b (float16[?,?] h, float16[?,?] row) => (float16[?,?] g)
                { m = MatMul(h, w)  g = Add(m, row) }>(first, x) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(batch(3).astype("float16") / 4, "w"))
    net, x = fei.load_onnx(model), batch(4, 2).astype("float16")
    module = fei.Module(net.outputs, data=net.inputs, params=net.params)
    module.export_onnx("half.onnx")
    assert [tensor.data_type for tensor in onnx.load("half.onnx").graph.initializer] == [onnx.TensorProto.FLOAT16]
    np.testing.assert_allclose(run(onnx.load("half.onnx"), x), module.predict(x), atol=4e-3)
