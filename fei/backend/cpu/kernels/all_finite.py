"""The finiteness check of the skip-update predicate: the dispatch rule for `csrc/all_finite.c`."""

from math import prod

from fei.backend.cpu.kernel import float_kernel
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.ops.math.finite import FiniteProbe


@kernel_for(FiniteProbe)
def _select(op: FiniteProbe, *inputs: Symbol) -> Selection:
    """One call for all the gradients, since starting a loop for each would cost more than reading the small ones."""
    shapes = [x.shape for x in inputs]
    return Selection(lambda: float_kernel("finite_probe", map(prod, shapes), shapes, ()), inputs)
