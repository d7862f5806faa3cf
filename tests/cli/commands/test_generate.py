import json
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer

import fei
from fei import sym
from fei.generation.generate import Generator
from tests import tiny_models

MANUAL = Path(__file__).parents[3] / "docs/guides/chats.md"
CHAT = [{"role": "user", "content": "Hello!"}]


def untuned():
    net = fei.load_pretrained("base")
    return fei.Module(net.outputs["logits"], data=net.inputs, params=net.params)


@pytest.fixture(autouse=True)
def base(in_empty_folder):
    tiny_models.write("qwen3", Path("base"))


@pytest.fixture
def tuned():
    """A module that has learnt one answer, saved as tuned.fei."""
    net = fei.load_pretrained("base")
    Path("chats.jsonl").write_text(json.dumps({"messages": [*CHAT, {"role": "assistant", "content": "Olá ✓"}]}))
    logits = net.outputs["logits"]
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1)
    module = fei.Module(logits, loss, data=net.inputs, labels=["label"], params=net.params)
    data = fei.data.chats("chats.jsonl", tokenizer=net, batch_size=1)
    module.fit_dataset(data, optimizer=fei.optim.Adam(0.01), epochs=60, progress=False)
    module.save("tuned.fei")


def test_a_run_and_its_export_give_the_learnt_answer(cli, tuned, capsys):
    result = cli("generate", "tuned.fei", "Hello!")
    assert (result.code, result.out, result.err) == (0, "Olá ✓\n", "")
    assert "--weights is for a pretrained model" in cli("generate", "tuned.fei", "a", "--weights", "int4").err

    report = cli("export", "tuned.fei", "-o", "model.onnx").out
    assert report.count("past_key_values.N.key: batch×2×past×16") == 1
    capsys.readouterr()
    exec(re.search(r"```py\n(import json\n.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1], {})
    assert capsys.readouterr().out == "user\nHello!\nassistant\nOlá ✓\n"


def test_a_pretrained_model_takes_the_template_if_it_has_one(cli, monkeypatch):
    monkeypatch.setattr("fei.cli.commands.generate._harmless", str)
    options = ["--max-tokens", 9, "--temperature", 0.5, "--top-p", 0.8, "--seed", 4]
    settings = {"max_tokens": 9, "temperature": 0.5, "top_p": 0.8, "seed": 4}
    assert cli("generate", "base", "Hello!", *options).out == fei.generate(untuned(), CHAT, **settings) + "\n"
    Path("base/tokenizer_config.json").unlink()
    assert cli("generate", "base", "Hello!", *options).out == fei.generate(untuned(), "Hello!", **settings) + "\n"


def test_control_characters_are_escaped(cli, monkeypatch):
    ids = Tokenizer.from_file("base/tokenizer.json").encode("\x1b[2J\r\x9b\u202e\ta\n👩‍🚀").ids
    monkeypatch.setattr(Generator, "tokens", lambda *_: iter(ids))
    assert cli("generate", "base", "Hi").out == "\\x1b[2J\\r\\x9b\\u202e\ta\n👩‍🚀\n"


def test_a_model_of_another_kind_is_refused(cli):
    tiny_models.write("bert", Path("bert"))
    result = cli("generate", "bert", "Hi")
    assert (result.code, result.out) == (1, "")
    assert "not a language model" in result.err
