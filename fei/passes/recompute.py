"""Recomputation (gradient checkpointing): `sym.recompute` marks a region, and the backward pass replays it.

A region is what lies between its markers, which are identities. So it survives saving and any rewrite of the graph.
A replay has the values of the original, so the extent of a region affects only time and memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from fei.graph.core import Node, Op, Symbol, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.pytree import flatten
from fei.graph.tracer import tracer
from fei.graph.types import TensorType
from fei.graph.variable import IdentityBarrier
from fei.ops.base.elementwise import Identity
from fei.ops.nn.random import HashUniform

P = ParamSpec("P")
T = TypeVar("T")


class RegionMarker(Identity):
    """An identity on the boundary of a recomputed region. It stays in a trace until the trace is lowered."""

    mergeable = False

    def is_primitive(self, *inputs: Symbol) -> bool:
        return inputs[0].dtype.kind == "f" and inputs[0].value is None

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent


class RegionInput(RegionMarker, kind="recompute_input"):
    """An argument of a recomputed function, which is kept for the backward pass."""


class RegionOutput(RegionMarker, kind="recompute_output"):
    """A result of a recomputed function."""


class ReplayBarrier(Op):
    """The value of x, once a cotangent exists. It survives lowering, so a replay is never merged with its original."""

    rearranges = True

    def infer(self, x: Symbol, cotangent: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, cotangent: Symbol) -> str:
        return onnx.node("Identity", x)  # nodes run in the order in which they are written

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol, _: Symbol) -> Symbol:
        return cotangent


class Replayer:
    """The forward values that one backward pass reads: the originals, or their replays inside a region."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._values: dict[Symbol, Symbol] = {}
        self._replayed: set[tuple[Node, int]] = set()  # with the depth of the region, since regions nest

    def values(self, symbols: Sequence[Symbol]) -> list[Symbol]:
        """The latest replay of each symbol, or else the symbol."""
        return [self._values.get(x, x) for x in symbols]

    def replay(self, marker: Node, cotangent: Symbol) -> None:
        """Compute again what a `RegionOutput` depends on in its region."""
        context, depth = tracer(), self._depths[marker.inputs[0].node]
        for node in self._region(marker, depth) if depth else ():
            context.origin, inputs = node.origin, self.values(node.inputs)
            if isinstance(node.op, RegionInput) and self._depths[node] == depth:
                outputs = ReplayBarrier().apply(inputs[0], cotangent)
            elif isinstance(node.op, HashUniform):  # the same key gives the same numbers
                outputs = node.op.apply(ReplayBarrier()(inputs[0], cotangent), *inputs[1:])
            else:
                outputs = node.op.apply(*inputs)
            self._values.update(zip(node.outputs, outputs, strict=True))

    def _region(self, marker: Node, depth: int) -> list[Node]:
        """The nodes of a marker's region that another of its outputs has not replayed, in topological order."""
        found, stack = [], [marker.inputs[0].node]
        while stack:
            node = stack.pop()
            is_inside = self._depths[node] >= depth or node in self._noise
            # A higher derivative may be taken with respect to an IdentityBarrier, and would miss a copy of it.
            if is_inside and (node, depth) not in self._replayed and not isinstance(node.op, IdentityBarrier):
                self._replayed.add((node, depth))
                found.append(node)
                stack += [x.node for x in node.inputs]
        return sorted(found, key=lambda node: node.serial)

    @functools.cached_property
    def _depths(self) -> dict[Node, int]:
        """How many regions each node is in."""
        depths: dict[Node, int] = {}
        for node in self._nodes:
            step = isinstance(node.op, RegionInput) - isinstance(node.op, RegionOutput)
            depths[node] = max(max((depths[x.node] for x in node.inputs), default=0) + step, 0)
        return depths

    @functools.cached_property
    def _noise(self) -> set[Node]:
        """Random numbers and the masks made of them, which depend on no marker but are as large as activations."""
        noise: set[Node] = set()
        for node in self._nodes:
            tensors = {x.node for x in node.inputs if x.ndim}
            if isinstance(node.op, HashUniform) or (tensors and tensors <= noise):
                noise.add(node)
        return noise


def recompute(function: Callable[P, T]) -> Callable[P, T]:
    """The same function of symbols, computed again in the backward pass instead of keeping its activations.

    Only its arguments stay in memory between the two passes, at the cost of one more forward pass. The numbers do not
    change: dropout draws the same mask, and running statistics are updated once. Calls may be nested.

    Args:
        function: It takes and returns symbols, or tuples, lists, dicts and dataclasses of them. Pass it its large
            inputs as arguments: what it computes from other symbols alone is kept.

    Example:
        >>> block = sym.recompute(lambda x: x + sym.tanh(x) * x)
        >>> fei.value_and_grad(lambda x: block(block(x)))(0.0)[1][0].item()
        1.0
    """
    require(callable(function) and not isinstance(function, Symbol), f"expected a function, not {function!r:.80}.")

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        marked = {key: _marked(value, RegionInput()) for key, value in kwargs.items()}
        result: T = _marked(function(*(_marked(x, RegionInput()) for x in args), **marked), RegionOutput())
        return result

    return call


def _marked(tree: Any, marker: RegionMarker) -> Any:
    leaves, rebuild = flatten(tree)
    if not any(isinstance(leaf, Symbol) for leaf in leaves):
        return tree
    return rebuild([marker(leaf) if isinstance(leaf, Symbol) else leaf for leaf in leaves])
