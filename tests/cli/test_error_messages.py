"""Common mistakes on the command line get a message that says what to type instead."""

from pathlib import Path

import pytest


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
