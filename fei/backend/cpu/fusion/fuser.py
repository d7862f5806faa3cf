"""Decides which values are written to memory. All others are computed where they are used."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from fei.backend.cpu.fusion import expr
from fei.backend.cpu.fusion.epilogue import Unfinished
from fei.backend.cpu.fusion.expr import Expression, Formula, Number, Read, Sizes, Tensor, contiguous, is_cheap, reads
from fei.backend.cpu.fusion.op_table import COSTLY, FORMULAS, FROM_STORED, TO_BOOL, TO_FLOAT
from fei.backend.cpu.fusion.schedule import Call, Schedule, Standard
from fei.backend.cpu.kernels import gemm_conv_pool
from fei.backend.cpu.registry import choose, has_elements, shape_of
from fei.backend.program import Program
from fei.graph.core import ConstantOp, Node, Symbol, walk
from fei.graph.types import BOOL, FLOAT32, static_shape
from fei.ops.base.elementwise import Cast
from fei.ops.base.reshape import BroadcastTo, Reshape, Transpose
from fei.ops.base.size import dim_of
from fei.ops.math.arithmetic import Add
from fei.ops.math.logic import Comparison, Greater, Where
from fei.ops.math.reduction import ReduceMax, ReduceSum
from fei.ops.nn.activation import Relu
from fei.ops.nn.random import HashUniform
from fei.ops.tensor.slicing import Slice, SplitAxis

_VIEWS = (Reshape, Transpose, BroadcastTo, Slice, SplitAxis)
_MAX_FORMULAS = 60  # in one expression, which bounds the time to compile it
_MAX_READS = 10


def is_fusible(x: Symbol) -> bool:
    """Whether kernels can hold a symbol. In memory they keep booleans as 0.0 and 1.0."""
    return x.dtype in (FLOAT32, BOOL) and has_elements(x)


def _operands(node: Node) -> Sequence[Symbol]:
    """A node's inputs, less those that only give sizes or a key."""
    return () if isinstance(node.op, HashUniform) else node.inputs[:1] if isinstance(node.op, _VIEWS) else node.inputs


def _is_elementwise(node: Node) -> bool:
    return type(node.op) in FORMULAS or isinstance(node.op, Cast)


def _runs_in_loops(node: Node) -> bool:
    known = _is_elementwise(node) or isinstance(node.op, (*_VIEWS, ReduceSum, ReduceMax, HashUniform))
    if isinstance(node.op, Slice) and node.inputs[1].value is None:
        return False  # its start depends on the batch
    return known and all(map(is_fusible, (*_operands(node), *node.outputs)))


class Fuser:
    """Walks a program once, and fills a schedule."""

    def __init__(self, program: Program) -> None:
        self.schedule = Schedule()
        self._values: dict[Symbol, Expression] = {}
        self._unfinished: dict[Symbol, Unfinished] = {}
        self._recipes: dict[Symbol, Formula] = {}  # for stored values that are as cheap to compute as to read
        self._standard: set[Symbol] = set()

        nodes = walk(program.roots())
        self._in_loops = {node for node in nodes if _runs_in_loops(node)}
        self._users: dict[Symbol, set[Node | None]] = defaultdict(set)  # None is the program's caller
        for node in nodes:
            for each in node.inputs:
                self._users[each].add(node)
        for each in (*program.outputs.values(), *([] if program.guard is None else [program.guard])):
            self._users[each].add(None)
        # What only feeds the updates is all computed in their loops, however many of them use it.
        self._updated = set(program.updates.values())
        self._in_updates: set[Node | None] = set()
        for node in reversed(nodes):
            if node in self._in_loops and _is_elementwise(node) and self._users[node.outputs[0]] <= self._in_updates:
                self._in_updates.add(node)

        for node in nodes:
            self.schedule.origin = node
            self._visit(node)

    def value(self, x: Symbol) -> Expression:
        """A symbol as an expression over its own shape."""
        if x in self._unfinished:
            self._finish(x, self._unfinished.pop(x))
        if x not in self._values:
            if isinstance(x.node.op, ConstantOp) and x.node.op.value.size == 1:
                self._hold(x, Number(int(x.node.op.value.astype(np.float32).view(np.uint32).item())))
            else:
                self._hold(x, Read(Tensor(shape_of(x), source=x), contiguous(shape_of(x))))
        return self._values[x]

    def tensor(self, x: Symbol) -> Tensor:
        """A symbol in memory."""
        value, shape = self.value(x), shape_of(x)
        if x.dtype == BOOL:
            value = _as_float(value)
        if not (isinstance(value, Read) and expr.is_whole(value, shape)):
            if x.dtype != BOOL and is_cheap(value) and _traffic(value, shape) < 1.5:
                self._recipes[x] = value
            target = Tensor(shape)
            self.schedule.assign(target, value, shape)
            self._hold(x, value := Read(target, contiguous(shape)))
        return value.tensor

    def tensor_from_kernel(self, x: Symbol) -> Tensor | None:
        """A symbol in memory, unless the runtime has it already."""
        return None if x in self._standard else self.tensor(x)

    def _hold(self, x: Symbol, stored: Expression) -> None:
        self._values[x] = Formula(FROM_STORED, stored) if x.dtype == BOOL else stored

    def _visit(self, node: Node) -> None:
        if node in self._in_loops:
            if not self._extend_call(node):
                for x, value in zip(node.outputs, self._express(node), strict=True):
                    self._values[x] = value
                    if self._should_store(x, value):
                        self.tensor(x)
        elif choice := choose(node.op, node.inputs):
            call = Unfinished(choice.make, [self._operand(each) for each in choice.inputs], node, choice.cut)
            if choice.takes_bias:
                self._wait_or_finish(node.outputs[0], call)
            else:
                for x, read in zip(node.outputs, self._call(call, node.outputs), strict=True):
                    self._hold(x, read)
        else:
            tensors = {x: tensor for x in node.inputs if (tensor := self.tensor_from_kernel(x))}
            self.schedule.add(Standard(node, tensors))
            self._standard.update(node.outputs)

    def _wait_or_finish(self, x: Symbol, call: Unfinished) -> None:
        user, *others = self._users[x] or [None]
        if user and user in self._in_loops and not others and x not in self._updated and call.extended(user, x):
            self._unfinished[x] = call
        else:
            self._finish(x, call)

    def _extend_call(self, node: Node) -> bool:
        """Let a waiting product or convolution do this node's work too."""
        x = next((each for each in node.inputs if each in self._unfinished), None)
        if x is None:
            return False
        call = self._unfinished.pop(x).extended(node, x)
        assert call, "a call waits only for a node that extends it"
        if isinstance(node.op, Add):
            call = call._replace(inputs=[*call.inputs, *(self.tensor(each) for each in node.inputs if each is not x)])
        self._wait_or_finish(node.outputs[0], call)
        return True

    def _finish(self, x: Symbol, call: Unfinished) -> None:
        self._hold(x, *self._call(call._replace(make=partial(call.make, bias=call.bias, bounds=call.bounds)), [x]))

    def _call(self, call: Unfinished, outputs: Sequence[Symbol]) -> list[Read]:
        results = [Tensor(shape_of(x)) for x in outputs]
        self.schedule.add(Call(call.make(), call.inputs, results, call.origin, call.make, call.cut))
        return [Read(result, contiguous(result.shape)) for result in results]

    def _operand(self, x: Symbol) -> Tensor:
        """Integers are never computed in loops, so the runtime has them."""
        return self.tensor(x) if is_fusible(x) else Tensor(shape_of(x), source=x)

    def _express(self, node: Node) -> list[Expression]:
        op, x, shape = node.op, node.inputs[0], shape_of(node.outputs[0])
        if isinstance(op, HashUniform):
            return [Read(Tensor((2,), source=x), contiguous(shape), salt=op.salt)]
        if isinstance(op, Cast):
            return [_as_float(self.value(x)) if x.dtype == BOOL else Formula(TO_BOOL, self.value(x))]
        if type(op) in FORMULAS:
            arguments = [self._broadcast(each, shape) for each in node.inputs]
            if isinstance(op, Comparison) and x in self._recipes and x.shape == shape:
                # The mask of a ReLU after a norm: the norm's gradient reads that norm's input in any case.
                arguments[0] = recipe = self._recipes[x]
                if isinstance(op, Greater) and arguments[1] == Number(0) and recipe.text == FORMULAS[Relu]:
                    arguments[0] = recipe.arguments[0]
            return [Formula(FORMULAS[type(op)], *arguments, costly=type(op) in COSTLY)]
        if isinstance(op, ReduceSum | ReduceMax):
            target = Tensor(shape)
            self.schedule.assign(
                target, self.value(x), shape_of(x), "sum" if isinstance(op, ReduceSum) else "max", op.axes(x)
            )
            return [Read(target, contiguous(shape))]
        if isinstance(op, BroadcastTo):
            return [self._broadcast(x, shape)]
        if isinstance(op, Transpose):
            return [self._transpose(x, op.order(x.ndim), node.outputs[0])]
        if isinstance(op, Reshape):
            if expr.reshaped(self.value(x), shape_of(x), shape) is None:
                self.tensor(x)
            result = expr.reshaped(self.value(x), shape_of(x), shape)
            assert result is not None
            return [result]
        if isinstance(op, Slice):
            (start,) = static_shape((dim_of(node.inputs[1]),))
            return [expr.sliced(self.value(x), op.axis, start, shape[op.axis], op.step)]
        assert isinstance(op, SplitAxis)
        counts = [shape_of(part)[op.axis] for part in node.outputs]
        starts = np.cumsum([0, *counts]).tolist()
        return [expr.sliced(self.value(x), op.axis, *part) for part in zip(starts, counts, strict=False)]

    def _broadcast(self, x: Symbol, shape: Sizes) -> Expression:
        if x.shape == shape:
            return self.value(x)
        value = _as_float(self.value(x)) if x.dtype == BOOL else self.value(x)
        if math.prod(shape_of(x)) < math.prod(shape) and isinstance(value, Formula):
            self.tensor(x)  # or it would be computed again for every copy
        return self.value(x) if x.ndim == len(shape) else expr.broadcast(self.value(x), len(shape))

    def _transpose(self, x: Symbol, order: Sizes, y: Symbol) -> Expression:
        view, shape = expr.pick_axes(self.value(x), order), shape_of(y)
        last = max((axis for axis, size in enumerate(shape) if size != 1), default=None)
        if last is None or all(read.strides[last] in (0, 1) or read.salt is not None for read in reads(view)):
            return view
        # A loop would fetch one element at a time, where the library swaps whole blocks in registers.
        swap = partial(gemm_conv_pool.transpose, shape_of(x), order)
        (moved,) = self._call(Unfinished(swap, [self.tensor(x)], self.schedule.origin), [y])
        return Formula(FROM_STORED, moved) if x.dtype == BOOL else moved

    def _should_store(self, x: Symbol, value: Expression) -> bool:
        if not isinstance(value, Formula):
            return False
        users, distinct = self._users[x], reads(value)
        if value.size > _MAX_FORMULAS or len(distinct) > _MAX_READS or not users <= self._in_loops:
            return True
        if len(users) + (x in self._updated) < 2 or x.node in self._in_updates:
            return False
        traffic = _traffic(value, shape_of(x))
        if isinstance(x.node.op, Where):  # a masked gradient, whose users mostly read what the mask does
            return not is_cheap(value, 2 * expr.CHEAP_FORMULAS) or traffic > 2.5
        return not is_cheap(value) or traffic >= 2


def _traffic(value: Expression, shape: Sizes) -> float:
    """How much memory a value reads, as a multiple of its own size."""
    return sum(expr.footprint(read, shape) for read in reads(value)) / math.prod(shape)


def _as_float(condition: Expression) -> Expression:
    """A boolean that was read from memory is already 0.0 or 1.0 there."""
    if isinstance(condition, Formula) and condition.text == FROM_STORED:
        return condition.arguments[0]
    return Formula(TO_FLOAT, condition)
