"""A config with Muon and `ema_decay`: each command uses the weights that validation scored."""

import json

import numpy as np
import onnx
import pytest

import fei
from fei.config.model.model_files import load_model_file

OPTIMIZER = "train.optimizer={muon: {lr: 0.3, ema_decay: 0.9, adamw: [fc.bias]}}"


def test_the_commands_use_the_average(cli, flowers, tmp_path):
    trained = cli("train", flowers / "flowers.yaml", OPTIMIZER, "--out", "run")
    assert trained.code == 0, trained.err
    assert "Muon updates fc.weight\nAdamW updates fc.bias\nvalidation uses the average" in trained.out
    module = fei.Module.load("run")
    averaged = module.averaged()
    assert np.abs(averaged.get_params()["fc.weight"] - module.get_params()["fc.weight"]).max() > 0.1
    assert json.loads(cli("eval", "run", "--json").out)["loss"] == pytest.approx(module.scores["val_loss"])

    averaged.save("averaged.fei")
    assert (
        cli("predict", "run", flowers / "flowers.csv").rows
        == cli("predict", "averaged.fei", flowers / "flowers.csv").rows
    )
    assert cli("export", "run").code == 0
    exported = {x.name: onnx.numpy_helper.to_array(x) for x in onnx.load("model.onnx").graph.initializer}
    for params in (exported, load_model_file(tmp_path / "run").params):
        np.testing.assert_equal(params["fc.weight"], averaged.get_params()["fc.weight"])
