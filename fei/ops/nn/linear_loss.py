"""An output layer fused with its softmax cross-entropy, so that a kernel can compute the logits in blocks.

The expansions, which the plain path runs, hold all the logits.
"""

from typing import NamedTuple

from fei.graph.core import Op, Symbol
from fei.graph.tracer import tracer
from fei.graph.types import FLOAT32, TensorType
from fei.ops.base.elementwise import StraightThrough, cast, stop_gradient
from fei.ops.base.reshape import Reshape, reshape
from fei.ops.base.size import length, lengths, product
from fei.ops.math.arithmetic import Add
from fei.ops.math.exponential import exp, log
from fei.ops.math.logic import where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.activation import log_softmax
from fei.ops.tensor.creation import Iota

MIN_CLASSES = 4096  # fewer logits are no larger than a network's other activations
_MAX_CLASSES = 1 << 24  # class ids travel as float32


class LinearCrossEntropy(Op):
    """-log softmax(x @ weight + bias)[id] for each row. A row whose id is -1 gives 0, and costs nothing.

    The inputs are x (rows, width), float ids (rows,), the weight and any bias. The weight is (classes, width) if
    `transposed`. The outputs are the losses, each row's largest logit and log-sum-exp about it, and `with_slope` each
    loss's gradient for its row of x. A cotangent only scales that, so training computes the logits once.
    """

    transposed: bool
    with_slope: bool

    @property
    def output_count(self) -> int:
        return 3 + self.with_slope

    def infer(self, x: Symbol, ids: Symbol, *parameters: Symbol) -> tuple[TensorType, ...]:
        return (*[TensorType(ids.shape, x.dtype)] * 3, *[TensorType(x.shape, x.dtype)] * self.with_slope)

    def expand(self, x: Symbol, ids: Symbol, *parameters: Symbol) -> tuple[Symbol, ...]:
        logits = _logits(self.transposed, x, *parameters)
        peak = logits.max(-1, keepdims=True)
        losses = where(_one_hot(ids, logits), -log_softmax(logits), 0).sum(-1)
        outputs = (losses, reshape(peak, lengths(ids)), log(exp(logits - peak).sum(-1)))
        return (*outputs, self.slope(x, ids, *parameters)) if self.with_slope else outputs

    def slope(self, x: Symbol, ids: Symbol, *parameters: Symbol) -> Symbol:
        return Gemm(False, not self.transposed)(_errors(ids, _logits(self.transposed, x, *parameters)), parameters[0])

    def gradient(
        self, cotangents: list[Symbol], outputs: tuple[Symbol, ...], x: Symbol, ids: Symbol, *parameters: Symbol
    ) -> list[Symbol | None]:
        if not self.with_slope:
            outputs = LinearCrossEntropy(self.transposed, True).apply(x, ids, *parameters)
        # Only a second derivative reads the expansion.
        slope = StraightThrough()(outputs[3], self.slope(x, ids, *parameters))
        statistics = map(stop_gradient, outputs[1:3])
        weight = parameters[0] if self.transposed else parameters[0].T
        grads = LinearCrossEntropyWeightGrad().apply(x, ids, cotangents[0], *statistics, weight, *parameters[1:])
        found = [slope * _column(cotangents[0]), None, grads[0] if self.transposed else grads[0].T, grads[1]]
        return found[: 2 + len(parameters)]


class LinearCrossEntropyWeightGrad(Op):
    """The gradients of a (classes, width) weight and its bias. Its kernel computes the logits again, in blocks."""

    output_count = 2

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True

    def infer(self, x: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        weight = rest[4]
        return TensorType(weight.shape, x.dtype), TensorType(weight.shape[:1], x.dtype)

    def expand(
        self, x: Symbol, ids: Symbol, cotangent: Symbol, peak: Symbol, log_total: Symbol, *parameters: Symbol
    ) -> tuple[Symbol, Symbol]:
        errors = _errors(ids, _logits(True, x, *parameters)) * _column(cotangent)
        return Gemm(True, False)(errors, x), errors.sum(0)


def _column(x: Symbol) -> Symbol:
    return reshape(x, (length(x, 0), 1))


def _logits(transposed: bool, x: Symbol, weight: Symbol, bias: Symbol | None = None) -> Symbol:
    logits = Gemm(False, transposed)(x, weight)
    return logits if bias is None else logits + bias


def _one_hot(ids: Symbol, logits: Symbol) -> Symbol:
    return _column(ids) == cast(Iota()(length(logits, 1)), ids.dtype)


def _errors(ids: Symbol, logits: Symbol) -> Symbol:
    """The gradient of each row's loss for its logits."""
    return where(_column(ids) >= 0, exp(log_softmax(logits)) - cast(_one_hot(ids, logits), logits.dtype), 0)


class OutputLayer(NamedTuple):
    """The operands of the layer that gave some logits. `parameters` are its weight and any bias."""

    x: Symbol
    parameters: tuple[Symbol, ...]
    transposed: bool

    def cross_entropy(self, ids: Symbol) -> Symbol:
        """Each position's loss, in the shape of `ids`, which are floats with -1 for a position to leave out."""
        rows = product(lengths(self.x)[:-1])
        op = LinearCrossEntropy(self.transposed, with_slope=tracer().train)
        losses = op(reshape(self.x, (rows, length(self.x, -1))), reshape(ids, (rows,)), *self.parameters)
        return reshape(losses, lengths(ids))


def output_layer(logits: Symbol) -> OutputLayer | None:
    """The linear layer behind the logits of the loss that is being traced, if they are many and only it reads them."""
    classes, bias = logits.shape[-1], list[Symbol]()
    if logits.dtype != FLOAT32 or not isinstance(classes, int) or not MIN_CLASSES <= classes <= _MAX_CLASSES:
        return None
    while not isinstance(op := logits.node.op, Gemm):
        operands = sorted(logits.node.inputs, key=lambda x: -x.ndim)
        if isinstance(op, Add) and not bias and operands[1].shape == (classes,):
            bias.append(operands[1])
        elif not isinstance(op, Reshape) or operands[0].shape[-1:] != (classes,):
            return None
        logits = operands[0]
    x, weight = logits.node.inputs
    if op.transpose_a or weight.ndim != 2 or logits.shape[-1] != classes or not _has_one_reader(logits):
        return None
    return OutputLayer(x, (weight, *bias), op.transpose_b)


def _has_one_reader(product: Symbol) -> bool:
    """Whether nothing branches off, in the user's graph, between a matrix product and the loss."""
    context = tracer()
    path = context.origin.inputs[:1] if context.origin else ()
    while path and path[0] not in context.shared:
        if (node := path[0].node) is product.node.origin:
            return True
        path = tuple(x for x in node.inputs if x.node.inputs)
    return False
