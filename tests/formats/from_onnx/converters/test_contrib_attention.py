"""GroupQueryAttention as language models' files use it: the lengths follow from a mask, and the cache grows."""

import numpy as np
import onnx.numpy_helper
import onnx.parser
import pytest

import fei
from fei.errors import BadInput
from tests.formats.from_onnx.converters.test_layers import assert_same, run

MODEL = """<ir_version: 10, opset_import: ["": 17, "com.microsoft": 1]>
g (float[N,T,64] x, int64[N,S] mask, float[N,1,P,16] keys, float[N,1,P,16] values)
    => (float[N,T,32] y, float[N,1,S,16] new_keys, float[N,1,S,16] new_values) <int64[1] axis = {1}, int64 one = {1}> {
    count = ReduceSum(mask, axis)
    last64 = Sub(count, one)
    last = Cast<to=6>(last64)
    shape = Shape(mask)
    total64 = Gather(shape, one)
    total = Cast<to=6>(total64)
    y, new_keys, new_values = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, do_rotary=1>(
        x, , , keys, values, last, total, cos, sin)
}"""


@pytest.fixture
def model():
    model, angles = onnx.parser.parse_model(MODEL), np.arange(40, dtype="f")[:, None] / np.arange(1, 9, dtype="f")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(f(angles), f.__name__) for f in (np.cos, np.sin))
    return model


def test_a_prompt_and_then_single_tokens(model, path, tmp_path):
    net, rng = fei.load_onnx(model), np.random.default_rng(0)
    module = fei.Module(net.outputs, data=net.inputs, params=net.params)
    module.export_onnx(file := str(tmp_path / "again.onnx"))
    keys = values = np.zeros((2, 1, 0, 16), "f")
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    for time in (4, 1, 1, 1):
        feed = {"x": rng.normal(size=(2, time, 64)).astype("f"), "mask": mask, "keys": keys, "values": values}
        expected = run(model, feed)
        assert_same(module.predict_batch(feed), expected)
        assert_same(run(file, feed), expected)
        keys, values, mask = (
            expected["new_keys"],
            expected["new_values"],
            np.pad(mask, [(0, 0), (0, 1)], constant_values=1),
        )


def test_a_cache_with_room_to_spare_keeps_its_size(model, path):
    for output in model.graph.output[1:]:
        output.type.tensor_type.shape.dim[2].dim_param = "P"
    net, rng = fei.load_onnx(model), np.random.default_rng(0)
    module = fei.Module(net.outputs, data=net.inputs, params=net.params)
    for total in (4, 5, 9):
        x, (keys, values) = rng.normal(size=(2, 1, 64)).astype("f"), rng.normal(size=(2, 2, 1, 9, 16)).astype("f")
        feed = {"x": x, "mask": np.ones((2, total), int), "keys": keys, "values": values}
        assert_same(module.predict_batch(feed), run(model, feed))


def test_a_mask_that_is_longer_than_the_keys_is_refused(model):
    net, cache = fei.load_onnx(model), np.zeros((2, 1, 3, 16))
    feed = {"x": np.ones((2, 1, 64)), "mask": np.ones((2, 6), int), "keys": cache, "values": cache}
    with pytest.raises(BadInput, match="total_sequence_length is 6"):
        fei.Module(net.outputs, data=net.inputs, params=net.params).predict_batch(feed)
