"""Def-use analysis of an ONNX graph."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from fei.formats.from_onnx.ir import Body, NodeDef, walk_nested
from fei.formats.from_onnx.parameters.input_roles import SETTINGS, SLOTS
from fei.graph.core import Role

# Operators that only copy, cast or rearrange the elements of their first input.
LAYOUT_OPS = {
    "Identity",
    "Cast",
    "CastLike",
    "Reshape",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Expand",
    "Tile",
}
_CARRIES_ANGLES = LAYOUT_OPS | {"Mul", "Div", "MatMul", "Einsum", "Concat", "Slice", "Gather"}


class Use(NamedTuple):
    """One use of a tensor: a node and an input position."""

    node: NodeDef
    position: int

    @property
    def name(self) -> str:
        """The name of the tensor that is read."""
        return self.node.inputs[self.position]


class Usage:
    """The producers and consumers of a graph's tensors, subgraphs included.

    `dynamic` holds the tensors that depend on an input's values. `settings` holds those that act as attributes, whose
    values must be known at trace time.
    """

    def __init__(self, body: Body) -> None:
        self.nodes = nodes = list(walk_nested(body.nodes))
        self.inputs = body.inputs
        self.nested = set(nodes) - set(body.nodes)
        self.producers = {name: node for node in nodes for name in node.outputs}
        self.consumers: dict[str, list[Use]] = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.inputs):
                self.consumers[name].append(Use(node, position))
        self.results = {*body.outputs, *(name for node in nodes for inner in node.bodies for name in inner.outputs)}
        carried = [name for node in nodes for inner in node.bodies for name in inner.inputs]
        from_inputs = self.downstream(body.inputs, lambda node: True)
        passed = [pair for node in nodes for pair in _loop_arguments(node)]
        while more := {formal for formal, actual in passed if actual in from_inputs} - from_inputs:
            from_inputs = self.downstream(from_inputs | more, lambda node: True)
        self.dynamic = self.downstream([*body.inputs, *carried], lambda node: True)

        self.settings: set[str] = set()
        self._angles: set[str] = set()
        for node in reversed(nodes):
            wanted = node.inputs[SETTINGS.get(node.op_type, slice(0))]
            if node.op_type not in ("Shape", "Size") and not self.settings.isdisjoint(node.outputs):
                wanted = node.reads
            # A tensor that depends on an input is never static, so the weights behind it can still train.
            self.settings.update(name for name in wanted if name and name not in from_inputs)
            passes_angles = node.op_type in _CARRIES_ANGLES and all(map(self.is_angle, node.outputs))
            if passes_angles or node.op_type in ("Sin", "Cos"):
                self._angles.add(node.name)

    def downstream(self, names: Iterable[str], passes: Callable[[NodeDef], bool]) -> set[str]:
        """`names` and the tensors whose values depend on them, through nodes that `passes` accepts."""
        reached = set(names)
        for node in self.nodes:
            if node.op_type not in ("Shape", "Size") and not reached.isdisjoint(node.reads) and passes(node):
                reached.update(node.outputs)
        return reached

    def upstream(self, names: Iterable[str], passes: Callable[[NodeDef], bool]) -> set[str]:
        """`names` and the tensors that they are computed from, through nodes that `passes` accepts."""
        reached = set(names)
        for node in reversed(self.nodes):
            if not reached.isdisjoint(node.outputs) and passes(node):
                reached.update(node.inputs[:1] if node.op_type in LAYOUT_OPS else node.reads)
        return reached

    def uses(self, name: str, through: Collection[str] = LAYOUT_OPS) -> Iterator[Use]:
        """The consumers of a tensor, looking through the operators in `through`."""
        pending, seen = [name], {name}
        while pending:
            for use in self.consumers[pending.pop()]:
                if use.node.op_type not in through or use.position:
                    yield use
                elif use.node.name not in seen:
                    seen.add(use.node.name)
                    pending.append(use.node.name)

    def role(self, use: Use) -> Role | None:
        """The role of the consumed tensor in its layer. The operand of an Add after a linear layer is a bias."""
        node, position = use
        if node.op_type == "Add":
            layers = [self.producers[name] for name in node.inputs if name in self.producers]
            is_bias = any(x.op_type in ("MatMul", "Gemm", "Conv") and x.inputs[-1] not in self.dynamic for x in layers)
            return Role.BIAS if is_bias else None
        slot = dict(enumerate(SLOTS.get(node.op_type, ()))).get(position)
        return slot.role if slot else None

    def is_angle(self, name: str) -> bool:
        """Whether a tensor feeds nothing but Sin and Cos."""
        users = [node for node, _ in self.consumers[name] if node.op_type != "Shape"]
        return name not in self.results and bool(users) and all(node.name in self._angles for node in users)

    def fills_group_norm(self, use: Use) -> bool:
        """Whether the node is PyTorch's group norm: an instance norm of ones and zeros, after a Reshape."""
        producer = self.producers.get(use.node.inputs[0])
        return use.node.op_type == "InstanceNormalization" and producer is not None and producer.op_type == "Reshape"


def carried_inputs(node: NodeDef) -> range:
    """The positions of a Loop's or a Scan's inputs that are the carries' first values."""
    if node.op_type == "Scan":
        return range(len(node.inputs) - node.get("num_scan_inputs", 0))
    return range(2, len(node.inputs) if node.op_type == "Loop" else 0)


def _loop_arguments(node: NodeDef) -> Iterator[tuple[str, str]]:
    """Each input of a loop's body, paired with the node's input for it, and a carry also with its next value."""
    first = 2 * (node.op_type == "Loop")  # its body takes the index and the condition, and gives only the latter
    for body in node.bodies:
        yield from zip(body.inputs[first:], node.inputs[first:], strict=False)
        carries = body.inputs[first : carried_inputs(node).stop]
        yield from zip(carries, body.outputs[first // 2 :], strict=False)
