"""`x[key]`, `x.at[key].set(values)` and `x.at[key].add(values)`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fei.errors import ShapeNotAgree
from fei.graph.core import Operand, Symbol
from fei.graph.op import Op, Slot, function
from fei.graph.types import BOOL, FLOAT32
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import lengths
from fei.ops.keys import decode, encode
from fei.ops.math.logic import where
from fei.ops.tensor.gather_scatter import INDICES
from fei.ops.tensor.indexing import Selection


class Keyed(Op):
    """An operator whose last inputs are the symbols in its key."""

    key: tuple[str, ...]
    leading: ClassVar[int] = 1  # how many inputs come before those

    @property
    def slots(self) -> Sequence[Slot | None]:
        roles = [INDICES if item == "?" else None for item in self.key for _ in range(item.count("?"))]
        return [None] * self.leading + roles

    def accepts(self, count: int) -> bool:
        return count == len(self.slots)


class Index(Keyed, kind="index"):
    rearranges = True

    def expand(self, x: Symbol, *inputs: Symbol) -> Symbol:
        return Selection(x, decode(self.key, inputs)).read()


class Update(Keyed):
    """x with new values at a key. The result has the dtype that x + values would have."""

    leading = 2
    operands, promoted = "same", slice(2)

    def expand(self, x: Symbol, values: Symbol, *inputs: Symbol) -> Symbol:
        if x.dtype == BOOL:
            return self.expand(cast(x, FLOAT32), cast(values, FLOAT32), *inputs) > 0
        selection = Selection(x, decode(self.key, inputs))
        shape = selection.result_shape
        while values.ndim > len(shape) and values.shape[0] == 1:
            values = reshape(values, lengths(values)[1:])
        try:
            values = broadcast_to(values, shape)
        except ShapeNotAgree:
            shown = tuple(each if isinstance(each, int) else None for each in shape)
            raise ShapeNotAgree(f"the values do not broadcast to {shown}, the shape that the index picks") from None
        return x if 0 in values.shape else self.combine(x, selection, values)

    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        """The result, given values in the shape of the selection."""
        raise NotImplementedError


class IndexSet(Update, kind="index_set"):
    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        picked = selection.place(broadcast_to(cast(1, x.dtype), lengths(values)), keep_last=True) > 0
        return where(picked, selection.place(values, keep_last=True), x)


class IndexAdd(Update, kind="index_add"):
    def combine(self, x: Symbol, selection: Selection, values: Symbol) -> Symbol:
        return x + selection.place(values, keep_last=False)


@dataclass(frozen=True, eq=False)
class Part:
    """What `x.at[key]` gives. Its methods give a changed copy of x."""

    x: Operand
    key: tuple[str, ...]
    inputs: Sequence[Symbol]

    def set(self, values: Operand, *, name: str | None = None) -> Symbol:
        """x with `values` at the key. Where an index repeats, the last value stays."""
        return IndexSet(self.key)(self.x, values, *self.inputs, name=name)

    def add(self, values: Operand, *, name: str | None = None) -> Symbol:
        """x with `values` added at the key. Where an index repeats, all its values are added."""
        return IndexAdd(self.key)(self.x, values, *self.inputs, name=name)


@dataclass(frozen=True, eq=False)
class At:
    """What `x.at` gives, waiting for its square brackets."""

    x: Operand

    def __getitem__(self, key: Any) -> Part:
        return Part(self.x, *encode(key))


@function
def index(x: Operand, key: Any, *, name: str | None = None) -> Symbol:
    """x[key], as in NumPy. Bounds may be `sym.size` symbols and arrays may be symbols, but a mask must be constant."""
    items, inputs = encode(key)
    return Index(items)(x, *inputs, name=name)


@function
def at(x: Operand) -> At:
    """`at(x)[key].set(values)` and `at(x)[key].add(values)` give a copy of x with a part changed. Also `x.at`."""
    return At(x)
