"""The IDX format of MNIST: two zero bytes, a type code, the rank, each length, then the values, all big-endian."""

import gzip
import io
import math
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.io.errors import check_unpacked_size, reading

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MAX_RANK = 32
_CHUNK = 1 << 18
_PROBE_BYTES = 1 << 24  # bytes counted before the limit applies, so that a damaged header is reported as such


def read_idx(path: str | Path) -> NDArray[Any]:
    """Read the array in an IDX file. A damaged file raises `DataError`.

    Args:
        path: The file, gzipped or not, under any name.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("labels.idx").write_bytes(bytes([0, 0, 8, 1, 0, 0, 0, 2, 7, 9]))
        >>> fei.data.read_idx("labels.idx")
        array([7, 9], dtype=uint8)
    """
    with reading(path, "an IDX file"), Path(path).open("rb") as file:
        gzipped = file.peek(2).startswith(_GZIP_MAGIC)
        return _read_array(gzip.GzipFile(fileobj=file) if gzipped else file, Path(path).stat().st_size)


def _read_array(stream: io.BufferedIOBase, file_size: int) -> NDArray[Any]:
    dtype, shape = _read_header(stream)
    claimed = math.prod(shape) * dtype.itemsize

    # The sizes in the IDX header and the gzip trailer are untrusted. Count the bytes before allocating.
    start = stream.tell()
    available = _count_bytes(stream, limit=min(claimed + 1, _PROBE_BYTES))
    if available == _PROBE_BYTES and isinstance(stream, gzip.GzipFile):
        check_unpacked_size(claimed, file_size, "Unpack it with gunzip first")
    available += _count_bytes(stream, limit=claimed + 1 - available)
    if available != claimed:
        actual = "more" if available > claimed else f"only {available:,}"
        raise ValueError(f"its header gives the shape {shape}, which takes {claimed:,} bytes, but it holds {actual}")
    stream.seek(start)

    values = np.empty(claimed, np.uint8)
    for offset in range(0, claimed, _CHUNK):
        values[offset : offset + _CHUNK] = np.frombuffer(stream.read(_CHUNK), np.uint8)
    return values.view(dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read_header(stream: io.BufferedIOBase) -> tuple[np.dtype[Any], tuple[int, ...]]:
    magic = _read_header_bytes(stream, 4)
    zeros, code, rank = struct.unpack(">HBB", magic)
    if zeros != 0 or code not in _DTYPES or not 1 <= rank <= _MAX_RANK:
        raise ValueError(f"it starts with {magic!r}, which is no IDX header")
    shape = struct.unpack(f">{rank}I", _read_header_bytes(stream, 4 * rank))
    if 0 in shape:
        raise ValueError(f"its header gives the empty shape {shape}")
    return np.dtype(_DTYPES[code]), shape


def _read_header_bytes(stream: io.BufferedIOBase, count: int) -> bytes:
    content = stream.read(count)
    if len(content) < count:
        raise ValueError("it ends inside its header")
    return content


def _count_bytes(stream: io.BufferedIOBase, limit: int) -> int:
    count = 0
    while chunk := stream.read(min(_CHUNK, limit - count)):
        count += len(chunk)
    return count
