"""The storage types of frozen matrices, and the operator that widens them to float32."""

from typing import NamedTuple

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import FLOAT32, TensorType


class Storage(NamedTuple):
    """How an element is stored. Codes narrower than a byte fill it from its lowest bits, as in ONNX."""

    bits: int
    dtype: str  # of the array that holds the codes
    is_quantized: bool = True


# In the order of `EACH_STORAGE` in backend/cpu/csrc/gemm/packed_matrix.h.
STORAGES = {
    "bfloat16": Storage(16, "bfloat16", is_quantized=False),
    "float16": Storage(16, "float16", is_quantized=False),
    "int8": Storage(8, "int8"),
    "uint8": Storage(8, "uint8"),
    "uint4": Storage(4, "uint8"),
    "uint2": Storage(2, "uint8"),
}


class Dequantize(Op):
    """Float32 rows of `width` elements, from `(codes)` for half floats, or else `(codes, scales, zero_points)`.

    An element is (code - zero point) * scale. Each `block` elements of a row share these two, and so do each
    `row_block` rows of a matrix. Zero points are stored like codes. Rows of codes may be padded.
    """

    storage: str
    width: int
    block: int = 1
    row_block: int = 1

    @property
    def blocks(self) -> int:
        """The number of scales in a row."""
        return -(-self.width // self.block)

    def infer(self, codes: Symbol, *settings: Symbol) -> TensorType:
        bits, dtype, is_quantized = STORAGES[self.storage]
        *rows, stored = codes.shape
        if codes.dtype.name != dtype or not isinstance(stored, int) or stored < self._stored(self.width):
            raise ShapeError(f"{codes.dtype} of the shape {codes.shape} cannot hold rows of {self.width} x {bits} bits")
        groups = rows if self.row_block == 1 else [(rows[0] + self.row_block - 1) // self.row_block]
        expected = [((*groups, self.blocks), FLOAT32), ((*groups, self._stored(self.blocks)), codes.dtype)]
        if [x.type[:2] for x in settings] != expected * is_quantized:
            raise ShapeError(f"its scales and zero points must be {expected}")
        return TensorType((*rows, self.width), FLOAT32)

    def _stored(self, count: int) -> int:
        """The array elements that so many codes take."""
        return -(-count * min(STORAGES[self.storage].bits, 8) // 8)

    def emit(self, onnx: Emitter, codes: Symbol, *settings: Symbol) -> str:
        values = self._unpack(onnx, codes, self.width)
        if not settings:
            return values
        scales, zeros = onnx.name(settings[0]), self._unpack(onnx, settings[1], self.blocks)

        def spread(x: str) -> str:
            if self.row_block > 1:
                rows = onnx.node("Range", np.array(0), np.array(codes.shape[0]), np.array(1))
                x = onnx.node("Gather", x, onnx.node("Div", rows, np.array(self.row_block)), axis=0)
            return onnx.node("Gather", x, np.arange(self.width) // self.block, axis=-1) if self.block > 1 else x

        return onnx.node("Mul", onnx.node("Sub", values, spread(zeros)), spread(scales))

    def _unpack(self, onnx: Emitter, codes: Symbol, count: int) -> str:
        """The first `count` codes of each row, as floats."""
        bits, x = STORAGES[self.storage].bits, onnx.name(codes)
        if bits < 8:
            shifts = np.arange(0, 8, bits, dtype=np.uint8)
            x = onnx.node("BitShift", onnx.node("Unsqueeze", x, [-1]), shifts, direction="RIGHT")
            x = onnx.node("BitwiseAnd", x, np.array(2**bits - 1, np.uint8))
            x = onnx.node("Reshape", x, [*[0] * (codes.ndim - 1), codes.shape[-1] * len(shifts)])
        x = onnx.node("Cast", x, to=FLOAT32)
        return x if bits >= 8 and codes.shape[-1] == count else onnx.node("Slice", x, [0], [count], [-1])

    def gradient(self, cotangent: Symbol, y: Symbol, *parts: Symbol) -> list[None]:
        return [None] * len(parts)
