"""ONNX Runtime's operators on blockwise quantized weights, which stay as they are stored."""

import numpy as np

from fei.errors import ModelFileError
from fei.formats.from_onnx.converters.registry import converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.types import FLOAT32, one_axis, static_shape
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.math.dequantize import STORAGES, Dequantize
from fei.ops.tensor.gather_scatter import gather_rows, take


def _packed_rows(codes: Symbol, scales: Symbol, zeros: Symbol | None, bits: int, width: int, block: int) -> Symbol:
    """Rows of unsigned codes as floats. The zero point is by default the middle of the range."""
    if f"uint{bits}" not in STORAGES:
        raise ModelFileError(f"fei reads weights of 2, 4 and 8 bits, not {bits}")
    op, rows = Dequantize(f"uint{bits}", width, block), static_shape(codes.shape)[:-1]
    scales, shape = reshape(cast(scales, FLOAT32), (*rows, op.blocks)), (*rows, -(-op.blocks * bits // 8))
    if zeros is not None and zeros.dtype.kind != "f":
        return op(codes, scales, reshape(zeros, shape))
    middle = sum(1 << bit for bit in range(bits - 1, 8, bits))
    values = op(codes, scales, broadcast_to(cast(lift(middle), np.dtype("uint8")), shape))
    if zeros is None:
        return values
    shift = (2 ** (bits - 1) - reshape(zeros, (*rows, op.blocks))) * scales  # fractional zero points
    return values + gather_rows(stop_gradient(shift), lift(np.arange(width) // block), len(rows))


@converts("com.microsoft.MatMulNBits")
def _matmul(
    node: NodeDef,
    x: Symbol,
    codes: Symbol,
    scales: Symbol,
    zeros: Symbol | None = None,
    groups: Symbol | None = None,
    bias: Symbol | None = None,
) -> Symbol:
    if groups is not None:
        raise ModelFileError("fei does not implement g_idx, which reorders the blocks. Quantize without act-order")
    units, codes = node.get("N"), reshape(codes, (node.get("N"), -1))
    weight = _packed_rows(codes, scales, zeros, node.get("bits", 4), node.get("K"), node.get("block_size"))
    y = x @ weight.T
    return y if bias is None else y + reshape(bias, (units,))


@converts("com.microsoft.GatherBlockQuantized")
def _gather(node: NodeDef, codes: Symbol, ids: Symbol, scales: Symbol, zeros: Symbol | None = None) -> Symbol:
    axis, along = (one_axis(node.get(*key), codes.ndim) for key in (("gather_axis", 0), ("quantize_axis", 1)))
    bits, block, shape = node.get("bits", 4), node.get("block_size", 128), static_shape(codes.shape)
    if not node.get("has_4_bit_type"):
        return take(_packed_rows(codes, scales, zeros, bits, shape[-1] * 8 // bits, block), ids, axis=axis)
    # The reader has given each element a byte.
    zeros = broadcast_to(cast(lift(0), codes.dtype), static_shape(scales.shape)) if zeros is None else zeros
    order = [*(i for i in range(codes.ndim) if i != along), along]
    rows = Dequantize(codes.dtype.name, shape[along], block)(*(x.transpose(order) for x in (codes, scales, zeros)))
    return take(rows.transpose(np.argsort(order).tolist()), ids, axis=axis)
