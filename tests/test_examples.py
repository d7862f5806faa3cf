"""Each example runs at a small size, and learns."""

import importlib

import numpy as np
import pytest

import fei
from tests import tiny_models


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name: importlib.import_module(f"examples.{name}")


def test_mlp(example):
    assert example("mlp").main(epochs=5)[-1]["val_accuracy"] > 0.9


def test_custom_op(example):
    custom = example("custom_op")
    assert custom.main(steps=400) < 0.05  # always answering 0 scores 0.5
    value, (slope,) = fei.value_and_grad(lambda x: custom.Snake()(x))(np.float32(0.7))
    np.testing.assert_allclose([value, slope], [0.7 + np.sin(0.7) ** 2, 1 + 2 * np.sin(0.7) * np.cos(0.7)], rtol=1e-5)


def test_custom_cell(example):
    assert example("custom_cell").main()[-1]["val_loss"] < 0.01  # the best constant scores 1/6


def test_gan(example):
    gan = example("gan")
    points = gan.main(steps=400)
    np.testing.assert_allclose(points.mean(axis=0), gan.CENTRE, atol=0.3)
    np.testing.assert_allclose(points.std(axis=0), gan.SPREAD, atol=0.2)
    np.testing.assert_array_equal(gan.main(steps=400), points)  # from the saved session


def test_characters(example):
    characters = example("characters")
    module = characters.train(epochs=25)
    for start in ("the old heron h", "my cat waits u"):
        assert characters.complete(module, start) in characters.SENTENCES


def test_ctc_reader(example):
    assert example("ctc_reader").main()[-1]["val_read_exactly"] > 0.8


def test_detector(example):
    assert example("detector").main()[-1]["val_map"] > 0.8


def test_tune_chat_model(example, tmp_path, monkeypatch):
    tiny_models.write("llama", tmp_path / "llama")
    tune, losses, fit = example("tune_chat_model"), [], fei.Module.fit_dataset

    def scored_fit(module, chats, **options):
        losses.append(module.score(chats)["loss"])
        fit(module, chats, **options)
        losses.append(module.score(chats)["loss"])

    monkeypatch.setattr(fei.Module, "fit_dataset", scored_fit)
    before, after = tune.main(str(tmp_path / "llama"), lr=0.02)
    assert losses[1] < 0.8 * losses[0] and len(after) == 4 and before != after


def test_tune_with_optuna(example, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")  # each batch size would compile its own kernels
    tune = example("tune_with_optuna")
    study = tune.main(trials=2, epochs=1)
    assert len({trial.value for trial in study.trials}) == 2 and study.best_value < np.log(10)
    again = fei.load_config(tune.CONFIG, [*tune.overrides(study.best_trial), "train.epochs=1"]).run(progress=False)
    assert again[0]["val_loss"] == pytest.approx(study.best_value, rel=1e-4)


def test_recommender(example):
    history, best = example("recommender").main(users=2000)
    assert history[-1]["val_rmse"] < 0.45  # the noise alone is 0.3, and always answering 0 scores 1.04
    assert best.shape == (3, 5)
