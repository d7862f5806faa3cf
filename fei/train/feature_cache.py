"""The feature cache: in `fit_dataset`, a frozen backbone runs once for each row instead of once for each epoch.

`find_frontier` cuts the graph after its frozen part. `FeatureCache` computes the layers at the cut for every row, and
the steps are then fed those in place of the data, so nothing upstream of them is traced.
"""

import functools
from collections import UserDict
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fei.data import Dataset
from fei.data.batch import Indices, Visit
from fei.data.chat_format import predicts_tokens
from fei.data.dataset import fingerprint
from fei.errors import FeiError
from fei.formats.lora import adapters_of
from fei.graph.core import Node, Role, Symbol, walk
from fei.graph.functions import enclosing_bodies
from fei.graph.tracer import keep_primitives
from fei.graph.types import Array, is_static
from fei.graph.variable import Variable
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import Reduction
from fei.ops.nn.convolution import ConvBase
from fei.ops.nn.rnn import RNNBase
from fei.runtime.binding import Binding
from fei.runtime.export_trace import trace_for_export
from fei.runtime.step_builder import StepBuilder
from fei.train.batch_analysis import Arrays, reduces_rows
from fei.train.batches import prepare_batch
from fei.train.state import ModuleState

CACHE_BYTES = 2**31  # the default bound, for the training and the validation data together


class Display(Protocol):
    """The part of `ProgressDisplay` that the cache calls."""

    def message(self, text: str) -> None: ...
    def bar(
        self, title: str, dataset: object, completed: int, scores: Callable[[], Mapping[str, float]]
    ) -> AbstractContextManager[Callable[[], None]]: ...


class Frontier(NamedTuple):
    """What the rest of a graph reads: the backbone's last layers by name, and some of the inputs."""

    features: dict[str, Symbol]
    inputs: list[str]


def frozen_nodes(binding: Binding) -> list[Node]:
    """The nodes that depend only on data inputs and on parameters that training leaves alone, up to any loop."""
    graph = binding.graph
    changing = {graph.variables[name] for name in (*binding.trained, *binding.inputs.labels)}
    changing.update(enclosing_bodies(graph.nodes))
    for node in graph.nodes:
        if node.op.watches(*node.inputs):
            return []  # a gradient within the graph may pass through the backbone
        if node not in binding.frozen:
            slots = zip(node.op.slots, node.inputs, strict=False)
            changing.update(walk(x for slot, x in slots if slot and slot.role is Role.STATISTIC))
    for node in graph.nodes:
        if any(x.node in changing for x in node.inputs):
            changing.add(node)
    return [node for node in graph.nodes if node not in changing]


def find_frontier(module: ModuleState, frozen: list[Node], batch: Arrays) -> Frontier:
    """Finds the last frozen layers that are costly and deterministic, and give floats of one shape for each row.

    The frozen part is traced with only the batch dimension symbolic, so a symbolic dimension marks the batch axis.
    """
    binding, objective = module.binding, module.steps.require_loss()
    shapes = {name: (None, *batch[name].shape[1:]) for name in binding.inputs.data}
    try:
        symbols = [node.outputs[0] for node in frozen]
        step = trace_for_export(binding, symbols, shapes, keep_primitives, True, dict.fromkeys(shapes, 0))
    except FeiError:
        return Frontier({}, [])
    primitives = walk(step.traced.values())
    unfit = {node.origin for node in primitives if _mixes_rows(node) or step.tracer.key.node in _sources(node)}
    costly = {node.origin for node in primitives if isinstance(node.op, Gemm | ConvBase | RNNBase)}
    # A step also outputs these, so none may be hidden behind the cut.
    exposed = {term.mean for term in objective.terms}
    exposed |= {x for info in objective.output_infos.values() for x in (info.target, info.row_weights) if x is not None}
    for node in frozen:
        if any(x.node in unfit or (x in exposed and x.node in costly) for x in node.inputs):
            unfit.add(node)
        if not costly.isdisjoint(_sources(node)):
            costly.add(node)

    def has_rows(node: Node) -> bool:
        x = step.traced[node.outputs[0]]
        is_float = len(node.outputs) == 1 and x.dtype == binding.inputs.float_type
        return is_float and not is_static(x.shape[:1]) and is_static(x.shape[1:])

    cuts = {node for node in frozen if node in costly and node not in unfit and has_rows(node)}
    rest = {binding.graph.names[node]: node for node in walk(module.steps.symbols, cuts)}
    if 4 * len(binding.fixed - rest.keys()) < len(binding.fixed & rest.keys()):
        return Frontier({}, [])  # most frozen layers would still run, as under adapters, so memory would buy little
    features = {name: node.outputs[0] for name, node in rest.items() if node in cuts}
    return Frontier(features, [name for name in binding.inputs.names if name in rest or name in binding.inputs.labels])


def _sources(node: Node) -> list[Node]:
    return [x.node for x in node.inputs]


def _mixes_rows(node: Node) -> bool:
    if isinstance(node.op, Reduction):
        x = node.inputs[0]
        return not is_static(tuple(x.shape[axis] for axis in node.op.axes(x)))
    return reduces_rows(node)


class CachedBatch(UserDict[str, Array]):
    """A batch as callbacks see it. Its rows are read from the dataset only if a callback uses them."""

    def __init__(self, features: Arrays, read: Callable[[], dict[str, Array]], is_current: Callable[[], bool]) -> None:
        self.features, self.read, self.is_current = features, read, is_current

    @functools.cached_property
    def data(self) -> dict[str, Array]:  # type: ignore[override]
        return self.read()

    def copy(self) -> dict[str, Array]:  # type: ignore[override]
        return dict(self.data)

    def __or__(self, other: Any) -> Any:
        return self.data | other


class _StepInputs(dict[str, Array]):
    """Cached features and labels. A metric that wants another input gets it from the dataset."""

    def __init__(self, batch: CachedBatch) -> None:
        super().__init__(batch.features)
        self._batch = batch

    def __missing__(self, name: str) -> Array:
        return self._batch[name]


def fed(batch: Arrays) -> Arrays:
    """What a step is given for a batch: its cached features, unless a callback may have changed what they came from."""
    if not isinstance(batch, CachedBatch):
        return batch
    return _StepInputs(batch) if "data" not in vars(batch) and batch.is_current() else batch.data


class FeatureCache:
    """The features of one run's training and validation data, in at most `limit` bytes of host memory.

    A change to the backbone between epochs fills the cache again. One within an epoch turns it off, since it may
    come with every batch.
    """

    def __init__(self, module: ModuleState, limit: int = 0, display: Display | None = None) -> None:
        self.module, self.limit, self.display = module, limit, display
        self.is_off = self.was_interrupted = False
        binding = module.binding
        self._frozen = frozen_nodes(binding) if limit and module.objective else []
        names = [binding.graph.names[node] for node in self._frozen if isinstance(node.op, Variable)]
        self._buffers = [binding.parameters[name].buffer for name in names if name in binding.parameters]
        self._version: int | None = None  # of the buffers, when the tables were filled
        self._tables: dict[str, tuple[Hashable, dict[str, Array]]] = {}  # with each dataset's fingerprint
        self._refused: set[str] = set()
        self._has_told_limit = False

    def backbone_changed(self, within_epoch: bool) -> bool:
        """Whether a frozen parameter has changed within some epoch. A resumed run must know, to stay exact."""
        if within_epoch and self._tables and not self._is_current():
            self.is_off = True
            self._tables.clear()
        return self.is_off

    def batches(
        self, dataset: Any, role: str, epoch: int = 0, start: int = 0, must_stop: Callable[[], bool] = lambda: False
    ) -> Generator[Arrays, None, None] | None:
        """Returns an epoch of cached batches, after filling the cache if need be, or None if they cannot be cached."""
        if self.is_off or not self._buffers or role in self._refused or not isinstance(dataset, Dataset):
            return None
        if (rows := fingerprint([dataset], dataset.training)) is None:
            return None
        if not self._is_current():
            self._tables.clear()
            self._version = sum(buffer.version for buffer in self._buffers)
        if role not in self._tables or self._tables[role][0] != rows:
            self._tables.pop(role, None)
            if not (table := self._fill(dataset, role, must_stop)):
                self._refused.add(role)
                return None
            self._tables[role] = rows, table
        table = self._tables[role][1]
        return (
            CachedBatch(
                {name: column[indices] for name, column in table.items()},
                functools.partial(self._read, dataset, indices, epoch),
                self._is_current,
            )
            for indices in dataset.batch_indices(epoch, start)
        )

    def _is_current(self) -> bool:
        return self._version == sum(buffer.version for buffer in self._buffers)

    def _read(self, dataset: Dataset, indices: Indices, epoch: int = 0) -> dict[str, Array]:
        visit = Visit(dataset.seed, epoch, dataset.training, dataset.width_of(indices))
        return prepare_batch(self.module.binding.inputs, dataset.serve(indices, visit))

    def _compute(self, frontier: Frontier, arrays: Arrays, role: str) -> dict[str, Array]:
        def build(step: StepBuilder) -> None:
            step.output_symbols(frontier.features)

        key, symbols = ("features", *frontier.features), frontier.features.values()
        features, _ = self.module.binding.run(key, symbols, arrays, build, train=role == "training", rng_step=0)
        return {name: features[name] for name in frontier.features} | {name: arrays[name] for name in frontier.inputs}

    def _fill(self, dataset: Dataset, role: str, must_stop: Callable[[], bool]) -> dict[str, Array]:
        """Returns an array of all rows for each part of the frontier, or nothing if they cannot be cached.

        The batches are the same wherever a run starts, so a resumed run gets the same bits.
        """
        assert self.display
        is_adapted = dataset.widths is not None and adapters_of(self.module.binding.graph)
        if is_adapted or predicts_tokens(dataset.preprocessing):
            return {}  # what trains reads every token, and batches differ in length
        ordered, inputs = dataset.rebatch(shuffle=False, drop_last=False), self.module.binding.inputs
        frontier = find_frontier(self.module, self._frozen, self._read(ordered, next(ordered.batch_indices())[:1]))
        if not frontier.features:
            return {}
        table: dict[str, Array] = {}
        with self.display.bar("frozen backbone", ordered, 0, dict) as advance:
            for indices, batch in zip(ordered.batch_indices(), ordered.batches(), strict=True):
                part = self._compute(frontier, prepare_batch(inputs, batch), role)
                if not (table := table or self._allocate(part, len(indices), dataset.rows, role)):
                    return {}
                for name, column in table.items():
                    if (part[name].shape, part[name].dtype) != ((len(indices), *column.shape[1:]), column.dtype):
                        return self._give_up("their shape differs between batches")
                    column[indices] = part[name]
                if not all(np.isfinite(part[name]).all() for name in frontier.features):
                    return self._give_up("some are not finite")  # an ordinary step names the layer at fault
                advance()
                if must_stop():
                    self.was_interrupted = True
                    return {}
        is_independent = self._rows_are_independent(ordered, frontier, table, role)
        return table if is_independent else self._give_up("they depend on the rest of the batch")

    def _give_up(self, reason: str) -> dict[str, Array]:
        self._say(f"the features were not cached, because {reason}")
        return {}

    def _say(self, text: str) -> None:
        if self.display:
            self.display.message(text)

    def _allocate(self, part: Arrays, batch_size: int, rows: int, role: str) -> dict[str, Array]:
        size = _bytes(part) // batch_size * rows
        needed = size + sum(_bytes(table) for _, table in self._tables.values())
        if needed <= self.limit:
            self._say(f"caching the frozen backbone's features of {rows} {role} rows ({size / 1e6:.3g} MB)")
            return {name: np.empty((rows, *array.shape[1:]), array.dtype) for name, array in part.items()}
        if not self._has_told_limit:
            self._has_told_limit = True
            message = f"the frozen backbone runs on the {role} data in every epoch: caching needs {needed} bytes"
            self._say(f"{message}, and cache_bytes is {self.limit}")
        return {}

    def _rows_are_independent(self, dataset: Dataset, frontier: Frontier, table: Arrays, role: str) -> bool:
        """Whether a few rows give the same features in another order, batch size and padding.

        That finds what the graph's reductions do not show, such as a shift along the batch or a mean over padding.
        """
        order = np.arange(dataset.rows) if dataset.widths is None else np.argsort(dataset.widths, kind="stable")
        mixed = order[[-1, 0] if dataset.batch_size == 3 else [-1, len(order) // 2, 0]]
        for indices in [mixed] if dataset.widths is None else [mixed, order[:1]]:  # the most padding, and the least
            probe = self._compute(frontier, self._read(dataset, indices), role)
            if not all(_is_close(probe[name], column[indices]) for name, column in table.items()):
                return False
        return True


def _bytes(arrays: Mapping[str, Array]) -> int:
    return sum(array.nbytes for array in arrays.values())


def _is_close(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    return np.allclose(a, b, rtol=0, atol=1e-4 * np.abs(b[np.isfinite(b)]).max(initial=0), equal_nan=True)
