"""Runs a program on the CPU."""

import functools
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fei.backend import lower_onnx
from fei.backend.buffers import Buffer, HostBuffer, commit
from fei.backend.device import Device
from fei.backend.memory import Lifetimes
from fei.backend.ort import failure, open_session, runtime, session_options
from fei.backend.program import Lowered, Program
from fei.errors import warn
from fei.forking import ThreadOwner
from fei.graph.core import Node, Symbol
from fei.graph.host_values import HostValue
from fei.graph.symbolic_dim import SizeValues, is_known
from fei.graph.types import Array, is_static, static_shape

# Copying an output of up to this many elements from a fixed buffer is cheaper than binding it at each run.
_SMALL = 4096
_BFLOAT16 = 16  # ONNX's code, since the runtime does not know this NumPy dtype


class CpuStep(ThreadOwner):
    """A compiled program on the CPU, bound to its state.

    `state` gives the buffers behind inputs, and `stores` the buffers that some outputs are written directly into. Every
    other input is fed by name at each run. A step must not run in two threads at once.
    """

    def __init__(
        self, program: Program, state: Mapping[Symbol, Buffer], stores: Mapping[Hashable, Buffer], device: Device
    ) -> None:
        super().__init__()
        from fei.backend.cpu.callbacks import Callbacks  # deferred to keep `import fei` fast

        self._callbacks = Callbacks()
        with self._callbacks.collecting():
            lowered = _lower(program, device)
        self._model, self._kernels = lowered.model().SerializeToString(), lowered.kernels or self._callbacks.library
        self._device, self._shapes = device, lowered.shapes
        self._threads = device.threads if lowered.has_heavy_nodes else 1  # kernels have their own pool
        self._bound_inputs: dict[str, Array] = {}
        self._bound_outputs: dict[str, Array] = {}
        # Only a profile needs the traced graph, which is large.
        self.program, self._sources = (program, lowered.emitter.sources) if device.profile_folder else (Program(), {})
        self._buffers = [*state.values(), *stores.values()]  # the binding holds only their addresses
        self._calls = lowered.calls  # the session holds only their addresses
        self._lifetimes = Lifetimes(lowered)
        self._positions = {name: i for i, name in enumerate(lowered.types)}
        self._feeds: list[tuple[str, str]] = []
        self._host_values: dict[str, HostValue] = {}
        for name, symbol in lowered.emitter.inputs.items():
            if symbol in state:
                self._bound_inputs[name] = state[symbol].view()
            elif isinstance(op := symbol.node.op, HostValue):
                self._host_values[name] = op
            else:
                self._feeds.append((name, symbol.node.op.name))  # type: ignore[attr-defined]
        self.reads = set(lowered.emitter.inputs.values())

        self._types, self._sizes = lowered.types, SizeValues()
        self._small: dict[Hashable, Array] = {}
        self._large: dict[Hashable, str] = {}
        self._unsized: dict[Hashable, str] = {}  # outputs with data-dependent shapes, which the runtime allocates
        for key, name in lowered.outputs.items():
            shape = lowered.types[name].shape
            if key in stores:
                self._reserve(name, stores[key].view())
            elif not all(map(is_known, shape)):
                self._unsized[key] = name
            elif is_static(shape) and math.prod(static_shape(shape)) <= _SMALL:
                self._small[key] = self._reserve(name)
            else:
                self._large[key] = name
        self._guard = None if lowered.guard is None else self._reserve(lowered.guard)
        self._updates = [(name, state[symbol]) for symbol, name in lowered.updates.items()]
        self._row_updates = [(names, state[symbol]) for symbol, names in lowered.row_updates.items()]
        self._options = runtime().RunOptions()
        # The Python wrapper looks this up at each run, and a missing entry costs a slow C++ exception.
        self._options.add_run_config_entry("gpu_graph_id", "0")
        self._open()

    def resize(self, sizes: SizeValues) -> None:
        """Sets the run-time sizes for the next runs."""
        if self.is_inherited:
            self._open()
        self._sizes = sizes
        self._calls.resize(sizes)
        for name, value in self._host_values.items():
            self._bound_inputs[name] = np.asarray(value.compute(sizes), value.type.dtype, order="C")
            self._feed(name, self._bound_inputs[name])
        sizes.arrays = {}  # so that a cached step does not retain its batch

    def peak_bytes(self) -> int:
        """The most memory that a run's tensors take at once, for the current sizes. Its inputs are left out."""
        return self._lifetimes.peak(self._sizes)

    def _reserve(self, name: str, array: Array | None = None) -> Array:
        shape, dtype, _ = self._types[name]
        array = HostBuffer(static_shape(shape), dtype).view() if array is None else array
        self._bound_outputs[name] = array.reshape(static_shape(shape))
        return array.reshape(static_shape(self._shapes.get(name, array.shape)))

    def _open(self) -> None:
        """Creates a session and binds the fixed buffers. A forked child repeats this, to get its own threads."""
        with self.busy:
            options = session_options(self._threads, self._device.profile_folder, spins=not self._calls.vector.size)
            if self._kernels:
                options.register_custom_ops_library(self._kernels)
            self._session = open_session(self._model, options, "CPUExecutionProvider")
            self._binding = self._session.io_binding()
            self._feed = _input_binder(self._binding)
            for name in self._positions:  # results come back in the order that they were first bound
                self._binding.bind_output(name)
            for name, array in self._bound_inputs.items():
                _bind(self._binding.bind_input, name, array)
            for name, array in self._bound_outputs.items():
                _bind(self._binding.bind_output, name, array)
            self.is_inherited = False

    def run(self, arrays: Mapping[str, Array]) -> tuple[dict[Any, Array], bool]:
        """Runs the step on contiguous arrays of the exact types. Returns the outputs, and whether updates applied."""
        if self.is_inherited:
            self._open()
        for name, feed in self._feeds:
            self._feed(name, arrays[feed])
        outputs = {key: self._fresh_output(name) for key, name in self._large.items()}
        pending = [functools.partial(buffer.write, self._fresh_output(name)) for name, buffer in self._updates]
        for names, buffer in self._row_updates:
            pending.append(functools.partial(buffer.write_rows, *map(self._fresh_output, names)))
        for name in self._unsized.values():
            self._binding.bind_output(name)
        with self.busy:
            self._callbacks.errors.clear()
            try:
                self._session.run_with_iobinding(self._binding, self._options)
            except RuntimeError as error:
                if not self._callbacks.errors:
                    raise failure("the runtime failed", error) from None
            if self._callbacks.errors:
                raise self._callbacks.errors.pop()
            passed = self._guard is None or bool(self._guard)
            if passed and pending:
                commit(pending)
        for key, array in self._small.items():
            outputs[key] = array.copy()
        for key, name in self._unsized.items():
            outputs[key] = self._binding.get_outputs()[self._positions[name]].numpy().copy()
        return outputs, passed

    def _fresh_output(self, name: str) -> Array:
        shape, dtype, _ = self._types[name]
        array = np.empty([self._sizes[dim] for dim in shape], dtype)
        _bind(self._binding.bind_output, name, array)
        return array.reshape([self._sizes[dim] for dim in self._shapes.get(name, shape)])

    def timings(self) -> list[tuple[Node | None, float]]:
        """Ends profiling. Returns the median seconds of each ONNX node, with its traced node if it has one."""
        times, end = defaultdict(list), 0
        events = json.loads(Path(self._session.end_profiling()).read_text("utf-8", "replace"))
        for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
            if event.get("cat") == "Node" and event["ts"] >= end:  # a loop's time includes that of its body's nodes
                end = event["ts"] + event["dur"]
                times[event["name"].removesuffix("_kernel_time")].append(event["dur"] / 1e6)
        return [(self._sources.get(name), statistics.median(samples[1:] or samples)) for name, samples in times.items()]


def _bind(bind: Any, name: str, array: Array) -> None:
    dtype = _BFLOAT16 if array.dtype.kind == "V" else array.dtype
    bind(name, "cpu", 0, dtype, array.shape, array.__array_interface__["data"][0])


def _input_binder(binding: Any) -> Callable[[str, Array], None]:
    """A function that binds an input without keeping a reference, so that cached steps do not retain their batches."""
    # The private C++ binding saves 5% of a small prediction. If it goes, a test fails and the public call is used.
    inner = getattr(binding, "_iobinding", None)
    return functools.partial(_bind, binding.bind_input) if inner is None else inner.bind_input


def takes_run_time_sizes(device: Device) -> bool:
    """Whether a step on this device may leave sizes to run time. A profile needs numbers to count operations."""
    from fei.backend.cpu import jit

    return device.gpu is None and not device.profile_folder and jit.available()


def _lower(program: Program, device: Device) -> Lowered:
    from fei.backend.cpu import jit, lowering  # deferred to keep `import fei` fast

    if jit.available():
        try:
            # A batch-tiled group is one node for several layers, so a profile could not separate them.
            return lowering.lower(program, device.threads, batch_tiling=not device.profile_folder)
        except lowering.CompilerFailed as error:
            warn(f"fei runs this step on plain ONNX, which is slower. {error}")
    return lower_onnx.lower(program)
