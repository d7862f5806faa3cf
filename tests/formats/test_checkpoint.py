import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import fei
from fei import sym
from fei.errors import CheckpointError
from fei.formats import checkpoint
from tests.train.trainee import X, Y, adam, build

DATA = Path(__file__).parent / "data"
IDS = np.random.default_rng(0).integers(0, 6, (8, 20))
LABELS = np.arange(8) % 2


def reader():
    """The model in data/format1.fei."""
    words = sym.transpose(sym.embedding(sym.variable("ids"), 6, 2, name="words"), (0, 2, 1))
    local = sym.dropout(
        sym.batch_norm(sym.convolution(words, 2, (3,), pad=1, bias=False, name="conv"), name="norm"), 0.25
    )
    logits = sym.lstm(sym.transpose(local, (0, 2, 1)), 2, name="lstm")[:, -1]
    loss = sym.softmax_cross_entropy(logits, sym.variable("label"))
    return fei.Module(logits, loss, data={"ids": (None, None)}, labels=["label"], threads=1)


def test_format_1_still_opens_and_trains_on(tmp_path, path):
    """The file was saved within epoch 2. Never write it again: it stands for those that users have."""
    expected = json.loads((DATA / "format1.json").read_text())
    ids, labels = np.array(expected["ids"]), np.array(expected["labels"])
    module = fei.Module.load(DATA / "format1.fei")
    assert_allclose(module.predict(ids), expected["predictions"], atol=1e-5)
    losses = [module.fit_and_eval((ids[:4], labels[:4]), module.optimizer)["loss"] for _ in range(2)]
    assert_allclose(losses, expected["next_losses"], rtol=1e-4)

    shutil.copy(DATA / "format1.fei", tmp_path / "last.fei")
    data = fei.data.ArrayDataset((ids, labels), batch_size=4, shuffle=True)
    history = module.fit_dataset(data, optimizer=module.optimizer, epochs=3, run_dir=tmp_path, resume=True)
    assert_allclose([record["train_loss"] for record in history], expected["train_losses"], rtol=1e-4)


def test_any_length_can_be_predicted_in_a_new_process(tmp_path):
    module = reader()
    module.fit_dataset([(IDS[:, :length], LABELS) for length in (5, 9, 20)], optimizer=adam(), epochs=1)
    module.save(tmp_path / "model.fei")
    code = f"import fei, sys; print(fei.Module.load(sys.argv[1], threads=1).predict({IDS[:, :13].tolist()}).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.fei"], cwd=DATA.parents[2])
    assert json.loads(printed) == module.predict(IDS[:, :13]).tolist()


def test_accumulation_goes_on_after_load(tmp_path):
    module = build()
    module.forward_backward((X[:4], Y[:4]))
    module.update(adam())
    module.forward_backward((X[4:8], Y[4:8]), accumulate=True)
    module.save(tmp_path / "model.fei")
    loaded = fei.Module.load(tmp_path / "model.fei", threads=1)
    assert loaded.optimizer == adam()
    for trainee in (module, loaded):
        trainee.forward_backward((X[8:12], Y[8:12]), accumulate=True)
        trainee.update(adam())
    assert_equal(loaded.get_params(), module.get_params())


def test_a_shared_block_stays_shared_and_a_fixed_value_fixed(tmp_path):
    a, b, w = sym.variable("a"), sym.variable("b"), sym.variable("w", shape=(), dtype="float64")
    scale = sym.variable("scale", shape=(), dtype="float64")
    y = scale * (a * w + b * w)
    params = {"w": 2.0, "scale": 3.0}
    module = fei.Module(
        {"y": y, "loss": (loss := y.mean())}, loss, data={"a": (None,), "b": (None,)}, params=params, fixed="scale"
    )
    module.save(tmp_path / "model.fei")
    loaded = fei.Module.load(tmp_path / "model.fei")
    loaded.fit_and_eval({"a": [1.0], "b": [4.0]}, fei.optim.SGD(0.125))
    assert loaded.get_params() == {"w": 2 - 0.125 * 3 * (1 + 4), "scale": 3}


def test_a_module_with_no_parameters_or_loss(tmp_path):
    fei.Module(sym.variable("x") * 2, data={"x": (None, 3)}).save(tmp_path / "new folder" / "modèle")
    assert_equal(fei.Module.load(tmp_path / "new folder" / "modèle").predict(X), X * 2)


def test_a_transposed_array_survives(tmp_path):
    module, weight = build(), np.arange(12, dtype="float32").reshape(3, 4).T
    module.set_params({"fc.weight": weight})
    module.save(tmp_path / "model.fei")
    assert_equal(fei.Module.load(tmp_path / "model.fei").get_params()["fc.weight"], weight)
    arrays = {"turned": weight, "empty": np.zeros((0, 2)), "flag": np.array(True), "every other": weight[::2, 0]}
    checkpoint.write(tmp_path / "raw", checkpoint.Contents({}, arrays))
    assert_equal(checkpoint.read(tmp_path / "raw").arrays, arrays)


def test_a_truncated_or_altered_file_is_refused_by_name(tmp_path):
    whole, file = (DATA / "format1.fei").read_bytes(), tmp_path / "hurt.fei"
    for at in [*range(0, len(whole), 41), len(whole) - 1]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            with pytest.raises(CheckpointError, match=re.escape(str(file))):
                fei.Module.load(file)
    with pytest.raises(CheckpointError, match="no checkpoint at"):
        fei.Module.load(tmp_path)


def test_a_changed_model_lists_every_difference(tmp_path):
    saved, changed, file = build(), build(units=5, head="other"), tmp_path / "model.fei"
    saved.set_params({"fc.bias": [1, 2, 3, 4]})
    saved.save(file)
    before = changed.get_params()
    with pytest.raises(CheckpointError, match=r"(?s)missing.*other.weight.*extra.*head.*fc.weight is \(4, 3\) there"):
        changed.load_params(file)
    assert_equal(changed.get_params(), before)
    new_head = build(head="other")
    new_head.load_params(file, ignore=["head", "other.*"])
    assert_equal(new_head.get_params()["fc.bias"], [1, 2, 3, 4])
