"""Bounds checks for the operands of every kernel. The C code trusts its parameters, so a mismatch would overrun.

The operators' shape rules reject mismatched inputs first, with better messages. This check does not rely on them.
A condition on run-time sizes becomes an assumption, which is checked before each run with new sizes.
"""

import math
from collections.abc import Iterable, Iterator

from fei.backend.cpu.fusion.expr import Load, Tensor, offset_range
from fei.backend.cpu.fusion.schedule import FusedLoop, KernelCall, Work
from fei.backend.cpu.kernel import Extent, Sizes
from fei.errors import ShapeError
from fei.graph.core import ConstantOp
from fei.graph.symbolic_dim import Dim, differ, exceeds
from fei.graph.types import FLOAT32, FLOAT64, agree
from fei.graph.variable import Input

_KEY_BYTES = 8


def check_operands(work: Iterable[Work]) -> None:
    """Raises if a kernel would read or write outside a tensor. Runs before batch tiling."""
    for item in work:
        if isinstance(item, KernelCall | FusedLoop):
            for problem in _call_problems(item) if isinstance(item, KernelCall) else _loop_problems(item):
                layer = item.origin and item.origin.origin
                raise ShapeError(f"{problem}.", location=layer.location if layer else None)


def expected_bytes(tensor: Tensor) -> Dim:
    """The size in bytes to check at each run, for an ONNX node's result, whose shape is only inferred. Else 0."""
    size, dtype = _extent(tensor)
    is_inferred = tensor.source is not None and not isinstance(tensor.source.node.op, Input | ConstantOp)
    return size * dtype.itemsize if is_inferred else 0


def _extent(tensor: Tensor) -> Extent:
    """The size and dtype that a kernel receives. Booleans arrive as floats."""
    return Extent(tensor.size, tensor.dtype)


def _fits(given: Extent, expected: Extent) -> bool:
    return given.dtype == expected.dtype and not differ(given.size, expected.size)


def _call_problems(call: KernelCall) -> Iterator[str]:
    name, declared = call.kernel.function, call.kernel.inputs
    if len(declared) != len(call.inputs):
        yield f"the kernel {name} takes {len(declared)} inputs, but would be given {len(call.inputs)}"
    for position, (tensor, extent) in enumerate(zip(call.inputs, declared, strict=True)):
        if extent.size and not _fits(given := _extent(tensor), extent):
            yield (
                f"the kernel {name} needs {extent.size} elements of {extent.dtype} as its input {position}, "
                f"but would be given {given.dtype} of the shape {tensor.shape}"
            )
    shapes = tuple(tensor.shape for tensor in call.outputs)
    if len(shapes) != len(call.kernel.outputs) or not all(map(agree, shapes, call.kernel.outputs)):
        yield f"the kernel {name} gives the shapes {call.kernel.outputs}, where {shapes} are expected"


def _loop_problems(loop: FusedLoop) -> Iterator[str]:
    for load in loop.loads:
        if not _is_in_bounds(load, loop.shape):
            yield f"a loop over {loop.shape} cannot read {_extent(load.tensor).dtype} of the shape {load.tensor.shape}"
    for target, _, reducer in loop.assignments.values():
        written = math.prod(size for axis, size in enumerate(loop.shape) if not (reducer and axis in loop.axes))
        if not _fits(_extent(target), Extent(written, FLOAT32 if reducer else target.dtype)):
            yield f"a loop over {loop.shape} cannot write {_extent(target).dtype} of the shape {target.shape}"


def _is_in_bounds(load: Load, shape: Sizes) -> bool:
    size, dtype = _extent(load.tensor)
    if len(load.strides) != len(shape):
        return False
    if load.salt is not None:
        return size * dtype.itemsize == _KEY_BYTES
    low, high = offset_range(load, shape)
    return dtype in (FLOAT32, FLOAT64) and not exceeds(0, low) and not exceeds(high + 1, size)
