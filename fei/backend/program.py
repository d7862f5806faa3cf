"""The backend's input (`Program`) and the result of lowering it (`Lowered`)."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

import numpy as np

from fei.graph.core import Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import Dim, SizeValues, SymbolicDim
from fei.graph.types import Shape, TensorType

if TYPE_CHECKING:
    import onnx

T = TypeVar("T")


class Rows(NamedTuple, Generic[T]):
    """Some rows of a table: `ids` is (n,) and `values` is (n, width). The id -1 marks a place that holds no row."""

    ids: T
    values: T


@dataclass
class Program:
    """A traced graph: its outputs, and the next value of each input that holds state.

    The `updates` take effect together after a run. `guard` is the skip-update predicate: a float32 scalar that cancels
    all updates if it is 0. `row_updates` overwrite only some rows of a table, and none of them twice.
    """

    outputs: dict[Hashable, Symbol] = field(default_factory=dict)
    updates: dict[Symbol, Symbol] = field(default_factory=dict)
    guard: Symbol | None = None
    trained: set[Symbol] = field(default_factory=set)  # the inputs that training changes, in this step or another
    row_updates: dict[Symbol, Rows[Symbol]] = field(default_factory=dict)

    def roots(self) -> list[Symbol]:
        """Every value that must be computed."""
        return [*self.results(), *self.updates.values()]

    def results(self) -> list[Symbol]:
        """The values that must be in memory at the end of a run: all roots but the updates, which may be fused."""
        rows = (x for rows in self.row_updates.values() for x in rows)
        return [*self.outputs.values(), *rows, *([] if self.guard is None else [self.guard])]

    def translated(self, mapping: dict[Symbol, Symbol]) -> Program:
        """The same program with its values mapped into a retraced graph, which has the same inputs."""
        return Program(
            {key: mapping[value] for key, value in self.outputs.items()},
            {state: mapping[value] for state, value in self.updates.items()},
            None if self.guard is None else mapping[self.guard],
            self.trained,
            {table: Rows(mapping[ids], mapping[values]) for table, (ids, values) in self.row_updates.items()},
        )


class CallTable:
    """The call descriptors that kernel nodes point to, in one vector whose address never changes."""

    def __init__(self, fields: Sequence[Dim] = ()) -> None:
        self.vector = np.array([0 if type(field) is SymbolicDim else field for field in fields], np.int64)
        self._positions = np.flatnonzero([type(field) is SymbolicDim for field in fields])
        self._dims: dict[Dim, int] = {}
        self._choices = np.array(
            [self._dims.setdefault(fields[i], len(self._dims)) for i in map(int, self._positions)], np.intp
        )

    def resize(self, sizes: SizeValues) -> None:
        """Fill in the fields that depend on run-time sizes."""
        self.vector[self._positions] = np.array([sizes[dim] for dim in self._dims], np.int64)[self._choices]


@dataclass
class Lowered:
    """A lowered program: an ONNX graph and the names of its outputs. Unlisted updates are made in place."""

    emitter: Emitter = field(default_factory=Emitter)
    types: dict[str, TensorType] = field(default_factory=dict)
    shapes: dict[str, Shape] = field(default_factory=dict)  # the caller's shapes, where the graph's differ
    sizes: dict[str, Dim] = field(default_factory=dict)  # the bytes of kernels' results, and of their nodes' scratch
    outputs: dict[Hashable, str] = field(default_factory=dict)
    updates: dict[Symbol, str] = field(default_factory=dict)
    row_updates: dict[Symbol, Rows[str]] = field(default_factory=dict)
    guard: str | None = None
    kernels: bytes | None = None  # the library that runs generated kernels, if the graph has any
    has_heavy_nodes: bool = True  # whether any standard node would gain from threads of the session's own
    calls: CallTable = field(default_factory=CallTable)

    def export(self, value: Symbol | str, type: TensorType) -> str:
        """Make a tensor an output of the graph."""
        name = self.emitter.name(value)
        # ONNX Runtime does not fill the bound buffer of an output that is also an input.
        if name in self.types or name in self.emitter.inputs or name in self.emitter.initializers:
            name = self.emitter.node("Identity", name)
        self.types[name] = type
        return name

    def model(self) -> onnx.ModelProto:
        """The finished model."""
        return self.emitter.model(self.types)
