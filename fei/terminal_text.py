"""Keeps users' text from acting as anything else."""

import sys


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey or hide. Line breaks stay."""
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def encodable(text: str, encoding: str | None = None) -> str:
    """Spell out the characters that an encoding lacks. By default it is that of the standard output."""
    encoding = encoding or getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
