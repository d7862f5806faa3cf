"""Checks the operands of every kernel. The C code trusts its settings, so a mismatch would read past a buffer.

The operators' shape rules refuse ill-matched inputs first, with better messages. This check does not rely on them.
"""

import math
from collections.abc import Iterable, Iterator

from fei.backend.cpu.fusion.expr import Read, Sizes, Tensor
from fei.backend.cpu.fusion.schedule import Call, Loop, Work
from fei.backend.cpu.kernel import Extent
from fei.errors import ShapeNotAgree
from fei.graph.types import BOOL, FLOAT32

_KEY_BYTES = 8


def check_operands(work: Iterable[Work]) -> None:
    """Refuse a schedule in which a kernel would read or write outside a tensor. Chains are cut from it afterwards."""
    for item in work:
        if isinstance(item, Call | Loop):
            for problem in _call_problems(item) if isinstance(item, Call) else _loop_problems(item):
                layer = item.origin and item.origin.origin
                raise ShapeNotAgree(f"{problem}.", location=layer.location if layer else None)


def size_to_confirm(tensor: Tensor) -> int:
    """The bytes that a standard node's result must have at each run, since its shape is only inferred. Otherwise 0."""
    size, dtype = _extent(tensor)
    return size * dtype.itemsize if tensor.source is not None and tensor.source.node.inputs else 0


def _extent(tensor: Tensor) -> Extent:
    """What a kernel is given. Booleans arrive as floats."""
    source = tensor.source
    return Extent(tensor.size, FLOAT32 if source is None or source.dtype == BOOL else source.dtype)


def _call_problems(call: Call) -> Iterator[str]:
    name, wanted = call.kernel.function, call.kernel.inputs
    if len(wanted) != len(call.inputs):
        yield f"the kernel {name} takes {len(wanted)} inputs, but would be given {len(call.inputs)}"
    for position, (tensor, extent) in enumerate(zip(call.inputs, wanted, strict=True)):
        if extent.size and (given := _extent(tensor)) != extent:
            yield (
                f"the kernel {name} needs {extent.size} elements of {extent.dtype} as its input {position}, "
                f"but would be given {given.dtype} of the shape {tensor.shape}"
            )
    if (shapes := tuple(tensor.shape for tensor in call.outputs)) != call.kernel.outputs:
        yield f"the kernel {name} gives the shapes {call.kernel.outputs}, where {shapes} are expected"


def _loop_problems(loop: Loop) -> Iterator[str]:
    for read in loop.reads:
        if not _is_inside(read, loop.shape):
            yield f"a loop over {loop.shape} cannot read {_extent(read.tensor).dtype} of the shape {read.tensor.shape}"
    for target, _, reducer in loop.assignments.values():
        written = math.prod(size for axis, size in enumerate(loop.shape) if not (reducer and axis in loop.axes))
        if _extent(target) != Extent(written):
            yield f"a loop over {loop.shape} cannot write {_extent(target).dtype} of the shape {target.shape}"


def _is_inside(read: Read, shape: Sizes) -> bool:
    size, dtype = _extent(read.tensor)
    if len(read.strides) != len(shape):
        return False
    if read.salt is not None:
        return size * dtype.itemsize == _KEY_BYTES
    reaches = [(length - 1) * stride for length, stride in zip(shape, read.strides, strict=True)]
    first = read.offset + sum(reach for reach in reaches if reach < 0)
    return dtype == FLOAT32 and 0 <= first < size - sum(map(abs, reaches))
