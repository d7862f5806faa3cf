"""Packed matrices as operands of kernels, and the dispatch rule for `csrc/dequantize.c`."""

from math import prod
from typing import NamedTuple

from fei.backend.cpu.kernel import Extent, Kernel, Sizes
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.ops.math.dequantize import STORAGES, Dequantize


class PackedOperand(NamedTuple):
    """The three inputs of a `PackedMatrix` in `csrc/gemm/packed_matrix.h`, and its `PackedLayout`."""

    inputs: tuple[Symbol, ...]
    extents: tuple[Extent, ...]
    params: Sizes


def packed_operand(x: Symbol) -> PackedOperand | None:
    """The stored form of a dequantized matrix. If every user takes this instead, the matrix is never widened whole."""
    return _operand(x.node.op, *x.node.inputs) if isinstance(x.node.op, Dequantize) else None


def _operand(op: Dequantize, codes: Symbol, *settings: Symbol) -> PackedOperand:
    inputs = (codes, *(settings or (codes, codes)))
    rows, row_bytes = prod(codes.shape[:-1]), codes.shape[-1] * codes.dtype.itemsize
    params = (list(STORAGES).index(op.storage), rows, op.width, row_bytes, op.block, op.row_block, op.blocks)
    return PackedOperand(inputs, tuple(Extent(prod(x.shape), x.dtype) for x in inputs), params)


@kernel_for(Dequantize)
def _select(op: Dequantize, *parts: Symbol) -> Selection:
    (inputs, extents, params), shape = _operand(op, *parts), op.infer(*parts).shape
    return Selection(lambda: Kernel("dequantize", params, (shape,), inputs=extents), inputs)
