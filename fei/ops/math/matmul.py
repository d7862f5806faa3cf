"""Matrix multiplication."""

from collections.abc import Sequence
from typing import Any

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import differ
from fei.graph.types import Array, TensorType, broadcast_shapes
from fei.ops.base.reshape import Transpose, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.math.dequantize import STORAGES, Dequantize


def _swap_last_two(axes: Sequence[Any], swap: bool = True) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2]) if swap else tuple(axes)


class Gemm(Op):
    """Batched matrix multiplication (GEMM). Either operand may be transposed, so its VJPs are GEMMs too."""

    transpose_a: bool = False
    transpose_b: bool = False
    operands = "number"

    def infer(self, a: Symbol, b: Symbol) -> TensorType:
        left, right = _swap_last_two(a.shape, self.transpose_a), _swap_last_two(b.shape, self.transpose_b)
        if differ(left[-1], right[-2]):
            raise ShapeError(f"{left[-1]} columns do not match {right[-2]} rows")
        return TensorType((*broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1]), a.dtype)

    def evaluate(self, a: Array, b: Array) -> Any:
        return (a.mT if self.transpose_a else a) @ (b.mT if self.transpose_b else b)

    def simplify(self, a: Symbol, b: Symbol) -> Symbol | None:
        if _is_matrix_transpose(a):
            return Gemm(not self.transpose_a, self.transpose_b)(a.node.inputs[0], b)
        if _is_matrix_transpose(b):
            return Gemm(self.transpose_a, not self.transpose_b)(a, b.node.inputs[0])
        return None

    def exports_quantized(self, a: Symbol, b: Symbol) -> bool:
        """Whether ONNX Runtime's MatMulNBits can take b as it is stored. No standard form runs without widening it."""
        op = b.node.op
        if not isinstance(op, Dequantize) or b.ndim != 2 or self.transpose_a or not self.transpose_b or a is b:
            return False
        bits = {"uint4": 4, "uint8": 8}.get(op.storage, 0)
        has_whole_blocks = b.node.inputs[0].shape[1] == op.blocks * op.block * bits // 8
        return has_whole_blocks and op.row_block == 1 and op.block in (16, 32, 64, 128, 256)

    def emit(self, onnx: Emitter, a: Symbol, b: Symbol) -> str:
        if onnx.portable and self.exports_quantized(a, b) and isinstance(op := b.node.op, Dequantize):
            codes, *settings = b.node.inputs
            sizes = {"K": op.width, "N": b.shape[0], "bits": STORAGES[op.storage].bits, "block_size": op.block}
            blocks = onnx.node("Reshape", codes, [0, op.blocks, -1])
            return onnx.node("MatMulNBits", a, blocks, *settings, domain="com.microsoft", **sizes)
        if a.ndim == b.ndim == 2 and a.dtype.kind == "f":
            return onnx.node("Gemm", a, b, transA=int(self.transpose_a), transB=int(self.transpose_b))
        operands = ((a, self.transpose_a), (b, self.transpose_b))
        inputs = [onnx.node("Transpose", x, perm=_swap_last_two(range(x.ndim))) if swap else x for x, swap in operands]
        return onnx.node("MatMul", *inputs)

    def gradient(self, cotangent: Symbol, y: Symbol, a: Symbol, b: Symbol) -> list[Symbol]:
        ta, tb = self.transpose_a, self.transpose_b
        da = Gemm(tb, True)(b, cotangent) if ta else Gemm(False, not tb)(cotangent, b)
        if b.ndim == 2 and not ta:
            # b is shared by the whole batch, so one tall GEMM also sums its gradient over the batch.
            a, cotangent = _as_matrix(a), _as_matrix(cotangent)
        return [da, Gemm(True, ta)(cotangent, a) if tb else Gemm(not ta, False)(a, cotangent)]


def _is_matrix_transpose(x: Symbol) -> bool:
    return isinstance(x.node.op, Transpose) and x.node.op.order(x.ndim) == _swap_last_two(range(x.ndim))


def _as_matrix(x: Symbol) -> Symbol:
    return reshape(x, (product(lengths(x)[:-1]), length(x, -1)))


class MatMul(Op, kind="matmul"):
    def infer_inputs(self, a: Symbol | None, b: Symbol | None) -> list[Sequence[Any] | None]:
        # Only the inner dimension can be inferred. It completes a variable that declares the others.
        return [None, (a.shape[-1], None) if a is not None and a.ndim else None]

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        if a.ndim == 0 or b.ndim == 0:
            raise ShapeError("a matrix product cannot take a scalar; use *")
        # ONNX Runtime's optimizer miscompiles matrix-vector products, so vectors become matrices.
        left = reshape(a, (1, length(a, 0))) if a.ndim == 1 else a
        right = reshape(b, (length(b, 0), 1)) if b.ndim == 1 else b
        result = Gemm()(left, right)
        *batch, rows, columns = lengths(result)
        return reshape(result, [*batch, *[rows] * (a.ndim > 1), *[columns] * (b.ndim > 1)])


@function
def matmul(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """a @ b, with NumPy's rules for vectors and batch axes."""
    return MatMul()(a, b, name=name)
