"""Names in other scripts, in processes whose locale or output cannot hold them."""

import os
import subprocess
import sys

import pytest
from PIL import Image

import fei

C_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
PROGRAM = r"""
import numpy as np
import fei
from fei import sym
from fei.train.run import progress

class Loss(fei.callbacks.Callback):
    def on_epoch_end(self, run):
        run.scores["\u640d"] = 1.0

progress._REFRESH_SECONDS = -1
y = sym.fully_connected(sym.variable("\xe9"), 2, name="\u5c64")
module, batch = fei.Module(y, sym.mean(y * y), data={"\xe9": (None, 3)}), {"\xe9": np.ones((2, 3))}
print(module.fit_dataset([batch], optimizer=fei.optim.SGD(0.1), epochs=1, callbacks=[Loss()], run_dir="run"))
print(fei.profile(module, batch, steps=1), fei.summary(module))
assert fei.data.image_folder("images").preprocessing["classes"] == ["\u72ac"]
"""


def python(*arguments, folder, environment):
    environment = os.environ | {"FEI_KERNELS": "0"} | environment
    result = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("environment", [C_LOCALE, {"PYTHONIOENCODING": "cp1252"}], ids=["C", "cp1252"])
def test_training_on_a_narrow_terminal(tmp_path, environment):
    (tmp_path / "images" / "犬").mkdir(parents=True)
    Image.new("L", (1, 1)).save(tmp_path / "images" / "犬" / "a.png")
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "30"}
    output = python("-c", PROGRAM, folder=tmp_path, environment=environment | terminal)
    assert output.count(rb"\u640d") == 2
    assert fei.History.read(tmp_path / "run")[0]["損"] == 1
    assert "損" in (tmp_path / "run" / "curves.svg").read_text("utf-8")


def test_commands_in_the_c_locale(tmp_path):
    def command(line):
        return python("-m", "fei", *line.split(), folder=tmp_path, environment=C_LOCALE)

    (tmp_path / "données.csv").write_text("größe,espèce\n" + "1.5,犬\n9.5,猫\n" * 20, "utf-8")
    assert command("init données.csv --label espèce").isascii()
    command("train données.yaml train.epochs=1 --out 走")
    header, first, *_ = command("predict 走 données.csv --keep größe").decode().splitlines()
    assert header.startswith("größe,prediction") and first.split(",")[1] in ("犬", "猫")
