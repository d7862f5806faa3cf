"""The `>>>` examples in the docstrings run, in an empty folder, with `fei`, `sym` and `np` imported."""

import doctest
import importlib
from pathlib import Path

import numpy as np
import pytest

import fei

ROOT = Path(fei.__file__).parent
MODULES = [
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_give_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.setenv("FEI_KERNELS", "0")  # compiling C for each example would take minutes
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    names = {"fei": fei, "sym": fei.sym, "np": np}
    for test in doctest.DocTestFinder().find(importlib.import_module(module), globs=names):
        (tmp_path / test.name).mkdir()
        monkeypatch.chdir(tmp_path / test.name)
        runner.run(test)
    assert runner.tries and not runner.failures
