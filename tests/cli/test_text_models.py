import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import fei
from fei import sym
from tests import tiny_models

ROWS = [("good film", "up"), ("the plot was very bad", "down"), ("fun", "up")]


def train(label, loss, units):
    """Save model.fei, delete the pretrained files, and return the module's outputs for the rows."""
    tiny_models.write("bert", Path("bert"))
    net = fei.load_pretrained("bert")
    rows = [
        {"id": n, "review": text, "mood": mood, "tags": ["x", mood], "stars": n + 0.5, "price": n / 4}
        for n, (text, mood) in enumerate(ROWS)
    ]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = fei.data.texts("rows.jsonl", "review", label, tokenizer=net, batch_size=2)
    scores = sym.fully_connected(net.outputs["pooled"], units, name="head")
    module = fei.Module(
        scores, loss(scores, sym.variable("label")), data=net.inputs, labels=["label"], params=net.params
    )
    module.fit_dataset(data, optimizer=fei.optim.SGD(0.1), epochs=1, progress=False)
    module.save("model.fei")
    shutil.rmtree("bert")
    return module.predict(data)


def test_a_saved_model_predicts_and_scores_texts_without_the_pretrained_files(cli):
    logits = train("mood", sym.softmax_cross_entropy, 2)
    expected = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    Path("new.csv").write_text("review\n" + "\n".join(text for text, _ in ROWS))
    kept = cli("predict", "model.fei", "rows.jsonl", "--keep", "id").rows
    assert [row["id"] for row in kept] == ["0", "1", "2"]
    for rows in (kept, cli("predict", "model.fei", "new.csv").rows):
        assert [float(row["probability_up"]) for row in rows] == pytest.approx(expected[:, 1], abs=1e-5)
    scores = json.loads(cli("eval", "model.fei", "rows.jsonl", "--json").out)
    assert scores["loss"] == pytest.approx(-np.log(expected[[0, 1, 2], [1, 0, 1]]).mean(), abs=1e-5)

    assert cli("export", "model.fei", "-o", "model.onnx").code == 0
    saved = json.loads(
        {entry.key: entry.value for entry in onnx.load("model.onnx").metadata_props}["fei.preprocessing"]
    )
    assert saved["classes"] == ["down", "up"] and "tokenizer" not in saved


def test_several_labels_are_predicted_by_name(cli):
    logits = train("tags", sym.sigmoid_cross_entropy, 3)
    rows = cli("predict", "model.fei", "rows.jsonl").rows
    assert [row["prediction"] for row in rows] == ["|".join(np.array(["down", "up", "x"])[row > 0]) for row in logits]


def test_several_numbers_are_predicted_by_name(cli):
    values = train(["stars", "price"], sym.mean_squared_error, 2)
    rows = cli("predict", "model.fei", "rows.jsonl").rows
    assert [float(row["prediction_price"]) for row in rows] == pytest.approx(values[:, 1], abs=1e-5)
