"""LSTM, GRU and RNN. Those with PyTorch's formulas run as fei's `RNNScan`, and the others are unrolled."""

from collections.abc import Sequence
from typing import NamedTuple

from fei.formats.from_onnx.converters.registry import CONVERTERS, Call, Unconverted, converts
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

_DEFAULTS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
# Where ONNX has each of PyTorch's gates.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
# The activations that take an alpha, or an alpha and a beta, from the node's lists.
_SETTINGS = {"LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1, "HardSigmoid": 2, "Affine": 2, "ScaledTanh": 2}
_NAMES = {name.lower(): name for name in (*_SETTINGS, "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")}


class Weights(NamedTuple):
    """The parameters of one direction."""

    input: Symbol
    state: Symbol
    input_bias: Symbol
    state_bias: Symbol


@converts(*_DEFAULTS)
def _recurrent(
    call: Call, x: Symbol, input_weight: Symbol, state_weight: Symbol, *rest: Symbol | None
) -> tuple[Symbol, ...]:
    bias, counts, first_h, first_c, peepholes = [*rest, *[None] * 5][:5]
    directions, rows, hidden = static_shape(state_weight.shape)

    def swap(each: Symbol) -> Symbol:
        return transpose(each, (1, 0, 2)) if call.get("layout") else each

    x, zero = swap(x), cast(0, x.dtype)
    # A state that was stored for one sample is that of every sample.
    shape = (directions, length(x, 1), hidden)
    states = [_unstack(broadcast_to(zero if state is None else swap(state), shape)) for state in (first_h, first_c)]
    biases = split_axis(broadcast_to(zero, (directions, 2 * rows)) if bias is None else bias, 1, [rows, rows])
    parameters = [_unstack(each) for each in (input_weight, state_weight, *biases)]
    if counts is not None:
        counts = cast(counts, INT64)
        tracer().check((counts < 0) | (counts > length(x, 0)), counts, "a sequence cannot have the length {}")

    results, width, activations = [], len(_DEFAULTS[call.op_type]), _activations(call, directions)
    for i in range(directions):
        weights, first = Weights(*(each[i] for each in parameters)), [each[i] for each in states]
        first = first if call.op_type == "LSTM" else first[:1]
        own, reverse = activations[i * width : (i + 1) * width], i == 1 or call.get("direction") == "reverse"
        if peepholes is None and (cell := _cell(call, tuple(each.op_type for each in own))):
            ordered = (_in_order(each, _GATES[call.op_type]) for each in weights)
            results.append(RNNScan(cell, reverse).apply(x, lift(0) if counts is None else counts, *ordered, *first))
        else:
            step = Step(call, own, weights, None if peepholes is None else _unstack(peepholes)[i])
            results.append(_unrolled(step, x, counts, first, reverse))
    y, *last = (stack(each, 0 if i else 1) for i, each in enumerate(zip(*results, strict=True)))
    if counts is not None:
        last = [where(reshape(counts, (-1, 1)) > 0, each, 0) for each in last]  # as the runtime has it
    return transpose(y, (2, 0, 1, 3)) if call.get("layout") else y, *map(swap, last)


def _unstack(x: Symbol) -> list[Symbol]:
    (count,) = static_shape(x.shape[:1])
    return [reshape(each, lengths(x)[1:]) for each in split_axis(x, 0, [1] * count)]


def _blocks(x: Symbol, count: int, axis: int = -1) -> tuple[Symbol, ...]:
    return split_axis(x, axis, [length(x, axis) // count] * count)


def _in_order(x: Symbol, gates: Sequence[int]) -> Symbol:
    blocks = _blocks(x, len(gates), 0)
    return concatenate([blocks[i] for i in gates])


def _activations(call: Call, directions: int) -> list[Call]:
    """The activations of all directions, each with the settings that are its share."""
    unused = {key: list(call.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for given in call.get("activations") or _DEFAULTS[call.op_type] * directions:
        if (name := _NAMES.get(given.lower())) is None:
            raise Unconverted(f"the activation {given}")
        keys = list(unused)[: _SETTINGS.get(name, 0)]
        settings = {key: unused[key].pop(0) for key in keys if unused[key]}
        if name in ("Affine", "ScaledTanh") and len(settings) < 2:
            raise Unconverted(f"{name} without its alpha and beta")
        found.append(Call(name, call.opset, settings, 1))
    if len(found) < len(_DEFAULTS[call.op_type]) * directions:
        raise Unconverted("too few activations")
    return found


def _cell(call: Call, activations: tuple[str, ...]) -> str | None:
    """The cell of fei's that has these formulas, if any."""
    if call.get("clip") is not None or call.get("input_forget"):
        return None
    if call.op_type == "RNN":
        return activations[0].lower() if activations[0] in ("Tanh", "Relu") else None
    is_usual = activations == _DEFAULTS[call.op_type] and (call.op_type == "LSTM" or call.get("linear_before_reset"))
    return call.op_type.lower() if is_usual else None


class Step(NamedTuple):
    """One step in time, by ONNX's general formulas."""

    call: Call
    activations: Sequence[Call]
    weights: Weights
    peepholes: Symbol | None

    def squash(self, number: int, x: Symbol, clipped: bool = True) -> Symbol:
        limit, activation = self.call.get("clip"), self.activations[number]
        x = clip(x, -limit, limit) if clipped and limit is not None else x
        alpha, beta = activation.get("alpha"), activation.get("beta")
        if activation.op_type in ("Affine", "ScaledTanh"):
            y: Symbol = x * alpha + beta if activation.op_type == "Affine" else tanh(x * beta) * alpha
        else:
            y = CONVERTERS[activation.op_type](activation, x)
        return y

    def __call__(self, projected: Symbol, old: Sequence[Symbol]) -> Sequence[Symbol]:
        from_state = old[0] @ self.weights.state.T + self.weights.state_bias
        if self.call.op_type == "GRU":
            return [self.gru(projected, from_state, old[0])]
        z = projected + from_state
        return self.lstm(z, old[1]) if self.call.op_type == "LSTM" else [self.squash(0, z)]

    def gru(self, projected: Symbol, from_state: Symbol, h: Symbol) -> Symbol:
        xs, hs = _blocks(projected, 3), _blocks(from_state, 3)
        update, reset = self.squash(0, xs[0] + hs[0]), self.squash(0, xs[1] + hs[1])
        if self.call.get("linear_before_reset"):
            remembered = reset * hs[2]
        else:
            remembered = (reset * h) @ _blocks(self.weights.state, 3, 0)[2].T + _blocks(self.weights.state_bias, 3)[2]
        return (1 - update) * self.squash(1, xs[2] + remembered) + update * h

    def lstm(self, z: Symbol, memory: Symbol) -> Sequence[Symbol]:
        def gate(number: int, memory: Symbol) -> Symbol:
            x = _blocks(z, 4)[number]
            return self.squash(0, x if self.peepholes is None else x + _blocks(self.peepholes, 3)[number] * memory)

        admit = gate(0, memory)
        keep = 1 - admit if self.call.get("input_forget") else gate(2, memory)
        memory = keep * memory + admit * self.squash(1, _blocks(z, 4)[3])
        return gate(1, memory) * self.squash(2, memory, clipped=False), memory


def _unrolled(
    step: Step, x: Symbol, counts: Symbol | None, state: Sequence[Symbol], reverse: bool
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
