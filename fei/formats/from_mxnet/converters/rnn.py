"""Recurrent layers, attention and the other operators on (time, batch, ...)."""

import math
from typing import Any, Literal

from fei import sym
from fei.formats.from_mxnet.converters.layers import whole_ids
from fei.formats.from_mxnet.converters.registry import Settings, Shapes, Slots, converts
from fei.graph.core import Role, Slot, Symbol, require
from fei.graph.symbolic_dim import Dim
from fei.graph.tracer import tracer
from fei.graph.types import element_count
from fei.ops.base.size import length, lengths
from fei.ops.nn.random import hash_uniform
from fei.ops.nn.rnn import Gru, Lstm, Recurrent, Rnn
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.slicing import slice_axis, split_axis

_LENGTHS = Slot("sequence_length", Role.INDEX)
_WEIGHT = Slot("parameters", Role.WEIGHT, '["uniform", {}]')
_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _piece_shapes(features: Any, mode: str, hidden: int, layers: int, directions: int) -> list[tuple[Any, ...]]:
    """The flat vector holds all weights, by layer and direction, and then all biases."""
    rows = _GATES[mode] * hidden
    widths = [features] * directions + [hidden * directions] * (directions * (layers - 1))
    return [shape for width in widths for shape in ((rows, width), (rows, hidden))] + [(rows,)] * (2 * len(widths))


def _rnn_slots(s: Settings) -> Slots:
    require(0 < s.num_layers <= 1000, f"it cannot have {s.num_layers} layers.")
    count = 2 * s.num_layers * (1 + s.bidirectional)
    parameters = [_WEIGHT] * count + [Slot("bias", Role.BIAS)] * count if s.in_pieces else [_WEIGHT]
    return [None, *parameters, *[None] * (1 + (s.mode == "lstm")), *[_LENGTHS] * s.use_sequence_length]


def _rnn_shapes(s: Settings, x: Symbol, *others: Symbol | None) -> Shapes:
    _, batch, features = x.shape
    pieces = _piece_shapes(features, s.mode, s.state_size, s.num_layers, 1 + s.bidirectional)
    total: Dim = sum(element_count(shape) for shape in pieces)
    state = (s.num_layers * (1 + s.bidirectional), batch, s.state_size)
    return [*(pieces if s.in_pieces else [(total,)]), *[state] * (1 + (s.mode == "lstm")), (batch,)]


@converts(
    "RNN _npx_rnn",
    slots=_rnn_slots,
    shapes=_rnn_shapes,
    output_count=lambda s: 1 + s.state_outputs * (1 + (s.mode == "lstm")),
)
def rnn(
    x: Symbol,
    *inputs: Symbol,
    state_size: int,
    num_layers: int,
    mode: Literal["lstm", "gru", "rnn_tanh", "rnn_relu"],
    bidirectional: bool = False,
    p: float = 0,
    state_outputs: bool = False,
    use_sequence_length: bool = False,
    projection_size: None = None,
    lstm_state_clip_min: None = None,
    lstm_state_clip_max: None = None,
    lstm_state_clip_nan: bool = False,  # only has an effect together with the bounds
    in_pieces: bool = False,  # set by the loader, where Gluon keeps each weight as a variable of its own
) -> tuple[Symbol, ...]:
    directions = 1 + bidirectional
    shapes, rest = _piece_shapes(length(x, 2), mode, state_size, num_layers, directions), list(inputs)
    counts = [rest.pop()] if use_sequence_length else []
    if in_pieces:
        pieces, states = rest[: len(shapes)], rest[len(shapes) :]
    else:
        parts, states = split_axis(rest[0], 0, [math.prod(shape) for shape in shapes]), rest[1:]
        pieces = [sym.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]
    weights, biases = pieces[: len(pieces) // 2], pieces[len(pieces) // 2 :]
    states = [sym.broadcast_to(each, (num_layers * directions, length(x, 1), state_size)) for each in states]

    common = (state_size, 1, bidirectional, use_sequence_length, True)
    cells: dict[str, Recurrent] = {"lstm": Lstm(*common), "gru": Gru(*common), "rnn_relu": Rnn(*common, "relu")}
    cell, x, last = cells.get(mode, Rnn(*common)), sym.swapaxes(x, 0, 1), []
    for level in range(num_layers):
        if level and p and tracer().train:
            x = sym.where(hash_uniform(lengths(x), stream=level) >= p, x * (1 / (1 - p)), 0)
        starts = range(2 * level * directions, 2 * (level + 1) * directions, 2)
        parameters = [each for i in starts for each in (*weights[i : i + 2], *biases[i : i + 2])]
        first = [slice_axis(each, 0, level * directions, directions) for each in states]
        x, *state = cell.apply(x, *counts, *first, *parameters)
        last.append(state)
    finals = [sym.concatenate(each, 0) for each in zip(*last, strict=True)] if state_outputs else []
    return sym.swapaxes(x, 0, 1), *finals


_WITH_LENGTHS: dict[str, Any] = {
    "slots": lambda s: (None, _LENGTHS)[: 1 + s.use_sequence_length],
    "shapes": lambda s, x, *_: [(x.shape[1 - s.axis],)],
}


def _steps_and_ends(x: Symbol, counts: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """Each step's number and each row's length, shaped to broadcast against x."""
    rest = [1] * (x.ndim - 2)
    steps, ends = sym.reshape(Iota()(length(x, axis)), (-1, 1, *rest)), whole_ids(counts).reshape(1, -1, *rest)
    return (sym.swapaxes(steps, 0, 1), sym.swapaxes(ends, 0, 1)) if axis else (steps, ends)


@converts("SequenceMask _npx_sequence_mask", **_WITH_LENGTHS)
def sequence_mask(
    x: Symbol, *counts: Symbol, use_sequence_length: bool = False, value: float = 0, axis: Literal[0, 1] = 0
) -> Symbol:
    if not use_sequence_length:
        return x
    steps, ends = _steps_and_ends(x, counts[0], axis)
    return sym.where(steps < ends, x, value)


@converts("SequenceLast _npx_sequence_last", **_WITH_LENGTHS)
def sequence_last(x: Symbol, *counts: Symbol, use_sequence_length: bool = False, axis: Literal[0, 1] = 0) -> Symbol:
    if not use_sequence_length:
        return x[:, -1] if axis else x[-1]
    return sym.squeeze(sym.take_along_axis(x, _steps_and_ends(x, counts[0], axis)[1] - 1, axis), axis)


@converts("SequenceReverse _npx_sequence_reverse", **_WITH_LENGTHS)
def sequence_reverse(x: Symbol, *counts: Symbol, use_sequence_length: bool = False, axis: Literal[0] = 0) -> Symbol:
    if not use_sequence_length:
        return sym.flip(x, 0)
    steps, ends = _steps_and_ends(x, counts[0], 0)
    return sym.take_along_axis(x, sym.where(steps < ends, ends - 1 - steps, steps), 0)


def _projection(qkv: Symbol, heads: int, which: int) -> Symbol:
    """The queries, keys or values as (batch * heads, time, width), from (time, batch, heads * 3 * width)."""
    steps, batch, features = lengths(qkv)
    return sym.swapaxes(qkv.reshape(steps, batch * heads, 3, features // (3 * heads))[:, :, which], 0, 1)


@converts("_contrib_interleaved_matmul_selfatt_qk")
def attention_scores(qkv: Symbol, *, heads: int) -> Symbol:
    queries, keys = _projection(qkv, heads, 0), _projection(qkv, heads, 1)
    return queries @ sym.swapaxes(keys, 1, 2) / sym.sqrt(length(keys, 2) * 1.0)


@converts("_contrib_interleaved_matmul_selfatt_valatt")
def attended_values(qkv: Symbol, weights: Symbol, *, heads: int) -> Symbol:
    steps, batch, features = lengths(qkv)
    return sym.swapaxes(weights @ _projection(qkv, heads, 2), 0, 1).reshape(steps, batch, features // 3)
