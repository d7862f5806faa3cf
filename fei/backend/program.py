"""What the backend is asked to compile, and what a lowering gives back."""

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
    """A traced graph with static shapes. `updates` gives the next value of each input that holds state.

    Updates take effect all together after a run, and only if the float32 scalar `guard` is not 0.
    """

    outputs: dict[Hashable, Symbol] = field(default_factory=dict)
    updates: dict[Symbol, Symbol] = field(default_factory=dict)
    guard: Symbol | None = None
    trained: set[Symbol] = field(default_factory=set)  # the inputs that training changes, in this step or another

    def roots(self) -> list[Symbol]:
        """Everything that has to be computed."""
        return [*self.outputs.values(), *self.updates.values(), *([] if self.guard is None else [self.guard])]

    def translated(self, new: dict[Symbol, Symbol]) -> Program:
        """The same program in a retraced graph, which keeps the inputs."""
        return Program(
            {key: new[each] for key, each in self.outputs.items()},
            {state: new[each] for state, each in self.updates.items()},
            None if self.guard is None else new[self.guard],
            self.trained,
        )


@dataclass
class Lowered:
    """An ONNX graph, and the names of its outputs. Updates that it does not list, it makes in place."""

    emitter: Emitter = field(default_factory=Emitter)
    types: dict[str, TensorType] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # as the caller wants them, if the graph differs
    outputs: dict[Hashable, str] = field(default_factory=dict)
    updates: dict[Symbol, str] = field(default_factory=dict)
    guard: str | None = None
    kernels: bytes | None = None  # the library that runs generated kernels, if the graph has any
    calls: list[Array] = field(default_factory=list)  # what their nodes point to

    def export(self, value: Symbol | str, type: TensorType) -> str:
        """Make a tensor an output of the graph."""
        name = self.emitter.name(value)
        # An output that is directly an input never fills its buffer.
        if name in self.types or name in self.emitter.inputs or name in self.emitter.initializers:
            name = self.emitter.node("Identity", name)
        self.types[name] = type
        return name

    def model(self) -> onnx.ModelProto:
        """The finished model."""
        return self.emitter.model(self.types)
