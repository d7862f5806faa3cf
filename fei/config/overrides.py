"""Changes from the command line, such as `train.epochs=3`. They are made before anything is checked."""

import os
from dataclasses import replace
from pathlib import Path

from fei.config.syntax.entry import MAX_DEPTH, Entry
from fei.config.syntax.yaml import read_yaml
from fei.config.train_section import KEYS as TRAIN_KEYS
from fei.errors import ConfigError

# Settings that people expect to give by their last name alone.
_SECTIONS = {"batch_size": "data", "val": "data", "loss": "model"} | dict.fromkeys(TRAIN_KEYS, "train")


def full_key(name: str) -> str | None:
    """How an override spells a usual setting, such as `epochs`."""
    if name in ("lr", "learning_rate"):
        return "train.optimizer.NAME.lr"
    return f"{_SECTIONS[name]}.{name}" if name in _SECTIONS else None


def apply_override(config: Entry, override: str) -> Entry:
    """The config with one value replaced or added. The value is YAML, and a number picks an item of a list."""
    location = f"the override {override:.100}"
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError("an override is written key.key=value, such as train.epochs=3.", location=location)
    if keys[:2] == ["model", "initializers"] and keys[2:]:  # parameters' names have dots of their own
        keys[2:] = [".".join(keys[2:])]
    new = read_yaml(text, lambda line: location, config.folder)
    for each in new.leaves():
        # A shell completes paths from the working folder, so one that is found only there is taken from there.
        if (
            isinstance(each.value, str)
            and os.path.lexists(each.value)
            and not os.path.lexists(each.folder / each.value)
        ):
            each.folder = Path.cwd()
    return _with_value(config, keys, new)


def _with_value(entry: Entry, keys: list[str], new: Entry) -> Entry:
    if not keys:
        return new
    key, *rest = keys
    if isinstance(entry.value, list):
        items = {str(number): each for number, each in enumerate(entry.value)}
        if key not in items:
            raise new.error(f"there is no item {key!r:.80} in this list of {len(items)}. Items are numbered from 0.")
        items[key] = _with_value(items[key], rest, new)
        return replace(entry, value=list(items.values()))
    if isinstance(entry.value, dict):
        children = entry.value
    elif entry.value is None or entry.value == key:  # `adam` is short for `adam: {}`
        children = {}
    else:
        raise new.error(f"cannot set {key!r:.80} inside {entry.value!r:.80}. Replace that value as a whole.")
    child = children.get(key, replace(new, value=None))
    return replace(entry, value=children | {key: _with_value(child, rest, new)})
