"""The tracer, which builds typed graphs by decomposing, checking and folding each operator as it is applied."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fei.errors import BackendError, GraphError, ShapeError
from fei.graph import host_values
from fei.graph.core import ACTIVE_TRACER, ConstantOp, Node, Op, Symbol
from fei.graph.naming import user_line
from fei.graph.pruning import prune
from fei.graph.subgraph import ControlFlow, Parameter, Subgraph, nodes_between
from fei.graph.symbolic_dim import ASSUMPTIONS, SymbolicDim, exceeds
from fei.graph.types import BOOL, FLOAT32, FLOAT64, INT64, Array, DType, TensorType, is_static, static_shape
from fei.graph.variable import Input

Keep = Callable[[Op, Sequence[Symbol]], bool]
Rewrite = Callable[[Node, list[Symbol]], Sequence[Symbol] | None]

# Folding may make a constant this large, or as large as its inputs.
_FOLD_LIMIT = 4096


def keep_typed(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Decompose only as far as it takes to infer the types."""
    return op.has("infer")


def keep_primitives(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Decompose down to the primitives, which have gradient rules."""
    return op.is_primitive(*inputs)


def keep_onnx_ops(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Decompose down to the operators that plain ONNX can run."""
    if op.can_emit(*inputs) or not inputs:
        return True
    if not op.has("expand"):
        raise BackendError(f"the runtime cannot compute {op.kind} in {inputs[0].dtype}")
    return False


class Check(NamedTuple):
    """A run-time assertion on a batch. `message` has a {} for the first of `values` where `bad` is true."""

    bad: Symbol
    values: Symbol
    message: str
    location: str | None


class Effects(NamedTuple):
    """The side effects of a loop's or a branch's body, and the running statistics as they were before it."""

    checks: list[Check]
    updates: dict[Symbol, Symbol]
    outer_updates: Mapping[Symbol, Symbol]


class Tracer:
    """The context in which operator rules run. It collects their side effects: checks and running statistics.

    `keep` says which operators stay whole, and the others are decomposed.
    """

    def __init__(
        self, keep: Keep = keep_primitives, *, train: bool = False, float_type: DType = FLOAT32, checked: bool = False
    ) -> None:
        self.keep = keep
        self.train = train
        self.float_type = float_type
        self.checked = checked  # whether anyone will read `checks`
        self.checks: list[Check] = []
        self.updates: dict[Symbol, Symbol] = {}  # the next value of each running statistic
        self.frozen: set[Node] = set()  # the layers that run in inference mode even in training
        self.shared: set[Symbol] = set()  # the user's symbols that are read more than once, or also returned
        self.has_gradients = False
        self.origin: Node | None = None  # the user's node that is being traced
        self.layer = ""  # and its name
        self.phase = "forward"
        self._cse_cache: dict[Hashable, tuple[Symbol, ...]] = {}
        self.key = self.input("key", TensorType((2,), np.dtype("uint32")))

    @contextlib.contextmanager
    def active(self) -> Iterator[Tracer]:
        """Send every operator applied inside to this tracer."""
        token = ACTIVE_TRACER.set(self)
        try:
            yield self
        finally:
            ACTIVE_TRACER.reset(token)

    @contextlib.contextmanager
    def nested(self, key: Symbol) -> Iterator[Effects]:
        """Trace a body, with its own RNG key and side effects. Nothing outside will reuse its nodes."""
        outer, cached = (self.checks, self.updates, self.key), len(self._cse_cache)
        effects = Effects([], {}, self.updates)
        self.checks, self.updates, self.key = effects.checks, effects.updates, key
        try:
            yield effects
        finally:
            self.checks, self.updates, self.key = outer
            while len(self._cse_cache) > cached:
                self._cse_cache.popitem()

    @property
    def trains_layer(self) -> bool:
        """Whether the layer that is being traced runs in training mode."""
        return self.train and self.origin not in self.frozen

    def input(self, name: str, type: TensorType) -> Symbol:
        """A new tensor to be supplied at run time."""
        return Node(Input(name, type), (), types=[type]).outputs[0]

    def constant(self, value: Array, weak: bool = False) -> Symbol:
        """A constant symbol. Small equal constants are deduplicated."""
        key = (value.dtype, value.shape, weak, value.tobytes() if value.size <= _FOLD_LIMIT else id(value))
        if key not in self._cse_cache:
            op = ConstantOp(value, weak)
            self._cse_cache[key] = Node(op, (), types=[op.infer()]).outputs
        return self._cse_cache[key][0]

    def size(self, dim: SymbolicDim) -> Symbol:
        """The scalar that holds a run-time size."""
        if dim not in self._cse_cache:
            if (hosted := host_values.from_dims(TensorType((), INT64, np.array(dim, object)))) is None:
                raise ShapeError(f"the length {dim} must be known in advance")
            self._cse_cache[dim] = (self._host(hosted),)
        return self._cse_cache[dim][0]

    def check(self, bad: Symbol, values: Symbol, message: str) -> None:
        """Make a run fail, with nothing updated, if `bad` is true anywhere."""
        self.checks.append(Check(bad, values, message, self.origin.location if self.origin else None))

    def apply(self, op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]:
        """Apply an operator: type promotion, constant folding, decomposition, then common subexpression elimination."""
        if isinstance(op, ConstantOp):
            return (self.constant(op.value, op.weak),)
        inputs = list(inputs)
        if op.operands != "any" and not _are_all_float32(inputs, op.operands):
            inputs[op.promoted] = self._promote(inputs[op.promoted], op.operands)
        values = self._evaluate(op, inputs)
        if values and all(value.dtype != object for value in values):
            weak = op.operands != "any" and any(map(_is_weak, inputs))
            return tuple(self.constant(value, weak and value.dtype.kind == "f") for value in values)

        inputs = [self.resolve_weak(x) for x in inputs]
        if not self.keep(op, inputs):
            return as_tuple(op.expand(*inputs))
        key = (type(op), op, *map(id, inputs))
        if not op.mergeable or (outputs := self._cse_cache.get(key)) is None:
            outputs = self._cse_cache[key] = self._build(op, inputs, values)
        return outputs

    def resolve_weak(self, x: Symbol) -> Symbol:
        """Give a weakly typed constant the graph's float dtype."""
        return self._cast(x, self.float_type) if _is_weak(x) else x

    def _build(self, op: Op, inputs: list[Symbol], values: tuple[Array, ...]) -> tuple[Symbol, ...]:
        if op.has("infer"):
            types = as_tuple(op.infer(*inputs))
        else:
            types = tuple(TensorType(x.shape, x.dtype) for x in as_tuple(op.expand(*inputs)))
        if (simpler := op.simplify(*inputs)) is not None:
            return (simpler,)
        if values:
            types = tuple(typed._replace(value=value) for typed, value in zip(types, values, strict=True))
        if ASSUMPTIONS.get():
            if len(types) == 1 and (
                hosted := host_values.from_dims(types[0]) or host_values.from_op(op, inputs, *types)
            ):
                return (self._host(hosted),)
            for dim in (dim for typed in types for dim in typed.shape if type(dim) is SymbolicDim):
                exceeds(2 if self.checked else 1, dim)  # rules treat 0 and 1 apart, and kernels take no empty tensor
        return Node(op, inputs, types=types, origin=self.origin, phase=self.phase).outputs

    def _host(self, op: host_values.HostValue) -> Symbol:
        if op.name not in self._cse_cache:
            self._cse_cache[op.name] = Node(op, (), types=[op.type]).outputs
        return self._cse_cache[op.name][0]

    def _promote(self, inputs: list[Symbol], sort: str) -> list[Symbol]:
        """Type promotion: integers convert to the floats' dtype, and a weak float takes any other float's."""
        dtypes = {x.dtype for x in inputs}
        if sort == "bool":
            dtype = BOOL
        elif floats := [x.dtype for x in inputs if x.dtype.kind == "f" and not _is_weak(x)]:
            dtype = max(floats)
        elif sort == "float" or any(dtype.kind == "f" for dtype in dtypes):
            if all(isinstance(x.node.op, ConstantOp) for x in inputs):
                return [self.constant(np.asarray(x.value, FLOAT64), weak=True) for x in inputs]
            dtype = self.float_type
        else:
            dtype = BOOL if sort == "same" and dtypes == {BOOL} else INT64
        return [self._cast(x, dtype) for x in inputs]

    def _cast(self, x: Symbol, dtype: DType) -> Symbol:
        if isinstance(x.node.op, ConstantOp):
            with np.errstate(all="ignore"):
                return self.constant(x.node.op.value.astype(dtype, copy=False))
        return x if x.dtype == dtype else x.astype(dtype)

    def _evaluate(self, op: Op, inputs: list[Symbol]) -> tuple[Array, ...]:
        """Constant folding: the outputs' values, if all inputs are known."""
        arrays = []
        for x in inputs:
            if x.value is None:
                return ()
            arrays.append(x.value)
        if not op.has("evaluate"):
            return ()
        has_symbolic_dims = any(array.dtype == object for array in arrays)
        types = as_tuple(op.infer(*inputs))
        if has_symbolic_dims and not (op.evaluates_unknowns and all(typed.dtype.kind == "i" for typed in types)):
            return ()
        if not all(is_static(typed.shape) for typed in types):  # even an empty one, such as (N, 0)
            return ()
        size = sum(math.prod(static_shape(typed.shape)) for typed in types)
        if size > max(_FOLD_LIMIT, sum(array.size for array in arrays)):
            return ()
        with np.errstate(all="ignore"):
            results = op.evaluate(*arrays)
            if results is None:
                return ()
            results = results if op.output_count > 1 or isinstance(results, tuple) else (results,)
            return tuple(_as_value(result, typed.dtype) for result, typed in zip(results, types, strict=True))

    def reapply(self, results: Sequence[Symbol], replacements: Mapping[Symbol, Symbol]) -> list[Symbol]:
        """Some results, computed from other symbols. Only the nodes that depend on those are applied again."""
        new, caller = dict(replacements), (self.origin, self.phase)
        for node in nodes_between(results, replacements.__contains__):
            if any(x in new for x in node.inputs):
                self.origin, self.phase = node.origin, node.phase
                for old, y in zip(node.outputs, self.apply(node.op, [new.get(x, x) for x in node.inputs]), strict=True):
                    new.setdefault(old, y)
        self.origin, self.phase = caller
        return [new.get(x, x) for x in results]

    def inline(self, body: Subgraph, arguments: Sequence[Symbol]) -> list[Symbol]:
        """The results of a subgraph, as nodes of the enclosing graph."""
        return self.reapply(body.results, dict(zip(body.parameters, arguments, strict=True)))

    def retrace(self, symbols: Iterable[Symbol], rewrite: Rewrite | None = None) -> dict[Symbol, Symbol]:
        """Trace a typed graph and its subgraphs again under this tracer's `keep`, without what nothing reads.

        `rewrite` may give a node's outputs itself.
        """
        new: dict[Symbol, Symbol] = {}
        nodes, aliases = prune(list(symbols))
        with self.active():
            for node in nodes:
                op, inputs = node.op, [new[x] for x in node.inputs]
                if isinstance(op, ControlFlow):
                    results = [map(self.retrace(body.results, rewrite).__getitem__, body.results) for body in op.bodies]
                    op = op.restricted(range(len(inputs) - 1), map(tuple, results))
                self.origin, self.phase = node.origin, node.phase
                try:
                    outputs = rewrite(node, inputs) if rewrite else None
                    if isinstance(op, host_values.HostValue):
                        outputs = self._cse_cache.setdefault(op.name, node.outputs)
                    elif outputs is None:
                        outputs = node.outputs if isinstance(op, Input | Parameter) else self.apply(op, inputs)
                except BackendError as error:
                    raise BackendError(f"{error.message.rstrip('.')}.", location=node.location) from None
                for old, y in zip(node.outputs, outputs, strict=True):
                    new.update(dict.fromkeys(aliases.get(old, (old,)), y))
        return new


def tracer() -> Tracer:
    """The tracer that is running the current operator rule."""
    if isinstance(active := ACTIVE_TRACER.get(), Tracer):
        return active
    raise GraphError("this can only be used inside an operator's rules.", location=user_line())


def as_tuple(result: Any) -> tuple[Any, ...]:
    """A rule's result as one item for each output."""
    return tuple(result) if type(result) in (tuple, list) else (result,)


def _is_weak(x: Symbol) -> bool:
    return isinstance(x.node.op, ConstantOp) and x.node.op.weak


def _are_all_float32(inputs: list[Symbol], sort: str) -> bool:
    """The usual case, in which type promotion can be skipped."""
    return sort != "bool" and all(x.dtype is FLOAT32 and not _is_weak(x) for x in inputs)


def _as_value(result: Any, dtype: DType) -> Array:
    array = np.asarray(result, order="C")
    if array.dtype == object and any(isinstance(element, SymbolicDim) for element in array.flat):
        return array
    return array.astype(dtype, copy=False)
