"""The output layer fused with its cross-entropy, against NumPy in float64."""

import numpy as np
import pytest

import fei
from fei import sym
from fei.backend.cpu import lowering
from fei.backend.cpu.kernels import linear_loss
from fei.errors import BadInput
from fei.graph.core import walk
from fei.ops.nn.linear_loss import MIN_CLASSES, LinearCrossEntropy
from tests import tiny_models

CLASSES, WIDTH = MIN_CLASSES + 5, 11
RNG = np.random.default_rng(0)
WEIGHT, BIAS = RNG.normal(size=(CLASSES, WIDTH)).astype("float32"), RNG.normal(size=CLASSES).astype("float32")
CLASS_WEIGHTS = RNG.uniform(0.5, 2, CLASSES).astype("float32")


@pytest.fixture
def fused(monkeypatch):
    """Whether each step that was compiled has the fused operator. Its blocks are as small as they can be."""
    found, lower = [], lowering.lower

    def record(program, *args, **kwargs):
        found.append(any(isinstance(node.op, LinearCrossEntropy) for node in walk(program.roots())))
        return lower(program, *args, **kwargs)

    monkeypatch.setattr(lowering, "lower", record)
    monkeypatch.setattr(linear_loss, "BLOCK_FLOATS", 1)
    return found


def build(layer="dense", **options):
    x = sym.variable("x") * sym.variable("gain", shape=(WIDTH,))
    params = {"gain": np.ones(WIDTH, "float32"), "w": WEIGHT if layer == "dense" else WEIGHT.T, "b": BIAS}
    w, b = sym.variable("w"), sym.variable("b")
    logits = sym.fully_connected(x, CLASSES, weight=w, bias=b) if layer == "dense" else b + x @ w
    loss = sym.softmax_cross_entropy(sym.identity(logits), sym.variable("label"), ignore_label=-1, **options)
    return fei.Module(logits, loss, data={"x": (None, None, WIDTH)}, labels=["label"], params=params)


def make_batch(rows, length):
    label = np.where(RNG.random((rows, length)) < 0.3, -1, RNG.integers(CLASSES, size=(rows, length)))
    label[0, 0] = CLASSES - 1
    return {"x": RNG.normal(size=(rows, length, WIDTH)).astype("float32"), "label": label}


def reference(batch, class_weights):
    x, label = batch["x"].reshape(-1, WIDTH).astype("float64"), batch["label"].ravel()
    p = np.exp(x @ WEIGHT.T + BIAS)
    p /= p.sum(1, keepdims=True)
    weights = (label >= 0) * class_weights[label].astype("float64")
    weights /= weights.sum()
    loss = -weights @ np.log(p[np.arange(len(x)), label])
    p[np.arange(len(x)), label] -= 1
    errors = p * weights[:, None]
    return loss, {"gain": (errors @ WEIGHT * x).sum(0), "w": errors.T @ x, "b": errors.sum(0)}


@pytest.mark.parametrize(("layer", "is_weighted"), [("dense", False), ("matmul", True)])
def test_the_loss_and_gradients_match_numpy_with_one_step_for_all_shapes(path, fused, layer, is_weighted):
    module = build(layer, class_weights=CLASS_WEIGHTS if is_weighted else None)
    for shape in [(3, 53), (2, 2), (5, 7)]:
        batch = make_batch(*shape)
        loss, expected = reference(batch, CLASS_WEIGHTS if is_weighted else np.ones(CLASSES))
        assert module.score([batch])["loss"] == pytest.approx(loss, rel=1e-5)
        module.train_step(batch, fei.optim.SGD(0))
        expected["w"] = expected["w"] if layer == "dense" else expected["w"].T
        for name, gradient in module.get_gradients().items():
            np.testing.assert_allclose(gradient, expected[name], rtol=1e-4, atol=2e-6, err_msg=name)
    assert fused == [True, True] * (path == "tuned")


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_quantized_tied_model_trains_alike_with_recomputation_and_the_fused_loss(
    path, weights, tmp_path, monkeypatch
):
    tiny_models.write("llama", tmp_path)
    ids = RNG.integers(3, 12, size=(3, 9))
    batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "label": np.where(ids % 3, ids, -1)}

    def gradients(recompute, min_classes):
        monkeypatch.setattr("fei.ops.nn.linear_loss.MIN_CLASSES", min_classes)
        net = fei.lora(fei.load_pretrained(tmp_path, weights=weights, recompute=recompute))
        loss = sym.softmax_cross_entropy(net.outputs["logits"], sym.variable("label"), ignore_label=-1)
        module = fei.Module(net.outputs["logits"], loss, data=net.inputs, labels=["label"], params=net.params)
        for _ in range(2):
            module.train_step(batch, fei.optim.SGD(0.1))
        return module.get_gradients()

    found = gradients(True, 2)
    for name, expected in gradients(False, MIN_CLASSES).items():
        assert expected.any()
        np.testing.assert_allclose(found[name], expected, atol=1e-4 * abs(expected).max(), err_msg=name)


def test_logits_that_a_metric_reads_are_computed_once(path, fused):
    module, batch = build(), make_batch(2, 3)
    assert module.score([batch], ["accuracy"])["loss"] == pytest.approx(module.score([batch])["loss"], rel=1e-5)
    assert fused == [False, True] * (path == "tuned")


def test_a_batch_with_no_label_gives_zeros_and_a_bad_label_is_named(path):
    module, batch = build(), make_batch(2, 3)
    batch["label"][:] = -1
    module.train_step(batch, fei.optim.SGD(0))
    assert not any(gradient.any() for gradient in module.get_gradients().values())
    batch["label"][1, 1] = CLASSES
    with pytest.raises(BadInput, match=f"the label {CLASSES} is not a class id"):
        module.train_step(batch, fei.optim.SGD(0))


def test_second_derivatives_match_the_unfused_loss(path):
    def second(x, w, label, smoothing):
        first = sym.grad(sym.softmax_cross_entropy(x @ w.T, label, smoothing=smoothing), (x, w))
        return sym.grad(sum((gradient * gradient).sum() for gradient in first), (x, w))

    x, label = RNG.normal(size=(3, WIDTH)).astype("float32"), np.array([4, 0, CLASSES - 1])
    found, expected = (fei.evaluate(lambda *args, s=s: second(*args, s))(x, WEIGHT, label) for s in (0, 1e-12))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
