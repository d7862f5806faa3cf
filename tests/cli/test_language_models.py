import json
import math
from pathlib import Path

import numpy as np
import pytest

import fei
from fei import sym
from fei.config.model import base_model
from fei.data.chat_format import ChatFormat
from fei.train.language_model import text_settings
from tests import tiny_models

CONFIG = """\
data:
  train: {chats: {path: chats.jsonl, max_length: 64}}
  batch_size: 4
model:
  from: {pretrained: ./llama}
  lora: {rank: 4, alpha: 8, targets: ["*.q_proj", "*.v_proj"]}
  loss: softmax_cross_entropy
train: {optimizer: {adam: {lr: 0.01}}, epochs: 2}
"""


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    tiny_models.write("llama", Path("llama"))
    rows = [{"prompt": f"what is {n}?", "completion": "x" * n} for n in range(10)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("chats.yaml").write_text(CONFIG)


def adapters(module):
    return {name: values for name, values in module.get_params().items() if "lora_" in name}


def test_a_config_trains_as_python_does_and_resumes_exactly(cli):
    net = fei.lora(fei.load_pretrained("llama"), 4, 8, ["*.q_proj", "*.v_proj"])
    loss = sym.softmax_cross_entropy(net.outputs["logits"], sym.variable("label"), ignore_label=-1)
    module = fei.Module(net.outputs["logits"], loss, data=net.inputs, labels=["label"], params=net.params)
    chats = fei.data.chats("chats.jsonl", tokenizer=net, shuffle=True)
    module.fit_dataset(chats, optimizer=fei.optim.Adam(0.01), epochs=2, progress=False)

    first = cli("train", "chats.yaml", "train.epochs=1", "-o", "run")
    assert "fei generate run" in first.out and "features" not in first.out + first.err
    assert cli("train", "chats.yaml", "-o", "run", "--resume").code == 0
    saved = fei.Module.load("run")
    assert list(saved.outputs) == ["logits"] and len(adapters(saved)) == 8
    np.testing.assert_equal(adapters(saved), adapters(module))

    (batch,) = chats.in_order().rebatch(10).batches()
    logits = module.predict_batch({name: batch[name] for name in net.inputs})["logits"]
    counted = batch["label"] != -1
    logits, labels = np.asarray(logits, np.float64)[counted], batch["label"][counted]
    expected = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])
    for file in ([], ["chats.jsonl"]):
        scores = json.loads(cli("eval", "run", *file, "--json").out)
        assert scores == pytest.approx({"loss": expected, "perplexity": math.exp(expected)}, rel=1e-4)
    assert "fei generate run" in cli("predict", "run", "chats.jsonl").err


def test_a_config_loads_its_model_once(monkeypatch):
    calls, load = [], fei.load_pretrained
    monkeypatch.setattr(base_model, "load_pretrained", lambda *a, **k: calls.append(k) or load(*a, **k))
    fei.load_config("chats.yaml", ["model.from.weights=int4", "model.from.recompute=true"])
    assert calls == [{"weights": "int4", "recompute": True}]


def test_lora_adapts_an_encoder_or_an_onnx_file_under_new_layers():
    tiny_models.write("bert", Path("bert"))
    Path("reviews.csv").write_text("review,mood\ngood film,up\nbad plot,down\n")
    fei.Module(
        sym.fully_connected(sym.flatten(sym.variable("data")), 6, name="fc"), data={"data": (None, 1, 8, 8)}
    ).export_onnx("m.onnx")
    for source, origin, target in [
        ("{texts: {path: reviews.csv, text: review, label: mood}}", "{pretrained: ./bert, cut: pooled}", "query"),
        ("digits", "m.onnx", "fc"),
    ]:
        Path("c.yaml").write_text(
            f"data: {{train: {source}}}\ntrain: {{optimizer: adam, epochs: 2}}\nmodel:\n  from: {origin}\n"
            f"  lora: {{targets: {target}}}\n  layers: [{{fully_connected: {{units: $classes, name: head}}}}]\n"
            "  loss: softmax_cross_entropy"
        )
        experiment = fei.load_config("c.yaml")
        before = experiment.module.get_params()
        experiment.run(progress=False)
        changed = {name for name, values in experiment.module.get_params().items() if (values != before[name]).any()}
        assert changed == {"head.weight", "head.bias", *adapters(experiment.module)} and len(changed) > 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.lora.rank=0", "rank"),
        ("model.lora.rnak=2", "rank"),
        ("model.lora.targets=[query]", "matches no linear layer"),
        ("model.from=null", "Name one in model.from"),
    ],
)
def test_mistakes_in_lora_are_named(cli, override, message):
    result = cli("check", "chats.yaml", override)
    assert result.code and message in result.err


@pytest.mark.parametrize(("family", "file"), [("llama", "chats.jsonl"), ("gpt2", "notes.csv")])
def test_init_writes_a_config_that_learns(cli, family, file):
    tiny_models.write(family, Path(family))
    Path("notes.csv").write_text("id,note\n" + "".join(f"{n},the film was {'very ' * n}good\n" for n in range(10)))
    result = cli("init", file, "--from", family, "-o", "new.yaml")
    assert "Every row fits" in result.out and "rank 8" in result.out, result.err
    history = fei.load_config("new.yaml").run(progress=False)
    assert history[-1]["val_loss"] < history[0]["val_loss"]


def test_init_suggests_a_language_model_for_chats(cli):
    tiny_models.write("bert", Path("bert"))
    for options in ([], ["--from", "bert"]):
        assert "--from HuggingFaceTB/SmolLM2" in cli("init", "chats.jsonl", "-o", "new.yaml", *options).err


@pytest.mark.parametrize("is_tuned", [True, False])
def test_the_guides_loop_chats_through_the_exported_template(cli, is_tuned):
    if is_tuned:
        assert cli("train", "chats.yaml", "train.epochs=1", "-o", "run").code == 0
        assert "chat template" in cli("export", "run").out
        module = fei.Module.load("run")
    else:
        net = fei.load_pretrained("llama")
        module = fei.Module(net.outputs, data=net.inputs, params=net.params)
        module.export_onnx("model.onnx", past=True)
    guide, names = (Path(__file__).parents[2] / "docs/guides/chats.md").read_text("utf-8"), {}
    exec(guide.rpartition("```py\n")[2].partition("```")[0], names)
    chat = ChatFormat(text_settings(module))
    prompt = chat.prompt_ids(names["messages"])
    assert names["ids"][: len(prompt)] == prompt and names["settings"]["end_ids"] == chat.end_ids
    answer = names["tokenizer"].decode(names["ids"][len(prompt) :][:4])
    assert answer == fei.generate(module, names["messages"], max_tokens=4)
