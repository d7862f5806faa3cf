"""What newcomers type first. Each gets what was meant, or a message that says what to type."""

import io
import sys
from pathlib import Path

import pytest

from fei.cli.terminal import complain


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("train f/flowers.csv", "fei init f/flowers.csv"),
        ("train f/run", "f/run/config.yaml"),
        ("check .", "fei init ."),
        ("train f/flowers.yaml --batch-size 3", "data.batch_size=VALUE"),
        ("train f/flowers.yaml epochs=3", "as train.epochs"),
        ("train f/flowers.yaml lr=0.1", "as train.optimizer.NAME.lr"),
        ("predict f f/flowers.csv", "the latest: f/run"),
        ("summary f", "the latest: f/run"),
        ("predict f/run f/flowers.csv -o a.xlsx", "-o a.csv"),
        ("draw resnte18", "Did you mean 'resnet'?"),
        ("draw resnet dept=3", "Did you mean 'depth'?"),
        ("draw f/run -o a.jpg", ".svg, .png"),
    ],
)
def test_the_message_says_what_to_type(cli, flowers, line, advice):
    Path("f").symlink_to(flowers)
    result = cli(*line.split())
    assert result.code
    assert advice in result.err
    assert ".py:" not in result.err


def test_a_network_of_the_zoo_needs_no_config(cli):
    assert "11,689,512" in cli("summary", "ResNet-18", "--input", "N,3,224,224").out
    assert "269,722" in cli("summary", "resnet", "depth=20", "classes=10", "--input", "N,3,32,32").out
    assert "data=N,1,28,28" in cli("summary", "mlp", "--input", "1,28,28").err
    assert "--input data=" in cli("draw", "lenet", "-o", "lenet.dot").err
    assert "convolution" in Path("lenet.dot").read_text(encoding="utf-8")


def test_an_export_says_how_to_call_it(cli, flowers):
    lines = cli("export", flowers / "run").out.splitlines()
    assert lines[1:4] == ["input    data: N×3", "output   fc: N×3", "classes  iris, rose, Æble"]


@pytest.mark.filterwarnings("always")
def test_a_split_folder_is_not_taken_for_classes(cli, write_images):
    write_images(Path("pets/train"))
    write_images(Path("pets/val"))
    Path("pets/train/dark/photo.HEIC").touch()
    assert "such as dark/photo.HEIC" in cli("init", "pets").err
    assert "split into parts" in cli("check", "pets.yaml", "data.train.image_folder.path=pets").err


def test_a_terminal_gets_an_error_broken_between_words(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := io.StringIO())
    monkeypatch.setattr(shown, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "12")
    complain("one two three four\n  at a.yaml:1   b: c")
    assert shown.getvalue() == "one two\nthree four\n  at a.yaml:1   b: c\n"
