import math

import pytest

from fei.config import read_model
from fei.config.loader import read_file
from fei.errors import ConfigError, FeiError


def test_json_takes_comments_and_trailing_commas(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('/* a */ {"url": "a://b/*c*/,]", // b\n"x": [1, 1.0, 1e-3, -Infinity, {}, [],], "y": null,}')
    value = read_file(path).plain()
    assert value == {"url": "a://b/*c*/,]", "x": [1, 1.0, 0.001, -math.inf, {}, []], "y": None}
    assert [type(number) for number in value["x"][:2]] == [int, float]


@pytest.mark.parametrize(
    ("name", "text", "where", "message"),
    [
        ("a.toml", "[[model.layers]]\nabs = {}\n[[model.layers]]\nelu.alpa = 1", "   model.layers.1.elu.alpa", "alpha"),
        ("a.toml", "[model]\nlayers = [ # ]\n  'relu',\n  {'rellu' = {}},\n]", "   model.layers.1", "'relu'"),
        ("a.toml", "[model]\nloss = 'a'\nloss = 'b'\n", ":3   loss = 'b'", "given twice"),
        ("a.json", '{"model": {"layers": ["relu", {"elu": {"alpa": 1}}]}}', "   model.layers.1.elu.alpa", "'alpha'"),
        ("a.json", '{"model": {"loss": 1.5,\n"loss": 2}}', "   model.loss", "given twice"),
        ("a.json", '{"名前名前名前": // é\n["é" 2]\n}', ':2   ["é" 2]', "not valid JSON at column 6"),
        ("a.json", '{"model": {"\\u001b": 1}}', "   model", "cannot hold the character"),
        ("a.json", '{"model": 36893488147419103232}', "   model", "too large"),
    ],
)
def test_an_error_gives_its_key_path_or_line(tmp_path, name, text, where, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(FeiError, match=message) as caught:
        read_model(tmp_path / name)
    assert caught.value.location == f"{tmp_path / name}{where}"


@pytest.mark.parametrize(("name", "template"), [("a.json", '{"a": %s}'), ("a.toml", "a = %s"), ("a.yaml", "a: %s")])
def test_every_format_nests_50_deep_and_no_deeper(tmp_path, name, template):
    path = tmp_path / name
    path.write_text(template % ("[" * 50 + "]" * 50))
    assert str(read_file(path).plain()["a"]).count("[") == 50
    for depth in (51, 400_000):
        path.write_text(template % ("[" * depth + "]" * depth))
        with pytest.raises(ConfigError, match="nested more than 50"):
            read_file(path)


def test_json_has_a_limit_on_values_and_short_locations(tmp_path):
    (tmp_path / "a.json").write_text(f'{{"{"k" * 500_000}": {[0] * 100_000}}}')
    with pytest.raises(ConfigError, match="more than 100,000 values") as caught:
        read_file(tmp_path / "a.json")
    assert len(caught.value.location) < len(str(tmp_path)) + 300
