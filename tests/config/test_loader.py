import pytest

from fei.config.loader import read_config


def test_the_windows_1252_warning_names_the_config_and_gives_advice_that_applies(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("name: café crème\n", encoding="cp1252")
    with pytest.warns(UserWarning, match="Windows-1252") as caught:
        assert read_config(path).plain() == {"name": "café crème"}
    message = str(caught[0].message)
    assert str(path) in message and "UTF-8" in message and "encoding=" not in message
