"""Heuristics that separate weights from constants, which exporters store in the same way."""

import enum
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.parameters import names
from fei.formats.from_onnx.parameters.input_roles import UNTRAINED
from fei.formats.from_onnx.parameters.usage import LAYOUT_OPS, Usage, Use, carried_inputs
from fei.graph.core import Role
from fei.graph.types import Array

_SMALL = 4096  # elements
_ARITHMETIC = {"Add", "Sub", "Mul", "Div"}
_PREPARES_IMAGES = LAYOUT_OPS | {"Resize", "Pad", "Slice", "Gather", "Split"}


class ArrayKind(enum.Enum):
    """What a stored array becomes."""

    WEIGHT = enum.auto()
    BIAS = enum.auto()  # a weight that is not decayed
    FROZEN = enum.auto()  # a variable that is not trainable
    CONSTANT = enum.auto()  # its value is known when the graph is traced


class Decision(NamedTuple):
    """The classification of one array.

    `reason` says why it does not train. `is_guess` marks an array that trains although the file is ambiguous.
    """

    kind: ArrayKind
    reason: str = ""
    is_guess: bool = False

    @property
    def trains(self) -> bool:
        """Whether the array becomes a trainable variable, or a running statistic."""
        return self.kind in (ArrayKind.WEIGHT, ArrayKind.BIAS)


class ArrayClassifier:
    """Classifies each array by its consumers, its name and its values.

    `literals` are the arrays that the file stores in Constant nodes, and `producer` is the exporter's name.
    """

    def __init__(self, usage: Usage, arrays: Mapping[str, Array], literals: Collection[str], producer: str) -> None:
        self._usage, self._arrays, self._literals, self._producer = usage, arrays, literals, producer
        matrices = [name for name, array in arrays.items() if array.size > 1 and array.dtype.kind == "f"]
        weights = [name for name in matrices if Role.WEIGHT in self._roles(name)]
        self._has_only_literals = bool(weights) and all(name in literals for name in weights)
        self._statistics = self._decomposed_statistics()
        self._raw = self._raw_inputs()
        self._centred = usage.downstream(
            [node.name for node in usage.nodes if node.op_type == "Sub" and node.inputs[0] in self._raw],
            lambda node: node.op_type in LAYOUT_OPS,
        )

    def decide(self, name: str) -> Decision:
        """Apply the first rule that matches. An obvious constant, such as a shape, gets no reason."""
        array, uses, roles = self._arrays[name], list(self._usage.uses(name)), self._roles(name)
        is_literal, in_layer = name in self._literals, bool(roles & {Role.WEIGHT, Role.BIAS})
        is_parameter = self._producer == "fei" and not is_literal and array.dtype.kind == "f"
        if (name in self._usage.settings and not is_parameter) or array.size == 0 or (is_literal and array.ndim == 0):
            return Decision(ArrayKind.CONSTANT)
        if array.dtype.kind != "f":
            is_quantized = array.itemsize == 1 and array.dtype.kind != "b" and array.ndim > 1
            kind = ArrayKind.CONSTANT if array.size <= _SMALL or (is_literal and not is_quantized) else ArrayKind.FROZEN
            return Decision(kind, "quantized" * is_quantized)
        if Role.STATISTIC in roles:
            if any(node in self._usage.nested for node, _ in uses):
                return Decision(ArrayKind.FROZEN, "a running statistic inside a subgraph")
            return Decision(ArrayKind.WEIGHT)
        if is_literal and not self._may_be_weight(in_layer):
            return Decision(ArrayKind.CONSTANT, "a Constant node")
        if self._producer != "fei":  # fei's exports store no constants as initializers
            if array.size == 1 and not (in_layer and array.ndim) and not names.LEARNED_SCALAR.search(name):
                return Decision(ArrayKind.CONSTANT, "a single number")
            if reason := self._frozen_reason(name, array, uses, roles):
                return Decision(ArrayKind.CONSTANT if is_literal or array.size == 1 else ArrayKind.FROZEN, reason)
        operators = {node.op_type for node, _ in uses}
        # An exporter may decompose a linear layer or a normalization into plain arithmetic.
        is_affine = _is_vector(array) and bool(uses) and operators <= {"Add", "Mul"}
        is_unnamed = names.GENERATED.search(name) and not is_affine and operators <= {*_ARITHMETIC, "Concat", "Where"}
        scales_input = is_affine and not names.PARAMETER.search(name) and all(map(self._acts_on_raw, uses))
        is_doubtful = bool(is_unnamed or scales_input or (is_literal and not self._has_only_literals))
        kind = ArrayKind.BIAS if is_affine or Role.BIAS in roles else ArrayKind.WEIGHT
        return Decision(kind, is_guess=is_doubtful and self._producer != "fei")

    def _roles(self, name: str) -> set[Role | None]:
        return set(map(self._usage.role, self._usage.uses(name)))

    def _may_be_weight(self, in_layer: bool) -> bool:
        """Whether a Constant node may train. Paddle stores every weight in one, and PyTorch none."""
        if self._producer == "fei":
            return False
        return self._has_only_literals or (in_layer and self._producer != "pytorch")

    def _frozen_reason(self, name: str, array: Array, uses: list[Use], roles: set[Role | None]) -> str | None:
        if _holds_infinities(array):
            return "an attention mask"
        if uses and all(self._is_untrained(use, array) for use in uses):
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
        if uses and not names.PARAMETER.search(name) and all(self._normalizes_input(use, array) for use in uses):
            return "a mean or a deviation that normalizes an input"
        return None

    def _is_untrained(self, use: Use, array: Array) -> bool:
        node, position = use
        if (node.op_type in ("LSTM", "GRU", "RNN") and position in (5, 6)) or position in carried_inputs(node):
            return not array.any()  # a zero initial state is not a learned one
        if self._usage.fills_group_norm(use):
            return bool((array == (position == 1)).all())
        producers = {self._usage.producers[name].op_type for name in node.inputs if name in self._usage.producers}
        if node.op_type == "CastLike" or (node.op_type == "Mul" and "DynamicQuantizeLinear" in producers):
            return True
        return position in range(len(node.inputs))[UNTRAINED.get(node.op_type, slice(0))]

    def _decomposed_statistics(self) -> set[str]:
        """The variances and means in (x - mean) / sqrt(variance + eps) * gamma + beta, however it is arranged."""
        usage = self._usage

        def is_static(node: NodeDef) -> bool:
            return node.name not in usage.dynamic

        roots = [node for node in usage.nodes if node.inputs and is_static(node) and self._is_root(node)]
        variances = usage.upstream([x.inputs[0] for x in roots], lambda node: node.op_type in {*LAYOUT_OPS, "Add"})
        scales = usage.downstream([node.name for node in roots], is_static) - usage.dynamic
        if not roots or variances.isdisjoint(self._arrays):
            return set()
        subtracted = []
        for node in usage.nodes:
            if node.op_type == "Sub" and (product := usage.producers.get(node.inputs[-1])) and product.name in scales:
                subtracted += [name for name in product.inputs if name not in scales]  # beta - mean * scale
            elif node.op_type == "Sub" and node.inputs[0] in usage.dynamic:
                consumers = [consumer for consumer, _ in usage.uses(node.name)]
                subtracted += node.inputs[1:] * any(not scales.isdisjoint(consumer.inputs) for consumer in consumers)
        return variances | usage.upstream(subtracted, lambda node: node.op_type in LAYOUT_OPS)

    def _is_root(self, node: NodeDef) -> bool:
        """Whether a node is a square root or its reciprocal."""
        exponent = self._arrays.get(node.inputs[-1])
        is_half = exponent is not None and bool((abs(exponent) == 0.5).all())
        return node.op_type == "Sqrt" or (node.op_type == "Pow" and is_half)

    def _raw_inputs(self) -> set[str]:
        """The inputs, also after they are moved, resized, or changed by a single number."""
        raw = set(self._usage.inputs)
        for node in self._usage.nodes:
            sizes = [self._arrays[x].size if x in self._arrays else 0 for x in node.inputs if x not in raw]
            is_scaled = node.op_type in _ARITHMETIC and sizes == [1]
            if is_scaled or (node.op_type in _PREPARES_IMAGES and raw.intersection(node.inputs[:1])):
                raw.update(node.outputs)
        return raw

    def _acts_on_raw(self, use: Use) -> bool:
        return not self._raw.isdisjoint(use.node.inputs)

    def _normalizes_input(self, use: Use, array: Array) -> bool:
        node, position = use
        other = node.inputs[1 - position] if node.op_type in _ARITHMETIC else ""
        is_colour = array.size == 3 and array.ndim > 2
        if node.op_type in ("Sub", "Div"):
            return position == 1 and (other in self._raw or other in self._centred)
        if is_colour and (earlier := self._usage.producers.get(other)) and earlier.op_type in _ARITHMETIC:
            return not self._raw.isdisjoint(earlier.inputs)
        return (node.op_type == "Mul" and other in self._centred) or (is_colour and other in self._raw)


def is_uniform(array: Array) -> bool:
    """Whether all elements are equal, as in a freshly initialized bias or scale."""
    return array.size > 0 and bool(array.flat[0] == array.flat[-1] and array.min() == array.max())


def _is_vector(array: Array) -> bool:
    return array.size == max(array.shape, default=1)


def _holds_infinities(array: Array) -> bool:
    """Whether an array holds infinities, or is a mask of zeros and one large negative number."""
    low, high = array.min(), array.max()
    if not (abs(low) < 1e30 and abs(high) < 1e30):
        return True
    return bool(low <= -100 and high == 0 and np.isin(array, (low, high)).all())


def _is_grid(array: Array) -> bool:
    """Whether all elements are multiples of 0.5, which trained weights never are."""
    return array.size >= 16 and not (array.flat[:16] % 0.5).any() and not (array % 0.5).any() and not is_uniform(array)


def _is_sinusoidal(array: Array) -> bool:
    """Whether it is a position encoding, whose first frequency is 1 in every common form."""
    table = array.squeeze()
    if table.ndim != 2 or len(table) < 4:
        return False
    positions = np.arange(len(table))
    return any(np.allclose(table[:, 0], wave(positions), atol=2e-3) for wave in (np.sin, np.cos))
