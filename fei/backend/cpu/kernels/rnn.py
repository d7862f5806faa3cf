"""Fused LSTM, GRU and Elman RNN over a whole sequence: the dispatch rules for `csrc/rnn.c`."""

from collections.abc import Sequence

from fei.backend.cpu.kernel import Kernel, Sizes, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.ops.nn.rnn import FusedRNN, RNNGrad

_Inputs = Sequence[tuple[Symbol, Sizes]]
_CELLS = ("lstm", "gru", "tanh", "relu")  # in the order of `Cell` in the C file


class _RnnShapes:
    """The shapes that the kernels derive from their parameters."""

    def __init__(self, op: FusedRNN | RNNGrad, weight: Symbol, sequence: Symbol) -> None:
        (_, hidden), (steps, rows, _) = weight.shape, sequence.shape
        self.params = (_CELLS.index(op.cell), steps, rows, hidden)
        self.weight, self.bias = (op.blocks * hidden, hidden), (op.blocks * hidden,)
        self.running, self.state, self.history = (steps, rows), (rows, hidden), (steps, rows, hidden)
        self.xs, self.gates = (steps, rows, op.blocks * hidden), (steps, rows, op.saved_blocks * hidden)


@kernel_for(FusedRNN)
def _forward(op: FusedRNN, xs: Symbol, weight: Symbol, bias: Symbol, running: Symbol, *initial: Symbol) -> Selection:
    shapes, n = _RnnShapes(op, weight, xs), op.state_count
    required = [(weight, shapes.weight), (xs, shapes.xs), *((initial[i], shapes.state) for i in range(n))]
    outputs = [shapes.history, *[shapes.state] * n, shapes.gates, *[shapes.history] * n]
    return _select("rnn_forward", shapes, required, [(running, shapes.running), (bias, shapes.bias)], outputs)


@kernel_for(RNNGrad)
def _backward(op: RNNGrad, weight: Symbol, running: Symbol, gates: Symbol, *rest: Symbol) -> Selection | None:
    shapes, n = _RnnShapes(op, weight, gates), op.state_count
    previous, (dy, *dlast), dsaved = rest[:n], rest[n : 2 * n + 1], rest[2 * n + 1 :]
    if any(grad.ndim for grad in dsaved):
        return None  # only in a second derivative, which is unrolled in any case
    required = [(weight, shapes.weight), (gates, shapes.gates), *((state, shapes.history) for state in previous)]
    optional = [(running, shapes.running), (dy, shapes.history), *((grad, shapes.state) for grad in dlast)]
    outputs: list[Sizes] = [*[shapes.xs] * (op.output_count - n), *[shapes.state] * n]
    return _select("rnn_backward", shapes, required, optional, outputs)


def _select(function: str, shapes: _RnnShapes, required: _Inputs, optional: _Inputs, outputs: list[Sizes]) -> Selection:
    """Omits optional inputs that are scalars. The last parameter is a bit mask of those that are present."""
    present = sum(1 << bit for bit, (x, _) in enumerate(optional) if x.ndim)
    inputs, declared = zip(*required, *(pair for pair in optional if pair[0].ndim), strict=True)
    kernel = Kernel(function, (*shapes.params, present), tuple(outputs), inputs=floats(*declared))
    return Selection(lambda: kernel, inputs)
