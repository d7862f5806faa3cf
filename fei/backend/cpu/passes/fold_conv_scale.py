"""Moves the scale and shift that follow a convolution, such as a batch norm's in inference, into its weights and bias.

The new weights are ordinary arithmetic in the graph, so every run sees the current parameters.
Where a scale is infinite, the results may be NaN instead of infinite.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fei.backend.cpu.passes.channels_last import ChannelsLast
from fei.backend.cpu.registry import has_elements, shape_of
from fei.backend.program import Program
from fei.graph.core import Node, Symbol, walk
from fei.graph.tracer import Keep, Tracer
from fei.ops.base.reshape import broadcast_to, reshape
from fei.ops.math.arithmetic import Add, Divide, Multiply, Subtract
from fei.ops.nn.convolution import Conv

_LEAST_GAIN = 4  # how many outputs for each weight repay a pass over the weights


class _Chain(NamedTuple):
    """A convolution, and the steps that follow it. Each has one other operand, with a number for each filter."""

    convolution: Node
    steps: list[tuple[Node, Symbol]]


def fold_scales(program: Program, keep: Keep) -> Program:
    """The program must be channels last already."""
    nodes = walk(program.roots())
    users: dict[Symbol, list[Node | None]] = defaultdict(list, {root: [None] for root in program.roots()})
    for node in nodes:
        for x in node.inputs:
            users[x].append(node)
    found = [_Chain(node, _steps_after(node.outputs[0], users)) for node in nodes if _has_few_weights(node)]
    chains = {each.steps[-1][0]: each for each in found if any(type(step.op) is not Add for step, _ in each.steps)}
    if not chains:
        return program

    tracer = Tracer(keep)
    new: dict[Symbol, Symbol] = {}

    def rewrite(node: Node, inputs: list[Symbol]) -> Sequence[Symbol] | None:
        new.update(zip(node.inputs, inputs, strict=True))
        if node not in chains:
            return None
        tracer.origin = chains[node].convolution.origin  # so that a profile gives the time to the convolution
        return [_folded(chains[node], new)]

    return program.translated(tracer.retrace(program.roots(), rewrite))


def _has_few_weights(node: Node) -> bool:
    if not (isinstance(node.op, ChannelsLast) and isinstance(node.op.op, Conv) and has_elements(node.outputs[0])):
        return False
    return math.prod(shape_of(node.outputs[0])) >= _LEAST_GAIN * math.prod(shape_of(node.inputs[1]))


def _steps_after(y: Symbol, users: Mapping[Symbol, list[Node | None]]) -> list[tuple[Node, Symbol]]:
    """The steps end at a value with several readers, which has to be computed as it is."""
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


def _folded(chain: _Chain, new: Mapping[Symbol, Symbol]) -> Symbol:
    x, weights = (new[each] for each in chain.convolution.inputs)
    bias: Symbol | None = None
    for step, other in chain.steps:
        numbers = reshape(new[other], -1)
        if isinstance(step.op, Multiply | Divide):
            weights = step.op(weights, reshape(numbers, (-1, *[1] * (weights.ndim - 1))))
        if bias is not None:
            bias = step.op(bias, numbers)
        elif isinstance(step.op, Add | Subtract):
            bias = numbers if isinstance(step.op, Add) else -numbers
    y = chain.convolution.op(x, weights)
    return y if bias is None else y + broadcast_to(bias, shape_of(y)[-1:])
