"""Inputs that declare no dtype and are given as integers. They stay int64 until an operator needs floats."""

from collections.abc import Sequence

from fei.graph.core import ConstantOp, Node, Op, Role, Symbol
from fei.graph.graph import Graph
from fei.graph.tracer import Tracer
from fei.graph.types import FLOAT64

# Operators that convert no operand themselves, and mean the same for integers as for floats.
_EXACT = {"full", "full_like", "matmul", "not_equal", "pad", "tril", "triu", "zeros_like"}
# These could take integers, but give floats unless the integers are declared.
_CONVERTING = {"custom_argument", "einsum"}
_MULTIPLYING = {"matmul", "multiply", "power", "prod", "square"}


def _keeps_integers(op: Op, inputs: Sequence[Symbol], floats: Sequence[bool]) -> bool:
    """Whether an operator works on integers as they are. `floats` says which inputs are known to be floats."""
    if op.rearranges:
        return True
    if op.kind == "power":  # an integer has no negative powers
        exponent = inputs[1].node.op
        if not (isinstance(exponent, ConstantOp) and (exponent.value >= 0).all()):
            return False
    is_exact = op.operands in ("number", "same") or op.kind in _EXACT
    return is_exact and op.kind not in _CONVERTING and not any(floats[op.promoted])


def _index_positions(op: Op) -> set[int]:
    return {i for i, slot in enumerate(op.slots) if slot and slot.role is Role.INDEX}


def integer_uses(graph: Graph) -> tuple[set[str], set[str]]:
    """The variables that must stay integers if given so, and those from which indices are computed."""
    exact, indices, watched = set(graph.outputs), set[Symbol](), set[Symbol]()
    for node in reversed(graph.nodes):
        op, ids = node.op, [node.inputs[i] for i in _index_positions(node.op) if i < len(node.inputs)]
        watched.update(op.watches(*node.inputs))
        exact.update(ids)
        indices.update(ids)
        floats = [isinstance(x.node.op, ConstantOp) and x.node.op.value.dtype.kind == "f" for x in node.inputs]
        if _keeps_integers(op, node.inputs, floats):
            operands = node.inputs[:1] if op.rearranges else node.inputs
            if not op.rearranges or op.kind == "cast" or not exact.isdisjoint(node.outputs):
                exact.update(operands)
            if not indices.isdisjoint(node.outputs):
                indices.update(operands)
    variables = {name: node.outputs[0] for name, node in graph.variables.items() if node.outputs[0] not in watched}
    return {name for name, x in variables.items() if x in exact}, {
        name for name, x in variables.items() if x in indices
    }


class IntegerTracker:
    """Tracks undeclared integer inputs through a trace. `symbols` are the user's symbols that are still integers."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer
        self.symbols: set[Symbol] = set()

    def apply(self, node: Node, inputs: list[Symbol]) -> tuple[Symbol, ...]:
        """Trace one of the user's nodes, with floats in place of these integers if it needs them."""
        op, tracer = node.op, self.tracer
        if self.symbols.isdisjoint(node.inputs):
            return tracer.apply(op, inputs)
        integers = {i for i, x in enumerate(node.inputs) if x in self.symbols and inputs[i].dtype.kind == "i"}
        integers -= _index_positions(op)
        if not _keeps_integers(op, node.inputs, [x.dtype.kind == "f" for x in inputs]):
            return tracer.apply(op, [x.astype(tracer.float_type) if i in integers else x for i, x in enumerate(inputs)])
        if integers and op.kind != "cast":
            self.symbols.update(node.outputs)
        if integers and op.kind in _MULTIPLYING and tracer.checked:
            (wide,) = tracer.apply(op, [x.astype(FLOAT64) for x in inputs])
            advice = "Give the input as floats, or declare its dtype as int64 to let it wrap round"
            tracer.check(abs(wide) > 2.0**63, wide, f"{tracer.layer} gives {{}}, which overflows int64. {advice}")
        return tracer.apply(op, inputs)
