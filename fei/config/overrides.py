"""Command-line overrides such as `train.epochs=3`, applied before the config is validated."""

import os
from dataclasses import replace
from pathlib import Path

from fei.config.syntax.entry import MAX_DEPTH, ConfigEntry
from fei.config.syntax.yaml import read_yaml
from fei.config.train_section import KEYS as TRAIN_KEYS
from fei.errors import ConfigError

# The section of each setting that users often give without one.
_SECTIONS = {"batch_size": "data", "val": "data", "loss": "model"} | dict.fromkeys(TRAIN_KEYS, "train")


def full_key(name: str) -> str | None:
    """The dotted key of a common setting, such as `train.epochs` for `epochs`, or None."""
    if name in ("lr", "learning_rate"):
        return "train.optimizer.NAME.lr"
    return f"{_SECTIONS[name]}.{name}" if name in _SECTIONS else None


def apply_override(config: ConfigEntry, override: str) -> ConfigEntry:
    """Return a copy with one value replaced or added. The value is YAML, and a numeric key indexes a list."""
    location = f"the override {override:.100}"
    dotted, equals, text = override.partition("=")
    keys = dotted.strip().split(".")
    if not equals or not all(keys) or len(keys) > MAX_DEPTH:
        raise ConfigError("an override is written key.key=value, such as train.epochs=3.", location=location)
    if keys[:2] in (["model", "initializers"], ["model", "lr_mult"]) and keys[2:]:  # parameter names contain dots
        keys[2:] = [".".join(keys[2:])]
    new = read_yaml(text, lambda line: location, config.folder)
    for leaf in new.leaves():
        # Shells complete paths from the working folder, so use that folder if the path exists only there.
        if (
            isinstance(leaf.value, str)
            and os.path.lexists(leaf.value)
            and not os.path.lexists(leaf.folder / leaf.value)
        ):
            leaf.folder = Path.cwd()
    return _with_value(config, keys, new)


def _with_value(entry: ConfigEntry, keys: list[str], new: ConfigEntry) -> ConfigEntry:
    if not keys:
        return new
    key, *rest = keys
    if isinstance(entry.value, list):
        items = {str(index): item for index, item in enumerate(entry.value)}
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
