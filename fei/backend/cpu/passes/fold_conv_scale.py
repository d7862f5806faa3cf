"""Batch norm folding: moves a scale and shift that follow a convolution into its weights and bias.

The new weights are ordinary arithmetic in the graph, so every run uses the current parameters. Where a scale is
infinite, the results may be NaN instead of infinite.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fei.backend.cpu.passes.channels_last import ChannelsLast
from fei.backend.cpu.registry import has_elements
from fei.backend.program import Program
from fei.graph.core import Node, Symbol, walk
from fei.graph.symbolic_dim import nominal
from fei.graph.tracer import Keep, Tracer
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.base.size import length
from fei.ops.math.arithmetic import Add, Divide, Multiply, Subtract
from fei.ops.nn.convolution import Conv

_MIN_OUTPUTS_PER_WEIGHT = 4  # to justify a pass over the weights


class _ScaledConv(NamedTuple):
    """A convolution, and the arithmetic that follows it. Each step has one other operand, with a value per filter."""

    convolution: Node
    steps: list[tuple[Node, Symbol]]


def fold_scales(program: Program, is_primitive: Keep) -> Program:
    """Folds scales into convolutions. The program must already be channels-last."""
    nodes = walk(program.roots())
    users: dict[Symbol, list[Node | None]] = defaultdict(list, {root: [None] for root in program.roots()})
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    candidates = [_ScaledConv(node, _steps_after(node.outputs[0], users)) for node in nodes if _has_few_weights(node)]
    foldable = {
        conv.steps[-1][0]: conv for conv in candidates if any(type(step.op) is not Add for step, _ in conv.steps)
    }
    if not foldable:
        return program

    tracer = Tracer(is_primitive)
    mapping: dict[Symbol, Symbol] = {}

    def rewrite(node: Node, inputs: list[Symbol]) -> Sequence[Symbol] | None:
        mapping.update(zip(node.inputs, inputs, strict=True))
        if node not in foldable:
            return None
        tracer.origin = foldable[node].convolution.origin  # so that a profile gives the time to the convolution
        return [_folded(foldable[node], mapping)]

    return program.translated(tracer.retrace(program.roots(), rewrite))


def _has_few_weights(node: Node) -> bool:
    if not (isinstance(node.op, ChannelsLast) and isinstance(node.op.op, Conv) and has_elements(node.outputs[0])):
        return False
    return nominal(math.prod(node.outputs[0].shape)) >= _MIN_OUTPUTS_PER_WEIGHT * nominal(
        math.prod(node.inputs[1].shape)
    )


def _steps_after(y: Symbol, users: Mapping[Symbol, list[Node | None]]) -> list[tuple[Node, Symbol]]:
    """The per-filter arithmetic after `y`. It ends at a value with several users, which must be computed unchanged."""
    steps = []
    while len(users[y]) == 1 and (user := users[y][0]) and type(user.op) in (Add, Subtract, Multiply, Divide):
        first, other = user.inputs
        if other is y and isinstance(user.op, Add | Multiply):
            first, other = other, first
        if first is not y or user.outputs[0].shape != y.shape or any(size != 1 for size in other.shape[:-1]):
            break
        steps.append((user, other))
        (y,) = user.outputs
    return steps


def _folded(scaled: _ScaledConv, mapping: Mapping[Symbol, Symbol]) -> Symbol:
    x, weights = (mapping[operand] for operand in scaled.convolution.inputs)
    bias: Symbol | None = None
    for step, other in scaled.steps:
        values = reshape(mapping[other], -1)
        if isinstance(step.op, Multiply | Divide):
            weights = step.op(weights, reshape(values, (-1, *[1] * (weights.ndim - 1))))
        if bias is not None:
            bias = step.op(bias, values)
        elif isinstance(step.op, Add | Subtract):
            bias = values if isinstance(step.op, Add) else -values
    y = scaled.convolution.op(x, weights)
    return y if bias is None else y + broadcast_to(bias, length(y, -1))
