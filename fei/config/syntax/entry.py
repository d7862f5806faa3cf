"""`ConfigEntry`, the format-independent tree of a config's values, and the limits that every reader applies."""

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
MAX_VALUES = 100_000  # with aliases expanded, since a few lines can expand to billions
TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, or an alias contains itself."

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


@dataclass(eq=False)
class ConfigEntry:
    """One value of a config, with its source location.

    Attributes:
        value: A scalar, or a list or dict of entries.
        location: Where it was written, for error messages: a line, a key path or an override.
        folder: The folder that a relative path starts from.
        path: The absolute path, once `as_path` has resolved the value. A saved config stores this.
    """

    value: Scalar | list[ConfigEntry] | dict[str, ConfigEntry]
    location: str
    folder: Path
    path: Path | None = None

    def plain(self) -> object:
        """The value as ordinary lists, dicts and scalars."""
        if isinstance(self.value, dict):
            return {key: child.plain() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value if self.path is None else str(self.path)

    def leaves(self) -> Iterator[ConfigEntry]:
        """Yield every scalar entry, depth first."""
        if isinstance(self.value, dict | list):
            for child in self.value.values() if isinstance(self.value, dict) else self.value:
                yield from child.leaves()
        else:
            yield self

    def error(self, message: str) -> ConfigError:
        """Return an error at this entry's location."""
        return ConfigError(message, location=self.location)

    def wrong_type(self, what: str, expected: str) -> ConfigError:
        """Return a type error that shows the actual value."""
        actual = "empty" if self.value is None else f"{self.plain()!r:.80}"
        return self.error(f"{what} must be {expected}, but it is {actual}.")

    @contextlib.contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Give this location to the graph nodes created in the block, and to errors that have none."""
        try:
            with located(self.location):
                yield
        except FeiError as error:
            error.location = error.location or self.location
            raise

    def as_section(self, what: str, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, ConfigEntry]:
        """The value as a mapping with known keys. An empty optional key counts as absent."""
        keys = [*required, *optional]
        if not isinstance(self.value, dict):
            raise self.wrong_type(what, f"a mapping with the keys {', '.join(keys)}")
        # Unknown keys come first, since a misspelt key is a missing one too.
        for key, child in self.value.items():
            if key not in keys:
                raise child.error(f"{what} has no key {key!r:.80}. {suggest(key, keys)}")
        for key in required:
            if key not in self.value:
                raise self.error(f"{what} needs the key {key!r}.")
        return {key: child for key, child in self.value.items() if key in required or child.value is not None}

    def as_list(self, what: str) -> list[ConfigEntry]:
        """The value as a list."""
        if not isinstance(self.value, list):
            raise self.wrong_type(what, "a list")
        return self.value

    def unquoted(self) -> object:
        """The value, with a quoted number converted to a number."""
        if isinstance(self.value, str) and re.fullmatch(r"\d{1,18}(\.\d+)?", self.value):
            return float(self.value) if "." in self.value else int(self.value)
        return self.plain()

    def as_int(self, what: str, minimum: int) -> int:
        """The value as an integer of at least `minimum`."""
        with self.locate_errors():
            value = self.unquoted()
            if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # 20.0, or 1e3
                value = int(value)
            return check_int(value, what, minimum)

    def as_items(self) -> list[ConfigEntry]:
        """The value as a list, where any other value is a list of one."""
        return self.value if isinstance(self.value, list) else [self]

    def as_mapping(self, what: str) -> dict[str, ConfigEntry]:
        """The value as a mapping with arbitrary keys."""
        if not isinstance(self.value, dict):
            raise self.wrong_type(what, "a mapping")
        return self.value

    def as_str(self, what: str) -> str:
        """The value as a non-empty string."""
        if not isinstance(self.value, str) or not self.value:
            raise self.wrong_type(what, "some text")
        return self.value

    def as_bool(self, what: str) -> bool:
        """The value as a boolean."""
        if not isinstance(self.value, bool):
            raise self.wrong_type(what, "true or false")
        return self.value

    def as_path(self, what: str) -> Path:
        """The value as an absolute path."""
        text = os.path.expanduser(self.as_str(what))  # noqa: PTH111 (Path's raises for an unknown user)
        path = self.folder / text
        # A symlink keeps its name, because readers choose the format by suffix.
        self.path = Path(os.path.realpath(path.parent), path.name)
        return self.path

    def as_name_or_path(self, what: str) -> str | Path:
        """The value as a path if it exists or is written as one, and otherwise as a Hugging Face name."""
        text = self.as_str(what)
        return self.as_path(what) if text.startswith((".", "~", "/")) or os.path.lexists(self.folder / text) else text


def check_text(text: str, location: str) -> None:
    """Reject control characters: names are printed during training, where they would act as escape codes."""
    if control := _CONTROL.search(text):
        raise ConfigError(f"text cannot hold the character {control.group()!r}.", location=location)


def check_scalar(value: Scalar, location: str) -> Scalar:
    """Return the value after checking it for control characters and integer overflow."""
    if isinstance(value, str):
        check_text(value, location)
    if isinstance(value, int) and value.bit_length() > 64:
        raise ConfigError("this number is too large.", location=location)
    return value


def check_size(count: int, depth: int, location: str) -> None:
    """Raise if a config exceeds the limit on values or on nesting."""
    if count > MAX_VALUES:
        raise ConfigError(f"the config holds more than {MAX_VALUES:,} values.", location=location)
    if depth > MAX_DEPTH:
        raise ConfigError(TOO_DEEP, location=location)
