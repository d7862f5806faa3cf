"""The language model families against their NumPy formulas, and the settings that are refused."""

import numpy as np
import onnxruntime
import pytest

import fei
from tests import tiny_models
from tests.formats.from_pretrained.test_load import assert_same
from tests.tiny_models import LANGUAGE_MODELS, Weights, batch_for


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_outputs_and_gradients_match_the_formula(family, tmp_path, path):
    weights, batch, formula = tiny_models.write(family, tmp_path), batch_for(family), LANGUAGE_MODELS[family]
    net = fei.load_pretrained(tmp_path)
    assert (net.params.keys(), net.inputs.keys()) == (weights.keys(), batch.keys())
    executor = fei.bind(net.outputs, data=net.inputs, params=net.params)
    outputs = executor.forward(batch)
    assert_same(outputs, formula(weights, **batch))

    rng = np.random.default_rng(0)
    cotangent = rng.normal(size=outputs["logits"].shape)
    gradients = executor.backward({"logits": cotangent})
    direction = {name: rng.normal(size=array.shape) for name, array in gradients.items()}

    def moved(step):
        changed = Weights(weights | {name: weights[name] + step * array for name, array in direction.items()})
        return (formula(changed, **batch)["logits"] * cotangent).sum()

    slope = sum((gradients[name] * array).sum() for name, array in direction.items())
    assert slope == pytest.approx((moved(1e-8) - moved(-1e-8)) / 2e-8, rel=1e-3)


@pytest.mark.parametrize("family", ["qwen3", "gpt2"])
def test_a_checkpoint_and_an_export_keep_the_model(family, tmp_path):
    weights, batch = tiny_models.write(family, tmp_path / "base"), batch_for(family)
    net = fei.load_pretrained(tmp_path / "base")
    fei.Module(net.outputs, data=net.inputs, params=net.params).save(tmp_path / "m.fei")
    module = fei.Module.load(tmp_path / "m.fei")
    module.export_onnx(tmp_path / "m.onnx")
    results = onnxruntime.InferenceSession(tmp_path / "m.onnx", providers=["CPUExecutionProvider"]).run(None, batch)
    assert_same(dict(zip(module.outputs, results, strict=True)), LANGUAGE_MODELS[family](weights, **batch))
