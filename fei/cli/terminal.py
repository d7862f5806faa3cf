"""Terminal output. It is plain text, so user-supplied names cannot act as markup or escape codes."""

import os
import shlex
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from fei.errors import abbreviate
from fei.terminal_text import printable

COMMAND_LINE = "the command line"  # the location of an error that is in no file


def echo(message: str = "") -> None:
    """Print a result to stdout."""
    print(printable(message))


def note(message: str) -> None:
    """Print a diagnostic to stderr, apart from results that may be piped."""
    print(printable(message), file=sys.stderr)


def print_error(message: str) -> None:
    """Print an error or a warning: word-wrapped on a terminal, and on one line otherwise."""
    lines = printable(message).split("\n")
    if sys.stderr.isatty():
        lines[:1] = _wrap(lines[0], shutil.get_terminal_size().columns)
    note("\n".join(lines))


def _wrap(line: str, width: int) -> list[str]:
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)


def echo_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    """Print two aligned columns. On a terminal, the second is word-wrapped."""
    indent = max(len(printable(name)) for name, _ in pairs) + 2
    width = max(shutil.get_terminal_size().columns - indent, 20) if sys.stdout.isatty() else sys.maxsize
    for name, value in pairs:
        lines = [part for line in printable(value).split("\n") for part in _wrap(line, width)]
        print(printable(name).ljust(indent) + ("\n" + " " * indent).join(lines))


def echo_table(table: object) -> None:
    """Print a summary or a profile: styled by Rich on a terminal, and as plain text otherwise."""
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(table)
    else:
        echo(str(table))


def command(*words: object) -> str:
    """Format a `fei` command line, quoted for the user's shell."""
    texts = ["fei", *map(str, words)]
    return shlex.join(texts) if os.name == "posix" else subprocess.list2cmdline(texts)


def pluralize(count: int, noun: str) -> str:
    """Format a count with its noun: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_names(names: Sequence[str], limit: int = 8) -> str:
    """Join the first `limit` names, and count the rest."""
    return abbreviate([f"{name:.30}" for name in names], limit)
