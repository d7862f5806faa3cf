import pytest

import fei


@pytest.mark.parametrize(
    "name", ["init", "check", "train", "eval", "report", "compare", "predict", "summary", "draw", "doctor"]
)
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
