import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tools.public_api import public_objects

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("tool", "file"), [("public_api", "tests/public_api.txt"), ("operators_page", "docs/operators.md")]
)
def test_the_recorded_lists_are_current(tool, file):
    environment = os.environ | {"PYTHONUTF8": "1"}
    made = subprocess.check_output([sys.executable, ROOT / f"tools/{tool}.py"], encoding="utf-8", env=environment)
    assert made.splitlines() == (ROOT / file).read_text("utf-8").splitlines(), f"see tools/{tool}.py"


def test_every_public_name_has_a_docstring():
    assert [name for name, obj in public_objects() if not inspect.getdoc(obj)] == []


def test_importing_fei_loads_no_slow_library():
    slow = {"onnx", "onnxruntime", "pydantic", "rich", "networkx", "graphviz", "PIL", "ruamel", "typer", "mpi4py"}
    loaded = subprocess.check_output([sys.executable, "-c", "import sys, fei; print(*sys.modules)"], text=True)
    assert slow.isdisjoint(loaded.split())


def test_names_are_found_before_their_modules_are_imported(tmp_path):
    code = """
import fei
y = fei.sym.fully_connected(fei.sym.variable("x"), 1)
assert "<svg" in y._repr_svg_()
module, sgd = fei.Module(y, y.sum(), data={"x": (1, 1)}), fei.optim.SGD()
names = ["throughput", "json_lines"]
history = module.fit_dataset([{"x": [[1]]}], optimizer=sgd, epochs=1, callbacks=names, run_dir="r")
assert "rows_per_second" in history[0]
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
