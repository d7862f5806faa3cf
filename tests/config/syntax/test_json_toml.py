import pytest

import fei
from fei.config import read_model


@pytest.mark.parametrize(
    ("name", "text", "line", "message"),
    [
        ("a.toml", "[[model.layers]]\nabs = {}\n[[model.layers]]\n[model.layers.elu]\nalpa = 1e-3", 5, "'alpha'"),
        ("a.toml", "[model]\nlayers = [ # ]\n  'relu',\n  {'rellu' = {}},\n]", 4, "'relu'"),
        ("a.toml", "[model]\nloss = 'a'\nloss = 'b'\n", 3, "given twice"),
        ("a.json", '{"model": {\n\t"layers": ["relu", // one\n{"elu": {\n"alpa": 1e-3}},]}}', 4, "'alpha'"),
        ("a.json", '{"model": 1.5,\n"model": 2}', 2, "given twice"),
    ],
)
def test_toml_and_json_know_their_lines(tmp_path, name, text, line, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(fei.FeiError, match=message) as caught:
        read_model(tmp_path / name)
    assert caught.value.location.startswith(f"{tmp_path / name}:{line} ")
