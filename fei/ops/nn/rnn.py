"""Recurrent layers, with PyTorch's formulas and parameter layout."""

import json
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, lift, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import tracer
from fei.graph.types import Shape, TensorType, agree, element_count, static_shape
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import Transpose, broadcast_to, filled_like, reshape, transpose
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import check_parameters, layer
from fei.ops.math.hyperbolic import tanh
from fei.ops.math.logic import where
from fei.ops.nn.activation import relu, sigmoid
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows
from fei.ops.tensor.slicing import concatenate, flip_axis, slice_axis, split_axis

Symbols = Sequence[Symbol]
Outputs = tuple[Symbol, ...]
Types = tuple[TensorType, ...]


# For each cell, ONNX's operator and the order in which it wants PyTorch's gates.
_ONNX = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "tanh": ("RNN", [0]), "relu": ("RNN", [0])}
_ONNX_SETTINGS: dict[str, dict[str, Any]] = {"gru": {"linear_before_reset": 1}, "relu": {"activations": ["Relu"]}}


def _blocks(x: Symbol, count: int) -> Symbols:
    return split_axis(x, -1, [length(x, -1) // count] * count) if x.ndim else [x] * count


def _advance(cell: str, x: Symbol, u: Symbol, old: Symbols) -> tuple[Symbol, Symbols]:
    """The gates, and the next state."""
    if cell == "lstm":
        i, f, g, o = (squash(z) for squash, z in zip((sigmoid, sigmoid, tanh, sigmoid), _blocks(x + u, 4), strict=True))
        memory = f * old[1] + i * g
        return concatenate([i, f, g, o], -1), (o * tanh(memory), memory)
    if cell == "gru":
        xs, us = _blocks(x, 3), _blocks(u, 3)
        reset, update = sigmoid(xs[0] + us[0]), sigmoid(xs[1] + us[1])
        candidate = tanh(xs[2] + reset * us[2])
        return concatenate([reset, update, candidate, us[2]], -1), (candidate + update * (old[0] - candidate),)
    h = tanh(x + u) if cell == "tanh" else relu(x + u)
    return h, (h,)


def _retreat(cell: str, gates: Symbol, old: Symbols, for_gates: Symbol, heads: Symbols) -> tuple[Symbols, Symbols]:
    """The gradients of `_advance`: for x, and for u where that differs; then for the old state."""
    if cell == "lstm":
        (i, f, g, o), given = _blocks(gates, 4), _blocks(for_gates, 4)
        shown = tanh(f * old[1] + i * g)
        head = heads[1] + heads[0] * o * (1 - shown * shown)
        parts = [head * g, head * old[1], head * i, heads[0] * shown]
        slopes = [i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o)]
        for_x = concatenate([(a + b) * slope for a, b, slope in zip(parts, given, slopes, strict=True)], -1)
        return [for_x], (filled_like(head, 0), head * f)
    if cell == "gru":
        (reset, update, candidate, from_state), given = _blocks(gates, 4), _blocks(for_gates, 4)
        head = (heads[0] * (1 - update) + given[2]) * (1 - candidate * candidate)
        for_reset = (head * from_state + given[0]) * reset * (1 - reset)
        for_update = (heads[0] * (old[0] - candidate) + given[1]) * update * (1 - update)
        sides = [concatenate([for_reset, for_update, last], -1) for last in (head, head * reset + given[3])]
        return sides, (heads[0] * update,)
    head = heads[0] + for_gates
    return [head * (1 - gates * gates) if cell == "tanh" else where(gates > 0, head, 0)], (filled_like(head, 0),)


class Loop(Op):
    """Where `running` (time, batch, 1) is false, a row's state stays as it is, and its output and gates are zero.

    A scalar in place of `running` stands for true everywhere, and in place of the bias or of a head for zero.
    """

    cell: str

    @property
    def state_count(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def blocks(self) -> int:
        """In x and in u."""
        return {"lstm": 4, "gru": 3}.get(self.cell, 1)

    @property
    def saved_blocks(self) -> int:
        """In the gates."""
        return 4 if self.blocks > 1 else 1


class FusedRNN(Loop):
    """Gives every step's output, the last state, every step's gates, and the state before every step."""

    @property
    def output_count(self) -> int:
        return 2 + 2 * self.state_count

    def infer(self, xs: Symbol, weight: Symbol, bias: Symbol, running: Symbol, *first: Symbol) -> Types:
        shape, n = first[0].shape, self.state_count
        state, history = TensorType(shape, xs.dtype), TensorType((xs.shape[0], *shape), xs.dtype)
        gates = TensorType((*xs.shape[:2], shape[1] * self.saved_blocks), xs.dtype)
        return history, *[state] * n, gates, *[history] * n

    def expand(self, xs: Symbol, weight: Symbol, bias: Symbol, running: Symbol, *first: Symbol) -> Outputs:
        (count,) = static_shape(xs.shape[:1])
        state: Symbols = first
        records = []
        for x, flag in zip(_steps(xs, count), _steps(running, count), strict=True):
            gates, new = _advance(self.cell, x, _plus(state[0] @ weight.T, bias), state)
            records.append((_choose(flag, new[0], 0), _choose(flag, gates, 0), *state))
            state = [_choose(flag, *pair) for pair in zip(new, state, strict=True)]
        y, *kept = map(_joined, zip(*records, strict=True))
        return y, *state, *kept

    def gradient(self, heads: Sequence[Symbol | None], outputs: Symbols, *inputs: Symbol) -> list[Symbol | None]:
        (_, weight, bias, running), n = inputs[:4], self.state_count
        gates, *before = outputs[1 + n :]
        given = [cast(0, weight.dtype) if head is None else head for head in heads]
        results = RNNGrad(self.cell).apply(weight, running, gates, *before, *given)
        for_u = results[-n - 1]
        # One tall product covers all the steps.
        for_weight = reshape(for_u, (-1, length(weight, 0))).T @ reshape(before[0], (-1, length(weight, 1)))
        return [results[0], for_weight, for_u if bias.ndim else None, None, *results[-n:]]


class RNNGrad(Loop):
    """Takes the gates and states that `FusedRNN` kept, then the heads of all its outputs.

    Gives the gradients for every x, for every u if the cell is a GRU (else they are the same), and for the first state.
    """

    @property
    def output_count(self) -> int:
        return 1 + (self.cell == "gru") + self.state_count

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True

    def infer(self, weight: Symbol, running: Symbol, gates: Symbol, *rest: Symbol) -> Types:
        side = TensorType((*gates.shape[:2], weight.shape[0]), gates.dtype)
        state = TensorType(rest[0].shape[1:], gates.dtype)
        return *[side] * (self.output_count - self.state_count), *[state] * self.state_count

    def expand(self, weight: Symbol, running: Symbol, gates: Symbol, *rest: Symbol) -> Outputs:
        (count,), n = static_shape(gates.shape[:1]), self.state_count
        before, (for_y, *for_last), for_kept = rest[:n], rest[n : 2 * n + 1], rest[2 * n + 1 :]
        steps = zip(*(_steps(each, count) for each in (running, gates, for_y, *for_kept, *before)), strict=True)
        carried, records = [broadcast_to(head, lengths(before[0])[1:]) for head in for_last], []
        for flag, kept, head, for_gates, *states in reversed(list(steps)):
            sides, direct = _retreat(self.cell, kept, states[n:], for_gates, [_plus(carried[0], head), *carried[1:]])
            records.append([_choose(flag, side, 0) for side in sides])
            carried = [_plus(_choose(flag, a, b), c) for a, b, c in zip(direct, carried, states[:n], strict=True)]
            carried[0] += records[-1][-1] @ weight
        return *map(_joined, zip(*records[::-1], strict=True)), *carried


def _choose(running: Symbol, new: Symbol, old: Symbol | int) -> Symbol:
    return where(running, new, old) if running.ndim else new


def _plus(x: Symbol, other: Symbol) -> Symbol:
    return x + other if other.ndim else x


def _steps(x: Symbol, count: int) -> list[Symbol]:
    if x.ndim == 0:
        return [x] * count
    return [reshape(step, lengths(x)[1:]) for step in split_axis(x, 0, [1] * count)]


def _joined(steps: Symbols) -> Symbol:
    return concatenate([reshape(step, [1, *lengths(step)]) for step in steps], 0)


class RNNScan(Loop):
    """One layer in one direction, on (time, batch, features). Gives every step's output, then the last state.

    The inputs are x, each row's length or else a scalar, the four parameters, and the first state.
    """

    reverse: bool = False
    emits_float64 = False

    @property
    def output_count(self) -> int:
        return 1 + self.state_count

    def infer(self, x: Symbol, counts: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        if x.ndim != 3 or rest[1].ndim != 2:
            raise ShapeNotAgree("it needs sequences with 3 axes, and a matrix of weights for the state")
        (_, batch, features), hidden = x.shape, rest[1].shape[1]
        rows, state = self.blocks * hidden, TensorType((batch, hidden), x.dtype)
        wanted: list[tuple[str, Shape]] = [
            ("lengths", (batch,) if counts.ndim else ()),
            ("weights for the input", (rows, features)),
            ("weights for the state", (rows, hidden)),
            *[("biases", (rows,))] * 2,
            *[("first state", state.shape)] * self.state_count,
        ]
        for given, (name, shape) in zip((counts, *rest), wanted, strict=True):
            if not agree(given.shape, shape):
                raise ShapeNotAgree(f"in each direction its {name} would need the shape {shape}, not {given.shape}")
        return TensorType((x.shape[0], *state.shape), x.dtype), *[state] * self.state_count

    def expand(self, x: Symbol, counts: Symbol, *rest: Symbol) -> tuple[Symbol, ...]:
        input_weight, state_weight, input_bias, state_bias, *first = rest
        self.infer(x, counts, *rest)
        running = lift(True)
        if counts.ndim:
            running = reshape(Iota()(length(x, 0)), (-1, 1, 1)) < reshape(counts, (-1, 1))
        if self.cell != "gru":  # whose reset gate stands between the two biases
            input_bias, state_bias = input_bias + state_bias, cast(0, x.dtype)
        projected = self.project(x, running, input_weight, input_bias)
        y, *others = FusedRNN(self.cell).apply(projected, state_weight, state_bias, self.timed(running), *first)
        return self.timed(y), *others[: self.state_count]

    def project(self, x: Symbol, running: Symbol, weight: Symbol, bias: Symbol) -> Symbol:
        """x @ weight.T + bias. What no step uses is zeroed, since a NaN there would reach the weight's gradient."""
        if (lookup := _short_lookup(x)) is None:
            return self.timed(where(running, x, 0) if running.ndim else x) @ weight.T + bias
        table, ids = lookup
        uses = broadcast_to(cast(running, x.dtype), (length(x, 0), length(x, 1), 1))
        table = where(ScatterRows(0)(uses, ids, length(table, 0)) > 0, table, 0)
        return GatherRows(0)(table @ weight.T + bias, self.timed(ids))

    def timed(self, x: Symbol) -> Symbol:
        return flip_axis(x, 0) if self.reverse and x.ndim else x

    def emit(self, onnx: Emitter, x: Symbol, counts: Symbol, *rest: Symbol) -> list[str]:
        (op_type, gates), (hidden,) = _ONNX[self.cell], static_shape(rest[1].shape[1:])
        order = (np.array(gates)[:, None] * hidden + np.arange(hidden)).ravel()
        input_weight, state_weight, *biases = (onnx.node("Gather", each, order[None]) for each in rest[:4])
        settings: dict[str, Any] = {"hidden_size": hidden, "direction": "reverse" if self.reverse else "forward"}
        settings |= _ONNX_SETTINGS.get(self.cell, {})
        y, *last = onnx.node_with_outputs(
            self.output_count,
            op_type,
            x,
            input_weight,
            state_weight,
            onnx.node("Concat", *biases, axis=1),
            onnx.node("Cast", counts, to=np.dtype("int32")) if counts.ndim else "",
            *(onnx.node("Unsqueeze", each, [0]) for each in rest[4:]),
            **settings,
        )
        last = [onnx.node("Squeeze", each, [0]) for each in last]
        if counts.ndim:  # the runtime gives zeros for a row of no steps
            is_empty = onnx.node("Equal", onnx.node("Reshape", counts, [-1, 1]), np.array(0))
            last = [onnx.node("Where", is_empty, *pair) for pair in zip(rest[4:], last, strict=True)]
        return [onnx.node("Squeeze", y, [1]), *last]


def _short_lookup(x: Symbol) -> tuple[Symbol, Symbol] | None:
    """The table and ids, if x is an embedding with far fewer rows than ids, as for characters.

    Projecting the table is then less work than projecting each copy of its rows.
    """
    if x.node.op != Transpose((1, 0, 2)) or (lookup := x.node.inputs[0].node).op != GatherRows(0):
        return None
    table, ids = lookup.inputs
    rows, count = table.shape[0], element_count(ids.shape)
    is_short = isinstance(rows, int) and isinstance(count, int) and 2 * rows <= count
    return (table, ids.T) if table.ndim == 2 and is_short else None


class Recurrent(Op):
    """The inputs are x, then the lengths and the first state if there are any, then the parameters."""

    gates: ClassVar[int]
    state_count: ClassVar[int] = 1
    hidden: int
    layers: int = 1
    bidirectional: bool = False
    has_lengths: bool = False
    has_state: bool = False
    operands = "float"

    @property
    def cell(self) -> str:
        return self.kind

    @property
    def directions(self) -> int:
        return 1 + self.bidirectional

    @property
    def output_count(self) -> int:
        return 1 + self.state_count

    @property
    def slots(self) -> Sequence[Slot | None]:
        init = json.dumps(["uniform", {"scale": self.hidden**-0.5}])
        parameters = [
            Slot(f"{kind}_{source}_l{level}{direction}", role, init)
            for level in range(self.layers)
            for direction in ("", "_reverse")[: self.directions]
            for kind, role in (("weight", Role.WEIGHT), ("bias", Role.BIAS))
            for source in ("ih", "hh")
        ]
        counts = [Slot("lengths", Role.INDEX)] * self.has_lengths
        return [None, *counts, *[None] * (self.has_state * self.state_count), *parameters]

    def accepts(self, count: int) -> bool:
        return count == len(self.slots)

    def infer_inputs(self, x: Symbol | None, *others: Symbol | None) -> list[Shape | None]:
        if x is None:
            return []
        if x.ndim != 3:
            raise ShapeNotAgree("it must be (batch, time, features)")
        shapes: list[Shape | None] = [None, *[x.shape[:1]] * self.has_lengths]
        shapes += [(self.layers * self.directions, x.shape[0], self.hidden)] * (self.has_state * self.state_count)
        rows = self.gates * self.hidden
        for level in range(self.layers):
            features = self.hidden * self.directions if level else x.shape[2]
            shapes += [(rows, features), (rows, self.hidden), (rows,), (rows,)] * self.directions
        return shapes

    def expand(self, x: Symbol, *others: Symbol) -> tuple[Symbol, ...]:
        check_parameters(self, [x, *others])
        rest, sweeps, batch = list(others), self.layers * self.directions, length(x, 0)
        counts = _checked_lengths(rest.pop(0), x) if self.has_lengths else lift(0)
        zeros = broadcast_to(cast(0, x.dtype), (batch, self.hidden))
        first = [[zeros] * self.state_count] * sweeps
        if self.has_state:
            given = [rest.pop(0) for _ in range(self.state_count)]
            if not all(agree(each.shape, (sweeps, *zeros.shape)) for each in given):
                raise ShapeNotAgree(f"its state would need the shape {(sweeps, *zeros.shape)}")
            first = [[reshape(slice_axis(x, 0, i, 1), (batch, self.hidden)) for x in given] for i in range(sweeps)]

        x, last = transpose(x, (1, 0, 2)), []
        for level in range(self.layers):
            outputs = []
            for i in range(level * self.directions, (level + 1) * self.directions):
                sweep = RNNScan(self.cell, reverse=bool(i % self.directions))
                y, *state = sweep.apply(x, counts, *rest[4 * i : 4 * i + 4], *first[i])
                outputs.append(y)
                last.append([reshape(each, (1, batch, self.hidden)) for each in state])
            x = concatenate(outputs, 2)
        return transpose(x, (1, 0, 2)), *(concatenate(each, 0) for each in zip(*last, strict=True))


def _checked_lengths(counts: Symbol, x: Symbol) -> Symbol:
    rounded = cast(counts, "int64")
    bad = (counts != rounded) | (counts < 0) | (counts > length(x, 1))
    tracer().check(bad, counts, f"the length {{}} is not a whole number from 0 to the {x.shape[1]} steps of the batch")
    return rounded


class Lstm(Recurrent, kind="lstm"):
    gates, state_count = 4, 2


class Gru(Recurrent, kind="gru"):
    gates = 3


class Rnn(Recurrent, kind="rnn"):
    activation: Literal["tanh", "relu"] = "tanh"
    gates = 1

    @property
    def cell(self) -> str:
        return self.activation


def _apply(
    kind: type[Recurrent],
    x: Operand,
    hidden: int,
    layers: int,
    bidirectional: bool,
    lengths: Operand | None,
    state: Sequence[Operand],
    name: str | None,
    **more: Any,
) -> tuple[Symbol, ...]:
    sizes = check_int(hidden, "hidden", 1), check_int(layers, "layers", 1)
    op = kind(*sizes, bool(bidirectional), lengths is not None, len(state) > 0, **more)
    inputs = [x, *([] if lengths is None else [lengths]), *state]
    return layer(op, inputs, [None] * (len(op.slots) - len(inputs)), name)


@function
def lstm(
    x: Operand,
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Operand | None = None,
    state: tuple[Operand, Operand] | None = None,
    return_state: bool = False,
    name: str | None = None,
) -> Any:
    """A long short-term memory over (batch, time, features). Gives (batch, time, hidden × directions).

    Steps past a row's entry in `lengths` give zeros, and change no state. `state` is the first (h, c), each
    (layers × directions, batch, hidden). With `return_state`, the result is `(output, (h, c))` with the last ones.
    The parameters are `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0`, `bias_hh_l0` and so on, as in PyTorch.
    """
    require(state is None or (isinstance(state, tuple | list) and len(state) == 2), "state must be a pair (h, c).")
    y, h, c = _apply(Lstm, x, hidden, layers, bidirectional, lengths, state or (), name)
    return (y, (h, c)) if return_state else y


@function
def gru(
    x: Operand,
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Operand | None = None,
    state: Operand | None = None,
    return_state: bool = False,
    name: str | None = None,
) -> Any:
    """A gated recurrent unit, with the settings of `lstm`. Its state is h alone."""
    y, h = _apply(Gru, x, hidden, layers, bidirectional, lengths, () if state is None else [state], name)
    return (y, h) if return_state else y


@function
def rnn(
    x: Operand,
    hidden: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    activation: Literal["tanh", "relu"] = "tanh",
    lengths: Operand | None = None,
    state: Operand | None = None,
    return_state: bool = False,
    name: str | None = None,
) -> Any:
    """A plain recurrent layer, with the settings of `lstm`. Its state is h alone."""
    require(activation in ("tanh", "relu"), f"activation must be 'tanh' or 'relu', not {activation!r:.80}.")
    first = () if state is None else [state]
    y, h = _apply(Rnn, x, hidden, layers, bidirectional, lengths, first, name, activation=activation)
    return (y, h) if return_state else y
