"""The table of operators that have a hand-written kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from fei.backend.cpu.kernel import Kernel
from fei.graph.core import Op, Symbol
from fei.graph.types import FLOAT32, is_static, static_shape


class Cut(NamedTuple):
    """Says that a kernel can work on one of several equal parts of a batch. Its `make` then has the option `pieces`."""

    rows: int
    inputs: int  # so many of the first have the batch as their first axis
    sums: bool = False  # the outputs are sums over the batch. Otherwise it is their first axis too.


class Choice(NamedTuple):
    """A kernel whose outputs are the operator's, and the symbols that it takes.

    They arrive contiguous: floats and integers as they are, and booleans as 0.0 and 1.0.
    """

    make: Callable[..., Kernel]
    inputs: Sequence[Symbol]
    takes_bias: bool = False  # `make` has the options `bias`, which adds an input, and `bounds`
    cut: Cut | None = None


Chooser = TypeVar("Chooser", bound=Callable[..., Choice | None])

_CHOOSERS: dict[type[Op], Callable[..., Choice | None]] = {}


def kernel_for(*kinds: type[Op]) -> Callable[[Chooser], Chooser]:
    """Register `choose(op, *inputs)`. It goes by the operator and the shapes alone, and gives None to decline."""

    def register(chooser: Chooser) -> Chooser:
        _CHOOSERS.update(dict.fromkeys(kinds, chooser))
        return chooser

    return register


def choose(op: Op, inputs: Sequence[Symbol]) -> Choice | None:
    """The kernel for an operator on float32 tensors, if there is one."""
    if type(op) not in _CHOOSERS or inputs[0].dtype != FLOAT32 or not all(map(has_elements, inputs)):
        return None
    return _CHOOSERS[type(op)](op, *inputs)


def has_elements(x: Symbol) -> bool:
    """Whether a tensor's size is known before the run, and is not 0, as kernels need."""
    shape = x.shape
    return 0 not in shape and is_static(shape)


def shape_of(x: Symbol) -> tuple[int, ...]:
    """The shape of a tensor that `has_elements`."""
    return static_shape(x.shape)
