"""A fused check for NaN and infinity across many tensors."""

import functools
from collections.abc import Iterable

from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import TensorType


class FiniteProbe(Op):
    """A scalar that is 0 if all elements of all inputs are finite, and otherwise NaN. The inputs have one dtype."""

    def infer(self, *inputs: Symbol) -> TensorType:
        return TensorType((), inputs[0].dtype)

    def emit(self, onnx: Emitter, *inputs: Symbol) -> str:
        # x - x is 0 or NaN. Summing the values themselves could overflow.
        totals = [onnx.node("ReduceSum", onnx.node("Sub", x, x), keepdims=0) for x in inputs]
        return functools.reduce(functools.partial(onnx.node, "Add"), totals)


class Sparse(Op):
    """An operator whose result may be mostly zeros, at places that are known without reading it."""

    def nonzero_part(self, y: Symbol) -> Symbol:
        """A tensor with every element of the result `y` that may not be 0."""
        return y


def all_finite(tensors: Iterable[Symbol]) -> Symbol:
    """Whether the float tensors contain no NaN and no infinity, as a boolean scalar."""
    distinct = dict.fromkeys(x.node.op.nonzero_part(x) if isinstance(x.node.op, Sparse) else x for x in tensors)
    dtypes = dict.fromkeys(x.dtype for x in distinct)
    first, *others = (FiniteProbe()(*(x for x in distinct if x.dtype == dtype)) for dtype in dtypes)
    return sum(others, first) == 0
