"""JSON and TOML to entries. Python's parsers give the values, and a pass over the tokens finds their lines."""

import datetime
import itertools
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fei.config.syntax.entry import MAX_DEPTH, TOO_DEEP, Entry, check_size, check_text, checked
from fei.errors import ConfigError

Place = tuple[str | int, ...]  # the keys and item numbers that lead to a value

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_LONG_STRING = r'"""(?:[^\\]|\\[\s\S])*?"{3,5}' + r"|'''[\s\S]*?'{3,5}"
_TOKEN = re.compile(rf"""\n|\#.*|{_LONG_STRING}|{_STRING}|'.*?'|[][{{}}=:,.]|[^][{{}}=:,.\s"'\#]+""")
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|{_STRING}|'[^'\n]*+')[ \t]*+){{{MAX_DEPTH}}}""")
_JSON_COMMENT = re.compile(rf"({_STRING})|//.*|/\*[\s\S]*?(?:\*/|\Z)")
_JSON_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[]}}])")


def read_json(text: str, locate: Callable[[int], str], folder: Path) -> Entry:
    """Comments and a comma after the last item are allowed, as in editors' own JSON."""
    for pattern in (_JSON_COMMENT, _JSON_LAST_COMMA):
        text = pattern.sub(lambda found: found[1] or re.sub(".", " ", found[0]), text)
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        message = f"this is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        raise ConfigError(message, location=locate(error.lineno - 1)) from None
    except (RecursionError, ValueError) as error:
        raise _too_much(error, locate) from None
    finder = _LineFinder(text, locate, json.loads)
    finder.value(())
    return _entries(value, finder.lines, locate, folder)


def read_toml(text: str, locate: Callable[[int], str], folder: Path) -> Entry:
    """The value that some TOML spells."""
    if deep := _LONG_KEY.search(text):  # tomllib's time and memory grow with the square of a key's parts
        raise ConfigError(TOO_DEEP, location=locate(text.count("\n", 0, deep.start())))
    try:
        value = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        reason, _, where = str(error).rpartition(" (at ")
        line = int(found[1]) - 1 if (found := re.match(r"line (\d+)", where)) else text.rstrip().count("\n")
        reason = reason.replace("Cannot overwrite a value", "this key is given twice")
        if "\N{NO-BREAK SPACE}" in text.split("\n")[line]:  # as pasted from a web page
            reason += ". The line holds a no-break space, which TOML does not take for a space"
        raise ConfigError(f"this is not valid TOML: {reason}.", location=locate(line)) from None
    except (RecursionError, ValueError) as error:
        raise _too_much(error, locate) from None
    finder = _LineFinder(text, locate, lambda token: next(iter(tomllib.loads(f"{token} = 0"))))
    finder.tables()
    return _entries(value, finder.lines, locate, folder)


def _too_much(error: Exception, locate: Callable[[int], str]) -> ConfigError:
    return ConfigError(TOO_DEEP if isinstance(error, RecursionError) else "a number is too large.", location=locate(0))


def _entries(root: object, lines: dict[Place, int], locate: Callable[[int], str], folder: Path) -> Entry:
    counter = itertools.count(1)

    def convert(value: Any, place: Place) -> Entry:
        location = locate(lines.get(place, 0))
        check_size(next(counter), len(place), location)
        if isinstance(value, dict):
            check_text("".join(value), location)
            return Entry({key: convert(each, (*place, key)) for key, each in value.items()}, location, folder)
        if isinstance(value, list):
            return Entry([convert(each, (*place, i)) for i, each in enumerate(value)], location, folder)
        is_date = isinstance(value, datetime.date | datetime.time)
        return Entry(checked(str(value) if is_date else value, location), location, folder)

    return convert(root, ())


class _LineFinder:
    """Walks text that is known to be valid. Inside brackets, the two formats differ only in `:` and `=`."""

    def __init__(self, text: str, locate: Callable[[int], str], unquote: Callable[[str], str]) -> None:
        self.locate, self.unquote = locate, unquote
        self.lines: dict[Place, int] = {}
        tokens, line = [], 0
        for token in _TOKEN.findall(text):
            if token[0] not in "\n#":
                tokens.append((token, line))
            line += token.count("\n")
        self.tokens = [("", line), *reversed(tokens)]

    def take(self, wanted: str) -> bool:
        return self.tokens[-1][0] == wanted and bool(self.tokens.pop())

    def note(self, place: Place, line: int) -> None:
        check_size(len(self.lines), len(place), self.locate(line))
        self.lines.setdefault(place, line)

    def tables(self) -> None:
        table: Place = ()
        counts: Counter[Place] = Counter()  # of the items in each [[list of tables]]
        while self.tokens[-1][0]:
            line = self.tokens[-1][1]
            if not self.take("["):
                self.pair(table)
                continue
            is_item, table = self.take("["), ()
            for key in self.keys():
                table = (*table, counts[table] - 1, key) if counts[table] else (*table, key)
                self.note(table, line)
            if is_item:
                counts[table] += 1
                table = (*table, counts[table] - 1)
                self.note(table, line)
            while self.take("]"):
                pass

    def keys(self) -> list[str]:
        tokens = [self.tokens.pop()[0]]
        while self.take("."):
            tokens.append(self.tokens.pop()[0])
        return [self.unquote(token) for token in tokens]

    def pair(self, place: Place) -> None:
        line = self.tokens[-1][1]
        for key in self.keys():
            first = self.lines.get(place := (*place, key))
            self.note(place, line)
        if first is not None:
            message = f"the key {key!r:.80} is given twice, first on line {first + 1}."
            raise ConfigError(message, location=self.locate(line))
        self.tokens.pop()
        self.value(place)

    def value(self, place: Place) -> None:
        token, line = self.tokens.pop()
        self.note(place, line)
        if token in ("[", "{"):
            for number in itertools.count():
                if self.take("]") or self.take("}"):
                    return
                self.value((*place, number)) if token == "[" else self.pair(place)
                self.take(",")
        while self.tokens[-1][1] == line and self.tokens[-1][0] not in ("", ",", "]", "}"):
            self.tokens.pop()  # the rest of a number or a date
