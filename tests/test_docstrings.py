"""Public callables have `>>>` examples, which run in an empty folder, with `fei`, `sym` and `np` imported."""

import doctest
import importlib
import inspect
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


@pytest.mark.parametrize("name", ["sym", "init", "zoo", "optim", "metrics", "callbacks", "trackers", "data"])
def test_every_public_callable_has_an_example(name):
    package = importlib.import_module(f"fei.{name}")
    docs = {key: getattr(package, key).__doc__ or "" for key in package.__all__ if callable(getattr(package, key))}
    like_numpy = {key for key, doc in docs.items() if name == "sym" and hasattr(np, key) and len(doc.splitlines()) == 1}
    missing = [key for key, doc in docs.items() if ">>> " not in doc and key not in like_numpy]
    assert docs
    assert not missing


def test_every_module_method_has_an_example():
    methods = {name: method for name, method in inspect.getmembers(fei.Module, inspect.isroutine) if name[0] != "_"}
    missing = [name for name, method in methods.items() if ">>> " not in (method.__doc__ or "")]
    assert methods
    assert not missing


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
