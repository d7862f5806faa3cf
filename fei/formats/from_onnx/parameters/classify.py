"""Tells the weights from the constants, which exporters store in the same way."""

import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fei.formats.from_onnx.ir import Step
from fei.formats.from_onnx.parameters import names
from fei.formats.from_onnx.parameters.input_roles import UNTRAINED
from fei.formats.from_onnx.parameters.usage import MOVES, Read, Usage
from fei.graph.core import Role
from fei.graph.types import Array

_SMALL = 4096  # elements
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_PREPARES_IMAGES = MOVES | {"Resize", "Pad", "Slice", "Gather", "Split"}


class Use(enum.Enum):
    """What a stored array becomes."""

    WEIGHT = enum.auto()
    BIAS = enum.auto()  # a weight that is not decayed
    FIXED = enum.auto()  # a variable that is not trainable
    CONSTANT = enum.auto()  # its value is known when the graph is traced


class Decision(NamedTuple):
    """`reason` says why an array does not train. `is_guess` is for one that trains, though the file leaves it open."""

    use: Use
    reason: str = ""
    is_guess: bool = False

    @property
    def trains(self) -> bool:
        """Whether the array becomes a trainable variable, or a running statistic."""
        return self.use in (Use.WEIGHT, Use.BIAS)


class WeightFinder:
    """Decides for each array, by how it is used, by its name and by its values.

    `literals` are the arrays that the file stores in Constant nodes, and `producer` is the exporter's name.
    """

    def __init__(self, usage: Usage, arrays: Mapping[str, Array], literals: Collection[str], producer: str) -> None:
        self._usage, self._arrays, self._literals, self._producer = usage, arrays, literals, producer
        matrices = [name for name, array in arrays.items() if array.size > 1 and array.dtype.kind == "f"]
        weights = [name for name in matrices if Role.WEIGHT in self._roles(name)]
        self._has_only_literals = bool(weights) and all(name in literals for name in weights)
        self._statistics = self._spelled_statistics()
        self._raw = self._raw_inputs()
        self._centred = usage.downstream(
            [step.name for step in usage.steps if step.op_type == "Sub" and step.inputs[0] in self._raw],
            lambda step: step.op_type in MOVES,
        )

    def decide(self, name: str) -> Decision:
        """The first rule that applies. What nobody would take for a weight gets no reason."""
        array, uses, roles = self._arrays[name], list(self._usage.uses(name)), self._roles(name)
        is_literal, is_layers = name in self._literals, bool(roles & {Role.WEIGHT, Role.BIAS})
        if name in self._usage.settings or array.size == 0 or (is_literal and array.ndim == 0):
            return Decision(Use.CONSTANT)
        if array.dtype.kind != "f":
            is_quantized = array.itemsize == 1 and array.dtype.kind != "b" and array.ndim > 1
            use = Use.CONSTANT if array.size <= _SMALL or (is_literal and not is_quantized) else Use.FIXED
            return Decision(use, "quantized" * is_quantized)
        if Role.STATISTIC in roles:
            is_nested = any(step in self._usage.nested for step, _ in uses)
            return Decision(Use.FIXED, "a running statistic inside a subgraph") if is_nested else Decision(Use.WEIGHT)
        if is_literal and not self._may_be_weight(is_layers):
            return Decision(Use.CONSTANT, "a Constant node")
        if self._producer != "fei":  # which keeps its constants out of the initializers
            if array.size == 1 and not (is_layers and array.ndim) and not names.LEARNED_SCALAR.search(name):
                return Decision(Use.CONSTANT, "a single number")
            if reason := self._why_fixed(name, array, uses, roles):
                return Decision(Use.CONSTANT if is_literal or array.size == 1 else Use.FIXED, reason)
        operators = {step.op_type for step, _ in uses}
        # An exporter may write out a linear layer or a normalization as plain arithmetic.
        is_affine = _is_vector(array) and bool(uses) and operators <= {"Add", "Mul"}
        is_unnamed = names.GENERATED.search(name) and not is_affine and operators <= {*_ARITHMETIC, "Concat", "Where"}
        scales_input = is_affine and not names.PARAMETER.search(name) and all(map(self._acts_on_raw, uses))
        is_guess = self._producer != "fei" and (
            is_unnamed or scales_input or (is_literal and not self._has_only_literals)
        )
        return Decision(Use.BIAS if is_affine or Role.BIAS in roles else Use.WEIGHT, is_guess=bool(is_guess))

    def _roles(self, name: str) -> set[Role | None]:
        return set(map(self._usage.role, self._usage.uses(name)))

    def _may_be_weight(self, is_layers: bool) -> bool:
        """Whether a Constant node may train. Paddle stores every weight in one, and PyTorch none."""
        if self._producer == "fei":
            return False
        return self._has_only_literals or (is_layers and self._producer != "pytorch")

    def _why_fixed(self, name: str, array: Array, uses: list[Read], roles: set[Role | None]) -> str | None:
        if _holds_infinities(array):
            return "an attention mask"
        if uses and all(self._is_untrained(read, array) for read in uses):
            return "a setting of the nodes that read it"
        if _is_vector(array) and self._usage.is_angle(name):
            return "the frequencies of Sin and Cos"
        if _is_sinusoidal(array):
            return "a table of sines or cosines"
        if name in self._statistics and not names.PARAMETER.search(name):
            return "a statistic of a frozen batch norm"
        if Role.BIAS not in roles and (Role.WEIGHT not in roles or _is_vector(array)) and _is_grid(array):
            return "a mask or a grid, since it holds only whole numbers and halves"
        if Role.WEIGHT in roles or (Role.BIAS in roles and names.PARAMETER.search(name)):
            return None
        if names.STATISTIC.search(name):
            return "a statistic, by its name"
        if names.BUFFER.search(name):
            return "a buffer, by its name"
        if uses and not names.PARAMETER.search(name) and all(self._normalizes_input(read, array) for read in uses):
            return "a mean or a deviation that normalizes an input"
        return None

    def _is_untrained(self, read: Read, array: Array) -> bool:
        step, position = read
        if step.op_type in ("LSTM", "GRU", "RNN") and position in (5, 6):
            return not array.any()  # the usual first state, not a learned one
        if self._usage.fills_group_norm(read):
            return bool((array == (position == 1)).all())
        makers = {self._usage.makers[name].op_type for name in step.inputs if name in self._usage.makers}
        if step.op_type == "CastLike" or (step.op_type == "Mul" and "DynamicQuantizeLinear" in makers):
            return True
        return position in range(len(step.inputs))[UNTRAINED.get(step.op_type, slice(0))]

    def _spelled_statistics(self) -> set[str]:
        """The variances and means in (x - mean) / sqrt(variance + eps) * gamma + beta, however it is arranged."""
        usage = self._usage

        def is_static(step: Step) -> bool:
            return step.name not in usage.dynamic

        roots = [step for step in usage.steps if step.inputs and is_static(step) and self._is_root(step)]
        variances = usage.upstream(
            [step.inputs[0] for step in roots], lambda step: step.op_type in MOVES or step.op_type == "Add"
        )
        scales = usage.downstream([step.name for step in roots], is_static) - usage.dynamic
        if not roots or variances.isdisjoint(self._arrays):
            return set()
        subtracted = []
        for step in usage.steps:
            if step.op_type == "Sub" and (product := usage.makers.get(step.inputs[-1])) and product.name in scales:
                subtracted += [name for name in product.inputs if name not in scales]  # beta - mean * scale
            elif step.op_type == "Sub" and step.inputs[0] in usage.dynamic:
                readers = [reader for reader, _ in usage.uses(step.name)]
                subtracted += step.inputs[1:] * any(not scales.isdisjoint(reader.inputs) for reader in readers)
        return variances | usage.upstream(subtracted, lambda step: step.op_type in MOVES)

    def _is_root(self, step: Step) -> bool:
        exponent = self._arrays.get(step.inputs[-1])
        is_half = exponent is not None and bool((abs(exponent) == 0.5).all())
        return step.op_type == "Sqrt" or (step.op_type == "Pow" and is_half)

    def _raw_inputs(self) -> set[str]:
        """The inputs, also after they are moved, resized, or changed by a single number."""
        raw = set(self._usage.inputs)
        for step in self._usage.steps:
            sizes = [self._arrays[x].size if x in self._arrays else 0 for x in step.inputs if x not in raw]
            is_scaled = step.op_type in _ARITHMETIC and sizes == [1]
            if is_scaled or (step.op_type in _PREPARES_IMAGES and raw.intersection(step.inputs[:1])):
                raw.update(step.outputs)
        return raw

    def _acts_on_raw(self, read: Read) -> bool:
        return not self._raw.isdisjoint(read.step.inputs)

    def _normalizes_input(self, read: Read, array: Array) -> bool:
        step, position = read
        other = step.inputs[1 - position] if step.op_type in _ARITHMETIC else ""
        is_colour = array.size == 3 and array.ndim > 2
        if step.op_type in ("Sub", "Div"):
            return position == 1 and (other in self._raw or other in self._centred)
        if is_colour and (earlier := self._usage.makers.get(other)) and earlier.op_type in _ARITHMETIC:
            return not self._raw.isdisjoint(earlier.inputs)
        return (step.op_type == "Mul" and other in self._centred) or (is_colour and other in self._raw)


def is_uniform(array: Array) -> bool:
    """Whether all elements are equal, as they are in many a fresh parameter."""
    return array.size > 0 and bool(array.flat[0] == array.flat[-1] and array.min() == array.max())


def _is_vector(array: Array) -> bool:
    return array.size == max(array.shape, default=1)


def _holds_infinities(array: Array) -> bool:
    """Or the large negative numbers that stand in for them in attention."""
    low, high = array.min(), array.max()
    if not (abs(low) < 1e30 and abs(high) < 1e30):
        return True
    return bool(low <= -100 and high == 0 and np.isin(array, (low, high)).all())


def _is_grid(array: Array) -> bool:
    """Training never leaves so many different numbers all round."""
    return array.size >= 16 and not (array.flat[:16] % 0.5).any() and not (array % 0.5).any() and not is_uniform(array)


def _is_sinusoidal(array: Array) -> bool:
    """Whether it is a position encoding, whose first frequency is 1 in every common form."""
    table = array.squeeze()
    if table.ndim != 2 or len(table) < 4:
        return False
    positions = np.arange(len(table))
    return any(np.allclose(table[:, 0], wave(positions), atol=2e-3) for wave in (np.sin, np.cos))
