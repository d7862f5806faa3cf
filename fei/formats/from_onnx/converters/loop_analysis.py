"""What one traced step tells about an ONNX loop: whether its shapes stay, and which values follow from constants."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from fei.errors import ShapeError
from fei.formats.from_onnx.converters.shape_tensors import is_short
from fei.graph.core import ConstantOp, Node, Symbol, lift, walk
from fei.graph.functions import FlatFunction
from fei.graph.host_values import HostValue, evaluate_node
from fei.graph.subgraph import ControlFlow, made_since, parameter_like
from fei.graph.symbolic_dim import Dim, SymbolicDim, run_time_size
from fei.graph.tracer import tracer
from fei.graph.types import Array, agree, is_static
from fei.ops.base.size import DimSize, Size, dim_of
from fei.ops.tensor.dims import is_nonnegative

MAX_TRIPS = 10_000  # the most steps that are unrolled, or followed at trace time

HostValues = Callable[[HostValue], Array]


class TrialStep:
    """One step of a loop, traced on parameters. It raises `ShapeError` if a shape would differ between steps.

    `step(index, *carries)` gives whether to go on, the next carries, and then the values to stack.
    """

    def __init__(self, step: FlatFunction, initial: Sequence[Symbol]) -> None:
        with tracer().nested(key := parameter_like(tracer().key)):
            self.initial = {parameter_like(x): x for x in (lift(0), *initial)}
            index, *carries = self.initial
            self.goes_on, *self.results = step(index, *carries)
            self.next = dict(zip(self.initial, [index + 1, *self.results], strict=False))
        for old, new in self.next.items():
            if not same_shapes(old, new):
                raise ShapeError(f"a step changes the shape of a carry from {old.shape} to {new.shape}")
        # In an export, where sizes may depend on values, no rule has refused one that depends on the step.
        changing = set(self.initial)
        for node in made_since(key.node, [self.goes_on, *self.results]):
            if not isinstance(node.op, Size) and (inputs := [x for x in node.inputs if x in changing]):
                changing.update(node.outputs)
                sizes = _names(dim_of(x) for x in inputs if x.shape == () and x.dtype.kind == "i")
                if sizes & _names(node.outputs[0].shape) and not isinstance(node.op, ControlFlow):
                    raise ShapeError("a shape inside it depends on the step")

    def count(self, is_running: Symbol, limit: Symbol) -> DimSize | None:
        """The number of steps, if the condition follows from constants and sizes, as `i < T` does."""
        if (nodes := self._computable([self.goes_on, is_running, limit])) is None:
            return None

        def count(host_values: HostValues, most: int | None = None) -> int:
            goes_on = True
            for taken, values in enumerate(self._simulate(nodes, host_values)):
                if not (goes_on and values[is_running]) or taken >= values[limit] or taken == most:
                    break
                goes_on = bool(values[self.goes_on])
            return taken

        hosted = [node.op for node in nodes if isinstance(node.op, HostValue)]
        if (typical := count(_typical, MAX_TRIPS + 1)) > MAX_TRIPS or not hosted:
            return typical if typical <= MAX_TRIPS else None
        sizes = frozenset().union(*(op.sizes for op in hosted))
        name = f"?trips.{self._fingerprint(nodes, [self.goes_on, is_running, limit])}"
        return lift(run_time_size(name, typical, lambda values: count(lambda op: op.compute(values)), sizes))

    def constants(self, count: DimSize) -> dict[int, Symbol]:
        """The loop's short outputs that follow from constants, by position. A later node may need one as a shape."""
        found = {}
        for i, y in enumerate(self.results):
            is_setting = is_short(y) or (y.ndim < 2 and y.dtype.kind == "f")
            nodes = self._computable([y]) if is_setting and isinstance(count, int) and 0 < count <= MAX_TRIPS else None
            if nodes and isinstance(count, int) and not any(isinstance(node.op, HostValue) for node in nodes):
                rows = [values[y] for values in itertools.islice(self._simulate(nodes, _typical), count)]
                found[i] = tracer().constant(rows[-1] if i < len(self.next) - 1 else np.stack(rows))
        return found

    def _computable(self, wanted: Sequence[Symbol]) -> list[Node] | None:
        """The nodes that some symbols need in all steps, if NumPy can compute those before a run."""
        roots, nodes = set(wanted), walk(wanted)
        while more := {y for node in nodes if (x := node.outputs[0]) in self.next for y in self._sources(x)} - roots:
            nodes = walk(roots := roots | more)
        for node in nodes:
            is_leaf = node.outputs[0] in self.next or isinstance(node.op, ConstantOp | HostValue)
            if not (is_leaf or node.op.has("evaluate")) or not all(is_static(y.shape) for y in node.outputs):
                return None
        return nodes if next(self._simulate(nodes, _typical), None) else None

    def _sources(self, carry: Symbol) -> tuple[Symbol, Symbol]:
        return self.initial[carry], self.next[carry]

    def _simulate(self, nodes: Sequence[Node], host_values: HostValues) -> Iterator[dict[Symbol, Array]]:
        """The nodes' values in each step, without end. There are none if an operator declines to be evaluated."""
        earlier: dict[Symbol, Array] = {}
        while True:
            values: dict[Symbol, Array] = {}
            for node in nodes:
                if (y := node.outputs[0]) in self.next:
                    values[y] = (earlier[self.next[y]] if earlier else values[self.initial[y]]).astype(y.dtype)
                elif not evaluate_node(node, values, host_values):
                    return
            yield (earlier := values)

    def _fingerprint(self, nodes: Sequence[Node], roots: Sequence[Symbol]) -> str:
        """A name that is the same whenever the same computation is traced."""
        places = {y: (i, y.index) for i, node in enumerate(nodes) for y in node.outputs}
        parts: list[object] = [places[x] for x in roots]
        for node in nodes:
            op, y = node.op, node.outputs[0]
            leaf = op.name if isinstance(op, HostValue) else op.value.tolist() if isinstance(op, ConstantOp) else op
            parts.append((leaf, [places[x] for x in (self._sources(y) if y in self.next else node.inputs)]))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def same_shapes(a: Symbol, b: Symbol) -> bool:
    """Whether two shapes may be assumed to be equal. N and N + 1 may not, nor may N and 1, which broadcasts."""
    for m, n in zip(a.shape, b.shape, strict=False):
        gaps = (m - n - 1, n - m - 1)
        if (m == 1) != (n == 1) or any(gap >= 0 if isinstance(gap, int) else is_nonnegative(gap) for gap in gaps):
            return False
    return agree(a.shape, b.shape)


def _typical(op: HostValue) -> Array:
    return op.typical


def _names(dims: Iterable[Dim]) -> set[str]:
    return {name for dim in dims if isinstance(dim, SymbolicDim) for names in dim.terms for name in names}
