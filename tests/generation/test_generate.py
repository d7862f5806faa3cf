import gc
import json
import weakref

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers

import fei
from fei import sym
from fei.errors import BadArgument, BadInput
from fei.generation import decoding
from fei.generation.generate import generator_for
from fei.runtime.step_builder import StepBuilder
from tests import tiny_models

CHAT = [{"role": "user", "content": "Hi"}]
RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


class Model:
    """A tiny checkpoint, its module, and NumPy's answers for it."""

    def __init__(self, folder, family="llama", **settings):
        self.family, self.weights = family, tiny_models.write(family, folder, **settings)
        self.net = fei.load_pretrained(folder)
        self.module = fei.Module(self.net.outputs["logits"], data=self.net.inputs, params=self.net.params)
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def logits(self, ids):
        ids = np.array([ids])
        return tiny_models.LANGUAGE_MODELS[self.family](self.weights, ids, np.ones_like(ids))["logits"][0]

    def greedy(self, text, count):
        ids = self.tokenizer.encode(text).ids
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[-count:]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("llama"))


def assert_cache_gives(module, ids, expected, atol=1e-4):
    cache = decoding.KeyValueCache(generator_for(module).model, len(ids) + 3)
    for array in cache.arrays.values():
        array.fill(np.nan)  # the unused part must not be read
    for end in (5, 6, 7, 18, 20, 21):
        np.testing.assert_allclose(cache.extend(ids[cache.used : end]), expected[end - 1], atol=atol, rtol=1e-4)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_two_steps_give_the_whole_models_logits_at_any_length(family, path, tmp_path, monkeypatch):
    steps, compile = [], StepBuilder.compile
    monkeypatch.setattr(StepBuilder, "compile", lambda *args: steps.append(args[0]) or compile(*args))
    monkeypatch.setattr(decoding, "CHUNK", 8)
    model, ids = Model(tmp_path, family), np.random.default_rng(0).integers(0, 259, 21).tolist()
    assert_cache_gives(model.module, ids, model.logits(ids))
    for text, count in (("a", 1), ("Hello there", 9), ("Hi", 4)):
        assert fei.generate(model.module, text, max_tokens=count) == model.tokenizer.decode(model.greedy(text, count))
    assert [step.program.outputs["logits"].shape for step in steps] == [(1, 1, 259)] * 2


def test_messages_go_through_the_template_and_stream(llama):
    pieces = []
    text = fei.generate(llama.module, CHAT, max_tokens=12, on_text=pieces.append)
    assert text == "".join(pieces) == llama.tokenizer.decode(llama.greedy(RENDERED, 12))
    assert len(pieces) > 1


def test_it_stops_at_an_end_token_of_the_generation_config(tmp_path):
    model = Model(tmp_path)
    ids = model.greedy("Hello", 30)
    first_change = next(i for i, token in enumerate(ids) if token != ids[0])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, ids[first_change]]}))
    assert fei.generate(model.module, "Hello") == model.tokenizer.decode(ids[:first_change])


def test_it_stops_at_the_context_length(tmp_path):
    model = Model(tmp_path, max_position_embeddings=8)
    assert fei.generate(model.module, "Hello", max_tokens=10**12) == model.tokenizer.decode(model.greedy("Hello", 3))
    with pytest.raises(BadArgument, match=r"the prompt has 8 tokens.*context of 8"):
        fei.generate(model.module, "12345678")


def test_sampling_follows_the_seed(llama):
    texts = [fei.generate(llama.module, "a", max_tokens=20, temperature=3, top_p=0.9, seed=seed) for seed in (0, 0, 1)]
    assert texts[0] == texts[1] != texts[2]


def test_it_sees_training_and_does_not_disturb_it(path, tmp_path):
    tiny_models.write("gpt2", tmp_path)  # which has dropout
    net, ids = (
        fei.lora(fei.load_pretrained(tmp_path, recompute=True)),
        np.random.default_rng(0).integers(3, 259, (1, 21)),
    )
    logits, inputs = net.outputs["logits"], {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    modules = [fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params) for _ in range(2)]
    before, optimizer = modules[0].predict(inputs), fei.optim.Adam(0.05)
    for _ in range(2):
        fei.generate(modules[0], "Hi", max_tokens=3, temperature=1)
        for module in modules:
            module.train_step(inputs | {"label": ids}, optimizer)
    np.testing.assert_equal(modules[0].get_params(), modules[1].get_params())
    after = modules[0].predict(inputs)
    assert np.abs(after - before).max() > 0.01
    assert_cache_gives(modules[0], ids[0].tolist(), after[0])


def test_the_steps_go_with_the_module(tmp_path):
    module = Model(tmp_path).module
    generator = weakref.ref(generator_for(module))
    del module
    gc.collect()
    assert generator() is None


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "the prompt is empty"),
        ("a\udcff", {}, "not valid UTF-8"),
        (None, {}, "messages must be a list"),
        (["Hi"], {}, 'message 1 must have a "role"'),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": -1}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"on_text": True}, "on_text"),
    ],
)
def test_bad_arguments_are_named(llama, prompt, options, message):
    with pytest.raises(BadArgument, match=message):
        fei.generate(llama.module, prompt, **options)


def test_other_models_are_refused(llama):
    net = llama.net
    with pytest.raises(BadArgument, match="takes a Module"):
        fei.generate(net, "a")
    hidden = net.outputs["last_hidden_state"]
    for output in (hidden, sym.fully_connected(hidden[:, -1], 2, name="logits")):
        with pytest.raises(BadArgument, match="not a language model"):
            fei.generate(fei.Module(output, data=net.inputs, params=net.params), "a")


@pytest.mark.parametrize(
    "layer",
    [
        lambda h: sym.gru(h, 8),
        lambda h: sym.cumsum(h, 1),
        lambda h: sym.scan(lambda h, _: (sym.cumsum(h, 1), None), h, None, length=2)[0],
        lambda h: h - h.mean(1, keepdims=True),
        lambda h: sym.pad(h, [(0, 0), (1, 0), (0, 0)])[:, :-1],
        lambda h: h * sym.arange(sym.size(h, 1))[:, None],
        lambda h: sym.swapaxes(sym.convolution(sym.swapaxes(h, 1, 2), 4, 3, pad=1), 1, 2),
    ],
)
def test_a_layer_that_reads_other_positions_is_refused(llama, layer):
    net = llama.net
    logits = sym.fully_connected(layer(net.outputs["last_hidden_state"]), 259, name="head")
    with pytest.raises(BadArgument, match="Only attention"):
        fei.generate(fei.Module(logits, data=net.inputs, params=net.params), "a")


def test_diverged_weights_are_an_error(tmp_path):
    module = Model(tmp_path).module
    module.set_params({"model.norm.weight": np.full(32, np.nan)})
    with pytest.raises(BadInput, match="logit of nan"):
        fei.generate(module, "a")


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_an_export_continues_a_padded_batch_from_its_past(family, tmp_path):
    model, file = Model(tmp_path / "base", family), tmp_path / "model.onnx"
    model.module.export_onnx(file, past=True)
    session = onnxruntime.InferenceSession(file)
    names = [f"{layer}.{part}" for layer in (0, 1) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)]
    assert [x.name for x in session.get_inputs()] == inputs
    assert [x.name for x in session.get_outputs()] == ["logits", *(f"present.{name}" for name in names)]
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).to_str() == model.tokenizer.to_str()

    ids, mask = np.random.default_rng(0).integers(3, 259, (2, 9)), np.array([[1] * 9, [0] * 2 + [1] * 7])
    past = [np.zeros((2, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]]
    positions, parts = np.maximum(mask.cumsum(1) - 1, 0), []
    for start, end in ((0, 4), (4, 5), (5, 9)):
        arrays = [ids[:, start:end], mask[:, :end], positions[:, start:end], *past]
        logits, *past = session.run(None, dict(zip(inputs, arrays, strict=True)))
        parts.append(logits)
    np.testing.assert_allclose(np.concatenate(parts, 1)[0], model.logits(ids[0]), atol=1e-4)
    np.testing.assert_allclose(np.concatenate(parts, 1)[1, 2:], model.logits(ids[1, 2:]), atol=1e-4)


@pytest.mark.parametrize(("family", "weights"), [("llama", "int4"), ("gpt2", "int8")])
def test_quantized_weights_generate_and_export_with_an_adapter(family, weights, path, tmp_path, monkeypatch):
    monkeypatch.setattr("fei.formats.from_pretrained.quantized._SMALLEST", 1)
    tiny_models.write(family, tmp_path / "base")
    net, rng = fei.lora(fei.load_pretrained(tmp_path / "base", weights=weights)), np.random.default_rng(0)
    module = fei.Module(net.outputs["logits"], data=net.inputs, params=net.params)
    module.set_params({name: rng.normal(0, 0.1, x.shape) for name, x in module.get_params().items() if "lora" in name})
    ids = rng.integers(3, 259, (1, 21))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    expected = module.predict(inputs)
    assert_cache_gives(module, ids[0].tolist(), expected[0])

    module.export_onnx(tmp_path / "model.onnx", past=True, external_data=True)
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load(tmp_path / "model.onnx").graph.initializer}
    assert {x.itemsize for name, x in stored.items() if name.endswith("_proj.weight")} == {1}
    assert (tmp_path / "model.onnx.data").exists()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs |= {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in session.get_inputs()[3:]}
    (logits,) = session.run(["logits"], inputs | {"position_ids": np.arange(21)[None]})
    np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=1e-4)
