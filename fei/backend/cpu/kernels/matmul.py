"""Batched GEMM: the dispatch rule and parameters for `csrc/gemm/matmul.h`."""

from dataclasses import replace
from math import prod
from typing import Any

from fei.backend.cpu.kernel import Dims, Kernel, check_fits, contiguous, epilogue_params, float_kernel
from fei.backend.cpu.kernels.dequantize import PackedOperand, packed_operand
from fei.backend.cpu.registry import Selection, TilingSpec, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim, differ
from fei.graph.types import broadcast_shapes
from fei.ops.math.matmul import Gemm


@kernel_for(Gemm)
def _select(op: Gemm, a: Symbol, b: Symbol) -> Selection:
    if b.ndim == 2 and (packed := packed_operand(b)):
        return _select_packed(op, a, b, packed)
    tiling = None
    if b.ndim == 2 and not op.transpose_a:
        tiling = TilingSpec(a.shape[0], batched_inputs=1)
    elif a.ndim == b.ndim == 2 and not op.transpose_b:  # a weight's gradient
        tiling = TilingSpec(a.shape[0], batched_inputs=2, reduces=True)

    def make(rows: Dim = a.shape[0], **epilogue: Any) -> Kernel:
        a_shape, b_shape = tiling.tile_shapes((a, b), rows) if tiling else (a.shape, b.shape)
        return matmul(a_shape, b_shape, op.transpose_a, op.transpose_b, **epilogue)

    return Selection(make, (a, b), has_epilogue=True, tiling=tiling)


def _select_packed(op: Gemm, a: Symbol, b: Symbol, packed: PackedOperand) -> Selection:
    """A GEMM that widens b as it packs it. It takes no part in batch tiling, where each tile would do that again."""

    def make(**epilogue: Any) -> Kernel:
        plain = matmul(a.shape, b.shape, op.transpose_a, op.transpose_b, **epilogue)
        inputs = (plain.inputs[0], *packed.extents, *plain.inputs[2:])
        return replace(plain, function="matmul_packed", params=(*packed.params, *plain.params), inputs=inputs)

    return Selection(make, (a, *packed.inputs), has_epilogue=True)


def matmul(a: Dims, b: Dims, transpose_a: bool = False, transpose_b: bool = False, **epilogue: Any) -> Kernel:
    """Inputs `(a, b[, bias])`. A transpose swaps the last two stored axes, and the leading axes broadcast.

    `epilogue` holds the arguments of `epilogue_params`.
    """
    rows, depth = (a[-1], a[-2]) if transpose_a else a[-2:]
    b_depth, columns = (b[-1], b[-2]) if transpose_b else b[-2:]
    check_fits(not differ(depth, b_depth), f"matrices of shapes {a} and {b} cannot be multiplied")
    batch = broadcast_shapes(tuple(a[:-2]), tuple(b[:-2]))
    result = (*batch, rows, columns)
    if prod(b[:-2]) == 1 and not transpose_a:  # one tall GEMM, which packs b once
        rows, batch = rows * prod(batch), ()
    axes = (*batch, *(stride for x in (a, b) for stride in contiguous((*[1] * len(batch), *x))[-len(batch) - 2 : -2]))
    gemm = (rows, columns, depth, transpose_a, transpose_b, *epilogue_params(**epilogue))
    inputs = [a, b, (columns,)] if epilogue.get("bias") else [a, b]
    return float_kernel("matmul", (*gemm, prod(batch), len(batch), *axes), inputs, result)
