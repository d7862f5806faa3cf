"""Frozen weights in half floats, int8 and int4."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.numpy

import fei
from fei import sym
from fei.backend.buffers import PackedBuffer
from fei.backend.packed_array import PackedArray, quantize
from fei.errors import BadArgument, BadInitValue
from fei.formats.from_pretrained import quantized
from fei.ops.math.dequantize import STORAGES
from tests import tiny_models

TABLE = "model.embed_tokens.weight"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(quantized, "_SMALLEST", 1)

    def load(family, weights):
        tensors = {k: x.astype(ml_dtypes.bfloat16) for k, x in tiny_models.write(family, tmp_path / family).items()}
        safetensors.numpy.save_file(tensors, tmp_path / family / "model.safetensors")
        return fei.load_pretrained(tmp_path / family, weights=weights)

    return load


def bound(net, params=None, **options):
    y = net.outputs["logits" if "logits" in net.outputs else "pooled"]
    return fei.Module({"y": y}, (y * y).mean(), data=net.inputs, params=params or net.params, **options)


def packed_names(module):
    return {name for name, x in module.binding.parameters.items() if isinstance(x.buffer, PackedBuffer)}


@pytest.mark.parametrize(
    ("family", "weights"), [("llama", "float32"), ("llama", "int4"), ("gpt2", "int4"), ("bert", "int8")]
)
def test_training_and_exports_match_the_same_values_in_float32(path, load, tmp_path, family, weights):
    net, batch = fei.lora(load(family, weights), rank=2), tiny_models.batch_for(family)
    small, wide = bound(net), bound(net, {name: np.asarray(x) for name, x in net.params.items()})
    assert len(packed_names(small)) > 4 and not packed_names(wide)
    for module in (small, wide):
        module.forward_backward(batch)
    for name, gradient in wide.get_gradients().items():
        np.testing.assert_allclose(small.get_gradients()[name], gradient, rtol=1e-3, atol=1e-5)
    expected = wide.predict_batch(batch)["y"]
    small.export_onnx(file := tmp_path / "model.onnx")
    assert any(node.op_type == "MatMulNBits" for node in onnx.load(file).graph.node) == (weights != "float32")
    np.testing.assert_allclose(onnxruntime.InferenceSession(file).run(["y"], batch)[0], expected, atol=1e-4)
    again = fei.load_onnx(file)
    found = fei.Module(again.outputs, data=again.inputs, params=again.params).predict_batch(batch)["y"]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_output_layer_of_its_own_gets_8_bits(load):
    bits = {name: STORAGES[x.op.storage].bits for name, x in load("qwen3", "int4").params.items() if x.ndim == 2}
    assert bits.pop("lm_head.weight") == bits.pop(TABLE) == 8 and set(bits.values()) == {4}


def test_a_checkpoint_opens_with_quantized_weights_again(load, tmp_path):
    module, batch = bound(fei.lora(load("llama", "int4"))), tiny_models.batch_for("llama")
    module.save(tmp_path / "saved")
    again = fei.Module.load(tmp_path / "saved")
    assert packed_names(again) == packed_names(module)
    np.testing.assert_array_equal(again.predict_batch(batch)["y"], module.predict_batch(batch)["y"])


def test_only_frozen_weights_keep_their_stored_type(load):
    net = load("llama", "float32")
    assert net.params[TABLE].dtype == np.float32 and (net.params[TABLE] * 2)[0, 0] == 2 * net.params[TABLE][0, 0]
    assert not packed_names(bound(net))
    frozen = bound(net, fixed=TABLE)
    assert packed_names(frozen) == {TABLE}
    assert packed_names(bound(net, fixed=TABLE, share=frozen)) == {TABLE}
    with pytest.raises(BadArgument, match="would train here"):
        bound(net, share=frozen)


@pytest.mark.parametrize("weights", ["float32", "int4"])
def test_set_params_is_exact_or_refused(load, weights):
    module = bound(load("llama", weights), fixed=TABLE)
    params = module.get_params()
    assert type(params[TABLE]) is np.ndarray and params[TABLE].dtype == np.float32
    module.set_params(params)
    with pytest.raises(BadInitValue, match="cannot hold these values exactly"):
        module.set_params({name: x * np.float32(1.0001) for name, x in params.items()})
    np.testing.assert_equal(module.get_params(), params)
    if weights == "float32":
        module.set_params(params | {TABLE: 2 * params[TABLE]})
        np.testing.assert_array_equal(module.get_params()[TABLE], 2 * params[TABLE])


def test_a_gradient_reaches_a_packed_table_through_all_its_uses(path):
    table, w, ids = quantize(np.random.default_rng(0).normal(size=(9, 5)), 8), sym.variable("w"), np.array([1, 1, 4])
    dw = sym.grad((sym.embedding(sym.variable("ids"), 9, 5, weight=w) @ w.T).sum(), w)
    modules = [fei.Module({"dw": dw}, data={"ids": (3,)}, params={"w": x}, fixed="w") for x in (table, table.copy())]
    np.testing.assert_allclose(*(module.predict_batch({"ids": ids})["dw"] for module in modules), atol=1e-5)


@pytest.mark.parametrize(("bits", "error"), [(4, 0.085), (8, 0.006)])
def test_the_rounding_error_is_that_of_the_bits(bits, error):
    matrix = np.random.default_rng(0).normal(size=(300, 333)).astype(np.float32)
    matrix[0] = 0
    packed = quantize(matrix, bits)
    assert isinstance(packed, PackedArray) and packed.nbytes < matrix.size * (bits + 2) / 8
    assert not packed[0].any() and (packed - matrix).std() < error
    matrix[7, 7] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        quantize(matrix, bits)
