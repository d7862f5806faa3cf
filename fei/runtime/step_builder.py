"""Builds a step's program and compiles it."""

import dataclasses
from collections.abc import Container, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from fei.backend.buffers import Buffer, PackedBuffer
from fei.backend.cpu.step import CpuStep
from fei.backend.device import Device
from fei.backend.gpu.step import GpuStep
from fei.backend.program import Program, Rows
from fei.errors import BadInput
from fei.graph.core import Symbol, walk
from fei.graph.symbolic_dim import ASSUMPTIONS, NeedsStaticSizes, SizeValues
from fei.graph.tracer import Check
from fei.graph.types import FLOAT32, Array, DType, TensorType
from fei.graph.variable import Input
from fei.ops.base.elementwise import cast
from fei.passes.patterns.fuse import PatternFuser
from fei.passes.unpadding import unpad


class StepBuilder:
    """Collects a step's outputs and state updates into a `Program`. Use it while its tracer is active."""

    def __init__(self, key: Buffer, *, train: bool, float_type: DType) -> None:
        self.tracer = PatternFuser(train=train, float_type=float_type, checked=True)
        self.program = Program()
        self.traced: dict[Symbol, Symbol] = {}
        self.state = {self.tracer.key: key}
        self.stores: dict[Hashable, Buffer] = {}
        self.feeds: dict[str, TensorType] = {}  # the types of the batch's arrays, with any run-time sizes
        self._symbols = {key: self.tracer.key}
        self._conditions: list[Symbol] = []

    def __getitem__(self, symbol: Symbol) -> Symbol:
        """The traced form of one of the user's symbols."""
        return self.tracer.resolve_weak(self.traced[symbol])

    def read(self, buffer: Buffer, name: str = "state") -> Symbol:
        """The symbol for a buffer's value at the start of a run."""
        if buffer not in self._symbols and isinstance(buffer, PackedBuffer):
            with self.tracer.active():
                rows = buffer.array.op(*(self.read(part, name) for part in buffer.parts))
                self._symbols[buffer] = rows.T if buffer.array.is_transposed else rows
        elif buffer not in self._symbols:
            self._symbols[buffer] = self.tracer.input(name, buffer.type)
            self.state[self._symbols[buffer]] = buffer
        return self._symbols[buffer]

    def update(self, buffer: Buffer, value: Symbol) -> None:
        """Give a buffer its next value, if the run passes its checks."""
        assert value.shape == buffer.type.shape
        self.program.updates[self.read(buffer)] = cast(value, buffer.type.dtype)

    def update_rows(self, buffer: Buffer, ids: Symbol, values: Symbol) -> None:
        """Overwrite some rows of a table, if the run passes its checks. The id -1 is skipped, and no other repeats."""
        assert values.shape == (*ids.shape, buffer.type.shape[1])
        self.program.row_updates[self.read(buffer)] = Rows(ids, cast(values, buffer.type.dtype))

    def update_statistics(self) -> None:
        """Commit the running statistics that the traced layers computed, except those fed with the batch."""
        self.program.updates.update({old: new for old, new in self.tracer.updates.items() if old in self.state})

    def store(self, buffer: Buffer, value: Symbol) -> None:
        """Compute a value straight into a buffer that the step does not read. That happens even if a check fails."""
        assert value.type[:2] == buffer.type[:2]
        self.program.outputs[buffer] = value
        self.stores[buffer] = buffer

    def output(self, key: Hashable, value: Symbol) -> None:
        """Return a value from each run."""
        self.program.outputs[key] = self.tracer.resolve_weak(value)

    def output_symbols(self, symbols: Mapping[str, Symbol]) -> None:
        """Return the values of some of the user's symbols from each run, under their names."""
        for name, symbol in symbols.items():
            self.output(name, self[symbol])

    def require(self, condition: Symbol) -> None:
        """Add a scalar condition to the guard: if it is false, the run updates nothing."""
        self._conditions.append(condition)

    def skip_dead_rows(self, symbols: Iterable[Symbol], feeds: Container[str]) -> None:
        """Compute only the rows that `symbols` read, as the inputs named in `feeds` decide, before any gradient.

        Any other symbol keeps its value, at the cost of computing its part of the graph in full.
        """
        if (assumed := ASSUMPTIONS.get()) is None:
            return
        fed = {x for x in self.traced.values() if isinstance(x.node.op, Input) and x.node.op.name in feeds}
        roots = [*(self.traced[symbol] for symbol in symbols), *self.tracer.updates.values()]
        if new := unpad(self.tracer, roots, fed - self.state.keys()):
            assumed.reads_values = True
            self.traced = {symbol: new.get(x, x) for symbol, x in self.traced.items()}
            self.tracer.updates = {old: new.get(x, x) for old, x in self.tracer.updates.items()}

    def require_static_sizes(self) -> None:
        """Ask for a step that is compiled for this batch's shapes alone."""
        if ASSUMPTIONS.get():
            raise NeedsStaticSizes(frozenset())

    def compile(self, device: Device) -> "CompiledStep":
        """Combine the conditions into the guard, and compile the program for a device."""
        conditions = [*self._conditions, *(cast(check.bad, FLOAT32).sum() == 0 for check in self.tracer.checks)]
        if conditions:
            guard = conditions[0]
            for condition in conditions[1:]:
                guard &= condition
            self.program.guard = cast(guard, FLOAT32)
        return CompiledStep(self, device)


class CompiledStep:
    """A compiled program. It turns a failed run-time check into an error.

    With run-time sizes it leaves that to a static step, whose messages have the sizes in them.
    """

    def __init__(self, builder: StepBuilder, device: Device) -> None:
        self._compile = CpuStep if device.gpu is None else GpuStep
        self.step = self._compile(builder.program, builder.state, builder.stores, device)
        self._assumed, self._state, self._device = ASSUMPTIONS.get(), builder.state, device
        self._checks = [] if self._assumed else builder.tracer.checks
        self.needs_static_checks = bool(self._assumed and builder.tracer.checks)
        self.node_count = len(walk(builder.program.roots()))
        self.has_run_time_sizes = self._assumed is not None
        self.is_random = builder.tracer.key in self.step.reads
        self.types: object = None  # of the batch that it is set to
        self.reads_values = bool(self._assumed and self._assumed.reads_values)

    def resize(self, sizes: SizeValues) -> bool:
        """Set the run-time sizes. Returns False, and changes nothing, if the step is not valid for them."""
        if self._assumed is None:
            return True
        try:
            if not self._assumed.holds(sizes):
                return False
        except (ArithmeticError, IndexError, ValueError):  # a size cannot be computed
            return False
        assert isinstance(self.step, CpuStep)
        self.types = None  # in case of Ctrl-C
        self.step.resize(sizes)
        return True

    def run(self, arrays: Mapping[str, Array]) -> tuple[dict[Any, Array], bool]:
        """The outputs, and whether the step's own conditions held. A batch that fails a layer's check raises."""
        outputs, passed = self.step.run(arrays)
        if not passed:
            for check in self._checks:
                self._explain(check, arrays)
        return outputs, passed

    def _explain(self, check: Check, arrays: Mapping[str, Array]) -> None:
        """Raise if a check failed. A separate program finds the value, so a passing run pays only for one count."""
        program = Program({"bad": check.bad, "values": check.values})
        found, _ = self._compile(program, self._state, {}, dataclasses.replace(self._device, graphs=False)).run(arrays)
        if found["bad"].any():
            value = np.broadcast_to(found["values"], found["bad"].shape)[found["bad"]][0]
            shown = int(value) if np.isfinite(value) and value == np.floor(value) else value
            raise BadInput(f"{check.message.replace('{}', str(shown), 1)}.", location=check.location)
