"""A graph bound to its parameters, with a cache of compiled steps."""

import contextlib
import copy
import hashlib
import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fei import forking
from fei.backend.buffers import Buffer, HostBuffer
from fei.backend.cpu.step import takes_run_time_sizes
from fei.backend.device import Device
from fei.errors import BadArgument
from fei.graph.core import Node, Role, Symbol, walk
from fei.graph.functions import check_outside_bodies
from fei.graph.graph import Graph
from fei.graph.shape_inference import trace
from fei.graph.symbolic_dim import Dim
from fei.graph.types import Array, DType, Shape, TensorType, static_shape
from fei.graph.validation import check_int
from fei.graph.variable import Variable
from fei.init import InitializerLike
from fei.runtime.initialization import create_buffers
from fei.runtime.inputs import Inputs, InputShapes
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.parameter import Kind, Parameter
from fei.runtime.step_builder import CompiledStep, StepBuilder
from fei.runtime.step_cache import StepCache

StepFinder: TypeAlias = Callable[[Mapping[str, Array]], CompiledStep]  # compiles a step, and sets it to a batch's sizes
Inspector: TypeAlias = Callable[[Mapping[str, Array], StepFinder], None]

_inspector: ContextVar[Inspector | None] = ContextVar("inspector", default=None)


@contextlib.contextmanager
def before_training_steps(inspect: Inspector) -> Iterator[None]:
    """Call `inspect` with the batch of each training step inside, before the step runs."""
    token = _inspector.set(inspect)
    try:
        yield
    finally:
        _inspector.reset(token)


class Binding:
    """A graph, the buffers of its parameters, and its compiled steps. Executors and modules each hold one.

    `parameters` leaves out the inputs, and `trained` are those that get gradients.
    """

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
        check_outside_bodies(graph)
        self.inputs = Inputs(graph, data, labels)
        self.device: Device = device
        self.seed = check_int(seed, "seed", 0)
        self.differentiated: set[str] = set()  # the inputs that get gradients
        self.replica = 0  # each replica has its own random numbers
        self.rng_steps = {"train": 0, "eval": 0}  # separate, so that predicting leaves training's random numbers alone
        names = dict.fromkeys(name for name in graph.variables if name not in self.inputs.names)
        self.fixed = select(fixed, names, graph, "fixed") | {n for n in names if not graph.variable(n).trainable}
        self.freeze_statistics = freeze_statistics
        self.shared: dict[str, Buffer] = share._shared_buffers(graph, names) if share else {}
        buffers = create_buffers(
            graph,
            self.inputs,
            shared=self.shared,
            params=params,
            initializers=initializers,
            default_initializer=default_initializer,
            frozen={name for name in (self.fixed if trainable else names) if not graph.is_auxiliary(name)},
            seed=self.seed,
            gpu=device.gpu,
        )
        self.parameters = {
            name: Parameter(name, self._kind(name, buffer, trainable), buffer) for name, buffer in buffers.items()
        }
        self.trained = {name: param for name, param in self.parameters.items() if param.kind is Kind.GRADIENT}
        self.lock: threading.RLock = share.lock if share else forking.lock()
        self.frozen = {*filter(self._is_frozen, graph.nodes), *self._frozen_dropout()} if freeze_statistics else set()
        self._key = HostBuffer((2,), np.dtype("uint32"))
        self._steps = StepCache(
            {name: self.inputs.shapes.get(name) or graph.declared_shape(name) for name in self.inputs.names}
        )
        self.always_run_time_sizes = False  # even on plain ONNX, which otherwise has a step for each shape
        # A user's own operator may read any size as a number.
        self._has_custom_ops = any(not type(node.op).__module__.startswith("fei.") for node in graph.nodes)

    def with_buffers(self, buffers: Mapping[str, Buffer]) -> "Binding":
        """A binding of the same graph that has other buffers for some parameters, and shares the rest."""
        other = copy.copy(self)
        other.parameters = {
            x.name: Parameter(x.name, x.kind, buffers.get(x.name, x.buffer)) for x in self.parameters.values()
        }
        other.trained = {name: other.parameters[name] for name in self.trained}
        other._steps = StepCache(self._steps.declared)
        return other

    def _shared_buffers(self, graph: Graph, names: Iterable[str]) -> dict[str, Buffer]:
        """The buffers to share with another graph: those of the same variables, or of the same explicit names."""
        shared = {}
        for name in names:
            node = graph.variables[name]
            own_name = self.graph.names.get(node)
            if own_name is None and name in self.parameters and node.outputs[0].name:
                own_name = self.graph.variables[name].outputs[0].name
            if own_name in self.parameters:
                shared[name] = self.parameters[own_name].buffer
        return shared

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
            return {self.graph.names[source] for source in nodes if isinstance(source.op, Variable)}

        return (variables(is_statistic=False) or variables(is_statistic=True)) <= self.fixed

    def _frozen_dropout(self) -> set[Node]:
        """The dropout of each pretrained model in which none has a parameter that trains upstream."""
        graph, tuned = self.graph, set[Node]()
        free = {name for name, param in self.parameters.items() if param.buffer.type.dtype.kind == "f"} - self.fixed
        for node in graph.nodes:
            name = graph.names[node]
            if (name in free and not graph.is_auxiliary(name)) or any(x.node in tuned for x in node.inputs):
                tuned.add(node)
        marked = {node for node in graph.nodes if getattr(node.op, "pretrained", False)}
        return marked.difference(walk(node.outputs[0] for node in marked & tuned))

    def is_trained(self, symbols: Iterable[Symbol]) -> bool:
        """Whether some symbols depend on a parameter that gets a gradient."""
        return any(self.graph.names[node] in self.trained for node in walk(symbols))

    def needed(self, symbols: Iterable[Symbol]) -> tuple[str, ...]:
        """The inputs that some symbols depend on, in the order of data then labels."""
        nodes = set(walk(symbols))
        return tuple(name for name in self.inputs.names if self.graph.variables[name] in nodes)

    def new_step_builder(self, train: bool) -> StepBuilder:
        """A builder for a step on these parameters."""
        builder = StepBuilder(self._key, train=train, float_type=self.inputs.float_type)
        builder.tracer.frozen = self.frozen
        return builder

    def rng_key(self, mode: str, rng_step: int) -> tuple[int, ...]:
        """The key of the counter-based random number generator for one run."""
        text = f"{self.seed} {mode} {rng_step}" + f" {self.replica}" * bool(self.replica)
        return struct.unpack("<2I", hashlib.blake2b(text.encode(), digest_size=8).digest())

    def trace(
        self,
        builder: StepBuilder,
        symbols: Iterable[Symbol],
        shapes: Mapping[str, Sequence[Dim | None]],
        dtypes: Mapping[str, DType],
        make_input: Callable[[str, TensorType], Symbol],
    ) -> None:
        """Trace some symbols into a step. Parameters read their buffers, and inputs come from `make_input`."""

        def supply(name: str, type: TensorType) -> Symbol:
            if name in self.trained:
                builder.program.trained.add(builder.read(self.trained[name].buffer, name))
            return builder.read(self.parameters[name].buffer, name) if name in types else make_input(name, type)

        types = {name: param.buffer.type for name, param in self.parameters.items()}
        shapes = {**{name: static_shape(type.shape) for name, type in types.items()}, **shapes}
        dtypes = {**{name: type.dtype for name, type in types.items()}, **dtypes}
        builder.traced = trace(self.graph, symbols, builder.tracer, shapes, dtypes=dtypes, supply=supply)

    def run(
        self,
        cache_key: Hashable,
        symbols: Iterable[Symbol],
        arrays: Mapping[str, Array],
        build: Callable[[StepBuilder], None],
        *,
        train: bool = False,
        rng_step: int | None = None,
    ) -> tuple[dict[Any, Array], bool]:
        """Run a step, and return its outputs and whether its guard passed.

        On a cache miss, `symbols` are traced, `build` adds the outputs and updates, and the step is compiled. Steps
        are cached by `cache_key`, the mode and the inputs' types. One step serves many shapes, so `build` must take
        sizes from its symbols. Each run that passes advances the random number generator, unless `rng_step` repeats an
        earlier run's.
        """
        purpose, mode = (cache_key, train, *arrays), "train" if train else "eval"

        def trace(shapes: Mapping[str, Shape]) -> StepBuilder:
            builder, dtypes = self.new_step_builder(train), {name: array.dtype for name, array in arrays.items()}
            builder.feeds = {name: TensorType(shape, dtypes[name]) for name, shape in shapes.items()}
            self.trace(builder, symbols, shapes, dtypes, builder.tracer.input)
            return builder

        def finish(builder: StepBuilder) -> CompiledStep:
            builder.skip_dead_rows(symbols, arrays.keys() - self.differentiated)
            with builder.tracer.active():
                build(builder)
                return builder.compile(self.device)

        def find(batch: Mapping[str, Array]) -> CompiledStep:
            return self._steps.repeated(purpose, batch) or self._steps.get(
                purpose, batch, trace, finish, static=self.needs_static_shapes()
            )

        with self.lock:
            if train and (inspect := _inspector.get()):
                inspect(arrays, find)
            step = find(arrays)
            if step.is_random:
                self._key.write(self.rng_key(mode, self.rng_steps[mode] if rng_step is None else rng_step))
            outputs, passed = step.run(arrays)
            if not passed and step.needs_static_checks:
                step = self._steps.get(purpose, arrays, trace, finish, static=True)
                self._steps.forget_latest()
                outputs, passed = step.run(arrays)
            if passed and rng_step is None and step.is_random:
                self.rng_steps[mode] += 1
        return outputs, passed

    def needs_static_shapes(self) -> bool:
        """Whether each shape of a batch gets a step of its own."""
        return self._has_custom_ops or not (self.always_run_time_sizes or takes_run_time_sizes(self.device))

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The parameters' shapes."""
        return {name: static_shape(param.buffer.type.shape) for name, param in self.parameters.items()}

    @property
    def latest_step(self) -> CompiledStep:
        """The step that ran last."""
        return self._steps.latest

    def clear_step_cache(self) -> None:
        """Clear the cache of compiled steps, which releases their buffers."""
        self._steps.clear()
