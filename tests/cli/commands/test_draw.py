from pathlib import Path


def test_draw_passes_its_options_on(cli, flowers):
    result = cli("draw", flowers / "run", "-o", "net.dot", "--direction", "lr", "--weights", "--backward")
    assert result.code == 0, result.err
    source = Path("net.dot").read_text(encoding="utf-8")
    assert "rankdir=LR" in source
    assert "weight" in source
    assert "loss" in source
    assert cli("draw", flowers / "run", "--depth", "0").code == 2
