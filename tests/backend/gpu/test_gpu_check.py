"""The logic of tools/gpu_check.py, with the CPU in the GPU's place."""

import getpass
import importlib
import json
import os
import socket
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fei.backend.gpu import rewrites
from fei.ops.tensor.slicing import Concatenate
from tests.backend.gpu import cases


@pytest.fixture
def check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "tools")
    return importlib.import_module("gpu_check")


def test_the_file_reports_a_wrong_number_and_an_error(check, gpus, monkeypatch, tmp_path):
    def call(self, function, *arguments):  # in this process, which has the imitated GPU and its faults
        return check.attempt(function, arguments)

    def fail(**_):
        raise RuntimeError(f"cannot open {Path.home() / 'x.so'}; hostname={socket.gethostname()} ;")

    monkeypatch.setattr(check.Isolated, "call", call)
    monkeypatch.setitem(rewrites._RULES, Concatenate, lambda op, *parts: [op(*parts) * 1.001])
    monkeypatch.setitem(cases.CASES, "operator/flip and roll", fail)
    only = [f"operator/{name}" for name in ("concatenate", "flip and roll", "reshape")]
    assert check.main(["--output", str(tmp_path / "out.json"), "--only", *only]) == 1
    report = json.loads((tmp_path / "out.json").read_text())
    wrong, failed, right = (report["results"][name] for name in only)
    assert wrong["status"] == "wrong" and "off by" in wrong["arrays"]["y0"]
    assert failed == {"status": "error", "error": f"RuntimeError: cannot open ~{os.sep}x.so; hostname=<host> ;"}
    assert right == {"status": "ok"}
    assert report["versions"]["numpy"] == np.__version__ and "cards" in report["machine"]
    assert check.main(["--output", str(tmp_path / "out.json"), "--only", only[2]]) == 0


@pytest.mark.parametrize("actual", [[np.nan, 2.0], [1.0, 2.001], [[1.0, 2.0]], [1, 2]])
def test_any_difference_is_a_disagreement(actual):
    expected = {"y": np.array([1.0, 2.0])}
    assert list(cases.disagreements("operator/", {"y": np.array(actual)}, expected)) == ["y"]
    assert list(cases.disagreements("operator/", {}, expected)) == ["y"]


def test_a_crash_or_a_hang_costs_only_its_own_case(check):
    with closing(check.Isolated(timeout=60)) as process:
        assert process.call(os._exit, 7) == {"status": "crashed", "error": "the process ended with status 7"}
        process.timeout = 0.1
        assert process.call(time.sleep, 60)["status"] == "timeout"
        process.timeout = 60
        assert process.call(dict, [("status", "ok")]) == {"status": "ok"}


def test_a_time_counts_only_if_the_losses_match(check):
    def timed(losses):
        return {"status": "ok", "losses": losses, "step_seconds": 0.5}

    peer = timed([2.0, 1.0]) | {"step_seconds": 2.0}
    assert check.beside(timed([2.0, 1.0001]), peer, [2.0, 1.0], "float32")["time_over_torch"] == 0.25
    wrong = check.beside(timed([2.0, 1.1]), peer, [2.0, 1.0], "float32")
    assert wrong["status"] == "wrong" and "time_over_torch" not in wrong


def test_names_of_users_are_removed(check, monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "dee")
    text = check.anonymous(r"/home/ann/a.py C:\Users\Bo Li\b.dll /Users/cy/c /scratch/dee/d")
    assert text == r"~/a.py ~\b.dll ~/c /scratch/<user>/d"
