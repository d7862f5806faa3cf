"""Real ranks, started by the mpiexec that the `mpi` extra installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fei
from fei.backend.device import usable_cores
from fei.errors import BackendError
from tests.train import ranks
from tests.train.distributed.test_data_parallel import assert_same

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEI_KERNELS", "0")


def launch(count, *arguments):
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(count), sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, stdin=subprocess.DEVNULL, check=False)


def assert_all_match_one_process(count, as_list=False, **options):
    module = ranks.build()
    history = ranks.fit(module, 3, as_list, progress=False, **options)
    for rank in range(count):
        actual = json.loads(Path(f"{rank}.json").read_text())
        assert actual["threads"] == max(1, usable_cores() // count)
        for pair in zip(actual["history"], history, strict=True):
            assert_same(*pair)
        assert_same(dict(np.load(f"{rank}.npz")), module.get_params())
        np.testing.assert_equal(dict(np.load(f"{rank}.npz")), dict(np.load("0.npz")))


def test_a_signal_to_one_of_three_ranks_saves_and_four_resume():
    first = launch(3, ranks.__file__, "SIGTERM")
    assert first.returncode != 0
    assert fei.Module.load("run").num_updates == 4, first.stderr
    second = launch(4, ranks.__file__, "plain")
    assert second.returncode == 0, second.stderr
    assert second.stdout.count("epoch 3/3") == 1
    assert len(Path("run/metrics.jsonl").read_text().splitlines()) == 3
    assert_all_match_one_process(4)


def test_ranks_accumulate_and_resume_within_a_group(monkeypatch):
    monkeypatch.setenv("ACCUMULATE", "3")
    first = launch(2, ranks.__file__, "SIGTERM")
    assert fei.Module.load("run").num_updates == 1, first.stderr
    second = launch(2, ranks.__file__, "plain")
    assert second.returncode == 0, second.stderr
    assert_all_match_one_process(2, accumulate=3)


def test_any_iterable_is_sharded_and_only_rank_0_needs_a_folder_or_writes_a_session():
    result = launch(2, ranks.__file__, "list")
    assert result.returncode == 0, result.stderr
    assert_all_match_one_process(2, as_list=True)
    assert json.loads(Path("session/log.jsonl").read_text())["value"] == 0


def test_rank_0_names_the_bad_gradient_of_another_rank():
    result = launch(2, ranks.__file__, "bad_gradient")
    assert result.returncode != 0
    (line,) = [line for line in result.stderr.splitlines() if line.startswith("rank 0: Diverged")]
    assert "gradient of w is not finite at step 1" in line
    assert "infinity is in the gradient of root" in line


@pytest.mark.parametrize("fault", ["raise", "SIGKILL"])
def test_a_failed_rank_aborts_the_job(fault):
    result = launch(2, ranks.__file__, fault)
    assert result.returncode != 0
    assert fault != "raise" or "ValueError: a fault" in result.stderr
    assert fei.Module.load("run").num_updates == 3


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        ("unequal", "differs between ranks"),
        ("longer", "differ in epochs"),
        ("fail_early", "ValueError: a fault"),
        ("absent", "did not call fit_dataset within 1 s"),
        ("leave", "another rank has ended its script"),
    ],
)
def test_ranks_with_different_control_flow_do_not_hang(mode, message):
    result = launch(2, ranks.__file__, mode)
    assert result.returncode != 0
    assert message in result.stderr
    assert not Path("0.json").exists()


def test_a_config_needs_no_change():
    result = launch(2, "-m", "fei", "train", ROOT / "configs" / "digits.yaml", "train.epochs=1")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("training in") == 1
    assert os.listdir("runs") == ["digits-1"]  # noqa: PTH208
    assert fei.History.read("runs/digits-1")[0]["val_accuracy"] > 0.8


def test_a_launcher_without_mpi4py(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(BackendError, match=r"fei\[mpi\]"):
        ranks.fit(ranks.build(), 1, run_dir="run")
    assert not Path("run").exists()


def test_a_launcher_of_another_mpi():
    environment = os.environ | {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0"}
    result = subprocess.run(
        [sys.executable, ranks.__file__, "plain"], env=environment, capture_output=True, text=True, check=False
    )
    assert result.returncode != 0
    assert "the launcher is not that of its MPI" in result.stderr
    assert not Path("run").exists()


def test_ranks_validate_the_same_average_as_one_process():
    result = launch(2, ranks.__file__, "averaged")
    assert result.returncode == 0, result.stderr
    assert_all_match_one_process(2, ema_decay=0.8)
