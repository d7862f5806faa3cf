from pathlib import Path

import pytest

from fei.config.overrides import apply_override
from fei.config.syntax.yaml import read_yaml
from fei.errors import ConfigError

PLAIN = {"rule": "adam", "layers": ["relu", {"dense": {"units": 4}}]}
CONFIG = read_yaml(str(PLAIN), str, Path())


@pytest.mark.parametrize(
    ("override", "changed"),
    [
        ("rule=sgd", {"rule": "sgd"}),
        ("rule={sgd: {lr: 1}}", {"rule": {"sgd": {"lr": 1}}}),
        ("rule.adam.lr=1e-3", {"rule": {"adam": {"lr": 0.001}}}),
        ("rule=", {"rule": None}),
        ("layers.1.dense.units=8", {"layers": ["relu", {"dense": {"units": 8}}]}),
        ("new.key=a=b", {"new": {"key": "a=b"}}),
    ],
)
def test_an_override_changes_one_value_of_a_copy(override, changed):
    assert apply_override(CONFIG, override).plain() == PLAIN | changed
    assert CONFIG.plain() == PLAIN


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rule", "is written key.key=value"),
        ("rule..lr=1", "is written key.key=value"),
        ("rule.lr=1", "cannot set 'lr' inside 'adam'"),
        ("layers.2=relu", "no item '2' in this list of 2"),
        ("rule=[1", "not valid YAML"),
    ],
)
def test_a_bad_override_is_blamed(override, message):
    with pytest.raises(ConfigError, match=message) as caught:
        apply_override(CONFIG, override)
    assert caught.value.location == f"the override {override}"
