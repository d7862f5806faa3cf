"""Chooses the kernels in `csrc/rnn.c`, which each run a whole loop over time."""

from collections.abc import Sequence

from fei.backend.cpu.fusion.expr import Sizes
from fei.backend.cpu.kernel import Kernel, floats
from fei.backend.cpu.registry import Choice, kernel_for, shape_of
from fei.graph.core import Symbol
from fei.ops.nn.rnn import FusedRNN, RNNGrad

_CELLS = ("lstm", "gru", "tanh", "relu")  # in the order of `Cell` in the C file


class _Shapes:
    """The shapes that the kernels derive from their settings."""

    def __init__(self, op: FusedRNN | RNNGrad, weight: Symbol, sequence: Symbol) -> None:
        (_, hidden), (steps, rows, _) = shape_of(weight), shape_of(sequence)
        self.settings = (_CELLS.index(op.cell), steps, rows, hidden)
        self.weight, self.bias = (op.blocks * hidden, hidden), (op.blocks * hidden,)
        self.running, self.state, self.history = (steps, rows), (rows, hidden), (steps, rows, hidden)
        self.xs, self.gates = (steps, rows, op.blocks * hidden), (steps, rows, op.saved_blocks * hidden)


@kernel_for(FusedRNN)
def _forward(op: FusedRNN, xs: Symbol, weight: Symbol, bias: Symbol, running: Symbol, *first: Symbol) -> Choice:
    shapes, n = _Shapes(op, weight, xs), op.state_count
    needed = [(weight, shapes.weight), (xs, shapes.xs), *((first[i], shapes.state) for i in range(n))]
    outputs = (shapes.history, *[shapes.state] * n, shapes.gates, *[shapes.history] * n)
    return _choice("recur_forward", shapes, needed, [(running, shapes.running), (bias, shapes.bias)], outputs)


@kernel_for(RNNGrad)
def _backward(op: RNNGrad, weight: Symbol, running: Symbol, gates: Symbol, *rest: Symbol) -> Choice | None:
    shapes, n = _Shapes(op, weight, gates), op.state_count
    before, (for_y, *for_last), for_kept = rest[:n], rest[n : 2 * n + 1], rest[2 * n + 1 :]
    if any(head.ndim for head in for_kept):
        return None  # only in a second derivative, which is unrolled in any case
    needed = [(weight, shapes.weight), (gates, shapes.gates), *((state, shapes.history) for state in before)]
    optional = [(running, shapes.running), (for_y, shapes.history), *((head, shapes.state) for head in for_last)]
    return _choice(
        "recur_backward", shapes, needed, optional, (*[shapes.xs] * (op.output_count - n), *[shapes.state] * n)
    )


def _choice(
    function: str,
    shapes: _Shapes,
    needed: Sequence[tuple[Symbol, Sizes]],
    optional: Sequence[tuple[Symbol, Sizes]],
    outputs: tuple[Sizes, ...],
) -> Choice:
    """An optional input that is a scalar is left out. The last setting has a bit for each one that is there."""
    present = sum(1 << bit for bit, (x, _) in enumerate(optional) if x.ndim)
    inputs, read = zip(*needed, *(pair for pair in optional if pair[0].ndim), strict=True)
    kernel = Kernel(function, (*shapes.settings, present), outputs, inputs=floats(*read))
    return Choice(lambda: kernel, inputs)
