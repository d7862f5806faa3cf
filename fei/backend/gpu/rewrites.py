"""Rewrites of the nodes that ONNX Runtime's CUDA provider would leave to the CPU, or could not capture in a graph.

A captured copy from the host is unsafe too. Each replay reads that memory again, and the runtime has reused it by then.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from fei.graph.core import ConstantOp, Node, Op, Symbol, lift
from fei.graph.types import FLOAT64, INT64
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import dim_of, length, lengths
from fei.ops.math.arithmetic import ExactDivide, Mod
from fei.ops.math.logic import where
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceMax
from fei.ops.nn.convolution import ConvInputGrad
from fei.ops.tensor.slicing import Concatenate, SplitAxis, slice_axis
from fei.ops.tensor.sorting import OnnxArgReduce

# Concat and Split pass this many addresses as a kernel's arguments.
_MAX_PARTS = 32
_HALF = 1 << 32


def rewrite(node: Node, inputs: list[Symbol]) -> Sequence[Symbol] | None:
    """A node's outputs in a form that stays on the GPU, or None if it has that form already."""
    rule = _RULES.get(type(node.op))
    return rule(node.op, *inputs) if rule else None


def _concatenate(op: Concatenate, *parts: Symbol) -> list[Symbol]:
    while len(parts) > _MAX_PARTS:
        parts = tuple(op(*parts[first : first + _MAX_PARTS]) for first in range(0, len(parts), _MAX_PARTS))
    return [op(*parts)]


def _split(op: SplitAxis, x: Symbol, *sizes: Symbol) -> list[Symbol] | None:
    """Split copies tables from the host, unless its parts are few and equal."""
    if len(sizes) <= _MAX_PARTS and len(set(map(dim_of, sizes))) == 1:
        return None
    starts = itertools.accumulate(sizes[:-1], initial=lift(0))
    return [slice_axis(x, op.axis, start, size) for start, size in zip(starts, sizes, strict=True)]


def _gemm(op: Gemm, a: Symbol, b: Symbol) -> list[Symbol] | None:
    """To broadcast, MatMul copies the matrices' addresses from the host, unless b is a single matrix."""
    if a.shape[:-2] == b.shape[:-2] or (b.ndim <= a.ndim and all(dim == 1 for dim in b.shape[:-2])):
        return None
    batch = lengths(op(a, b))[:-2]
    return [op(*(broadcast_to(x, [*batch, *lengths(x)[-2:]]) for x in (a, b)))]


def _conv_input_grad(op: ConvInputGrad, dy: Symbol, w: Symbol) -> list[Symbol] | None:
    """cuDNN pads both ends alike. So this takes the gradient of the whole padded image, and crops it."""
    window = op.window
    if all(before == after for before, after in window.pads):
        return None
    whole = dataclasses.replace(window, pads=((0, 0),) * len(window.pads))
    x = ConvInputGrad(whole, op.groups, op.leftover)(dy, w)
    for axis, (before, after) in enumerate(window.pads, 2):
        x = slice_axis(x, axis, before, length(x, axis) - before - after)
    return [x]


def _mod(op: Mod, a: Symbol, b: Symbol) -> list[Symbol] | None:
    """Mod waits for the host to check an integer divisor, and Div does not."""
    if a.dtype.kind == "f" or isinstance(b.node.op, ConstantOp):
        return None
    b = where(b == 0, 1, b)
    rest = a - ExactDivide()(a, b) * b  # it truncates, so this has the sign of a
    return [where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)]


def _ranking(x: Symbol, axes: tuple[int, ...], sign: int) -> tuple[Symbol, Symbol]:
    """Of sign * x, the largest high half, and each low half that goes with it. float64 holds a half exactly."""
    high, low = (sign * cast(half, FLOAT64) for half in (x // _HALF, x % _HALF))
    top = ReduceMax(axes, True)(high)
    return top, where(high == top, low, -math.inf)


def _max(op: ReduceMax, x: Symbol) -> list[Symbol] | None:
    """There is no ArgMax of integers, on which their maximum is built."""
    if x.dtype.kind == "f":
        return None
    top, lows = _ranking(x, op.axes(x), 1)
    low = cast(op(lows), INT64)
    return [reshape(cast(top, INT64), lengths(low)) * _HALF + low]


def _arg_reduce(op: OnnxArgReduce, x: Symbol) -> list[Symbol] | None:
    if x.dtype.kind == "f":
        return None
    return [OnnxArgReduce(op.axis, op.keepdims)(_ranking(x, op.axes(x), 1 if op.largest else -1)[1])]


_RULES: dict[type[Op], Callable[..., Any]] = {
    Concatenate: _concatenate,
    SplitAxis: _split,
    ConvInputGrad: _conv_input_grad,
    Gemm: _gemm,
    Mod: _mod,
    ReduceMax: _max,
    OnnxArgReduce: _arg_reduce,
}
