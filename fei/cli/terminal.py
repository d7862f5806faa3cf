"""What commands print. It is plain text, so nothing in a user's names can act as markup or as an escape code."""

import os
import shlex
import shutil
import sys
import textwrap
from collections.abc import Sequence

from fei.terminal_text import printable

COMMAND_LINE = "the command line"  # where a mistake is, if it is in no file


def say(message: str = "") -> None:
    """A result, on the standard output."""
    print(printable(message))


def note(message: str) -> None:
    """A remark or an error, kept apart from results that may be piped on."""
    print(printable(message), file=sys.stderr)


def complain(message: str) -> None:
    """An error or a warning. A terminal gets it broken between words, and a log gets it on one line."""
    lines = printable(message).split("\n")
    if sys.stderr.isatty():
        lines[:1] = _wrap(lines[0], shutil.get_terminal_size().columns)
    note("\n".join(lines))


def _wrap(line: str, width: int) -> list[str]:
    return textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)


def say_pairs(pairs: Sequence[tuple[str, str]]) -> None:
    """Two columns. On a terminal, the second wraps within its own width."""
    indent = max(len(printable(name)) for name, _ in pairs) + 2
    width = max(shutil.get_terminal_size().columns - indent, 20) if sys.stdout.isatty() else sys.maxsize
    for name, value in pairs:
        lines = [part for line in printable(value).split("\n") for part in _wrap(line, width)]
        print(printable(name).ljust(indent) + ("\n" + " " * indent).join(lines))


def command(*words: object) -> str:
    """A command line that can be pasted into the user's shell."""
    texts = ["fei", *map(str, words)]
    return shlex.join(texts) if os.name == "posix" else " ".join(f'"{x}"' if " " in x else x for x in texts)


def counted(count: int, noun: str) -> str:
    """As in "1 row" and "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(names: Sequence[str], limit: int = 8) -> str:
    """The first few of some names."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(f"{name:.30}" for name in names[:limit]) + more
