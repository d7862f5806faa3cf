import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest

import fei
from fei.config import Experiment


def history(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["init", "check", "train", "eval", "predict", "summary", "draw", "doctor"])
def test_every_command_has_an_example(cli, name):
    result = cli(name, "--help")
    assert result.code == 0
    assert f"Example: fei {name}" in result.out


def test_version_and_wrong_usage(cli):
    assert cli("--version").out == f"fei {fei.__version__}\n"
    assert cli("train").code == 2
    result = cli("doctor", "\x1b[2J")
    assert result.code == 2
    assert "\x1b" not in result.err


def test_a_mistake_gives_two_lines_and_leaves_no_folder(cli):
    Path("bad.yaml").write_text("data: {}\nmodle: {}  # [red]\n")
    for name in ("train", "check"):
        result = cli(name, "bad.yaml")
        assert result.code == 1
        assert result.err.splitlines() == [
            "ConfigError: the config has no key 'modle'. Did you mean 'model'?",
            "  at bad.yaml:2   modle: {}  # [red]",
        ]
    assert not Path("runs").exists()
    assert "cannot read \\x1b[2Jnone.yaml" in cli("train", "\x1b[2Jnone.yaml").err


def test_resume_takes_this_configs_latest_run(cli, flowers):
    Path("runs/flowers-9").mkdir(parents=True)
    assert cli("train", flowers / "flowers.yaml", "train.epochs=2").code == 0
    for name in ("flowers.yaml", "flowers.csv"):  # another config of the same name
        shutil.copy(flowers / name, name)
    assert cli("train", "flowers.yaml", "train.epochs=1").code == 0
    assert "resuming in epoch 3" in cli("train", flowers / "flowers.yaml", "--resume").out
    assert history("runs/flowers-10") == history(flowers / "run")
    assert len(history("runs/flowers-11")) == 1


def test_an_earlier_run_is_kept(cli, flowers):
    Path("[bold]").mkdir()
    Path("[bold]/metrics.jsonl").write_text("earlier\n")
    result = cli("train", flowers / "flowers.yaml", "--out", "[bold]")
    assert result.code == 1
    assert "[bold] already holds a run" in result.err
    assert Path("[bold]/metrics.jsonl").read_text() == "earlier\n"


def test_ctrl_c_says_how_to_go_on(cli, flowers, monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Experiment, "run", interrupted)
    result = cli("train", flowers / "flowers.yaml", "train.epochs=9", "--out", flowers / "run")
    assert result.code == 130
    assert f"train.epochs=9 --out {flowers / 'run'} --resume" in result.err


def test_eval_repeats_the_scores_of_training(cli, flowers):
    epochs = history(flowers / "run")
    for flags, epoch in [([], epochs[-1]), (["--best"], min(epochs, key=lambda each: each["val_loss"]))]:
        found = json.loads(cli("eval", flowers / "run", "--json", *flags).out)
        assert found == pytest.approx({"loss": epoch["val_loss"], "accuracy": epoch["val_accuracy"]})


def test_best_takes_the_other_checkpoint(cli, flowers):
    shutil.copytree(flowers / "run", "run")
    module = fei.Module.load("run")
    module.set_params({name: 0 * values for name, values in module.get_params().items()})
    module.save("run/best.fei")
    rows = cli("predict", "run", flowers / "flowers.csv", "--best").rows
    assert {row["probability_iris"] for row in rows} == {"0.33333334"}


def test_a_lone_checkpoint_is_scored_on_a_file(cli, flowers):
    shutil.copy(flowers / "run/last.fei", "model.fei")
    assert "Add a labelled FILE" in cli("eval", "model.fei").err
    Path("test.csv").write_text("species,soil,length\nrose,clay,0\nrose,sand,-1\nrose,sand,0\nrose,clay,21\n")
    assert json.loads(cli("eval", "model.fei", "test.csv", "--json").out)["accuracy"] == 0.75
    Path("test.csv").write_text("soil,length\nclay,0\n")
    assert "no column 'species'" in cli("eval", "model.fei", "test.csv").err


def test_a_config_a_run_and_a_checkpoint_have_one_summary(cli, flowers):
    shutil.copy(flowers / "run/last.fei", "renamed.bin")
    shown = {cli("summary", each).out for each in (flowers / "flowers.yaml", flowers / "run", "renamed.bin")}
    assert len(shown) == 1
    assert "12 (12 trainable" in shown.pop()
    assert "12 parameters" in cli("check", flowers / "flowers.yaml").out


def test_input_overrides_a_shape(cli, flowers):
    assert "24 (24 trainable" in cli("summary", flowers / "flowers.yaml", "--input", "data=5,7").out
    assert "Did you mean 'data'?" in cli("summary", flowers / "run", "--input", "dat=1,3").err
    assert "is not a shape" in cli("summary", flowers / "run", "--input", "data=1,three").err


def test_a_config_with_no_data_takes_its_shapes_from_input(cli):
    Path("m.yaml").write_text("model: {layers: [{fully_connected: {units: 2}}]}")
    assert "--input data=" in cli("summary", "m.yaml").err
    assert "10 (10 trainable" in cli("summary", "m.yaml", "--input", "data=N,4").out
    assert cli("draw", "m.yaml", "-o", "m.dot").code == 0


def test_draw_passes_its_options_on(cli, flowers):
    result = cli("draw", flowers / "run", "-o", "net.dot", "--direction", "lr", "--weights", "--backward")
    assert result.code == 0, result.err
    source = Path("net.dot").read_text(encoding="utf-8")
    assert "rankdir=LR" in source
    assert "weight" in source
    assert "loss" in source
    assert cli("draw", flowers / "run", "--depth", "0").code == 2


def test_doctor_really_tries_the_compiler_and_the_cache(cli, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("FEI_CACHE_DIR", "file/cache")
    monkeypatch.setenv("FEI_KERNELS", "1")
    monkeypatch.setenv("CC", "false")
    monkeypatch.delenv("FEI_REQUIRE_KERNELS")
    monkeypatch.setattr("fei.backend.cpu.jit._warned", False)
    result = cli("doctor")
    assert result.code == 0, result.out
    assert "false failed with status 1" in result.out
    assert "Set FEI_CACHE_DIR" in result.out


def test_doctor_notices_clashing_runtimes(cli, monkeypatch):
    real = metadata.version
    monkeypatch.setenv("FEI_CACHE_DIR", "cache")
    monkeypatch.setattr(metadata, "version", lambda name: "1.30" if name.startswith("onnxruntime") else real(name))
    result = cli("doctor")
    assert result.code == 1
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in result.out
