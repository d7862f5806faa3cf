"""LSTM, GRU and RNN. Those with PyTorch's formulas run as fei's `RNNScan`, and the others are unrolled."""

from collections.abc import Sequence
from typing import NamedTuple

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.registry import CONVERTERS, Unconverted, converts
from fei.formats.from_onnx.ir import NodeDef
from fei.graph.core import Symbol, lift
from fei.graph.tracer import tracer
from fei.graph.types import INT64, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape, transpose
from fei.ops.base.size import length, lengths
from fei.ops.math.arithmetic import clip
from fei.ops.math.hyperbolic import tanh
from fei.ops.math.logic import where
from fei.ops.nn.rnn import RNNScan
from fei.ops.tensor.manipulation import stack
from fei.ops.tensor.slicing import concatenate, split_axis

_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_DEFAULTS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
# The ONNX position of each gate, in PyTorch's gate order.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
# The activations that take an alpha, or an alpha and a beta, from the node's lists.
_SETTINGS = {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
_NAMES = {name.lower(): name for name in (*_SETTINGS, "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")}


class CellWeights(NamedTuple):
    """The parameters of one direction."""

    input: Symbol
    state: Symbol
    input_bias: Symbol
    state_bias: Symbol


@converts(*_DEFAULTS)
def _recurrent(node: NodeDef, x: Symbol, w: Symbol, r: Symbol, *rest: Symbol | None) -> tuple[Symbol, ...]:
    bias, counts, first_h, first_c, peepholes = [*rest, *[None] * 5][:5]
    (rows, hidden), direction = static_shape(r.shape[1:]), node.get("direction", "forward")
    directions = _DIRECTIONS[direction]
    for name, weight in zip("WRBP", (w, r, bias, peepholes), strict=True):
        if weight is not None and weight.shape[0] != directions:
            raise ShapeError(f"its direction is {direction}, so the first axis of {name} must be {directions}")

    def swap(tensor: Symbol) -> Symbol:
        return transpose(tensor, (1, 0, 2)) if node.get("layout") else tensor

    x, zero = swap(x), cast(0, x.dtype)
    # An initial state that was stored for a batch of 1 is broadcast.
    shape = (directions, length(x, 1), hidden)
    states = [_unstack(broadcast_to(zero if state is None else swap(state), shape)) for state in (first_h, first_c)]
    biases = split_axis(broadcast_to(zero, (directions, 2 * rows)) if bias is None else bias, 1, [rows, rows])
    parameters = [_unstack(param) for param in (w, r, *biases)]
    if counts is not None:
        counts = cast(counts, INT64)
        tracer().check((counts < 0) | (counts > length(x, 0)), counts, "a sequence cannot have the length {}")

    results, width, activations = [], len(_DEFAULTS[node.op_type]), _activations(node, directions)
    for i in range(directions):
        weights, first = CellWeights(*(param[i] for param in parameters)), [state[i] for state in states]
        first = first if node.op_type == "LSTM" else first[:1]
        functions, reverse = activations[i * width : (i + 1) * width], i == 1 or direction == "reverse"
        if peepholes is None and (cell := _cell(node, tuple(activation.op_type for activation in functions))):
            ordered = (_in_order(weight, _GATES[node.op_type]) for weight in weights)
            results.append(RNNScan(cell, reverse).apply(x, lift(0) if counts is None else counts, *ordered, *first))
        else:
            step = GenericCell(node, functions, weights, None if peepholes is None else _unstack(peepholes)[i])
            results.append(_unrolled(step, x, counts, first, reverse))
    y, *last = (stack(parts, 0 if i else 1) for i, parts in enumerate(zip(*results, strict=True)))
    if counts is not None:
        last = [where(reshape(counts, (-1, 1)) > 0, state, 0) for state in last]  # as in ONNX Runtime
    return transpose(y, (2, 0, 1, 3)) if node.get("layout") else y, *map(swap, last)


def _unstack(x: Symbol) -> list[Symbol]:
    (count,) = static_shape(x.shape[:1])
    return [reshape(part, lengths(x)[1:]) for part in split_axis(x, 0, [1] * count)]


def _blocks(x: Symbol, count: int, axis: int = -1) -> tuple[Symbol, ...]:
    return split_axis(x, axis, [length(x, axis) // count] * count)


def _in_order(x: Symbol, gates: Sequence[int]) -> Symbol:
    blocks = _blocks(x, len(gates), 0)
    return concatenate([blocks[i] for i in gates])


def _activations(node: NodeDef, directions: int) -> list[NodeDef]:
    """The activations of all directions, each with its alpha and beta from the node's lists."""
    unused = {key: list(node.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations = []
    for given in node.get("activations") or _DEFAULTS[node.op_type] * directions:
        if (name := _NAMES.get(given.lower())) is None:
            raise Unconverted(f"the activation {given}")
        keys = list(unused)[: _SETTINGS.get(name, 0)]
        settings = {key: unused[key].pop(0) for key in keys if unused[key]}
        if name in ("Affine", "ScaledTanh") and len(settings) < 2:
            raise Unconverted(f"{name} without its alpha and beta")
        activations.append(node.as_op(name, settings))
    if len(activations) < len(_DEFAULTS[node.op_type]) * directions:
        raise Unconverted("too few activations")
    return activations


def _cell(node: NodeDef, activations: tuple[str, ...]) -> str | None:
    """The name of the `RNNScan` cell that has these formulas, if there is one."""
    if node.get("clip") is not None or node.get("input_forget"):
        return None
    if node.op_type == "RNN":
        return activations[0].lower() if activations[0] in ("Tanh", "Relu") else None
    is_usual = activations == _DEFAULTS[node.op_type] and (node.op_type == "LSTM" or node.get("linear_before_reset"))
    return node.op_type.lower() if is_usual else None


class GenericCell(NamedTuple):
    """One time step by ONNX's general formulas, with any activations, clipping and peepholes."""

    node: NodeDef
    activations: Sequence[NodeDef]
    weights: CellWeights
    peepholes: Symbol | None

    def activate(self, number: int, x: Symbol, clipped: bool = True) -> Symbol:
        limit, activation = self.node.get("clip"), self.activations[number]
        x = clip(x, -limit, limit) if clipped and limit is not None else x
        alpha, beta = activation.get("alpha"), activation.get("beta")
        if activation.op_type in ("Affine", "ScaledTanh"):
            y: Symbol = x * alpha + beta if activation.op_type == "Affine" else tanh(x * beta) * alpha
        else:
            y = CONVERTERS[activation.op_type](activation, x)
        return y

    def __call__(self, projected: Symbol, old: Sequence[Symbol]) -> Sequence[Symbol]:
        from_state = old[0] @ self.weights.state.T + self.weights.state_bias
        if self.node.op_type == "GRU":
            return [self.gru(projected, from_state, old[0])]
        z = projected + from_state
        return self.lstm(z, old[1]) if self.node.op_type == "LSTM" else [self.activate(0, z)]

    def gru(self, projected: Symbol, from_state: Symbol, h: Symbol) -> Symbol:
        xs, hs = _blocks(projected, 3), _blocks(from_state, 3)
        update, reset = self.activate(0, xs[0] + hs[0]), self.activate(0, xs[1] + hs[1])
        if self.node.get("linear_before_reset"):
            recurrent = reset * hs[2]
        else:
            recurrent = (reset * h) @ _blocks(self.weights.state, 3, 0)[2].T + _blocks(self.weights.state_bias, 3)[2]
        return (1 - update) * self.activate(1, xs[2] + recurrent) + update * h

    def lstm(self, z: Symbol, c: Symbol) -> Sequence[Symbol]:
        def gate(number: int, c: Symbol) -> Symbol:
            x = _blocks(z, 4)[number]
            return self.activate(0, x if self.peepholes is None else x + _blocks(self.peepholes, 3)[number] * c)

        input_gate = gate(0, c)
        forget_gate = 1 - input_gate if self.node.get("input_forget") else gate(2, c)
        c = forget_gate * c + input_gate * self.activate(1, _blocks(z, 4)[3])
        return gate(1, c) * self.activate(2, c, clipped=False), c


def _unrolled(
    step: GenericCell, x: Symbol, counts: Symbol | None, state: Sequence[Symbol], reverse: bool
) -> tuple[Symbol, ...]:
    if not isinstance(x.shape[0], int):
        raise Unconverted("these formulas on a sequence whose length is not known")
    steps, outputs = list(enumerate(_unstack(x @ step.weights.input.T + step.weights.input_bias))), {}
    for t, projected in steps[::-1] if reverse else steps:
        new = step(projected, state)
        if counts is None:
            outputs[t], state = new[0], new
        else:
            running = reshape(counts, (-1, 1)) > t
            outputs[t] = where(running, new[0], 0)
            state = [where(running, *pair) for pair in zip(new, state, strict=True)]
    return stack([outputs[t] for t, _ in steps]), *state
