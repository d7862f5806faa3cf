"""Detects mistakes in a user's loss that would otherwise give a wrong number with no error."""

from collections.abc import Iterable, Mapping

from fei.errors import BadArgument, ShapeError, warn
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
from fei.ops.nn.ctc import CTCLoss
from fei.ops.nn.losses import Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

_APPLIED_TWICE = {(SoftmaxCrossEntropy, Softmax), (CTCLoss, Softmax), (SigmoidCrossEntropy, Sigmoid)}


def check_argument_order(outputs: Mapping[str, Symbol], loss: Symbol) -> None:
    """Rejects `Module(loss, logits)`, which would minimize the mean of the logits."""
    if all(isinstance(x.node.op, Loss) and x.node.inputs[0] is loss for x in outputs.values()):
        raise BadArgument("Module takes the outputs first, and then the loss.", location=user_line())


def warn_if_double_softmax(loss: Symbol) -> None:
    """Warns if a loss on logits is given probabilities, on which it trains poorly."""
    for node in walk([loss]):
        if (type(node.op), type(node.inputs[0].node.op) if node.inputs else None) in _APPLIED_TWICE:
            kind = node.inputs[0].node.op.kind
            advice = f"Give it the logits from before the {kind}."
            warn(f"{node.op.kind} at {node.location} applies {kind} itself. {advice}")


def check_label_broadcast(loss: Symbol, step: StepBuilder, binding: Binding) -> None:
    """Rejects labels of shape (N,) that broadcast with predictions of (N, 1) to (N, N), and vice versa."""
    nodes, graph = walk([loss]), binding.graph
    from_data = _dependents(binding.inputs.data, nodes, graph)
    only_labels = _dependents(binding.inputs.labels, nodes, graph) - from_data
    for node in nodes:
        if not isinstance(node.op, ShapePreserving):
            continue
        for pair in ((a, b) for a in node.inputs if a.node in from_data for b in node.inputs if b.node in only_labels):
            column, row = sorted((step[x].shape for x in pair), key=len, reverse=True)
            if column == (*row, 1) and element_count(row) != 1:
                shown = " and ".join(f"{graph.name(x)} {step[x].shape}" for x in pair)
                message = f"{shown} would pair every row with every other. Give both the same number of axes."
                raise ShapeError(message, location=node.location)


def warn_unless_row_mean(term: Symbol, step: StepBuilder, binding: Binding) -> None:
    """Warns unless a term is a mean over samples, for which alone averaging the shards is exact."""
    nodes = walk([term])
    from_data = _dependents(binding.inputs.names, nodes, binding.graph)
    from_sizes = _downstream({node for node in nodes if isinstance(node.op, Size)}, nodes) - from_data
    exact = set(nodes) - from_data
    for node in (node for node in nodes if node in from_data):
        op, inputs = node.op, [x.node for x in node.inputs]
        if isinstance(op, ReduceMean):
            is_exact = (node.inputs[0] in step.traced and 0 in op.axes(step[node.inputs[0]])) or inputs[0] in exact
        elif isinstance(op, Loss):  # its count is the batch size only without weights or ignored labels
            is_exact = isinstance(op, CTCLoss) or (len(inputs) == 2 and getattr(op, "ignore_label", None) is None)
        elif isinstance(op, Multiply | Divide):
            a, b = inputs[::-1] if isinstance(op, Multiply) and inputs[1] in from_data else inputs
            is_exact = b in from_sizes or (a in exact and b not in from_data)
        else:
            is_linear = isinstance(op, Add | Subtract | Negative | Identity | Cast | Reshape | ReduceSum)
            is_exact = is_linear and exact.issuperset(inputs)
        if is_exact:
            exact.add(node)
    if term.node not in exact and not step[term].ndim:
        warn(
            f"the loss at {term.node.location} is not a mean over rows, so several workers, or accumulated "
            "batches, train on another loss than one batch would. Use sym.mean, or a built-in loss with row_weights."
        )


def _dependents(names: Iterable[str], nodes: list[Node], graph: Graph) -> set[Node]:
    """The nodes that depend on the values, not just the shapes, of the named inputs."""
    return _downstream({graph.variables[name] for name in names}, nodes)


def _downstream(reached: set[Node], nodes: list[Node]) -> set[Node]:
    for node in nodes:
        if not isinstance(node.op, Size) and any(x.node in reached for x in node.inputs):
            reached.add(node)
    return reached
