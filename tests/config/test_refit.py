import numpy as np
import pytest

import fei
from fei.cli.model_loading import held_out_checkpoint
from fei.errors import ConfigError


def test_the_final_model_is_one_trained_on_all_rows_for_the_best_number_of_epochs(write_config, tmp_path):
    config, run = write_config("  val: 0.2\n", "  val: 0.2\n  stratify: true\n"), tmp_path / "run"
    experiment = fei.load_config(config, ["train.refit=true"])
    history = experiment.run(run, progress=False)
    best = 1 + int(np.argmin([epoch["val_loss"] for epoch in history]))
    direct = fei.load_config(write_config("  val: 0.2\n", ""), [f"train.epochs={best}"])
    direct.run(progress=False)
    for module in (experiment.module, fei.Module.load(run)):
        np.testing.assert_equal(module.get_params(), direct.module.get_params())
    assert held_out_checkpoint(run / "final.fei") == run / "best.fei"


def test_a_validation_source_cannot_be_refitted_on(write_config):
    with pytest.raises(ConfigError, match="share"):
        fei.load_config(write_config("val: 0.2", "val: {digits: {split: test}}"), ["train.refit=true"])
