"""Recurrent layers, attention and the other operators on (time, batch, ...)."""

import math
from typing import Any, Literal

from fei import sym
from fei.formats.from_mxnet.converters.layers import integer_ids
from fei.formats.from_mxnet.converters.registry import Attrs, Shapes, Slots, converts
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
_WITH_LENGTHS: dict[str, Any] = {
    "slots": lambda attrs: (None, _LENGTHS)[: 1 + attrs.use_sequence_length],
    "shapes": lambda attrs, x, *_: [(x.shape[1 - attrs.axis],)],
}


def _piece_shapes(features: Any, mode: str, hidden: int, layers: int, directions: int) -> list[tuple[Any, ...]]:
    """The shapes in the flat parameter vector: all weights, by layer and direction, and then all biases."""
    rows = _GATES[mode] * hidden
    widths = [features] * directions + [hidden * directions] * (directions * (layers - 1))
    return [shape for width in widths for shape in ((rows, width), (rows, hidden))] + [(rows,)] * (2 * len(widths))


def _rnn_slots(attrs: Attrs) -> Slots:
    require(0 < attrs.num_layers <= 1000, f"it cannot have {attrs.num_layers} layers.")
    count = 2 * attrs.num_layers * (1 + attrs.bidirectional)
    parameters = [_WEIGHT] * count + [Slot("bias", Role.BIAS)] * count if attrs.in_pieces else [_WEIGHT]
    return [None, *parameters, *[None] * (1 + (attrs.mode == "lstm")), *[_LENGTHS] * attrs.use_sequence_length]


def _rnn_shapes(attrs: Attrs, x: Symbol, *others: Symbol | None) -> Shapes:
    _, batch, features = x.shape
    pieces = _piece_shapes(features, attrs.mode, attrs.state_size, attrs.num_layers, 1 + attrs.bidirectional)
    total: Dim = sum(element_count(shape) for shape in pieces)
    state = (attrs.num_layers * (1 + attrs.bidirectional), batch, attrs.state_size)
    return [*(pieces if attrs.in_pieces else [(total,)]), *[state] * (1 + (attrs.mode == "lstm")), (batch,)]


@converts(
    "RNN _npx_rnn",
    slots=_rnn_slots,
    shapes=_rnn_shapes,
    output_count=lambda attrs: 1 + attrs.state_outputs * (1 + (attrs.mode == "lstm")),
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
    states = [sym.broadcast_to(state, (num_layers * directions, length(x, 1), state_size)) for state in states]

    common = (state_size, 1, bidirectional, use_sequence_length, True)
    cells: dict[str, Recurrent] = {"lstm": Lstm(*common), "gru": Gru(*common), "rnn_relu": Rnn(*common, "relu")}
    cell, x, last = cells.get(mode, Rnn(*common)), sym.swapaxes(x, 0, 1), []
    for level in range(num_layers):
        if level and p and tracer().train:
            x = sym.where(hash_uniform(lengths(x), stream=level) >= p, x * (1 / (1 - p)), 0)
        starts = range(2 * level * directions, 2 * (level + 1) * directions, 2)
        parameters = [param for i in starts for param in (*weights[i : i + 2], *biases[i : i + 2])]
        first = [slice_axis(state, 0, level * directions, directions) for state in states]
        x, *state = cell.apply(x, *counts, *first, *parameters)
        last.append(state)
    finals = [sym.concatenate(parts, 0) for parts in zip(*last, strict=True)] if state_outputs else []
    return sym.swapaxes(x, 0, 1), *finals


def _steps_and_ends(x: Symbol, counts: Symbol, axis: int) -> tuple[Symbol, Symbol]:
    """The time indices and the sequence lengths, shaped to broadcast against x."""
    rest = [1] * (x.ndim - 2)
    steps, ends = sym.reshape(Iota()(length(x, axis)), (-1, 1, *rest)), integer_ids(counts).reshape(1, -1, *rest)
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
