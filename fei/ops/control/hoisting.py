"""Moves work that needs no carry out of a scan, to do it for all steps at once."""

from collections.abc import Iterable, Mapping

from fei.graph.core import Node, Symbol
from fei.graph.types import is_static, static_shape
from fei.ops.base.elementwise import Cast, Elementwise, StopGradient
from fei.ops.base.reshape import Reshape, reshape
from fei.ops.base.size import length, lengths
from fei.ops.math.matmul import Gemm
from fei.ops.tensor.gather_scatter import GatherRows
from fei.ops.tensor.manipulation import moveaxis

# A wider product stays in the loop, which may be there to keep its result out of memory.
_MAX_COLUMNS = 4096


def hoist_rows(nodes: Iterable[Node], rows: Mapping[Symbol, Symbol], carries: Iterable[Symbol]) -> dict[Symbol, Symbol]:
    """The values in all steps of those of a body's symbols that gain from it. `rows` has that for its arguments.

    One tall product is faster than many flat ones, a lookup's gradient is a whole table, and kernels take no integers.
    Elementwise work on floats is left to fuse with the rest of the body.
    """
    stacked, changing, hoisted = dict(rows), {*rows, *carries}, {}
    for node in nodes:
        changing.update(node.outputs)
        operands = [x for x in node.inputs if x in changing]
        if operands and all(x in stacked for x in operands) and (y := _for_all_steps(node, stacked)) is not None:
            stacked[node.outputs[0]] = y
            if isinstance(node.op, Gemm | GatherRows) or any(x.dtype.kind in "iu" for x in (y, *operands)):
                hoisted[node.outputs[0]] = y
    return hoisted


def _for_all_steps(node: Node, stacked: Mapping[Symbol, Symbol]) -> Symbol | None:
    op, (y, *_), (first, *rest) = node.op, node.outputs, node.inputs
    if isinstance(op, Elementwise | Cast) or type(op) is StopGradient:
        return op(*(_aligned(stacked[x], y.ndim) if x in stacked else x for x in node.inputs))
    if type(op) is GatherRows and first not in stacked:
        return moveaxis(op(first, stacked[rest[0]]), op.axis, 0)
    if any(x in stacked for x in rest):
        return None
    if type(op) is Reshape and all(isinstance(dim, int) or dim.nominal for dim in y.shape):
        return reshape(stacked[first], [length(stacked[first], 0), *lengths(y)])
    if isinstance(op, Gemm) and not op.transpose_a and rest[0].ndim == 2 and is_static(rest[0].shape):
        return op(stacked[first], rest[0]) if static_shape(y.shape[-1:])[0] <= _MAX_COLUMNS else None
    return None


def _aligned(x: Symbol, rank: int) -> Symbol:
    """Stacked rows with `rank` axes each, so that they broadcast as one row would."""
    steps, *shape = lengths(x)
    return reshape(x, [steps, *[1] * (rank - len(shape)), *shape])
