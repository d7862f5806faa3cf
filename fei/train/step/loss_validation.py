"""Finds the ways of writing a loss by hand that would give a wrong number with no error."""

import warnings
from collections.abc import Iterable, Mapping

from fei.errors import BadArgument, ShapeNotAgree
from fei.graph.core import Node, Symbol, walk
from fei.graph.graph import Graph
from fei.graph.naming import user_line
from fei.graph.types import element_count
from fei.ops.base.elementwise import Cast, Identity, ShapePreserving
from fei.ops.base.reshape import Reshape
from fei.ops.base.size import Size
from fei.ops.math.arithmetic import Add, Divide, Multiply, Negative, Subtract
from fei.ops.math.reduction import ReduceMean, ReduceSum
from fei.ops.nn.activation import Sigmoid, Softmax
from fei.ops.nn.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

_APPLIED_TWICE = {(SoftmaxCrossEntropy, Softmax), (SigmoidCrossEntropy, Sigmoid)}


def refuse_swapped(outputs: Mapping[str, Symbol], loss: Symbol) -> None:
    """`Module(loss, logits)` would make the logits' mean smaller."""
    if all(isinstance(x.node.op, Loss) and x.node.inputs[0] is loss for x in outputs.values()):
        raise BadArgument("Module takes the outputs first, and then the loss.", location=user_line())


def warn_of_double_softmax(loss: Symbol) -> None:
    """A loss on logits still trains on probabilities, but badly."""
    for node in walk([loss]):
        if (type(node.op), type(node.inputs[0].node.op) if node.inputs else None) in _APPLIED_TWICE:
            kind = node.inputs[0].node.op.kind
            warnings.warn(
                f"{node.op.kind} at {node.location} applies {kind} itself. Give it the logits from before the {kind}.",
                stacklevel=4,
            )


def refuse_outer_products(loss: Symbol, step: StepBuilder, binding: Binding) -> None:
    """Labels of shape (N,) broadcast against predictions of shape (N, 1) to N by N, and so does the reverse."""
    nodes, graph = walk([loss]), binding.graph
    from_data = _fed_by(binding.inputs.data, nodes, graph)
    only_labels = _fed_by(binding.inputs.labels, nodes, graph) - from_data
    for node in nodes:
        if not isinstance(node.op, ShapePreserving):
            continue
        for pair in ((a, b) for a in node.inputs if a.node in from_data for b in node.inputs if b.node in only_labels):
            column, row = sorted((step[x].shape for x in pair), key=len, reverse=True)
            if column == (*row, 1) and element_count(row) != 1:
                shown = " and ".join(f"{graph.name(x)} {step[x].shape}" for x in pair)
                message = f"{shown} would pair every row with every other. Give both the same number of axes."
                raise ShapeNotAgree(message, location=node.location)


def warn_unless_row_mean(term: Symbol, step: StepBuilder, binding: Binding) -> None:
    """Workers average a hand-written term over their shares, which is the whole batch's only for a mean over rows."""
    nodes = walk([term])
    from_data = _fed_by(binding.inputs.names, nodes, binding.graph)
    from_sizes = _downstream({node for node in nodes if isinstance(node.op, Size)}, nodes) - from_data
    exact = set(nodes) - from_data
    for node in (node for node in nodes if node in from_data):
        op, inputs = node.op, [x.node for x in node.inputs]
        if isinstance(op, ReduceMean):
            is_exact = 0 in op.axes(step[node.inputs[0]]) or inputs[0] in exact
        elif isinstance(op, Loss):  # only one that leaves no row out has the rows for its count
            is_exact = len(inputs) == 2 and getattr(op, "ignore_label", None) is None
        elif isinstance(op, Multiply | Divide):
            a, b = inputs[::-1] if isinstance(op, Multiply) and inputs[1] in from_data else inputs
            is_exact = b in from_sizes or (a in exact and b not in from_data)
        else:
            is_linear = isinstance(op, Add | Subtract | Negative | Identity | Cast | Reshape | ReduceSum)
            is_exact = is_linear and exact.issuperset(inputs)
        if is_exact:
            exact.add(node)
    if term.node not in exact and not step[term].ndim:
        warnings.warn(
            f"the loss at {term.node.location} is not a mean over rows, so several workers train on another loss than "
            "one would. Use sym.mean, or a built-in loss with row_weights.",
            stacklevel=1,
        )


def _fed_by(names: Iterable[str], nodes: list[Node], graph: Graph) -> set[Node]:
    """The nodes that depend on the values of some inputs."""
    return _downstream({graph.variables[name] for name in names}, nodes)


def _downstream(found: set[Node], nodes: list[Node]) -> set[Node]:
    for node in nodes:
        if not isinstance(node.op, Size) and any(x.node in found for x in node.inputs):
            found.add(node)
    return found
