"""Decodes bytes to text."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from fei.errors import BadArgument, DataError, warn

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "cp1252", *(f"utf-{n}{end}" for n in (16, 32) for end in ("", "le", "be"))]
_BINARY_FORMATS = {
    b"PK\x03\x04": "an Excel workbook (.xlsx) or another zip file",
    b"\xd0\xcf\x11\xe0": "an Excel workbook (.xls)",
    b"\x1f\x8b": "a gzip file",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF file",
    b"\x93NUMPY": "a NumPy file",
}
_ADVICE = "If that is wrong, save it as UTF-8, or pass encoding= to csv or text."


def as_text(content: bytes, encoding: str | None = None, name: object = "the file", advice: str = _ADVICE) -> str:
    """Decode bytes strictly, and turn every line ending into "\\n".

    Without `encoding`, chardet chooses among UTF-8, UTF-16, UTF-32 and Windows-1252. Nearly any bytes are valid
    Windows-1252, so that choice is a guess and gives a warning, which ends with `advice`.
    """
    import chardet

    guess = encoding or chardet.detect(content, max_bytes=sys.maxsize, include_encodings=_ENCODINGS)["encoding"]
    text = content.decode(guess or "utf-8")  # chardet names no encoding for text with many control characters
    if not encoding and guess == "Windows-1252" and not content.isascii():  # as it may with control characters
        warn(f"{name} is not Unicode, so it is read as Windows-1252. {advice}")
    return text.lstrip("\ufeff").rstrip("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, encoding: str | None = None, kind: str = "plain text") -> str:
    """Read a text file. For a binary file, the error names its type and advises saving it as `kind`."""
    return _decode(_read_bytes(path, kind), path, encoding, kind)


def open_lines(path: Path, encoding: str | None, kind: str) -> Callable[[], Iterator[str]]:
    """Read a file as `read_text` does, and return a function that yields its lines. Only UTF-8 bytes are held."""
    content = _read_bytes(path, kind)
    # Decoded whole, a large file would take up to five times its size.
    if not encoding and _is_plain_utf8(content):
        return lambda: io.TextIOWrapper(io.BytesIO(content), "utf-8-sig")
    content = _decode(content, path, encoding, kind).encode(errors="surrogatepass")
    return lambda: io.TextIOWrapper(io.BytesIO(content), "utf-8", "surrogatepass")


def _is_plain_utf8(content: bytes) -> bool:
    """Whether `_decode` would only read the bytes as UTF-8, after one byte order mark at most."""
    if b"\0" in content or content.endswith(b"\x1a") or content.startswith(codecs.BOM_UTF8, 3):
        return False
    blocks = (content[start : start + 2**16] for start in range(0, len(content), 2**16))
    try:
        return all(codecs.iterdecode(blocks, "utf-8"))
    except UnicodeDecodeError:
        return False


def _read_bytes(path: Path, kind: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}.") from None
    for signature, file_type in _BINARY_FORMATS.items():
        if content.startswith(signature):
            raise DataError(f"{path} is {file_type}. Save it as {kind}.")
    return content


def _decode(content: bytes, path: Path, encoding: str | None, kind: str) -> str:
    try:
        if "\0" not in (text := as_text(content, encoding, path)):
            return text
        line = text.count("\n", 0, text.index("\0")) + 1
        reason = f"line {line} holds a zero byte"
    except LookupError:
        raise BadArgument(f"there is no text encoding named {encoding!r}.") from None
    except UnicodeError as error:
        if encoding:
            raise DataError(f"{path} is not {encoding} text ({error}). Pass another encoding=, or none.") from None
        reason = "it is neither Unicode nor Windows-1252"
    raise DataError(
        f"{path} is a binary file, or text in an unusual encoding: {reason}. "
        f"Save it as {kind} in UTF-8, or name the encoding, as in encoding='utf-16-le'."
    )
