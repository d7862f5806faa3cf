import contextlib
import csv
import io
from dataclasses import dataclass

import numpy as np
import pytest
from PIL import Image

from fei.cli import main

CONFIG = """\
data:
  train: {csv: {path: flowers.csv, label: species, ignore: [id]}}
  val: 0.25
model:
  layers: [{fully_connected: {units: 3, name: fc}}]
  loss: softmax_cross_entropy
train: {optimizer: {adam: {lr: 0.1}}, metrics: [accuracy], epochs: 4}
"""


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def rows(self):
        assert self.code == 0, self.err
        return list(csv.DictReader(io.StringIO(self.out, newline="")))


def call(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    return Result(ending.value.code, out.getvalue(), err.getvalue())


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEI_KERNELS", "0")  # compiling would take longer than these models do


@pytest.fixture
def cli():
    return call


@pytest.fixture(scope="session")
def flowers(tmp_path_factory):
    """A folder with flowers.csv, flowers.yaml and a finished run, which tests must leave as they are."""
    folder, random = tmp_path_factory.mktemp("flowers"), np.random.default_rng(0)
    lines = ["id,length,soil,species"]
    for row in range(96):
        soil, kind = random.choice(["clay", "sand"]), row % 3
        lines.append(f"{row + 100},{10 * kind + random.normal():.2f},{soil},{['rose', 'iris', 'Æble'][kind]}")
    (folder / "flowers.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    (folder / "flowers.yaml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEI_KERNELS", "0")
        result = call("train", folder / "flowers.yaml", "--out", folder / "run")
    assert result.code == 0, result.err
    return folder


@pytest.fixture
def write_images():
    def write(folder, count=10):
        random = np.random.default_rng(count)
        for name, brightness in [("dark", 0), ("=light", 150)]:
            (folder / name).mkdir(parents=True)
            for number in range(count):
                pixels = (random.integers(0, 100, (8, 10)) + brightness).astype(np.uint8)
                Image.fromarray(pixels).save(folder / name / f"{number}.png")

    return write
