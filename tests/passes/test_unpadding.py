"""Skipping dead rows changes no output and no gradient, dropout included."""

import numpy as np
import onnx
import pytest

import fei
from fei import sym
from fei.ops.nn import linear_loss
from fei.passes.patterns import fuse
from fei.passes.unpadding import packing
from fei.runtime import step_builder
from tests import tiny_models
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size

LENGTHS = [[9, 2, 5], [3, 3], [1, 0, 12, 7], [0, 0], [4]]


@pytest.fixture
def steps(monkeypatch):
    """The steps that are compiled on the tuned path, where even tiny layers skip rows."""
    compiled, compile = [], step_builder.StepBuilder.compile
    monkeypatch.delenv("FEI_KERNELS", raising=False)
    monkeypatch.setattr(packing, "_MIN_WORK", 1)
    monkeypatch.setattr(
        step_builder.StepBuilder, "compile", lambda *args: compiled.append(compile(*args)) or compiled[-1]
    )
    return compiled


def text_batch(rng, lengths, side="right"):
    mask = np.arange(max(*lengths, 2)) < np.array(lengths)[:, None]
    mask = {"right": mask, "left": mask[:, ::-1], "holes": mask & (rng.random(mask.shape) < 0.7)}[side]
    ids = rng.integers(4, 11, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask * 1, "token_type_ids": ids % 2}


def check(make_module, batches, steps, monkeypatch):
    def results():
        module = make_module()
        feeds = [{name: batch[name] for name in module.binding.inputs.names} for batch in batches]
        return [module.forward_backward(feed) | module.get_gradients() | module.score(feed) for feed in feeds]

    with batch_tiling_at_any_size():
        found = results()
    assert any(step.reads_values for step in steps)
    assert len(steps) <= 4  # training and scoring, for one sample and for several
    monkeypatch.setenv("FEI_KERNELS", "0")
    for tuned, plain in zip(found, results(), strict=True):
        for key, expected in plain.items():
            np.testing.assert_allclose(tuned[key], expected, atol=1e-4 * max(np.abs(expected).max(), 0.1), err_msg=key)


def classify(features, net):
    logits = sym.fully_connected(features, 3, name="head")
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return lambda: fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params)


@pytest.mark.parametrize(
    ("family", "side", "first"),
    [("bert", "right", False), ("bert", "holes", True), ("roberta", "left", False), ("distilbert", "right", True)],
)
def test_text_encoders(family, side, first, steps, tmp_path, monkeypatch):
    tiny_models.write(family, tmp_path)
    net, rng = fei.load_pretrained(tmp_path), np.random.default_rng(0)
    features = net.outputs["last_hidden_state"][:, 0] if first else net.outputs["pooled"]
    batches = [text_batch(rng, lengths, side) | {"label": rng.integers(3, size=len(lengths))} for lengths in LENGTHS]
    check(classify(features, net), batches, steps, monkeypatch)


@pytest.mark.parametrize(
    ("family", "side", "recompute", "threads"), [("llama", "right", True, 3), ("gpt2", "holes", False, 1)]
)
def test_language_models(family, side, recompute, threads, steps, tmp_path, monkeypatch):
    tiny_models.write(family, tmp_path)
    monkeypatch.setattr(linear_loss, "MIN_CLASSES", 2)
    net, rng = fei.load_pretrained(tmp_path, recompute=recompute), np.random.default_rng(0)
    loss = sym.softmax_cross_entropy(net.outputs["logits"], sym.variable("label"), ignore_label=-1)
    batches = [text_batch(rng, lengths, side) for lengths in LENGTHS]
    batches = [batch | {"label": np.where(batch["input_ids"] > 6, batch["input_ids"] - 3, -1)} for batch in batches]
    options = {"data": net.inputs, "labels": ["label"], "params": net.params, "threads": threads}
    check(lambda: fei.Module({"loss": loss}, loss, **options), batches, steps, monkeypatch)


@pytest.mark.parametrize(("threads", "heads", "causal"), [(1, 2, False), (5, 2, True), (16, 4, False)])
def test_attention_on_samples_of_several_blocks(threads, heads, causal, steps, monkeypatch):
    x, mask = sym.variable("x"), sym.variable("mask")
    q, k, v = (sym.fully_connected(x, 12 * count, name=name) for name, count in zip("qkv", (heads, 2, 2), strict=True))
    y = sym.attention(q, k, v, heads, kv_heads=2, causal=causal, mask=mask, dropout=0.2, name="attention")
    loss, rng = sym.sin(y * mask[..., None]).mean(), np.random.default_rng(0)
    masks = [np.arange(230) < np.array(lengths)[:, None] for lengths in ([230, 0, 97], [5, 193])]
    batches = [{"x": rng.normal(size=(*mask.shape, 4)), "mask": mask} for mask in masks]
    data = {"x": (None, None, 4), "mask": (None, None)}
    check(lambda: fei.Module({"loss": loss}, loss, data=data, threads=threads), batches, steps, monkeypatch)


def test_a_classifier_that_reads_one_token(steps, tmp_path, monkeypatch):
    tiny_models.write("vit", tmp_path)
    net, rng = fei.load_pretrained(tmp_path), np.random.default_rng(0)
    batches = [{"pixel_values": rng.normal(size=(n, 3, 8, 8)), "label": rng.integers(3, size=n)} for n in (3, 4, 1)]
    check(classify(net.outputs["pooled"], net), batches, steps, monkeypatch)


def by_hand(x, mask, kind):
    """Attention as exporters write it."""
    q, k, v = (sym.fully_connected(x, 8, name=name) for name in "qkv")
    scores, allowed = q @ k.transpose(0, 2, 1) / 3, mask[:, None, :]
    scores = scores + (1.0 - allowed) * -1e9 if kind == "bias" else sym.where(allowed > 0, scores, -1e30)
    return x + sym.fully_connected(sym.softmax(scores) @ v, 8, name="out")


@pytest.mark.parametrize("kind", ["bias", "fill"])
@pytest.mark.parametrize("pooling", ["mean", "max", "tags", "shifted"])
def test_graphs_written_by_hand(kind, pooling, steps, monkeypatch):
    mask, label = sym.variable("attention_mask"), sym.variable("label")
    x = by_hand(sym.embedding(sym.variable("input_ids"), 11, 8, name="words"), mask, kind)
    x = sym.fully_connected(sym.dropout(sym.tanh(x), 0.3, name="drop"), 3, name="tags")
    if pooling == "mean":
        loss = sym.square((x * mask[..., None]).sum(1)).mean()
    elif pooling == "max":
        loss = sym.where(mask[..., None] > 0, x, -5).max(1).mean()
    elif pooling == "tags":
        loss = sym.softmax_cross_entropy(x.reshape(-1, 3), label.reshape(-1), ignore_label=-1)
    else:
        loss = sym.softmax_cross_entropy(x[:, :-1], label[:, 1:], ignore_label=-1)
    rng = np.random.default_rng(0)
    batches = [text_batch(rng, [n + 3 for n in lengths]) for lengths in LENGTHS]
    batches[1]["attention_mask"][0] = 0  # whose queries attend to every key equally
    batches = [batch | {"label": batch["input_ids"] % 4 - 1} for batch in batches]
    data, labels = (
        dict.fromkeys(["input_ids", "attention_mask"], (None, None)),
        ["label"] * (len(pooling) > 3 and pooling != "mean"),
    )
    check(lambda: fei.Module({"loss": loss}, loss, data=data, labels=labels), batches, steps, monkeypatch)


def test_an_output_keeps_its_padded_positions(steps, tmp_path, monkeypatch):
    tiny_models.write("bert", tmp_path)
    net = fei.load_pretrained(tmp_path)
    loss, batches = sym.square(net.outputs["pooled"]).mean(), [text_batch(np.random.default_rng(0), LENGTHS[0])]
    check(lambda: fei.Module(net.outputs, loss, data=net.inputs, params=net.params), batches, steps, monkeypatch)


def test_a_mask_that_gets_a_gradient_skips_nothing(steps):
    y = (sym.fully_connected(sym.variable("x"), 2, name="fc") * sym.variable("mask")[..., None]).sum()
    executor = fei.bind({"y": y}, {"x": (None, None, 3), "mask": (None, None)}, input_grads="mask")
    x = np.random.default_rng(0).normal(size=(2, 4, 3))
    executor.forward({"x": x, "mask": np.zeros((2, 4))})
    expected = (x @ executor.parameters["fc.weight"].value.T).sum(-1)
    np.testing.assert_allclose(executor.backward()["mask"], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["bias", "fill"])
def test_a_causal_mask_that_samples_of_different_lengths_share(kind, steps, monkeypatch):
    x, mask = sym.variable("x"), sym.variable("mask")
    q, k, v = (sym.fully_connected(x, 8, name=name) for name in "qkv")
    scores, time = q @ k.transpose(0, 2, 1), sym.arange(sym.size(x, 1))
    allowed = time <= time[:, None]
    scores = scores + sym.where(allowed, 0.0, -1e9) if kind == "bias" else sym.where(allowed, scores, -1e30)
    loss, rng = sym.sin(sym.softmax(scores) @ v * mask[..., None]).mean(), np.random.default_rng(0)
    batch = {"x": rng.normal(size=(3, 60, 4)), "mask": np.arange(60) < np.array([[3], [60], [40]])}
    data = {"x": (None, None, 4), "mask": (None, None)}
    check(lambda: fei.Module({"loss": loss}, loss, data=data, threads=1), [batch], steps, monkeypatch)


def exported_llama_attention(x, mask, repeat):
    """Heads come first, rotary embedding is written out, and the heads of keys and values are repeated."""
    batch, time = sym.size(x, 0), sym.size(x, 1)
    q, k, v = (
        sym.fully_connected(x, heads * 4, name=name).reshape(batch, time, heads, 4).transpose(0, 2, 1, 3)
        for name, heads in zip("qkv", (6, 2, 2), strict=True)
    )
    positions = sym.arange(time)
    angles = sym.cast(positions, "float32")[:, None] * np.float32([1, 0.1, 0.7, 0.3])
    q, k = (z * sym.cos(angles) + sym.concatenate([-z[..., 2:], z[..., :2]], -1) * sym.sin(angles) for z in (q, k))
    k, v = (
        sym.broadcast_to(z[:, :, None], (batch, 2, 3, time, 4))
        if how == "each"
        else sym.broadcast_to(z[:, None], (batch, 3, 2, time, 4))
        for z, how in zip((k, v), repeat, strict=True)
    )
    k, v = (z.reshape(batch, 6, time, 4) for z in (k, v))
    bias = sym.where((positions <= positions[:, None]) & (mask[:, None, None] > 0), 0.0, -1e30)
    y = sym.softmax(q @ k.transpose(0, 1, 3, 2) / 2 + bias) @ v
    return sym.fully_connected(y.transpose(0, 2, 1, 3).reshape(batch, time, 24), 8, name="out")


@pytest.mark.parametrize("repeat", [("each", "each"), ("each", "all"), ("all", "all")])
def test_an_exported_decoder_that_reads_its_last_token(repeat, steps, monkeypatch):
    mask, table = sym.variable("attention_mask"), sym.variable("words", shape=(11, 8))
    y = exported_llama_attention(sym.take(table, sym.variable("input_ids"), 0), mask, repeat)
    last = sym.cast(mask.sum(1), "int64") - 1 + sym.arange(sym.size(y, 0)) * sym.size(y, 1)
    loss, rng = sym.sin(sym.take(y.reshape(-1, 8), last, 0)).mean(), np.random.default_rng(0)
    batches = [text_batch(rng, [n + 1 for n in lengths]) for lengths in LENGTHS[:3]]
    options = {"data": dict.fromkeys(["input_ids", "attention_mask"], (None, None))}
    options["params"] = {"words": rng.normal(size=(11, 8)).astype(np.float32)}
    found, attend = [], packing._Packer._attention
    monkeypatch.setattr(packing._Packer, "_attention", lambda self, node: found.append(node) or attend(self, node))
    check(lambda: fei.Module({"loss": loss}, loss, **options), batches, steps, monkeypatch)
    assert {node.inputs[1].shape[2] for node in found} == {2 if repeat == ("each", "each") else 6}

    # The plain path matches the same patterns, so the answer without them is needed too.
    fused = fei.Module({"loss": loss}, loss, **options).score({name: batches[0][name] for name in options["data"]})
    monkeypatch.setattr(fuse, "_RULES", {})
    plain = fei.Module({"loss": loss}, loss, **options).score({name: batches[0][name] for name in options["data"]})
    assert fused == pytest.approx(plain, rel=1e-4)


def test_large_integers_stay_exact(steps):
    x, mask = sym.variable("x"), sym.variable("mask")
    codes = sym.cast(sym.fully_connected(x, 2, name="fc") > 0, "int64") + (1 << 40) + 1
    executor = fei.bind({"y": codes * sym.cast(mask, "int64")[..., None]}, {"x": (None, None, 3), "mask": (None, None)})
    y = executor.forward({"x": np.zeros((2, 3, 3)), "mask": np.tri(2, 3)})["y"]
    assert steps[-1].reads_values
    np.testing.assert_array_equal(y[..., 0], np.tri(2, 3, dtype=np.int64) * ((1 << 40) + 1))


def test_the_loss_node_of_an_onnx_file(steps, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        tagger (float[N, T, 4] x, int64[N, T] tags) => (float loss) <int64[2] rows = {-1, 5}, int64[1] flat = {-1}> {
            scores = MatMul(x, weight)
            by_token = Reshape(scores, rows)
            targets = Reshape(tags, flat)
            loss = SoftmaxCrossEntropyLoss<ignore_index = -1>(by_token, targets)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(rng.normal(size=(4, 5)).astype(np.float32), "weight"))
    onnx.save(model, tmp_path / "tagger.onnx")
    net = fei.load_onnx(tmp_path / "tagger.onnx")
    batches = [{"x": rng.normal(size=(n, 7, 4)), "tags": rng.integers(-1, 2, (n, 7))} for n in (3, 2)]
    options = {"data": net.inputs, "params": net.params}
    check(lambda: fei.Module(net.outputs, net.outputs["loss"], **options), batches, steps, monkeypatch)
