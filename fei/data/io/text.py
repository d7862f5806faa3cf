"""From a file's bytes to its text."""

import json
from pathlib import Path

from fei.errors import BadArgument, DataError

_BINARY_FORMATS = {
    b"PK\x03\x04": "an Excel workbook (.xlsx) or another zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"\x1f\x8b": "a gzip file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"\x93NUMPY": "a NumPy file",
}


def as_text(content: bytes, encoding: str | None = None) -> str:
    """The text, with every line ending as "\\n". Without `encoding` it is UTF-8, -16 or -32, or else Windows-1252."""
    detected = json.detect_encoding(content)  # by the byte-order mark or the zeros in the first character
    try:
        text = content.decode(encoding or detected)
    except UnicodeDecodeError:
        if encoding or detected != "utf-8":
            raise
        text = content.decode("cp1252")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, encoding: str | None = None, kind: str = "plain text") -> str:
    """A data file's text, or an error that says what the file is in place of `kind`."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    for signature, found in _BINARY_FORMATS.items():
        if content.startswith(signature):
            raise DataError(f"{path} is {found}. Save it as {kind}.")
    try:
        if "\0" not in (text := as_text(content, encoding)):
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
        clue = f"line {line} holds a zero byte"
    except LookupError:
        raise BadArgument(f"there is no text encoding named {encoding!r}.") from None
    except UnicodeError as error:
        if encoding:
            raise DataError(f"{path} is not {encoding} text ({error}). Pass another encoding=, or none.") from None
        clue = "it is neither Unicode nor Windows-1252"
    raise DataError(
        f"{path} is a binary file, or text in an unusual encoding: {clue}. "
        f"Save it as {kind} in UTF-8, or name the encoding, as in encoding='utf-16-le'."
    )
