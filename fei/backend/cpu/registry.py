"""Kernel selection: the dispatch rules of the operators that have a hand-written kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from fei.backend.cpu.kernel import Kernel
from fei.graph.core import Op, Symbol
from fei.graph.symbolic_dim import Dim, is_known
from fei.graph.types import FLOAT32, Shape
from fei.ops.math.dequantize import Dequantize


class TilingSpec(NamedTuple):
    """Declares that a kernel can run on one tile of the batch. Its `make` then accepts `rows`, the tile's size."""

    batch: Dim
    batched_inputs: int  # the number of leading inputs that are batched on axis 0
    reduces: bool = False  # whether the outputs are sums over the batch, instead of batched on axis 0

    def tile_shapes(self, inputs: Sequence[Symbol], rows: Dim) -> list[Shape]:
        """The shapes of the inputs for a tile of `rows`."""
        return [(rows, *x.shape[1:]) if i < self.batched_inputs else x.shape for i, x in enumerate(inputs)]


class Selection(NamedTuple):
    """The kernel selected for an operator: a factory for it, and the symbols that it takes.

    The inputs arrive contiguous: floats and integers as they are, and booleans as 0.0 and 1.0.
    """

    make: Callable[..., Kernel]
    inputs: Sequence[Symbol]
    has_epilogue: bool = False  # `make` accepts `bias`, which adds an input, and the clamp `bounds`
    tiling: TilingSpec | None = None


Rule = TypeVar("Rule", bound=Callable[..., Selection | None])

_RULES: dict[type[Op], Callable[..., Selection | None]] = {}


def kernel_for(*kinds: type[Op]) -> Callable[[Rule], Rule]:
    """Registers a dispatch rule `rule(op, *inputs)`. It uses only the operator and shapes, and may return None."""

    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def select_kernel(op: Op, inputs: Sequence[Symbol]) -> Selection | None:
    """The kernel for an operator on float32 tensors, if there is one."""
    if type(op) not in _RULES or not all(map(has_elements, inputs)):
        return None
    if inputs[0].dtype != FLOAT32 and not isinstance(op, Dequantize):
        return None
    return _RULES[type(op)](op, *inputs)


def has_elements(x: Symbol) -> bool:
    """Whether a tensor's size is known before the run, and is not 0, as kernels need."""
    shape = x.shape
    return 0 not in shape and all(map(is_known, shape))
