"""A C kernel, and the ONNX node that calls it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from fei.graph.onnx import protos
from fei.graph.types import FLOAT32, Array, DType

if TYPE_CHECKING:
    import onnx

DOMAIN = "fei"  # a model with kernel nodes imports version 1 of it


class Address(NamedTuple):
    """A setting that stands for where a function is loaded. `source` is as for a `Kernel`."""

    function: str
    source: str = ""


Setting: TypeAlias = int | Address


class Extent(NamedTuple):
    """The memory that a kernel reads from one input. With a size of 0 it reads nothing, so any input will do."""

    size: int
    dtype: DType = FLOAT32


def floats(*shapes: Sequence[int]) -> tuple[Extent, ...]:
    """The extents of float32 inputs."""
    return tuple(Extent(math.prod(shape)) for shape in shapes)


@dataclass(frozen=True)
class Kernel:
    """A C function, the settings that it reads, and the shapes of its float32 outputs.

    `source` is the text of a generated function, and is empty for the hand-written ones in the folder `c`.
    With a `driver`, the node calls that hand-written function, whose first setting is this one's address.
    `inputs` is what a hand-written function reads, given its settings. `operands.py` holds each call to it.
    """

    function: str
    settings: tuple[Setting, ...]
    outputs: tuple[tuple[int, ...], ...]
    source: str = ""
    driver: str = ""
    inputs: tuple[Extent, ...] = ()


def entry(kernel: Kernel) -> tuple[Address, tuple[Setting, ...]]:
    """The function to call, and all of its settings."""
    own = Address(kernel.function, kernel.source)
    return (Address(kernel.driver), (own, *kernel.settings)) if kernel.driver else (own, kernel.settings)


def functions_of(kernel: Kernel) -> list[Address]:
    """All that a call of a kernel runs."""
    first, settings = entry(kernel)
    return [first, *(each for each in settings if type(each) is Address)]


def describe_call(kernel: Kernel, addresses: Mapping[str, int], threads: int, input_bytes: Sequence[int]) -> Array:
    """All that `csrc/runtime/ort_custom_op.c` needs to know about a node, as one vector.

    A run fails unless each input has its number of `input_bytes`, where that is not 0.
    """
    first, settings = entry(kernel)
    shapes = [number for shape in kernel.outputs for number in (len(shape), *shape)]
    numbers = [first, len(input_bytes), len(kernel.outputs), threads, len(settings), *settings, *input_bytes, *shapes]
    return np.array([addresses[each.function] if type(each) is Address else each for each in numbers], np.int64)


def make_node(call: Array, inputs: Sequence[str], outputs: Sequence[str], name: str) -> onnx.NodeProto:
    """A node that points to its call, which must outlive the session. It means nothing to another process.

    As attributes, the same numbers would take the runtime five kilobytes for each node of each cached step.
    """
    return protos.make_node("Kernel", inputs, outputs, name, {"domain": DOMAIN, "call": call.ctypes.data})
