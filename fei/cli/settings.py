"""A config's settings under the dotted keys that override them, and how those of several runs differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fei.cli.evaluation.tables import shorten
from fei.config.syntax.entry import ConfigEntry


def settings_of(config: ConfigEntry) -> dict[str, Any]:
    """The leaves by their dotted keys. A list of plain values is one leaf."""
    return dict(_flatten(config.plain(), ()))


def _flatten(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, child in value.items():
            yield from _flatten(child, (*keys, str(key)))
    elif value is not None:
        yield ".".join(keys), value


def differing_keys(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = {key: None for run in settings for key in run}
    return [key for key in keys if any(run.get(key) != settings[0].get(key) for run in settings)]


def format_setting(settings: Mapping[str, Any], key: str, absent: str = "-") -> str:
    value = settings.get(key, absent)
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 48)
