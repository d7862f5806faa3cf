"""Every error that fei raises on purpose, and how it warns."""

import contextlib
import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import CodeType

__all__ = [
    "BackendError",
    "BadArgument",
    "BadInitValue",
    "BadInput",
    "BadShapeValue",
    "CannotWrite",
    "CheckpointError",
    "ConfigError",
    "DataError",
    "Diverged",
    "FeiError",
    "GraphError",
    "ModelFileError",
    "NoGradient",
    "SessionAlreadyExists",
    "ShapeError",
    "ShapeNotAgree",
    "UnknownShape",
]

_PACKAGE = str(Path(__file__).parent / "_")[:-1]


class FeiError(Exception):
    """A mistake that the user can fix. `location` is the line of code or config that caused it."""

    def __init__(self, message: str, *, location: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location

    def __str__(self) -> str:
        return f"{self.message}\n  at {self.location}" if self.location else self.message


class GraphError(FeiError):
    """A graph cannot be built or read as written."""


class UnknownShape(FeiError):
    """Nothing determines the shape of a variable."""


class ShapeNotAgree(FeiError):
    """Two shapes that must fit together do not."""


ShapeError = ShapeNotAgree  # the plainer name


class BadShapeValue(FeiError):
    """Something given as a shape is not one."""


class BadInitValue(FeiError):
    """An initializer or a starting value cannot be used."""


class BadArgument(FeiError):
    """A setting has the wrong type or range, or a name matches nothing."""


class BadInput(FeiError):
    """A batch has the wrong names, shapes or values."""


class NoGradient(FeiError):
    """A gradient was asked for where there is none."""


class Diverged(FeiError):
    """The loss or a gradient became NaN or infinite."""


class DataError(FeiError):
    """A dataset or its files cannot be read."""


class ConfigError(FeiError):
    """A config file cannot be used."""


class CheckpointError(FeiError):
    """A checkpoint is missing or damaged, or does not fit the model."""


class ModelFileError(FeiError):
    """Another framework's model file is damaged, or uses something that fei does not support."""


class CannotWrite(FeiError):
    """A file or folder cannot be written. What was there before is unchanged."""


class SessionAlreadyExists(FeiError):
    """A session already has a module of that name."""


class BackendError(FeiError):
    """The runtime or the device cannot compute what was asked."""


def suggest(name: object, choices: Iterable[str], limit: int = 12) -> str:
    """A sentence that gives the nearest valid name, or else lists some."""
    names = list(choices)
    completions = [choice for choice in names if len(str(name)) > 2 and choice.startswith(str(name))]
    if nearest := completions if len(completions) == 1 else difflib.get_close_matches(str(name), names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from {abbreviate(names, limit)}."


def abbreviate(names: Sequence[str], limit: int) -> str:
    """Joins the first `limit` names, and counts the rest."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def warn(message: str) -> None:
    """Issues a warning at the innermost line being run that is not fei's own."""
    frame, level = sys._getframe(), 1
    while is_internal(frame.f_code) and frame.f_back:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def is_internal(code: CodeType) -> bool:
    """Whether code is fei's, which includes its context managers and its dataclasses' generated constructors."""
    is_generated = (code.co_filename, code.co_name) == ("<string>", "__init__")
    return is_generated or code.co_filename.startswith((_PACKAGE, contextlib.__file__))
