import json

import numpy as np
import pytest
import safetensors.numpy

import fei
from fei.errors import BadArgument
from fei.formats.from_pretrained.save import save_pretrained
from tests import tiny_models
from tests.tiny_models import FORMULAS, batch_for


@pytest.mark.parametrize("family", FORMULAS)
def test_the_tuned_backbone_loads_back_without_the_bases_classifier(family, tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")
    weights, out = tiny_models.write(family, tmp_path / "base"), tmp_path / "out"
    base = fei.load_pretrained(tmp_path / "base")
    used = fei.sym.group(base.outputs["pooled"])
    tuned = {name: weights[name] * np.float32(0.9) for name in used.list_arguments() if name in weights}
    saved = save_pretrained(out, base, tuned | {"head.weight": np.ones(3)}, ["x", "y"])
    assert saved.head == list(safetensors.numpy.load_file(out / "head.safetensors")) == ["head.weight"]
    assert set(saved.dropped) == {name for name in weights if "classifier" in name or name.startswith("fc.")}
    assert bool(saved.added) == (family in ("bert", "roberta", "vit"))
    assert "id2label" not in json.loads((out / "config.json").read_text())
    assert {file.name for file in out.iterdir()} > {file.name for file in (tmp_path / "base").iterdir()}
    assert (out / "model.safetensors").stat().st_mode == (out / "config.json").stat().st_mode

    weights.update(tuned)
    net, batch = fei.load_pretrained(out), batch_for(family)
    assert "logits" not in net.outputs
    expected = FORMULAS[family](weights, **batch)["pooled"]
    pooled = fei.Module(net.outputs, data=net.inputs, params=net.params).predict_batch(batch)["pooled"]
    np.testing.assert_allclose(pooled, expected, atol=1e-4 * abs(expected).max())


def test_a_classifier_stays_only_if_all_of_it_was_tuned(tmp_path):
    tiny_models.write("distilbert", tmp_path / "base", architectures=["DistilBertForSequenceClassification"])
    base, out = fei.load_pretrained(tmp_path / "base"), tmp_path / "out"
    # A new head that has the name and the shape of the base's last layer.
    lookalike = {name: x for name, x in base.params.items() if "pre_classifier" not in name}
    assert save_pretrained(out, base, lookalike).head == ["classifier.weight", "classifier.bias"]
    assert fei.load_pretrained(out).config["architectures"] == ["DistilBertModel"]

    assert save_pretrained(out, base, base.params, ["x", "y", "z"]) == ([], [], [])
    net = fei.load_pretrained(out)
    assert "logits" in net.outputs and net.config["id2label"] == {"0": "x", "1": "y", "2": "z"}
    assert not (out / "head.safetensors").exists()
    with pytest.raises(BadArgument, match="holds the model that was tuned"):
        save_pretrained(tmp_path / "base", base, base.params)
