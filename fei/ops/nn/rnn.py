"""Recurrent layers (LSTM, GRU and Elman RNN), with PyTorch's formulas and parameter layout.

A layer (`Recurrent`) decomposes into one `RNNScan` for each level and direction. A scan projects all its inputs
at once and runs `FusedRNN` over time, whose backward pass is `RNNGrad`. Within a step, x is the projected input
and u the projected previous state.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, lift, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import is_known, nominal
from fei.graph.tracer import tracer
from fei.graph.types import Shape, TensorType, agree, element_count, static_shape
from fei.graph.validation import check_int
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import Transpose, broadcast_to, filled_like, reshape, transpose
from fei.ops.base.size import length, lengths
from fei.ops.base.variables import check_parameters, layer
from fei.ops.control.scan import scan
from fei.ops.math.hyperbolic import tanh
from fei.ops.math.logic import where
from fei.ops.nn.activation import relu, sigmoid
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherRows, ScatterRows, as_integers, is_integer_in
from fei.ops.tensor.slicing import concatenate, flip_axis, slice_axis, split_axis

Symbols = Sequence[Symbol]
Outputs = tuple[Symbol, ...]
Types = tuple[TensorType, ...]


# For each cell type, the ONNX operator and the permutation from PyTorch's gate order to ONNX's.
_ONNX_CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "tanh": ("RNN", [0]), "relu": ("RNN", [0])}
_ONNX_ATTRIBUTES: dict[str, dict[str, Any]] = {"gru": {"linear_before_reset": 1}, "relu": {"activations": ["Relu"]}}


def _blocks(x: Symbol, count: int) -> Symbols:
    return split_axis(x, -1, [length(x, -1) // count] * count) if x.ndim else [x] * count


def _cell_forward(cell: str, x: Symbol, u: Symbol, old: Symbols) -> tuple[Symbol, Symbols]:
    """One time step. Returns the activated gates, which the backward pass needs, and the next state."""
    if cell == "lstm":
        z = _blocks(x + u, 4)
        i, f, g, o = sigmoid(z[0]), sigmoid(z[1]), tanh(z[2]), sigmoid(z[3])
        c = f * old[1] + i * g
        return concatenate([i, f, g, o], -1), (o * tanh(c), c)
    if cell == "gru":
        xs, us = _blocks(x, 3), _blocks(u, 3)
        reset, update = sigmoid(xs[0] + us[0]), sigmoid(xs[1] + us[1])
        candidate = tanh(xs[2] + reset * us[2])
        return concatenate([reset, update, candidate, us[2]], -1), (candidate + update * (old[0] - candidate),)
    h = tanh(x + u) if cell == "tanh" else relu(x + u)
    return h, (h,)


def _cell_backward(cell: str, gates: Symbol, old: Symbols, dgates: Symbol, dnew: Symbols) -> tuple[Symbols, Symbols]:
    """The VJP of `_cell_forward`. Returns [dx], or [dx, du] for a GRU, and the cotangents of the old state."""
    if cell == "lstm":
        (i, f, g, o), dblocks = _blocks(gates, 4), _blocks(dgates, 4)
        tanh_c = tanh(f * old[1] + i * g)
        dc = dnew[1] + dnew[0] * o * (1 - tanh_c * tanh_c)
        parts = [dc * g, dc * old[1], dc * i, dnew[0] * tanh_c]
        slopes = [i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o)]
        dx = concatenate([(a + b) * slope for a, b, slope in zip(parts, dblocks, slopes, strict=True)], -1)
        return [dx], (filled_like(dc, 0), dc * f)
    if cell == "gru":
        (reset, update, candidate, from_state), dblocks = _blocks(gates, 4), _blocks(dgates, 4)
        dz = (dnew[0] * (1 - update) + dblocks[2]) * (1 - candidate * candidate)
        dreset = (dz * from_state + dblocks[0]) * reset * (1 - reset)
        dupdate = (dnew[0] * (old[0] - candidate) + dblocks[1]) * update * (1 - update)
        sides = [concatenate([dreset, dupdate, last], -1) for last in (dz, dz * reset + dblocks[3])]
        return sides, (dnew[0] * update,)
    dz = dnew[0] + dgates
    return [dz * (1 - gates * gates) if cell == "tanh" else where(gates > 0, dz, 0)], (filled_like(dz, 0),)


class RNNBase(Op):
    """Base class for the recurrent primitives. `cell` is "lstm", "gru", "tanh" or "relu".

    Where the mask `active`, (time, batch, 1), is false, a sample's state is unchanged and its output and gates are 0.
    A scalar mask means true everywhere. A scalar bias or cotangent means zero.
    """

    cell: str

    @property
    def state_count(self) -> int:
        return 2 if self.cell == "lstm" else 1

    @property
    def blocks(self) -> int:
        """The number of hidden-sized blocks in x and in u."""
        return {"lstm": 4, "gru": 3}.get(self.cell, 1)

    @property
    def saved_blocks(self) -> int:
        """The number of hidden-sized blocks in the gates saved for the backward pass."""
        return 4 if self.blocks > 1 else 1


class FusedRNN(RNNBase):
    """The forward recurrence. Returns each step's output, the final state, and each step's gates and input state."""

    @property
    def output_count(self) -> int:
        return 2 + 2 * self.state_count

    def infer(self, xs: Symbol, weight: Symbol, bias: Symbol, active: Symbol, *initial: Symbol) -> Types:
        shape, n = initial[0].shape, self.state_count
        state, history = TensorType(shape, xs.dtype), TensorType((xs.shape[0], *shape), xs.dtype)
        gates = TensorType((*xs.shape[:2], shape[1] * self.saved_blocks), xs.dtype)
        return history, *[state] * n, gates, *[history] * n

    def expand(self, xs: Symbol, weight: Symbol, bias: Symbol, active: Symbol, *initial: Symbol) -> Outputs:
        def step(state: Symbols, rows: Symbols) -> tuple[Symbols, Symbols]:
            x, mask = rows
            gates, new = _cell_forward(self.cell, x, _add_optional(state[0] @ weight.T, bias), state)
            kept = [_masked(mask, *pair) for pair in zip(new, state, strict=True)]
            return kept, (_masked(mask, new[0], 0), _masked(mask, gates, 0), *state)

        state, (y, *saved) = _scan_steps(step, initial, (xs, active))
        return y, *state, *saved

    def gradient(self, cotangents: Sequence[Symbol | None], outputs: Symbols, *inputs: Symbol) -> list[Symbol | None]:
        (_, weight, bias, active), n = inputs[:4], self.state_count
        gates, *before = outputs[1 + n :]
        filled = [cast(0, weight.dtype) if cotangent is None else cotangent for cotangent in cotangents]
        results = RNNGrad(self.cell).apply(weight, active, gates, *before, *filled)
        du = results[-n - 1]
        # One tall matmul sums over all steps.
        dweight = reshape(du, (-1, length(weight, 0))).T @ reshape(before[0], (-1, length(weight, 1)))
        return [results[0], dweight, du if bias.ndim else None, None, *results[-n:]]


class RNNGrad(RNNBase):
    """The backward pass (VJP) of `FusedRNN`: backpropagation through time.

    The inputs are the weight, the mask, the saved gates and states, and the cotangents of all outputs of `FusedRNN`.
    Returns dx for every step, du if the cell is a GRU (otherwise du = dx), and the cotangent of the initial state.
    """

    @property
    def output_count(self) -> int:
        return 1 + (self.cell == "gru") + self.state_count

    def is_primitive(self, *inputs: Symbol) -> bool:
        return True

    def infer(self, weight: Symbol, active: Symbol, gates: Symbol, *rest: Symbol) -> Types:
        side = TensorType((*gates.shape[:2], weight.shape[0]), gates.dtype)
        state = TensorType(rest[0].shape[1:], gates.dtype)
        return *[side] * (self.output_count - self.state_count), *[state] * self.state_count

    def expand(self, weight: Symbol, active: Symbol, gates: Symbol, *rest: Symbol) -> Outputs:
        n = self.state_count
        before, (dy, *dfinal), dsaved = rest[:n], rest[n : 2 * n + 1], rest[2 * n + 1 :]

        def step(dstate: Symbols, rows: Symbols) -> tuple[Symbols, Symbols]:
            mask, saved, dh, dgates, *states = rows
            dnew = [_add_optional(dstate[0], dh), *dstate[1:]]
            sides, dold = _cell_backward(self.cell, saved, states[n:], dgates, dnew)
            sides = [_masked(mask, side, 0) for side in sides]
            dold = [_add_optional(_masked(mask, a, b), c) for a, b, c in zip(dold, dstate, states[:n], strict=True)]
            return [dold[0] + sides[-1] @ weight, *dold[1:]], sides

        last = [broadcast_to(dh, lengths(before[0])[1:]) for dh in dfinal]
        dinitial, sides = _scan_steps(step, last, (active, gates, dy, *dsaved, *before), reverse=True)
        return *sides, *dinitial


def _masked(active: Symbol, new: Symbol, old: Symbol | int) -> Symbol:
    return where(active, new, old) if active.ndim else new


def _add_optional(x: Symbol, other: Symbol) -> Symbol:
    return x + other if other.ndim else x


def _scan_steps(
    step: Callable[[Symbols, Symbols], tuple[Symbols, Symbols]], state: Symbols, xs: Symbols, reverse: bool = False
) -> tuple[Symbols, Symbols]:
    """A scan in which a scalar among `xs` is the same in every step."""

    def with_scalars(state: Symbols, rows: Sequence[Symbol | None]) -> tuple[Symbols, Symbols]:
        return step(state, [x if row is None else row for x, row in zip(xs, rows, strict=True)])

    return scan(with_scalars, state, [x if x.ndim else None for x in xs], reverse=reverse)


class RNNScan(RNNBase):
    """One layer in one direction, on (time, batch, features). Returns each step's output, then the final state.

    The inputs are x, the sequence lengths (a scalar for none), the four parameters, and the initial state.
    """

    reverse: bool = False
    emits_float64 = False

    @property
    def output_count(self) -> int:
        return 1 + self.state_count

    def infer(self, x: Symbol, counts: Symbol, *rest: Symbol) -> tuple[TensorType, ...]:
        if x.ndim != 3 or rest[1].ndim != 2:
            raise ShapeError("it needs sequences with 3 axes, and a matrix of weights for the state")
        (_, batch, features), hidden = x.shape, rest[1].shape[1]
        rows, state = self.blocks * hidden, TensorType((batch, hidden), x.dtype)
        expected: list[tuple[str, Shape]] = [
            ("lengths", (batch,) if counts.ndim else ()),
            ("weights for the input", (rows, features)),
            ("weights for the state", (rows, hidden)),
            *[("biases", (rows,))] * 2,
            *[("first state", state.shape)] * self.state_count,
        ]
        for tensor, (name, shape) in zip((counts, *rest), expected, strict=True):
            if not agree(tensor.shape, shape):
                raise ShapeError(f"in each direction its {name} would need the shape {shape}, not {tensor.shape}")
        return TensorType((x.shape[0], *state.shape), x.dtype), *[state] * self.state_count

    def expand(self, x: Symbol, counts: Symbol, *rest: Symbol) -> tuple[Symbol, ...]:
        input_weight, state_weight, input_bias, state_bias, *initial = rest
        self.infer(x, counts, *rest)
        active = lift(True)
        if counts.ndim:
            active = reshape(Iota()(length(x, 0)), (-1, 1, 1)) < reshape(counts, (-1, 1))
        if self.cell != "gru":  # a GRU's reset gate scales only the state's bias
            input_bias, state_bias = input_bias + state_bias, cast(0, x.dtype)
        xs = self.project(x, active, input_weight, input_bias)
        y, *others = FusedRNN(self.cell).apply(xs, state_weight, state_bias, self.in_scan_order(active), *initial)
        return self.in_scan_order(y), *others[: self.state_count]

    def project(self, x: Symbol, active: Symbol, weight: Symbol, bias: Symbol) -> Symbol:
        """x @ weight.T + bias. Unused inputs are zeroed, since a NaN there would reach the weight's gradient."""
        if (lookup := _small_embedding(x)) is None:
            return self.in_scan_order(where(active, x, 0) if active.ndim else x) @ weight.T + bias
        table, ids = lookup
        uses = broadcast_to(cast(active, x.dtype), (length(x, 0), length(x, 1), 1))
        table = where(ScatterRows(0)(uses, ids, length(table, 0)) > 0, table, 0)
        return GatherRows(0)(table @ weight.T + bias, self.in_scan_order(ids))

    def in_scan_order(self, x: Symbol) -> Symbol:
        return flip_axis(x, 0) if self.reverse and x.ndim else x

    def emit(self, onnx: Emitter, x: Symbol, counts: Symbol, *rest: Symbol) -> list[str]:
        (op_type, gates), (hidden,) = _ONNX_CELLS[self.cell], static_shape(rest[1].shape[1:])
        order = (np.array(gates)[:, None] * hidden + np.arange(hidden)).ravel()
        input_weight, state_weight, *biases = (onnx.node("Gather", tensor, order[None]) for tensor in rest[:4])
        attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "reverse" if self.reverse else "forward"}
        attributes |= _ONNX_ATTRIBUTES.get(self.cell, {})
        y, *last = onnx.node_with_outputs(
            self.output_count,
            op_type,
            x,
            input_weight,
            state_weight,
            onnx.node("Concat", *biases, axis=1),
            onnx.node("Cast", counts, to=np.dtype("int32")) if counts.ndim else "",
            *(onnx.node("Unsqueeze", tensor, [0]) for tensor in rest[4:]),
            **attributes,
        )
        last = [onnx.node("Squeeze", tensor, [0]) for tensor in last]
        if counts.ndim:  # ONNX Runtime gives a zero state for an empty sequence
            is_empty = onnx.node("Equal", onnx.node("Reshape", counts, [-1, 1]), np.array(0))
            last = [onnx.node("Where", is_empty, *pair) for pair in zip(rest[4:], last, strict=True)]
        return [onnx.node("Squeeze", y, [1]), *last]


def _small_embedding(x: Symbol) -> tuple[Symbol, Symbol] | None:
    """The table and ids, if x is an embedding with far fewer rows than ids, as for characters.

    Projecting the table is then less work than projecting each copy of its rows.
    """
    if x.node.op != Transpose((1, 0, 2)) or (lookup := x.node.inputs[0].node).op != GatherRows(0):
        return None
    table, ids = lookup.inputs
    rows, count = table.shape[0], element_count(ids.shape)
    is_small = is_known(rows) and is_known(count) and 2 * nominal(rows) <= nominal(count)
    return (table, ids.T) if table.ndim == 2 and is_small else None


class Recurrent(Op):
    """Base class for recurrent layers. The inputs are x, the optional lengths and initial state, and the parameters."""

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
            raise ShapeError("it must be (batch, time, features)")
        shapes: list[Shape | None] = [None, *[x.shape[:1]] * self.has_lengths]
        shapes += [(self.layers * self.directions, x.shape[0], self.hidden)] * (self.has_state * self.state_count)
        rows = self.gates * self.hidden
        for level in range(self.layers):
            features = self.hidden * self.directions if level else x.shape[2]
            shapes += [(rows, features), (rows, self.hidden), (rows,), (rows,)] * self.directions
        return shapes

    def expand(self, x: Symbol, *others: Symbol) -> tuple[Symbol, ...]:
        check_parameters(self, [x, *others])
        rest, scans, batch = list(others), self.layers * self.directions, length(x, 0)
        counts = _checked_lengths(rest.pop(0), x) if self.has_lengths else lift(0)
        zeros = broadcast_to(cast(0, x.dtype), (batch, self.hidden))
        initial = [[zeros] * self.state_count] * scans
        if self.has_state:
            given = [rest.pop(0) for _ in range(self.state_count)]
            if not all(agree(part.shape, (scans, *zeros.shape)) for part in given):
                raise ShapeError(f"its state would need the shape {(scans, *zeros.shape)}")
            initial = [[reshape(slice_axis(x, 0, i, 1), (batch, self.hidden)) for x in given] for i in range(scans)]

        x, last = transpose(x, (1, 0, 2)), []
        for level in range(self.layers):
            outputs = []
            for i in range(level * self.directions, (level + 1) * self.directions):
                direction = RNNScan(self.cell, reverse=bool(i % self.directions))
                y, *state = direction.apply(x, counts, *rest[4 * i : 4 * i + 4], *initial[i])
                outputs.append(y)
                last.append([reshape(part, (1, batch, self.hidden)) for part in state])
            x = concatenate(outputs, 2)
        return transpose(x, (1, 0, 2)), *(concatenate(part, 0) for part in zip(*last, strict=True))


def _checked_lengths(counts: Symbol, x: Symbol) -> Symbol:
    message = f"the length {{}} is not a whole number from 0 to the {x.shape[1]} steps of the batch"
    tracer().check(~is_integer_in(counts, 0, length(x, 1) + 1), counts, message)
    return as_integers(counts)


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


def _recurrent_layer(
    kind: type[Recurrent],
    x: Operand,
    hidden: int,
    layers: int,
    bidirectional: bool,
    lengths: Operand | None,
    state: Sequence[Operand],
    name: str | None,
    **attributes: Any,
) -> tuple[Symbol, ...]:
    sizes = check_int(hidden, "hidden", 1), check_int(layers, "layers", 1)
    op = kind(*sizes, bool(bidirectional), lengths is not None, len(state) > 0, **attributes)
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
    """A long short-term memory (LSTM) layer.

    Args:
        x: (batch, time, features).
        hidden: The size of the hidden state.
        layers: The number of stacked layers.
        bidirectional: Whether each layer also runs backward in time, so that there are 2 directions.
        lengths: The sequence lengths, (batch,). Later steps output zeros and leave the state unchanged.
        state: The initial (h, c), each (layers × directions, batch, hidden). The default is zeros.
        return_state: Whether to return the final state too.

    Parameters created:
        <name>.weight_ih_l0: (4 × hidden, features), for the input, forget, cell and output gates.
        <name>.weight_hh_l0: (4 × hidden, hidden).
        <name>.bias_ih_l0, <name>.bias_hh_l0: (4 × hidden,).
        As in PyTorch, further layers end in `_l1` and so on, and the backward direction adds `_reverse`. All are
            initially uniform in ±1 / √hidden.

    Returns:
        (batch, time, directions × hidden), or with `return_state`, `(output, (h, c))`.

    Example:
        >>> y, (h, c) = sym.lstm(sym.variable("x", shape=(8, 5, 3)), 16, bidirectional=True, return_state=True)
        >>> y.shape, h.shape
        ((8, 5, 32), (2, 8, 16))
    """
    require(state is None or (isinstance(state, tuple | list) and len(state) == 2), "state must be a pair (h, c).")
    y, h, c = _recurrent_layer(Lstm, x, hidden, layers, bidirectional, lengths, state or (), name)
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
    """A gated recurrent unit (GRU) layer.

    Args:
        x: (batch, time, features).
        hidden: The size of the hidden state.
        layers: The number of stacked layers.
        bidirectional: Whether each layer also runs backward in time, so that there are 2 directions.
        lengths: The sequence lengths, (batch,). Later steps output zeros and leave the state unchanged.
        state: The initial h, (layers × directions, batch, hidden). The default is zeros.
        return_state: Whether to return the final state too.

    Parameters created:
        Those of `lstm`, with 3 × hidden rows: the reset, update and candidate gates.

    Returns:
        (batch, time, directions × hidden), or with `return_state`, `(output, h)`.

    Example:
        >>> sym.gru(sym.variable("x", shape=(8, 5, 3)), 16).shape
        (8, 5, 16)
    """
    y, h = _recurrent_layer(Gru, x, hidden, layers, bidirectional, lengths, () if state is None else [state], name)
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
    """An Elman RNN layer: h = activation(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh).

    Args:
        x: (batch, time, features).
        hidden: The size of the hidden state.
        layers: The number of stacked layers.
        bidirectional: Whether each layer also runs backward in time, so that there are 2 directions.
        lengths: The sequence lengths, (batch,). Later steps output zeros and leave the state unchanged.
        activation: "tanh" or "relu".
        state: The initial h, (layers × directions, batch, hidden). The default is zeros.
        return_state: Whether to return the final state too.

    Parameters created:
        Those of `lstm`, with `hidden` rows.

    Returns:
        (batch, time, directions × hidden), or with `return_state`, `(output, h)`.

    Example:
        >>> sym.rnn(sym.variable("x", shape=(8, 5, 3)), 16, layers=2).shape
        (8, 5, 16)
    """
    require(activation in ("tanh", "relu"), f"activation must be 'tanh' or 'relu', not {activation!r:.80}.")
    initial = () if state is None else [state]
    y, h = _recurrent_layer(Rnn, x, hidden, layers, bidirectional, lengths, initial, name, activation=activation)
    return (y, h) if return_state else y
