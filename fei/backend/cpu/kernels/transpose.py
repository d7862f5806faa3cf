"""N-dimensional transpose: the parameters for `csrc/transpose.c`. The fuser decides when to use it."""

from collections.abc import Sequence
from math import prod

from fei.backend.cpu.kernel import Dims, Kernel, check_fits, float_kernel
from fei.graph.symbolic_dim import Dim


def transpose(shape: Dims, axes: Sequence[int]) -> Kernel:
    """One input, whose axes are permuted as by `numpy.transpose`."""
    check_fits(sorted(axes) == list(range(len(shape))), f"{axes} is no permutation of the axes of {shape}")
    result = [shape[axis] for axis in axes]
    # Each axis of the result as (size, stride in the input, stride in the result), merged where they stay neighbours.
    merged: list[tuple[Dim, Dim, Dim]] = []
    for position, axis in enumerate(axes):
        size, source, target = shape[axis], prod(shape[axis + 1 :]), prod(result[position + 1 :])
        if size != 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == size * source else 1
            merged.append((outer * size, source, target))
    if len(merged) < 2 or 0 in shape:
        merged = [(1, 0, 0), (prod(shape), 1, 1)]
    transposed = merged[-1][1] != 1
    columns = merged.pop([source for _, source, _ in merged].index(1) if transposed else -1)
    rows = merged.pop()
    matrix = (rows[0], columns[0], rows[1], columns[2] if transposed else rows[2], transposed)
    outer_axes = [axis[field] for field in range(3) for axis in merged]
    params = (*matrix, prod(axis[0] for axis in merged), len(merged), *outer_axes)
    return float_kernel("transpose", params, [shape], result)
