"""A C kernel, and the ONNX node that calls it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from fei.graph import protos
from fei.graph.types import Array

if TYPE_CHECKING:
    import onnx

DOMAIN = "fei"  # a model with kernel nodes imports version 1 of it


class Address(NamedTuple):
    """A setting that stands for where a function is loaded. `source` is as for a `Kernel`."""

    function: str
    source: str = ""


Setting: TypeAlias = int | Address


@dataclass(frozen=True)
class Kernel:
    """A C function, the settings that it reads, and the shapes of its float32 outputs.

    `source` is the text of a generated function, and is empty for the hand-written ones in the folder `c`.
    With a `driver`, the node calls that hand-written function, whose first setting is this one's address.
    """

    function: str
    settings: tuple[Setting, ...]
    outputs: tuple[tuple[int, ...], ...]
    source: str = ""
    driver: str = ""


def entry(kernel: Kernel) -> tuple[Address, tuple[Setting, ...]]:
    """The function to call, and all of its settings."""
    own = Address(kernel.function, kernel.source)
    return (Address(kernel.driver), (own, *kernel.settings)) if kernel.driver else (own, kernel.settings)


def functions_of(kernel: Kernel) -> list[Address]:
    """All that a call of a kernel runs."""
    first, settings = entry(kernel)
    return [first, *(each for each in settings if type(each) is Address)]


def describe_call(kernel: Kernel, addresses: Mapping[str, int], threads: int, input_count: int) -> Array:
    """All that `c/runtime.c` needs to know about a node, as one vector."""
    first, settings = entry(kernel)
    shapes = [number for shape in kernel.outputs for number in (len(shape), *shape)]
    numbers = [first, input_count, len(kernel.outputs), threads, len(settings), *settings, *shapes]
    return np.array([addresses[each.function] if type(each) is Address else each for each in numbers], np.int64)


def make_node(call: Array, inputs: Sequence[str], outputs: Sequence[str], name: str) -> onnx.NodeProto:
    """A node that points to its call, which must outlive the session. It means nothing to another process.

    As attributes, the same numbers would take the runtime five kilobytes for each node of each cached step.
    """
    return protos.make_node("Kernel", inputs, outputs, name, {"domain": DOMAIN, "call": call.ctypes.data})
