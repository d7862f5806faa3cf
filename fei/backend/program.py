"""The backend's input (`Program`) and the result of lowering it (`Lowered`)."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fei.graph.core import Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Array, TensorType

if TYPE_CHECKING:
    import onnx


@dataclass
class Program:
    """A traced graph with static shapes: its outputs, and the next value of each input that holds state.

    The `updates` take effect together after a run. `guard` is the skip-update predicate: a float32 scalar that cancels
    all updates if it is 0.
    """

    outputs: dict[Hashable, Symbol] = field(default_factory=dict)
    updates: dict[Symbol, Symbol] = field(default_factory=dict)
    guard: Symbol | None = None
    trained: set[Symbol] = field(default_factory=set)  # the inputs that training changes, in this step or another

    def roots(self) -> list[Symbol]:
        """Every value that must be computed."""
        return [*self.outputs.values(), *self.updates.values(), *([] if self.guard is None else [self.guard])]

    def translated(self, mapping: dict[Symbol, Symbol]) -> Program:
        """The same program with its values mapped into a retraced graph, which has the same inputs."""
        return Program(
            {key: mapping[value] for key, value in self.outputs.items()},
            {state: mapping[value] for state, value in self.updates.items()},
            None if self.guard is None else mapping[self.guard],
            self.trained,
        )


@dataclass
class Lowered:
    """A lowered program: an ONNX graph and the names of its outputs. Unlisted updates are made in place."""

    emitter: Emitter = field(default_factory=Emitter)
    types: dict[str, TensorType] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the caller's shapes, where the graph's differ
    outputs: dict[Hashable, str] = field(default_factory=dict)
    updates: dict[Symbol, str] = field(default_factory=dict)
    guard: str | None = None
    kernels: bytes | None = None  # the library that runs generated kernels, if the graph has any
    calls: list[Array] = field(default_factory=list)  # the call descriptors that kernel nodes point to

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
