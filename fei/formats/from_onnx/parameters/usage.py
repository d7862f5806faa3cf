"""What a model's graph uses each tensor for."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from fei.formats.from_onnx.ir import Body, Step, with_nested
from fei.formats.from_onnx.parameters.input_roles import SETTINGS, SLOTS
from fei.graph.core import Role

# The operators that pass on the elements of their first input.
MOVES = {"Identity", "Cast", "CastLike", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile"}
_CARRIES_ANGLES = MOVES | {"Mul", "Div", "MatMul", "Einsum", "Concat", "Slice", "Gather"}


class Read(NamedTuple):
    """One input of one node."""

    step: Step
    position: int


class Usage:
    """The readers and makers of a graph's tensors, subgraphs included.

    `dynamic` are the tensors that depend on an input's values. `settings` are those whose values must be known when
    the graph is traced.
    """

    def __init__(self, body: Body) -> None:
        self.steps = steps = list(with_nested(body.steps))
        self.inputs = body.inputs
        self.nested = set(steps) - set(body.steps)
        self.makers = {name: step for step in steps for name in step.outputs}
        self.readers: dict[str, list[Read]] = defaultdict(list)
        for step in steps:
            for position, name in enumerate(step.inputs):
                self.readers[name].append(Read(step, position))
        self.results = {*body.outputs, *(name for step in steps for inner in step.bodies for name in inner.outputs)}
        carried = [name for step in steps for inner in step.bodies for name in inner.inputs]
        from_inputs = self.downstream(body.inputs, lambda step: True)
        self.dynamic = self.downstream([*body.inputs, *carried], lambda step: True)

        self.settings: set[str] = set()
        self._angles: set[str] = set()
        for step in reversed(steps):
            wanted = step.inputs[SETTINGS.get(step.op_type, slice(0))]
            if step.op_type not in ("Shape", "Size") and not self.settings.isdisjoint(step.outputs):
                wanted = step.reads
            # What depends on an input's values is never known, so the weights behind it are not settings.
            self.settings.update(name for name in wanted if name and name not in from_inputs)
            if step.op_type in ("Sin", "Cos") or (
                step.op_type in _CARRIES_ANGLES and all(map(self.is_angle, step.outputs))
            ):
                self._angles.add(step.name)

    def downstream(self, names: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
        """Some tensors, and those whose values depend on them through steps that `passes` accepts."""
        found = set(names)
        for step in self.steps:
            if step.op_type not in ("Shape", "Size") and not found.isdisjoint(step.reads) and passes(step):
                found.update(step.outputs)
        return found

    def upstream(self, names: Iterable[str], passes: Callable[[Step], bool]) -> set[str]:
        """Some tensors, and those that they are computed from by steps that `passes` accepts."""
        found = set(names)
        for step in reversed(self.steps):
            if not found.isdisjoint(step.outputs) and passes(step):
                found.update(step.inputs[:1] if step.op_type in MOVES else step.reads)
        return found

    def uses(self, name: str, through: Collection[str] = MOVES) -> Iterator[Read]:
        """The inputs that compute with a tensor, after any steps that only move its elements."""
        pending, seen = [name], {name}
        while pending:
            for read in self.readers[pending.pop()]:
                if read.step.op_type not in through or read.position:
                    yield read
                elif read.step.name not in seen:
                    seen.add(read.step.name)
                    pending.append(read.step.name)

    def role(self, read: Read) -> Role | None:
        """What a layer takes an input for. An Add after a linear layer adds its bias."""
        step, position = read
        if step.op_type == "Add":
            layers = [self.makers[name] for name in step.inputs if name in self.makers]
            is_bias = any(x.op_type in ("MatMul", "Gemm", "Conv") and x.inputs[-1] not in self.dynamic for x in layers)
            return Role.BIAS if is_bias else None
        slot = dict(enumerate(SLOTS.get(step.op_type, ()))).get(position)
        return slot.role if slot else None

    def is_angle(self, name: str) -> bool:
        """Whether a tensor feeds nothing but Sin and Cos."""
        users = [step for step, _ in self.readers[name] if step.op_type != "Shape"]
        return name not in self.results and bool(users) and all(step.name in self._angles for step in users)

    def fills_group_norm(self, read: Read) -> bool:
        """PyTorch writes a group norm as an instance norm of ones and zeros, on a reshaped input."""
        maker = self.makers.get(read.step.inputs[0])
        return read.step.op_type == "InstanceNormalization" and maker is not None and maker.op_type == "Reshape"
