import json
import re

import numpy as np
import pytest
import tokenizers

import fei
from fei import sym
from fei.data.chat_format import ChatFormat, describe_language_model
from fei.data.chat_template import ChatTemplate
from fei.errors import BadArgument, DataError, ModelFileError

SPECIAL = ["<eot>", "<bos>", "<turn>", "<end>"]
HEADER = "{% if add_generation_prompt %}{{ '<turn>assistant\\n' }}{% endif %}"
CHATML = "{% for m in messages %}{{ '<turn>' + m.role + '\\n' + m.content + '<end>\\n' }}{% endfor %}" + HEADER
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{{ '<turn>' ~ m.role ~ '\\n' ~ m.content | trim ~ '<end>' }}{% endfor %}"
    + HEADER
)
# Only the last answer keeps its reasoning, and it gets an empty block if it has none.
REWRITING = (
    """
{%- for m in messages %}
    {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
    {{- '<turn>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and loop.last %}
        {{- '<think>' + (parts[0].replace('<think>', '') if parts | length > 1 else '') + '</think>' }}
    {%- endif %}
    {{- parts[-1] }}
    {%- for call in m.tool_calls or [] %}{{ call | tojson }}{% endfor %}
    {{- '<end>\\n' }}
{%- endfor %}"""
    + HEADER
)
BRACKETS = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('take turns') }}"
    "{% elif m.role == 'user' %}[{{ m.content }}]{% else %}{% generation %} {{ m.content }}{{ eos_token }}"
    "{% endgeneration %}{% endif %}{% endfor %}"
)


def model(folder, template=CHATML):
    """The files of a language model with one token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 257)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text('{"model_type": "llama", "eos_token_id": 256}')
    settings = {"chat_template": template, "bos_token": {"content": "<bos>"}, "eos_token": "<eot>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write(folder, *rows):
    (path := folder / "chats.jsonl").write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in rows))
    return path


def turns(*texts):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]}


def shown(dataset):
    """Each row's text, with «» around what counts."""
    tokenizer, rows = ChatFormat(dataset.preprocessing).tokenizer, []
    for batch in dataset.batches():
        for ids, mask, label in zip(batch["input_ids"], batch["attention_mask"], batch["label"], strict=True):
            counts = np.r_[False, label[:-1] != -1]
            assert label[-1] == -1 and (label[label != -1] == ids[counts]).all() and mask[counts].all()
            pieces = np.split(ids[: mask.sum()], np.flatnonzero(np.diff(counts[: mask.sum()])) + 1)
            texts = [tokenizer.decode(piece.tolist(), skip_special_tokens=False) for piece in pieces]
            rows.append("".join(f"«{text}»" if i % 2 else text for i, text in enumerate(texts)))
    return rows


@pytest.mark.parametrize("answer", ["b", "a", "", "assistant", "é 日本 🙂", "x<end>\n<turn>user\ny", " b\n", "8041"])
def test_every_answer_counts_with_its_end_token_and_nothing_else(tmp_path, answer):
    path, short = write(tmp_path, turns("a", answer, answer, answer)), answer.strip()
    expected = {
        CHATML: f"<turn>user\na<end>\n<turn>assistant\n«{answer}<end>»\n"
        f"<turn>user\n{answer}<end>\n<turn>assistant\n«{answer}<end>»\n",
        TRIMMING: f"<bos><turn>user\na<end><turn>assistant\n«{short}<end>»"
        f"<turn>user\n{short}<end><turn>assistant\n«{short}<end>»",
        REWRITING: f"<turn>user\na<end>\n<turn>assistant\n«{answer}<end>»\n"
        f"<turn>user\n{answer}<end>\n<turn>assistant\n«<think></think>{answer}<end>»\n",
        BRACKETS: f"[a]« {answer}<eot>»[{answer}]« {answer}<eot>»",
    }
    for template, text in expected.items():
        assert shown(fei.data.chats(path, tokenizer=model(tmp_path, template))) == [text]


def test_reasoning_and_tool_calls_count_where_the_template_keeps_them(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"b": "<é>", "a": 1.5}]}
    rows = turns("q", "<think>1</think>a", "r", "<think>2</think>b"), {"messages": [*turns("q")["messages"], call]}
    dataset = fei.data.chats(write(tmp_path, *rows), tokenizer=model(tmp_path, REWRITING))
    assert [re.findall("«(.*?)»", row) for row in shown(dataset)] == [
        ["a<end>", "<think>2</think>b<end>"],
        ['<think></think>{"b": "<é>", "a": 1.5}<end>'],
    ]


def test_prompts_and_completions(tmp_path):
    path = write(tmp_path, {"prompt": "2+2", "completion": 4})
    assert shown(fei.data.chats(path, tokenizer=model(tmp_path, BRACKETS))) == ["[2+2]« 4<eot>»"]
    assert shown(fei.data.chats(path, tokenizer=model(tmp_path, None))) == ["<bos>2+2«4<eot>»"]
    messages = turns("a", "b", "c", "d")["messages"]
    path = write(tmp_path, {"prompt": messages[:3], "completion": messages[3:]})
    with pytest.raises(DataError, match="line 1: the model has no chat template"):
        fei.data.chats(path, tokenizer=tmp_path)
    assert shown(fei.data.chats(path, tokenizer=model(tmp_path, BRACKETS))) == ["[a] b<eot>[c]« d<eot>»"]


def test_the_template_is_found_in_a_list_or_in_its_own_file(tmp_path):
    listed = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": CHATML}]
    assert describe_language_model(model(tmp_path, listed))["chat_template"] == CHATML
    (tmp_path / "chat_template.jinja").write_text(TRIMMING)
    chat_format = ChatFormat(describe_language_model(tmp_path))
    ids = chat_format.prompt_ids(turns(" hi ")["messages"])
    assert chat_format.tokenizer.decode(ids, False) == "<bos><turn>user\nhi<end><turn>assistant\n"
    assert chat_format.tokenizer.decode(chat_format.prompt_ids("hi"), False) == "<bos>hi"
    assert chat_format.end_ids == [256, 259]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"messages": [', "not valid JSON"),
        ({"text": "a"}, 'needs "messages"'),
        ({"prompt": "a", "completion": None}, 'needs "messages"'),
        ({"messages": "a"}, "must be a list"),
        ({"messages": [{"content": "a"}]}, 'message 1 must have a "role"'),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "role 'Assistant'.*assistant"),
        (turns("a", None), "of message 2 must be text"),
        (turns("a"), "nothing to learn"),
        ({"messages": turns("a", "b")["messages"][::-1]}, "refuses it: take turns"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, row, message):
    with pytest.raises(DataError, match=f"line 3: .*{message}"):
        fei.data.chats(write(tmp_path, turns("a", "b"), "", row), tokenizer=model(tmp_path, BRACKETS))


def test_cut_answers_are_reported_and_give_no_nan(tmp_path):
    path = write(tmp_path, turns("a", "b"), turns("a", "bcdefg"), turns("abcdefgh", "b"), turns("a", "b", "unanswered"))
    with pytest.warns(UserWarning, match="2 of 4 rows had their answer cut off.*line 2. 1 of them lost all.*needs 13"):
        dataset = fei.data.chats(path, tokenizer=model(tmp_path, BRACKETS), max_length=7, batch_size=1)
    assert shown(dataset) == ["[a]« b<eot>»", "[a]« bcd»", "[abcdef", "[a]« b<eot>»["]
    logits = sym.embedding(sym.variable("input_ids"), 260, 260)
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"), ignore_label=-1)
    module = fei.Module(logits, loss, data={"input_ids": (None, None)}, labels=["label"])
    rows = dataset.map(lambda batch: {key: batch[key] for key in ("input_ids", "label")})
    assert np.isfinite(module.fit_dataset(rows, optimizer=fei.optim.Adam(), epochs=2, progress=False)[-1]["train_loss"])
    with pytest.raises(DataError, match="cut off every answer"):
        fei.data.chats(path, like=dataset, max_length=3)


def test_batches_are_padded_on_the_right_in_the_samplers_order(tmp_path):
    path = write(tmp_path, *(turns("a" * count, "b") for count in range(6)))
    dataset = fei.data.chats(path, tokenizer=model(tmp_path, BRACKETS), batch_size=2, shuffle=True)
    plain = fei.data.ArrayDataset({"x": range(6)}, batch_size=2, shuffle=True)
    for batch, rows in zip(dataset.batches(), plain.batch_indices(), strict=True):
        np.testing.assert_array_equal(batch["attention_mask"], np.arange(rows.max() + 5) < rows[:, None] + 5)


def test_texts_with_no_label_are_learnt_with_the_end_token(tmp_path):
    dataset = fei.data.texts(write(tmp_path, {"text": "ab"}, {"text": "é"}), "text", tokenizer=model(tmp_path))
    assert shown(dataset) == ["<bos>«ab<eot>»", "<bos>«é<eot>»"]
    (tmp_path / "more.csv").write_text("text\nabcdef\n")
    with pytest.warns(UserWarning, match="1 of 1 rows were cut"):
        assert shown(fei.data.texts(tmp_path / "more.csv", like=dataset, max_length=3)) == ["<bos>«ab»"]


def test_templates_have_the_helpers_of_transformers():
    source = (
        "{% for x in range(9) %}\n  {% if x == 0 %}{% continue %}{% elif x > 2 %}{% break %}{% endif %}\n"
        "{{ x }}/{{ loop.length }} {% endfor %}{{ strftime_now('%Y') | length }} {{ {'b': 1} | tojson(indent=1) }}"
        "{{ messages | map(attribute='role') | join('-') }} {{ '%s{}'.format(2) % 1 }}"
    )
    assert ChatTemplate(source, {}).render(turns("a", "b")["messages"]) == '1/9 2/9 4 {\n "b": 1\n}user-assistant 12'


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set x = 'a' * 99999 %}{% for a in x %}{% for b in x %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        *(
            f"{{% set n = namespace(x={start}) %}}{{% for _ in range(60) %}}{{% set n.x = {step} %}}{{% endfor %}}"
            for start, step in [("'a'", "n.x ~ n.x"), ("'a'", "n.x + n.x"), (1, "[n.x, n.x]"), (3, "n.x * n.x")]
        ),
        *("{{ 'a' * 10**11 }}", "{{ 9 ** (9 ** 9) }}", "{{ 'a' | center(10**11) }}", "{{ 'a'.ljust(10**11) }}"),
        *("{{ '%99999999999s' % 1 }}", "{{ '{:99999999999}'.format(1) }}", "{{ [1] | tojson(indent=10**11) }}"),
        "{% set x = 'a' * 999999 %}{{ x.replace('a', x) }}",
        "{{ ''.__class__.__mro__ }}",
    ],
)
def test_a_template_that_runs_away_is_refused(source):
    with pytest.raises(ModelFileError, match=r"too long|unsafe"):
        ChatTemplate(source, {}).render([])


def test_a_broken_template_is_named():
    with pytest.raises(ModelFileError, match="cannot read the model's chat template"):
        ChatTemplate("{% for %}", {})
    with pytest.raises(BadArgument, match="chat template fails"):
        ChatTemplate("{{ messages[0].content + 1 }}", {}).render([])
