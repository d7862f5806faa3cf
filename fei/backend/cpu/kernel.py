"""The description of a C kernel call, and the ONNX node that makes it."""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from fei.errors import BackendError
from fei.graph.onnx import protos
from fei.graph.symbolic_dim import Dim
from fei.graph.types import FLOAT32, Array, DType

if TYPE_CHECKING:
    import onnx

Sizes: TypeAlias = tuple[Dim, ...]
Dims: TypeAlias = Sequence[Dim]
Bounds: TypeAlias = tuple[float, float]  # an epilogue's clamp: the lower limit first, and neither is NaN

DOMAIN = "fei"  # a model with kernel nodes imports version 1 of it
UNBOUNDED: Bounds = (-math.inf, math.inf)


class Address(NamedTuple):
    """A kernel parameter that resolves to a function's address at link time. `source` is as in `Kernel`."""

    function: str
    source: str = ""


Param: TypeAlias = Dim | Address


class Extent(NamedTuple):
    """The size and dtype that a kernel reads from one input. A size of 0 means unused, and accepts any input."""

    size: Dim
    dtype: DType = FLOAT32


def floats(*shapes: Dims) -> tuple[Extent, ...]:
    """The extents of float32 inputs."""
    return tuple(Extent(math.prod(shape)) for shape in shapes)


@dataclass(frozen=True)
class Kernel:
    """A C function, its integer parameters, and the shapes of its outputs. Any may be run-time sizes.

    `source` is the text of a generated function, and is empty for the hand-written ones in `csrc/`.
    With a `driver`, the node calls that hand-written function instead, passing this one's address as the first
    parameter.
    `inputs` is what a hand-written function reads, given its parameters. `operand_checks.py` checks each call against
    it.
    """

    function: str
    params: tuple[Param, ...]
    outputs: tuple[Sizes, ...]
    source: str = ""
    driver: str = ""
    inputs: tuple[Extent, ...] = ()
    scratch: Dim = 0  # floats, if they are enough to matter to an estimate of the step's memory
    dtype: DType = FLOAT32  # of the outputs: float32, or for a generated loop also float64


@functools.lru_cache(4096)
def contiguous(shape: Sizes) -> Sizes:
    """Row-major strides. An axis of length 1 always has the stride 0, so that equal views compare equal."""
    return tuple(0 if size == 1 else math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def float_kernel(function: str, params: Iterable[Dim], inputs: Sequence[Dims], result: Dims) -> Kernel:
    """A hand-written kernel with float32 inputs and one output."""
    return Kernel(function, tuple(params), (tuple(result),), inputs=floats(*inputs))


def epilogue_params(bias: bool = False, bounds: Bounds = UNBOUNDED) -> Sizes:
    """The parameters of an epilogue: whether it has a bias, and `Bounds` as in `csrc/simd/copy.h`."""
    return bias, bounds != UNBOUNDED, *struct.unpack("q", struct.pack("ff", *bounds))


def check_fits(condition: bool, problem: str) -> None:
    """Raises for shapes that a kernel cannot take. The C code trusts its parameters, and would overrun a buffer."""
    if not condition:
        raise BackendError(f"No kernel fits: {problem}.")


def entry(kernel: Kernel) -> tuple[Address, tuple[Param, ...]]:
    """The function to call, and all of its parameters."""
    address = Address(kernel.function, kernel.source)
    return (Address(kernel.driver), (address, *kernel.params)) if kernel.driver else (address, kernel.params)


def functions_of(kernel: Kernel) -> list[Address]:
    """Every function that a call of the kernel runs."""
    first, params = entry(kernel)
    return [first, *(param for param in params if type(param) is Address)]


def describe_call(kernel: Kernel, addresses: Mapping[str, int], threads: int, input_bytes: Dims) -> list[Dim]:
    """The call descriptor that `csrc/runtime/ort_custom_op.c` reads.

    A run fails unless each input has its number of `input_bytes`, where that is not 0.
    """
    first, params = entry(kernel)
    shapes = [dim for shape in kernel.outputs for dim in (len(shape), *shape)]
    fields: list[Param] = [
        first,
        len(input_bytes),
        len(kernel.outputs),
        threads,
        len(params),
        *params,
        *input_bytes,
        *shapes,
    ]
    return [addresses[field.function] if isinstance(field, Address) else field for field in fields]


def make_node(inputs: Sequence[str], outputs: Sequence[str], name: str, dtype: DType = FLOAT32) -> onnx.NodeProto:
    """The ONNX node for a kernel call, which `link_node` completes."""
    kind = "Kernel" if dtype == FLOAT32 else "Kernel64"
    return protos.make_node(kind, inputs, outputs, name, {"domain": DOMAIN, "call": 0})


def link_node(node: onnx.NodeProto, call: Array) -> None:
    """Gives a node its call descriptor: an int64 vector that must outlive the session.

    The node holds the descriptor's address, so it is valid only in this process. As attributes, the same numbers would
    cost ONNX Runtime five kilobytes for each node of each cached step.
    """
    node.attribute[0].i = call.ctypes.data
