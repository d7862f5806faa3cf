"""The loop over time inside a recurrent layer, and the loop back through it.

Each stays one operator, so that a backend can run it as one kernel. Elsewhere they are unrolled.
Time is the first axis. At each step a cell is given x, the projected input, and u = h @ weight.T + bias.
Both are in blocks of h's width, as are the gates, which the cell keeps for the way back.
"""

from collections.abc import Sequence

from fei.graph.core import Symbol
from fei.graph.op import Op
from fei.graph.types import TensorType, static_shape
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, filled_like, reshape
from fei.ops.base.size import length, lengths
from fei.ops.math.logic import where
from fei.ops.nn.activation import relu, sigmoid
from fei.ops.tensor.slicing import concatenate, split_axis
from fei.ops.trigonometry import tanh

Symbols = Sequence[Symbol]
Outputs = tuple[Symbol, ...]
Types = tuple[TensorType, ...]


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
    def kept_blocks(self) -> int:
        """In the gates."""
        return 4 if self.blocks > 1 else 1


class Recur(Loop):
    """Gives every step's output, the last state, every step's gates, and the state before every step."""

    @property
    def output_count(self) -> int:
        return 2 + 2 * self.state_count

    def infer(self, xs: Symbol, weight: Symbol, bias: Symbol, running: Symbol, *first: Symbol) -> Types:
        shape, n = first[0].shape, self.state_count
        state, history = TensorType(shape, xs.dtype), TensorType((xs.shape[0], *shape), xs.dtype)
        gates = TensorType((*xs.shape[:2], shape[1] * self.kept_blocks), xs.dtype)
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
        results = RecurBack(self.cell).apply(weight, running, gates, *before, *given)
        for_u = results[-n - 1]
        # One tall product covers all the steps.
        for_weight = reshape(for_u, (-1, length(weight, 0))).T @ reshape(before[0], (-1, length(weight, 1)))
        return [results[0], for_weight, for_u if bias.ndim else None, None, *results[-n:]]


class RecurBack(Loop):
    """Takes the gates and states that `Recur` kept, then the heads of all its outputs.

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
