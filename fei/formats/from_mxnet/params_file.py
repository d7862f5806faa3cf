"""Parses all versions of the `.params` format. Checks each declared size against the file before allocating."""

import math
import struct

import numpy as np

from fei.errors import ModelFileError
from fei.graph.types import Array

# By MXNet's type code.
DTYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64", "bool")

_LIST = 0x112
_V1, _V2, _V3 = 0xF993FAC8, 0xF993FAC9, 0xF993FACA
_MAX_RANK = 32


class _ByteReader:
    """Reads little-endian values from a buffer, with bounds checks."""

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, size: int) -> memoryview:
        if size > len(self.rest):
            raise ModelFileError(f"it is cut short or damaged: {size} bytes are needed where {len(self.rest)} are left")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def numbers(self, code: str, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def number(self, code: str) -> int:
        return self.numbers(code, 1)[0]

    def array(self) -> Array | None:
        """The next array, or None for an empty entry."""
        version = self.number("I")
        if version in (_V2, _V3) and self.number("i") != 0:
            raise ModelFileError("it holds a sparse array. Convert it in MXNet with tostype('default')")
        is_oldest = version not in (_V1, _V2, _V3)
        rank = version if is_oldest else self.number("i")
        if rank == (-1 if version == _V3 else 0):
            return None
        if not 0 <= rank <= _MAX_RANK:
            raise ModelFileError(f"it is damaged: an array cannot have {rank} axes")
        shape = self.numbers("I" if is_oldest else "q", rank)
        _device, _device_id, code = self.numbers("i", 3)
        if not 0 <= code < len(DTYPES):
            raise ModelFileError(f"an array has the type code {code}, which is none of {', '.join(DTYPES)}")
        if min(shape, default=0) < 0 or math.prod(filter(None, shape)) >= 2**56:
            raise ModelFileError(f"it is damaged: an array cannot have the shape {shape}")
        dtype = np.dtype(DTYPES[code])
        stored = np.dtype("uint8") if dtype.kind == "b" else dtype.newbyteorder("<")
        return np.frombuffer(self.take(math.prod(shape) * dtype.itemsize), stored).astype(dtype).reshape(shape)

    def name(self) -> str:
        try:
            return str(self.take(self.number("Q")), "utf-8")
        except UnicodeDecodeError:
            raise ModelFileError("it is damaged: an array's name is not text") from None


def parse_params(data: bytes) -> dict[str, Array]:
    """The arrays by name, without the prefixes `arg:` and `aux:`."""
    if data.startswith(b"\x80"):
        raise ModelFileError("it is a pickle, such as an optimizer's .states file. Give the .params file")
    if data.startswith(b"PK\x03\x04"):
        raise ModelFileError("it is a zip archive. Unpack it, and give the .params file inside")
    reader = _ByteReader(data)
    if reader.number("Q") != _LIST:
        raise ModelFileError("it is not an MXNet .params file")
    _reserved, count = reader.numbers("Q", 2)
    if count * 4 > len(data):
        raise ModelFileError(f"it is cut short or damaged: {count} arrays cannot fit in {len(data)} bytes")
    arrays = [reader.array() for _ in range(count)]
    if (names := reader.number("Q")) != count:
        raise ModelFileError(f"it has {count} arrays and {names} names, but every array of a model needs a name")
    params: dict[str, Array] = {}
    for array in arrays:
        name = reader.name()
        name = name[4:] if name.startswith(("arg:", "aux:")) else name
        if array is None or name.endswith("__grad"):  # the Haskell fei-nn stores gradients too
            continue
        if params.setdefault(name, array) is not array and not np.array_equal(params[name], array):
            raise ModelFileError(f"it has two different arrays named {name!r:.80}")
    return params
