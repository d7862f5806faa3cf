"""Operator fusion: decides which values are materialized in memory. All others are computed where they are used."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from fei.backend.cpu.fusion import expr, op_table
from fei.backend.cpu.fusion.epilogue import PendingCall
from fei.backend.cpu.fusion.expr import Expression, Immediate, Load, Pointwise, Tensor, is_cheap, loads
from fei.backend.cpu.fusion.op_table import C_TEMPLATES, FROM_STORED, TO_FLOAT, UNIFORM, is_costly, template_for
from fei.backend.cpu.fusion.schedule import FallbackNode, KernelCall, Reducer, Scheduler
from fei.backend.cpu.kernel import Sizes, contiguous
from fei.backend.cpu.kernels.transpose import transpose
from fei.backend.cpu.registry import has_elements, select_kernel
from fei.backend.program import Program
from fei.graph.core import ConstantOp, Node, Symbol, walk
from fei.graph.symbolic_dim import is_known, nominal
from fei.graph.types import BOOL, FLOAT32, FLOAT64, Array, DType, static_shape
from fei.ops.base.elementwise import Cast
from fei.ops.base.reshape import BroadcastTo, Reshape, Transpose
from fei.ops.base.size import dim_of
from fei.ops.math.arithmetic import Add
from fei.ops.math.dequantize import Dequantize
from fei.ops.math.logic import Comparison, Greater, Where
from fei.ops.math.reduction import ReduceMax, ReduceSum
from fei.ops.nn.activation import Relu
from fei.ops.nn.random import HashUniform, HashUniformRows
from fei.ops.tensor.slicing import Slice, SplitAxis
from fei.passes.recompute import ReplayBarrier

_VIEWS = (Reshape, Transpose, BroadcastTo, Slice, SplitAxis)
_ZERO = Immediate(0)
_MAX_OPS = 60  # per expression, which bounds the compile time
_MAX_LOADS = 10


def is_fusible(x: Symbol) -> bool:
    """Whether a symbol can be computed in a fused loop. Booleans are stored as 0.0 and 1.0."""
    return x.dtype in (FLOAT32, FLOAT64, BOOL) and has_elements(x)


def _operands(node: Node) -> Sequence[Symbol]:
    """A node's inputs, except those that only give sizes or an RNG key."""
    return () if isinstance(node.op, HashUniform) else node.inputs[:1] if isinstance(node.op, _VIEWS) else node.inputs


def _is_elementwise(node: Node) -> bool:
    return template_for(node.op, node.inputs) is not None or isinstance(node.op, Cast)


def _runs_in_loops(node: Node) -> bool:
    is_supported = _is_elementwise(node) or isinstance(node.op, (*_VIEWS, ReduceSum, ReduceMax, HashUniform))
    if isinstance(node.op, Slice) and not is_known(dim_of(node.inputs[1])):
        return False  # its start depends on the batch
    if isinstance(node.op, ReduceSum | ReduceMax | HashUniform) and node.outputs[0].dtype == FLOAT64:
        return False
    return is_supported and all(map(is_fusible, (*_operands(node), *node.outputs)))


class Fuser:
    """Walks a program once in topological order, and schedules its fused loops and kernel calls."""

    def __init__(self, program: Program) -> None:
        self.scheduler = Scheduler()
        self._values: dict[Symbol, Expression] = {}
        self._pending: dict[Symbol, PendingCall] = {}
        self._packed: dict[Symbol, PendingCall] = {}  # widened only if a user cannot read the stored form
        self._recomputable: dict[Symbol, Pointwise] = {}  # for stored values that are as cheap to compute as to read
        self._fallback_results: set[Symbol] = set()

        nodes = walk(program.roots())
        self._in_loops = {node for node in nodes if _runs_in_loops(node)}
        self._users: dict[Symbol, set[Node | None]] = defaultdict(set)  # None is the program's caller
        for node in nodes:
            for operand in node.inputs:
                self._users[operand].add(node)
        for result in program.results():
            self._users[result].add(None)
        # Values that only feed updates are recomputed inside the update loops, however many use them.
        self._updated = set(program.updates.values())
        self._in_updates: set[Node | None] = set()
        for node in reversed(nodes):
            if node in self._in_loops and _is_elementwise(node) and self._users[node.outputs[0]] <= self._in_updates:
                self._in_updates.add(node)

        for node in nodes:
            self.scheduler.origin = node
            self._visit(node)

    def value(self, x: Symbol) -> Expression:
        """A symbol as an expression over its own shape."""
        if x in self._pending:
            self._finish(x, self._pending.pop(x))
        if x in self._packed:
            self._set_stored(x, *self._call(self._packed.pop(x), [x]))
        if x not in self._values:
            if isinstance(x.node.op, ConstantOp) and x.node.op.value.size == 1:
                self._set_stored(x, _immediate(x.node.op.value))
            else:
                self._set_stored(x, Load(Tensor(x.shape, source=x), contiguous(x.shape)))
        return self._values[x]

    def tensor(self, x: Symbol) -> Tensor:
        """Materializes a symbol, and returns its tensor."""
        value, shape = self.value(x), x.shape
        if x.dtype == BOOL:
            value = _as_float(value)
        if not (isinstance(value, Load) and expr.is_identity(value, shape)):
            if x.dtype != BOOL and is_cheap(value) and _traffic(value, shape) < 1.5:
                self._recomputable[x] = value
            target = Tensor(shape, dtype=x.dtype)
            self.scheduler.assign(target, value, shape)
            self._set_stored(x, value := Load(target, contiguous(shape)))
        return value.tensor

    def tensor_from_kernel(self, x: Symbol) -> Tensor | None:
        """Materializes a symbol, or returns None if a fallback ONNX node already produces it."""
        return None if x in self._fallback_results else self.tensor(x)

    def _set_stored(self, x: Symbol, stored: Expression) -> None:
        self._values[x] = Pointwise(FROM_STORED, stored) if x.dtype == BOOL else stored

    def _visit(self, node: Node) -> None:
        if node in self._in_loops:
            if not self._fuse_epilogue(node):
                for x, value in zip(node.outputs, self._express(node), strict=True):
                    self._values[x] = value
                    if self._should_store(x, value):
                        self.tensor(x)
        elif isinstance(node.op, ReplayBarrier) and is_fusible(x := node.inputs[0]):
            self._set_stored(node.outputs[0], Load(self.tensor(x), contiguous(x.shape)))
            self.scheduler.finish_all()  # an open loop would keep the previous region's activations alive
        elif selection := select_kernel(node.op, node.inputs):
            call = PendingCall(selection.make, list(map(self.operand, selection.inputs)), node, selection.tiling)
            if isinstance(node.op, Dequantize):
                self._packed[node.outputs[0]] = call
            elif selection.has_epilogue:
                self._defer_or_finish(node.outputs[0], call)
            else:
                for x, load in zip(node.outputs, self._call(call, node.outputs), strict=True):
                    self._set_stored(x, load)
        else:
            tensors = {x: tensor for x in node.inputs if (tensor := self.tensor_from_kernel(x))}
            self.scheduler.add(FallbackNode(node, tensors))
            self._fallback_results.update(node.outputs)

    def _defer_or_finish(self, x: Symbol, call: PendingCall) -> None:
        user, *others = self._users[x] or [None]
        if user and user in self._in_loops and not others and x not in self._updated and call.extended(user, x):
            self._pending[x] = call
        else:
            self._finish(x, call)

    def _fuse_epilogue(self, node: Node) -> bool:
        """Fuses this node into the epilogue of a pending matmul or convolution, if one of its inputs has one."""
        x = next((operand for operand in node.inputs if operand in self._pending), None)
        if x is None:
            return False
        call = self._pending.pop(x).extended(node, x)
        assert call, "a call is deferred only for a node that extends it"
        if isinstance(node.op, Add):
            bias = [self.tensor(operand) for operand in node.inputs if operand is not x]
            call = call._replace(inputs=call.inputs + bias)
        self._defer_or_finish(node.outputs[0], call)
        return True

    def _finish(self, x: Symbol, call: PendingCall) -> None:
        make = partial(call.make, bias=call.bias, bounds=call.bounds)
        self._set_stored(x, *self._call(call._replace(make=make), [x]))

    def _call(self, call: PendingCall, outputs: Sequence[Symbol]) -> list[Load]:
        results = [Tensor(x.shape) for x in outputs]
        self.scheduler.add(KernelCall(call.make(), call.inputs, results, call.origin, call.make, call.tiling))
        return [Load(result, contiguous(result.shape)) for result in results]

    def operand(self, x: Symbol) -> Tensor:
        """The tensor for a kernel's input. Integers are never computed in fused loops, so they come from ONNX nodes."""
        return self.tensor(x) if is_fusible(x) else Tensor(x.shape, source=x)

    def _express(self, node: Node) -> list[Expression]:
        op, x, shape = node.op, node.inputs[0], node.outputs[0].shape
        if isinstance(op, HashUniformRows):
            columns = Load(Tensor((2,), source=x), contiguous((1, *shape[1:])), salt=op.salt)
            rows = Load(self.tensor(node.inputs[1]), (1, *[0] * (len(shape) - 1)))
            return [Pointwise(UNIFORM, columns, rows, Immediate(math.prod(static_shape(shape[1:]))))]
        if isinstance(op, HashUniform):
            return [Pointwise(UNIFORM, Load(Tensor((2,), source=x), contiguous(shape), salt=op.salt), *[_ZERO] * 2)]
        if isinstance(op, Cast):
            return [_cast(self.value(x), x.dtype, node.outputs[0].dtype)]
        if template := template_for(op, node.inputs):
            arguments = [self._broadcast(operand, shape) for operand in node.inputs]
            if isinstance(op, Comparison) and x in self._recomputable and x.shape == shape:
                # The mask of a ReLU after a norm. Recompute it, since the norm's gradient reads the same input.
                arguments[0] = source = self._recomputable[x]
                if isinstance(op, Greater) and arguments[1] == _ZERO and source.text == C_TEMPLATES[Relu]:
                    arguments[0] = source.arguments[0]
            return [Pointwise(template, *arguments, costly=is_costly(op, node.inputs))]
        if isinstance(op, ReduceSum | ReduceMax):
            target = Tensor(shape)
            reducer: Reducer = "sum" if isinstance(op, ReduceSum) else "max"
            self.scheduler.assign(target, self.value(x), x.shape, reducer, op.axes(x))
            return [Load(target, contiguous(shape))]
        if isinstance(op, BroadcastTo):
            return [self._broadcast(x, shape)]
        if isinstance(op, Transpose):
            return [self._transpose(x, op.order(x.ndim), node.outputs[0])]
        if isinstance(op, Reshape):
            if expr.reshaped(self.value(x), x.shape, shape) is None:
                self.tensor(x)
            result = expr.reshaped(self.value(x), x.shape, shape)
            assert result is not None
            return [result]
        if isinstance(op, Slice):
            return [expr.sliced(self.value(x), op.axis, dim_of(node.inputs[1]), shape[op.axis], op.step)]
        assert isinstance(op, SplitAxis)
        counts = [part.shape[op.axis] for part in node.outputs]
        starts = itertools.accumulate([0, *counts])
        return [expr.sliced(self.value(x), op.axis, *part) for part in zip(starts, counts, strict=False)]

    def _broadcast(self, x: Symbol, shape: Sizes) -> Expression:
        if x.shape == shape:
            return self.value(x)
        value = _as_float(self.value(x)) if x.dtype == BOOL else self.value(x)
        if math.prod(x.shape) != math.prod(shape) and isinstance(value, Pointwise):
            self.tensor(x)  # otherwise it would be recomputed for every broadcast element
        return self.value(x) if x.ndim == len(shape) else expr.broadcast(self.value(x), len(shape))

    def _transpose(self, x: Symbol, order: Sequence[int], y: Symbol) -> Expression:
        view, shape = expr.pick_axes(self.value(x), order), y.shape
        last = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
        if last is None or all(load.strides[last] in (0, 1) or load.salt is not None for load in loads(view)):
            return view
        if x.dtype == FLOAT64:
            return view  # the kernel below moves only float32
        # A fused loop would gather single elements, whereas the transpose kernel works on SIMD blocks.
        make = partial(transpose, x.shape, order)
        (moved,) = self._call(PendingCall(make, [self.tensor(x)], self.scheduler.origin), [y])
        return Pointwise(FROM_STORED, moved) if x.dtype == BOOL else moved

    def _should_store(self, x: Symbol, value: Expression) -> bool:
        if not isinstance(value, Pointwise):
            return False
        users, distinct = self._users[x], loads(value)
        if value.size > _MAX_OPS or len(distinct) > _MAX_LOADS or not users <= self._in_loops:
            return True
        if len(users) + (x in self._updated) < 2 or x.node in self._in_updates:
            return False
        traffic = _traffic(value, x.shape)
        if isinstance(x.node.op, Where):  # a masked gradient, whose users mostly share the mask's inputs
            return not is_cheap(value, 2 * expr.CHEAP_OPS) or traffic > 2.5
        return not is_cheap(value) or traffic >= 2


def _traffic(value: Expression, shape: Sizes) -> float:
    """How much memory a value reads, as a multiple of its own size."""
    return sum(nominal(expr.footprint(load, shape)) for load in loads(value)) / nominal(math.prod(shape))


def _immediate(value: Array) -> Immediate:
    if value.dtype == FLOAT64:
        return Immediate(value.view(np.int64).item(), is_float64=True)
    return Immediate(value.astype(np.float32).view(np.uint32).item())


def _cast(value: Expression, source: DType, target: DType) -> Expression:
    """Converts between float32, float64 and booleans."""
    if source == FLOAT64:
        return Pointwise(op_table.FLOAT64_TO_BOOL if target == BOOL else op_table.NARROW, value)
    if target == BOOL:
        return Pointwise(op_table.TO_BOOL, value)
    value = _as_float(value) if source == BOOL else value
    return Pointwise(op_table.WIDEN, value) if target == FLOAT64 else value


def _as_float(condition: Expression) -> Expression:
    """Converts a condition to 0.0 or 1.0. One that was loaded from memory already has that form."""
    if isinstance(condition, Pointwise) and condition.text == FROM_STORED:
        return condition.arguments[0]
    return Pointwise(TO_FLOAT, condition)
