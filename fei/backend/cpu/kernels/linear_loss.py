"""The output layer with its cross-entropy: the dispatch rules for `csrc/linear_loss.c`."""

from functools import partial

from fei.backend.cpu.kernel import Kernel, Param, entry, floats
from fei.backend.cpu.kernels.matmul import matmul
from fei.backend.cpu.registry import Selection, kernel_for, select_kernel
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import computed
from fei.graph.tracer import Tracer
from fei.graph.types import TensorType
from fei.ops.math.matmul import Gemm
from fei.ops.nn.linear_loss import LinearCrossEntropy, LinearCrossEntropyWeightGrad

# The logits that exist at once. Each block of rows reads the whole weight, so it needs a hundred rows to be efficient.
BLOCK_FLOATS = 6 << 20


@kernel_for(LinearCrossEntropy)
def _forward(op: LinearCrossEntropy, x: Symbol, ids: Symbol, weight: Symbol, *bias: Symbol) -> Selection:
    (rows, width), classes = x.shape, weight.shape[not op.transposed]
    errors = Tracer().input("errors", TensorType((rows, classes), x.dtype))
    forward = select_kernel(Gemm(False, op.transposed), (x, weight))
    backward = select_kernel(Gemm(False, not op.transposed), (errors, weight))
    assert forward and backward
    logits, slopes = forward.make(bias=bool(bias)), backward.make()
    params = (rows, classes, width, BLOCK_FLOATS, len(bias), *_nested(logits), *_nested(slopes))
    outputs = tuple(typed.shape for typed in op.infer(x, ids))
    extents = (*floats(x.shape, (rows,)), *logits.inputs[1:])
    block = computed(min, rows * classes, BLOCK_FLOATS)
    inputs = (x, ids, *forward.inputs[1:], *bias)
    return Selection(partial(Kernel, "linear_cross_entropy", params, outputs, inputs=extents, scratch=block), inputs)


@kernel_for(LinearCrossEntropyWeightGrad)
def _weight_grad(op: LinearCrossEntropyWeightGrad, *inputs: Symbol) -> Selection:
    (rows, width), classes, has_bias = inputs[0].shape, inputs[5].shape[0], len(inputs) > 6
    logits, grads = matmul((classes, width), (rows, width), transpose_b=True), matmul((classes, rows), (rows, width))
    params = (rows, classes, width, BLOCK_FLOATS // 4, has_bias, *_nested(logits), *_nested(grads))
    outputs = ((classes, width), (classes,))
    extents = floats((rows, width), *[(rows,)] * 4, *outputs[: 1 + has_bias])
    return Selection(partial(Kernel, "linear_cross_entropy_weight_grad", params, outputs, inputs=extents), inputs)


def _nested(gemm: Kernel) -> tuple[Param, ...]:
    """A GEMM's record. The caller replaces its sizes by a block's."""
    address, params = entry(gemm)
    layout = len(params) - len(matmul((1, 1), (1, 1)).params)  # of a packed weight, which precedes the sizes
    return 1 + len(params), layout, address, *params
