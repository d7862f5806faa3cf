"""A config as a tree of values that know where they were written. Only the readers know the file's format."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from fei.errors import ConfigError, FeiError, suggest
from fei.graph.naming import located
from fei.graph.validation import check_int

Scalar: TypeAlias = str | int | float | bool | None

MAX_DEPTH = 50
MAX_VALUES = 100_000  # with aliases expanded, since a few lines of them can stand for billions
TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, or an alias contains itself."

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(eq=False)
class Entry:
    """One value of a config. `location` is its line, or its key's, and a path in it starts from `folder`."""

    value: Scalar | list[Entry] | dict[str, Entry]
    location: str
    folder: Path
    path: Path | None = None  # set once the value has been used as a path, so that a saved config can spell it out

    def plain(self) -> object:
        """The value as ordinary lists, dicts and scalars."""
        if isinstance(self.value, dict):
            return {key: each.plain() for key, each in self.value.items()}
        if isinstance(self.value, list):
            return [each.plain() for each in self.value]
        return self.value if self.path is None else str(self.path)

    def leaves(self) -> Iterator[Entry]:
        """Every scalar inside."""
        if isinstance(self.value, dict | list):
            for each in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from each.leaves()
        else:
            yield self

    def error(self, message: str) -> ConfigError:
        """An error to raise, which points here."""
        return ConfigError(message, location=self.location)

    def wrong_type(self, what: str, expected: str) -> ConfigError:
        """An error to raise, which shows the value that was found."""
        found = "empty" if self.value is None else f"{self.plain()!r:.80}"
        return self.error(f"{what} must be {expected}, but it is {found}.")

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Point here for the nodes created inside, and for any error that has no better place."""
        try:
            with located(self.location):
                yield
        except FeiError as error:
            error.location = error.location or self.location
            raise

    def as_section(self, what: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, Entry]:
        """A mapping with known keys. An optional key that is left empty counts as left out."""
        keys = [*required, *optional]
        if not isinstance(self.value, dict):
            raise self.wrong_type(what, f"a mapping with the keys {', '.join(keys)}")
        # Unknown keys come first, since a misspelt key is a missing one too.
        for key, each in self.value.items():
            if key not in keys:
                raise each.error(f"{what} has no key {key!r:.80}. {suggest(key, keys)}")
        for key in required:
            if key not in self.value:
                raise self.error(f"{what} needs the key {key!r}.")
        return {key: each for key, each in self.value.items() if key in required or each.value is not None}

    def as_list(self, what: str) -> list[Entry]:
        """The items of a list."""
        if not isinstance(self.value, list):
            raise self.wrong_type(what, "a list")
        return self.value

    def unquoted(self) -> object:
        """The value, or the number that it spells if it is one in quotes."""
        if isinstance(self.value, str) and re.fullmatch(r"\d{1,18}(\.\d+)?", self.value):
            return float(self.value) if "." in self.value else int(self.value)
        return self.plain()

    def as_whole(self, what: str, minimum: int) -> int:
        """A whole number."""
        with self.blamed():
            value = self.unquoted()
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # 20.0, or 1e3
                value = int(value)
            return check_int(value, what, minimum)

    def as_items(self) -> list[Entry]:
        """The items of a list, or else the one value."""
        return self.value if isinstance(self.value, list) else [self]

    def as_table(self, what: str) -> dict[str, Entry]:
        """A mapping whose keys the user chooses."""
        if not isinstance(self.value, dict):
            raise self.wrong_type(what, "a mapping")
        return self.value

    def as_text(self, what: str) -> str:
        """A name."""
        if not isinstance(self.value, str) or not self.value:
            raise self.wrong_type(what, "some text")
        return self.value

    def as_flag(self, what: str) -> bool:
        """True or false."""
        if not isinstance(self.value, bool):
            raise self.wrong_type(what, "true or false")
        return self.value

    def as_path(self, what: str) -> Path:
        """An absolute path."""
        text = os.path.expanduser(self.as_text(what))  # noqa: PTH111 (Path's raises for an unknown user)
        path = self.folder / text
        # A link keeps its own name, since readers go by the suffix.
        self.path = Path(os.path.realpath(path.parent), path.name)
        return self.path


def check_text(text: str, location: str) -> None:
    """Names are printed during training, where an escape sequence would be a command to the terminal."""
    if control := _CONTROL.search(text):
        raise ConfigError(f"text cannot hold the character {control.group()!r}.", location=location)


def checked(value: Scalar, location: str) -> Scalar:
    """A scalar that is safe to print and to compute with."""
    if isinstance(value, str):
        check_text(value, location)
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError("this number is too large.", location=location)
    return value


def check_size(count: int, depth: int, location: str) -> None:
    """Refuse the value that goes past a limit."""
    if count > MAX_VALUES:
        raise ConfigError(f"the config holds more than {MAX_VALUES:,} values.", location=location)
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP, location=location)
