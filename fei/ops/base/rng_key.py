"""The hash behind the counter-based random number generator, and the keys that are derived with it."""

from typing import Any

import numpy as np

from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import TensorType

# Odd multipliers that mix well: the golden ratio, and two from Chris Wellons's search for integer hashes.
HASH_MULTIPLIERS = (0x9E3779B1, 0x7FEB352D, 0x846CA68B)


class FoldIn(Op):
    """A new RNG key for each of some indices, such as a loop's steps."""

    def infer(self, key: Symbol, indices: Symbol) -> TensorType:
        return TensorType((*indices.shape, *key.shape), key.dtype)

    def emit(self, onnx: Emitter, key: Symbol, indices: Symbol) -> str:
        swapped = onnx.node("Gather", key, [1, 0])
        return _xorshift(onnx, emit_hash(onnx, onnx.node("Unsqueeze", indices, [-1]), onnx.name(key), swapped), 16)


def with_constant(onnx: Emitter, op_type: str, x: str, operand: int, **attributes: Any) -> str:
    """Emit an operator on x and a uint32 constant."""
    return onnx.node(op_type, x, np.array(operand, np.uint32), **attributes)


def _xorshift(onnx: Emitter, x: str, bits: int) -> str:
    return onnx.node("BitwiseXor", x, with_constant(onnx, "BitShift", x, bits, direction="RIGHT"))


def emit_hash(onnx: Emitter, counters: str, key0: str, key1: str) -> str:
    """Emit a uint32 for each counter. Its high bits are the best mixed."""
    x = onnx.node("Cast", counters, to=np.dtype("uint32"))
    x = onnx.node("Add", with_constant(onnx, "Mul", x, HASH_MULTIPLIERS[0]), key0)
    x = onnx.node("BitwiseXor", with_constant(onnx, "Mul", _xorshift(onnx, x, 16), HASH_MULTIPLIERS[1]), key1)
    return with_constant(onnx, "Mul", _xorshift(onnx, x, 15), HASH_MULTIPLIERS[2])
