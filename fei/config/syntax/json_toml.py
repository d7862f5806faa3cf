"""JSON and TOML readers. Their parsers keep no line numbers, so an entry's location is its key path."""

import datetime
import itertools
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import rapidjson

from fei.config.syntax.entry import MAX_DEPTH, TOO_DEEP, ConfigEntry, check_scalar, check_size, check_text
from fei.errors import ConfigError

# tomllib's time and memory are quadratic in the parts of a dotted key, so that limit is checked before parsing.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"?|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")


class _PairsDecoder(rapidjson.Decoder):
    """Decodes an object as a tuple of (key, value) pairs, which keeps duplicate keys."""

    def start_object(self) -> list[Any]:
        return []

    def end_object(self, pairs: Any) -> tuple[Any, ...]:
        return tuple(pairs)


def read_json(text: str, locate: Callable[[int], str], path: Path) -> ConfigEntry:
    """Parse JSON, with comments and trailing commas. `locate` describes a line, counted from 0."""
    try:
        value = _PairsDecoder(parse_mode=rapidjson.PM_COMMENTS | rapidjson.PM_TRAILING_COMMAS)(text)
    except RecursionError:
        raise ConfigError(TOO_DEEP, location=str(path)) from None
    except ValueError as error:
        where, _, reason = str(error).partition(": ")  # "Parse error at offset BYTES: REASON."
        lines = text.encode()[: int(where.split()[-1])].decode(errors="ignore").split("\n")
        message = f"this is not valid JSON at column {len(lines[-1]) + 1}: {reason.rstrip('.')}."
        raise ConfigError(message, location=locate(len(lines) - 1)) from None
    return _to_entries(value, path)


def read_toml(text: str, locate: Callable[[int], str], path: Path) -> ConfigEntry:
    """Parse TOML. `locate` describes a line, counted from 0."""
    if long_key := _LONG_KEY.search(text):
        raise ConfigError(TOO_DEEP, location=locate(text.count("\n", 0, long_key.start())))
    try:
        value = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        reason, _, where = str(error).rpartition(" (at ")
        line = int(match[1]) - 1 if (match := re.match(r"line (\d+)", where)) else text.rstrip().count("\n")
        reason = reason.replace("Cannot overwrite a value", "this key is given twice")
        if "\N{NO-BREAK SPACE}" in text.split("\n")[line]:  # as pasted from a web page
            reason += ". The line holds a no-break space, which TOML does not take for a space"
        raise ConfigError(f"this is not valid TOML: {reason}.", location=locate(line)) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP, location=str(path)) from None
    except ValueError:
        raise ConfigError("a number is too large.", location=str(path)) from None
    return _to_entries(value, path)


def _to_entries(root: object, path: Path) -> ConfigEntry:
    """Wrap parsed values in entries. A key path is written as in an override: `model.layers.0`."""
    counter, folder = itertools.count(1), path.absolute().parent

    def convert(value: Any, key_path: str, depth: int) -> ConfigEntry:
        if len(key_path) > 200:  # every descendant's location repeats it
            key_path = f" ...{key_path[-190:]}"
        location = f"{path}   {key_path[1:]}".rstrip()
        check_size(next(counter), depth, location)
        if isinstance(value, dict | tuple):
            entries: dict[str, ConfigEntry] = {}
            for key, child in value.items() if isinstance(value, dict) else value:
                check_text(key, location)
                if key in entries:
                    raise entries[key].error(f"the key {key!r:.80} is given twice.")
                entries[key] = convert(child, f"{key_path}.{key}", depth + 1)
            return ConfigEntry(entries, location, folder)
        if isinstance(value, list):
            items = [convert(item, f"{key_path}.{index}", depth + 1) for index, item in enumerate(value)]
            return ConfigEntry(items, location, folder)
        is_date = isinstance(value, datetime.date | datetime.time)
        return ConfigEntry(check_scalar(str(value) if is_date else value, location), location, folder)

    return convert(root, "", 0)
