import json
import shutil

import numpy as np
import pytest
import tokenizers

import fei
from fei.data import texts
from fei.data.tokenizer import tokenizer_json
from fei.errors import BadArgument, DataError, ModelFileError
from tests import tiny_models

CSV = 'review,mood\ngood film,up\n"the plot\nwas, bad",down\nfun,up\n'


def ids(words):
    return [tiny_models.WORDS.index(word) for word in f"[CLS] {words} [SEP]".split()]


@pytest.fixture
def model(tmp_path):
    tiny_models.write("bert", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def write(tmp_path):
    def write(content, name="rows.csv"):
        if isinstance(content, list):
            content, name = "\n".join(map(json.dumps, content)), "rows.jsonl"
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


def first(dataset):
    return {name: array.tolist() for name, array in next(dataset.batches()).items()}


@pytest.mark.parametrize("content", [CSV, "\ufeff" + CSV.replace("\n", "\r\n")])
def test_rows_are_padded_to_the_longest_of_their_batch_and_keep_their_order(model, write, content):
    dataset = texts(write(content), "review", "mood", tokenizer=model, batch_size=2)
    assert first(dataset) == {
        "input_ids": [[*ids("good film"), 0, 0, 0], ids("the plot was [UNK] bad")],
        "attention_mask": [[1, 1, 1, 1, 0, 0, 0], [1] * 7],
        "token_type_ids": [[0] * 7] * 2,
        "label": [1, 0],
    }
    assert {array.dtype for array in next(dataset.batches()).values()} == {np.dtype("int64")}
    for view in (dataset, dataset.in_order(), dataset.select([0, 1, 2]).in_order()):
        assert [batch["input_ids"].shape for batch in view] == [(2, 7), (1, 3)]
    assert next(dataset.batches(part=(0, 2)))["input_ids"].shape == (1, 7)
    joined = fei.data.concatenate(dataset.select([2]), dataset.select([0]))
    assert first(joined)["input_ids"] == [[*ids("fun"), 0], ids("good film")]


@pytest.mark.parametrize(("family", "pad", "limit"), [("bert", 0, 16), ("distilbert", 0, 16), ("roberta", 1, 14)])
def test_the_inputs_the_pad_id_and_the_limit_are_the_models(tmp_path, write, family, pad, limit):
    tiny_models.write(family, folder := tmp_path / family)
    net, path = fei.load_pretrained(folder), write("t\nfun\n" + "a " * 30)
    for tokenizer in (net, folder, str(folder / "tokenizer.json")):
        with pytest.warns(UserWarning, match=f"1 of 2 rows was cut to max_length, {limit} tokens"):
            batch = first(texts(path, "t", tokenizer=tokenizer))
        assert batch.keys() == net.inputs.keys()
        assert batch["input_ids"] == [ids("fun") + [pad] * (limit - 3), ids("a " * (limit - 2))]
    with pytest.raises(BadArgument, match=f"has positions for {limit}"):
        texts(path, "t", tokenizer=net, max_length=limit + 1)
    with pytest.raises(BadArgument, match="at least 3"):
        texts(path, "t", tokenizer=net, max_length=2)


def test_pairs_are_cut_from_the_longer_text_whatever_the_tokenizers_file_says(model, write):
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.enable_truncation(5)
    tokenizer.enable_padding(length=12)
    tokenizer.save(str(model / "tokenizer.json"))
    rows = [("good", "the plot was very bad"), ("a film", "fun"), ("a", "a")]
    with pytest.warns(UserWarning, match="1 of 3 rows"):
        dataset = texts(write([{"a": a, "b": b} for a, b in rows]), ["a", "b"], tokenizer=model, max_length=6)
    batch = first(dataset)
    assert batch["input_ids"] == [ids("good [SEP] the plot"), ids("a film [SEP] fun"), [*ids("a [SEP] a"), 0]]
    assert batch["token_type_ids"] == [[0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]
    exported = tokenizers.Tokenizer.from_str(tokenizer_json(dataset.preprocessing))
    assert [exported.encode(*row).ids for row in rows[:2]] == batch["input_ids"][:2]


@pytest.mark.filterwarnings("ignore:.*(cut to max_length|text is empty)")
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("columns", ["a", "ab"])
@pytest.mark.parametrize("limit", [7, 8])
def test_rows_are_cut_as_the_tokenizers_library_cuts_them(model, write, side, columns, limit):
    (model / "tokenizer_config.json").write_text(json.dumps({"truncation_side": side, "model_max_length": limit}))
    words = tiny_models.WORDS[4:]
    rows = [{"a": " ".join(words[:m]), "b": " ".join(words[::-1][:n])} for m, n in np.ndindex(12, 12)]
    dataset = texts(write(rows), list(columns), tokenizer=model, batch_size=len(rows))
    exported = tokenizers.Tokenizer.from_str(tokenizer_json(dataset.preprocessing))
    assert (exported.truncation["max_length"], exported.truncation["direction"]) == (limit, side)
    exported.enable_padding(length=limit)
    expected = [exported.encode(*map(row.get, columns)) for row in rows]
    assert first(dataset)["input_ids"] == [row.ids for row in expected]
    assert first(dataset)["token_type_ids"] == [row.type_ids for row in expected]


def test_texts_are_read_as_written(model, write):
    assert texts(write("n,t\n1, a \n2,NA\n"), "t", tokenizer=model).table.rows == [["1", " a "], ["2", "NA"]]
    assert texts(write('n,t\n1, "a, b"\n'), "t", tokenizer=model).table.rows == [["1", "a, b"]]
    with pytest.warns(UserWarning, match="line 3, column 't': the text is empty"):
        assert texts(write('t\na\n""\n\nb\n'), "t", tokenizer=model).table.rows == [["a"], [""], ["b"]]


def test_the_saved_preprocessing_needs_no_model_files(model, write):
    saved = json.loads(json.dumps(texts(write(CSV), "review", "mood", tokenizer=model).preprocessing))
    shutil.rmtree(model)
    assert first(texts(write([{"review": "bad", "mood": "up"}]), like=saved))["label"] == [1]
    batch = first(fei.data.for_prediction(saved, write([{"review": "bad", "mood": "new"}])))
    assert batch["input_ids"] == [ids("bad")] and "label" not in batch
    assert "label" not in first(texts(write("review,mood\nbad,\n"), like=saved))
    with pytest.raises(DataError, match="line 2, column 'mood': the class 'new' was not"):
        texts(write("review,mood\nbad,new\n"), like=saved)


def test_long_texts_are_predicted_in_small_batches(model, write):
    (model / "config.json").unlink()
    path = write("t\n" + "a " * 510 + "\na" * 40)
    assert "token_type_ids" in first(texts(path, "t", tokenizer=model))
    assert fei.data.for_prediction(texts(path, "t", tokenizer=model).preprocessing, path).batch_size == 16


def test_the_header_decides_the_separator(model, write):
    dataset = texts(write('t\ngood; fun\nbad, dull; awful\n"a, b"\nnot; good\n'), "t", tokenizer=model)
    assert dataset.table.rows == [["good; fun"], ["bad, dull; awful"], ["a, b"], ["not; good"]]


def test_whole_numbers_are_classes_or_amounts_by_the_task(model, write):
    path = write("t,stars\na,5\na,1\na,3.0\n")
    with pytest.warns(UserWarning, match="read for classification. Pass task='regression'"):
        assert first(texts(path, "t", "stars", tokenizer=model))["label"] == [2, 0, 1]
    assert first(texts(path, "t", "stars", tokenizer=model, task="regression"))["label"] == [[5], [1], [3]]
    assert first(texts(write("t;y\na;1,5%\na;2%\n"), "t", "y", tokenizer=model))["label"] == [[1.5], [2]]


@pytest.mark.parametrize(
    ("content", "label", "task"),
    [
        ("t,x,y\na,1,True\na,0,False\na,0,true\n", ["x", "y"], None),
        ([{"t": "a", "k": ["y", "x"]}, {"t": "a", "k": []}, {"t": "a", "k": ["y"]}], "k", None),
        ("t,k\na,\"['x', 'y']\"\na,[]\na,['y']\n", "k", "classification"),
        ("t,k\na,['x' 'y']\na,[]\na,['y']\n", "k", None),
        ([{"t": "a", "k": ["y", "x"]}, {"t": "a", "k": None}, {"t": "a", "k": "y"}], "k", None),
        ("t,k\na,y|x\na,\na,y\n", "k", "multilabel"),
        ('t,k\na,"x, y"\na,\na,y\n', "k", "multilabel"),
    ],
)
def test_several_labels(model, write, content, label, task):
    dataset = texts(write(content), "t", label, tokenizer=model, task=task)
    assert dataset.preprocessing["classes"] == ["x", "y"]
    assert first(dataset)["label"] == first(texts(write(content), like=dataset))["label"] == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize("lists", [[[0, 1], [1, 1]], [[0.2, 0.8], [1.0, 0.0]]])
def test_lists_of_flags_are_not_taken_for_class_names(model, write, lists):
    with pytest.raises(DataError, match="give each class a column"):
        texts(write([{"t": "a", "k": flags} for flags in lists]), "t", "k", tokenizer=model)


def test_joined_names_that_are_read_as_one_class_give_a_warning(model, write):
    with pytest.warns(UserWarning, match="is read as one class. Pass task='multilabel'"):
        texts(write("t,k\na,x|y\na,y\n"), "t", "k", tokenizer=model)


def test_odd_json_values(model, write):
    path = write('{"t": 1.50}\n\n{"t": null}\n{"t": "a\u2028a \\ud83d"}\n{"t": "null"}\n', "rows.jsonl")
    with pytest.warns(UserWarning, match="line 3, column 't': the text is empty, as in 1 of 4 rows"):
        dataset = texts(path, "t", tokenizer=model)
    assert dataset.table.rows == [["1.50"], [""], ["a\u2028a \ufffd"], ["null"]]


def test_rows_with_no_label_can_be_dropped(model, write):
    path = write([{"t": "a"}, {"t": "fun", "y": 0.5}])
    batch = first(texts(path, "t", "y", tokenizer=model, drop_unlabelled=True))
    assert (batch["input_ids"], batch["label"]) == ([ids("fun")], [[0.5]])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"text": "a", "y": ', "line 2: this is not valid JSON"),
        ("[1]", "line 2: this is not an object"),
        ('{"text": ["a"], "y": "b"}', "line 2, column 'text': .* not a text"),
        ('{"text": "a"}', "line 2, column 'y': the value is missing"),
    ],
)
def test_a_bad_line_is_named(model, write, second, message):
    with pytest.raises(DataError, match=message):
        texts(write('{"text": "a", "y": "a"}\n' + second, "rows.jsonl"), "text", "y", tokenizer=model)


def test_a_missing_column_or_tokenizer_is_named(model, write):
    with pytest.raises(DataError, match=r"no column 'reveiw'.*'review'"):
        texts(write(CSV), "reveiw", tokenizer=model)
    with pytest.raises(DataError, match="the whole column is empty"):
        texts(write("n,t\n1,\n2, \n"), "t", tokenizer=model)
    net = fei.load_pretrained(model)
    (model / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelFileError, match="cannot read the tokenizer"):
        texts(write(CSV), "review", tokenizer=net)
    (model / "tokenizer.json").unlink()
    for tokenizer in (net, model, model / "tokenizer.json"):
        with pytest.raises(ModelFileError, match=r"found no tokenizer\.json .* Give tokenizer="):
            texts(write(CSV), "review", tokenizer=tokenizer)
