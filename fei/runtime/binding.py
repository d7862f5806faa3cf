"""A graph with its parameters, and the compiled steps that run on them."""

import contextlib
import gc
import hashlib
import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fei import forking
from fei.backend.buffers import Buffer, HostBuffer
from fei.backend.device import Device
from fei.errors import BadArgument
from fei.graph.core import Node, Role, Symbol, walk
from fei.graph.graph import Graph
from fei.graph.shape_inference import trace
from fei.graph.types import Array, TensorType, static_shape
from fei.graph.validation import check_int
from fei.graph.variable import Variable
from fei.init import InitializerLike
from fei.runtime.initialization import create_buffers
from fei.runtime.inputs import Inputs, InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.parameter import Kind, Parameter
from fei.runtime.step_builder import CompiledStep, StepBuilder

# Each step is for one set of input shapes. Steps share their working memory, but each holds a pool of threads.
MAX_STEPS = 64


class Binding:
    """What an executor and a module have in common. `parameters` leaves out the inputs."""

    def __init__(
        self,
        symbols: Iterable[Symbol],
        *,
        data: InputShapes = (),
        labels: InputShapes = (),
        params: Mapping[str, ArrayLike] | None = None,
        initializers: Mapping[str, InitializerLike] | None = None,
        default_initializer: InitializerLike | None = None,
        fixed: Patterns = (),
        freeze_statistics: bool = True,
        trainable: bool = True,
        share: "Binding | None" = None,
        device: Device,
        seed: int = 0,
    ) -> None:
        if share and share.device.gpu != device.gpu:
            raise BadArgument(f"a module on {device} cannot share the parameters of one on {share.device}.")
        self.graph = graph = Graph(symbols)
        self.inputs = Inputs(graph, data, labels)
        self.device: Device = device
        self.seed = check_int(seed, "seed", 0)
        self.replica = 0  # each draws noise of its own
        self.draws = {"train": 0, "eval": 0}  # apart, so that a prediction never changes what training does next
        names = dict.fromkeys(name for name in graph.variables if name not in self.inputs.names)
        self.fixed = select(fixed, names, graph, "fixed") | {n for n in names if not graph.variable(n).trainable}
        self.freeze_statistics = freeze_statistics
        self.shared: dict[str, Buffer] = share._lend(graph, names) if share else {}
        buffers = create_buffers(
            graph,
            self.inputs,
            shared=self.shared,
            params=params,
            initializers=initializers,
            default_initializer=default_initializer,
            seed=self.seed,
            gpu=device.gpu,
        )
        self.parameters = {
            name: Parameter(name, self._kind(name, each, trainable), each) for name, each in buffers.items()
        }
        self.trained = {name: each for name, each in self.parameters.items() if each.kind is Kind.GRADIENT}
        self.lock: threading.RLock = share.lock if share else forking.lock()
        self._frozen = {node for node in graph.nodes if freeze_statistics and self._is_frozen(node)}
        self._key = HostBuffer((2,), np.dtype("uint32"))
        self._steps: OrderedDict[Hashable, CompiledStep] = OrderedDict()

    def _lend(self, graph: Graph, names: Iterable[str]) -> dict[str, Buffer]:
        """The buffers for another graph's variables: the very same ones, or those that the user named alike."""
        lent = {}
        for name in names:
            node = graph.variables[name]
            mine = self.graph.names.get(node)
            if mine is None and name in self.parameters and node.outputs[0].name:
                mine = self.graph.variables[name].outputs[0].name
            if mine in self.parameters:
                lent[name] = self.parameters[mine].buffer
        return lent

    def _kind(self, name: str, buffer: Buffer, trainable: bool) -> Kind:
        if self.graph.is_auxiliary(name):
            return Kind.AUXILIARY
        return Kind.GRADIENT if trainable and name not in self.fixed and buffer.type.dtype.kind == "f" else Kind.FIXED

    def _is_frozen(self, node: Node) -> bool:
        """Whether a layer keeps running statistics, and has only fixed parameters."""
        roles = [(slot.role, x) for slot, x in zip(node.op.slots, node.inputs, strict=False) if slot]
        if not any(role is Role.STATISTIC for role, _ in roles):
            return False

        def variables(is_statistic: bool) -> set[str]:
            nodes = walk(x for role, x in roles if (role is Role.STATISTIC) == is_statistic)
            return {self.graph.names[each] for each in nodes if isinstance(each.op, Variable)}

        return (variables(is_statistic=False) or variables(is_statistic=True)) <= self.fixed

    def is_trained(self, symbols: Iterable[Symbol]) -> bool:
        """Whether some symbols depend on a parameter that gets a gradient."""
        return any(self.graph.names[node] in self.trained for node in walk(symbols))

    def needed(self, symbols: Iterable[Symbol]) -> tuple[str, ...]:
        """The inputs that some symbols depend on, in the order of data then labels."""
        nodes = set(walk(symbols))
        return tuple(name for name in self.inputs.names if self.graph.variables[name] in nodes)

    def new_step_builder(self, train: bool) -> StepBuilder:
        """An empty step."""
        recording = StepBuilder(self._key, train=train, float_type=self.inputs.float_type)
        recording.tracer.frozen = self._frozen
        return recording

    def key_for(self, mode: str, draw: int) -> tuple[int, ...]:
        """What one run's noise is a hash of."""
        text = f"{self.seed} {mode} {draw}" + f" {self.replica}" * bool(self.replica)
        return struct.unpack("<2I", hashlib.blake2b(text.encode(), digest_size=8).digest())

    def record(self, symbols: Iterable[Symbol], arrays: Mapping[str, Array], *, train: bool) -> StepBuilder:
        """Trace some of the graph's symbols for inputs like `arrays`."""
        recording = self.new_step_builder(train)

        def supply(name: str, type: TensorType) -> Symbol:
            if name in self.trained:
                recording.program.trained.add(recording.read(self.trained[name].buffer, name))
            if name in self.parameters:
                return recording.read(self.parameters[name].buffer, name)
            return recording.tracer.input(name, type)

        types = {name: each.buffer.type for name, each in self.parameters.items()}
        types |= {name: TensorType(array.shape, array.dtype) for name, array in arrays.items()}
        shapes = {name: static_shape(each.shape) for name, each in types.items()}
        dtypes = {name: each.dtype for name, each in types.items()}
        recording.traced = trace(self.graph, symbols, recording.tracer, shapes, dtypes=dtypes, supply=supply)
        return recording

    def run(
        self,
        purpose: Hashable,
        symbols: Iterable[Symbol],
        arrays: Mapping[str, Array],
        write: Callable[[StepBuilder], None],
        *,
        train: bool = False,
        draw: int | None = None,
    ) -> tuple[dict[Any, Array], bool]:
        """Run a step, which `write` finishes after `symbols` are traced. `purpose` tells it from other steps.

        Each run that passes gets new noise, unless `draw` repeats that of an earlier one.
        """
        key = (purpose, train, *[(array.shape, array.dtype) for array in arrays.values()])
        mode = "train" if train else "eval"
        with self.lock:
            if (step := self._steps.get(key)) is None:
                with _collector_paused():
                    recording = self.record(symbols, arrays, train=train)
                    with recording.tracer.active():
                        write(recording)
                        step = self._steps[key] = recording.compile(self.device)
                    del recording  # so that the very next collection frees the traced graph
                if len(self._steps) > MAX_STEPS:
                    self._steps.popitem(last=False)
            self._steps.move_to_end(key)
            if step.is_random:
                self._key.write(self.key_for(mode, self.draws[mode] if draw is None else draw))
            outputs, passed = step.run(arrays)
            if passed and draw is None and step.is_random:
                self.draws[mode] += 1
        return outputs, passed

    @property
    def latest_step(self) -> CompiledStep:
        """The step that ran last."""
        return next(reversed(self._steps.values()))

    def forget_steps(self) -> None:
        """Drop the compiled steps, and with them their hold on any buffers."""
        self._steps.clear()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes many small objects that all stay alive, which the collector would search again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
