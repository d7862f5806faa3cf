"""The record of which model a frozen weight came from, which lets a checkpoint leave that weight out."""

import dataclasses
import json
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fei.backend.packed_array import PackedArray
from fei.filesystem import release_pages
from fei.graph.types import Array
from fei.graph.variable import Variable

BASE = "__base__"  # the attribute of a frozen variable: its base's `source` and its own checksum, as JSON
FROM = " from "


class Base(NamedTuple):
    """The files that a `Net` was loaded from.

    `source` holds the `format` ("pretrained" or "onnx"), the `name` and the loader's `options`. `checksum_of` gives
    the checksum of a parameter as it was loaded, whatever has become of the net's `params`.
    """

    source: dict[str, Any]
    checksum_of: Callable[[str], str | None]

    def mark(self, name: str, variable: Variable) -> Variable:
        """The variable with a record of its value in this base, if it has one there."""
        if BASE in variable.attrs or (value := self.checksum_of(name)) is None:
            return variable
        return dataclasses.replace(variable, attrs=variable.attrs | {BASE: json.dumps([self.source, value])})


def checksum(array: Array | PackedArray) -> str:
    """The dtype, the shape and the CRC-32 of the bytes, followed for a quantized matrix by those of its origin."""
    crc = 0
    for piece in array.pieces() if isinstance(array, PackedArray) else [array]:
        crc = zlib.crc32(piece.reshape(-1).view(np.uint8).data, crc)
    release_pages(array)
    origin = array.origin if isinstance(array, PackedArray) else ""
    return f"{array.dtype.name}{list(array.shape)} {crc:08x}" + f"{FROM}{origin}" * bool(origin)
