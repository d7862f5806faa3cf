"""Escapes users' text for the terminal."""

import sys


def printable(text: str) -> str:
    """Escape control and invisible characters. Line breaks stay."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def encodable(text: str, encoding: str | None = None) -> str:
    """Escape the characters that an encoding lacks. By default it is that of the standard output."""
    encoding = encoding or getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
