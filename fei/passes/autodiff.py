"""Reverse-mode differentiation of a traced graph. Gradients are ordinary symbols, so they have gradients too."""

from collections.abc import Iterable, Mapping, Sequence

from fei.errors import NoGradient, ShapeError
from fei.graph.core import Node, Op, Symbol, walk
from fei.graph.subgraph import ControlFlow
from fei.graph.tracer import as_tuple, tracer
from fei.graph.types import BOOL, agree
from fei.graph.variable import IdentityBarrier
from fei.ops.base.elementwise import Cast, StopGradient, StraightThrough, cast
from fei.ops.base.reshape import filled_like
from fei.ops.base.size import Size
from fei.ops.math.arithmetic import Ceil, Floor, FloorDivide, Round, Sign
from fei.ops.math.reduction import sum_to
from fei.passes.control_flow_grad import Autodiff, control_flow_vjp
from fei.passes.recompute import RegionOutput, Replayer

# Their gradient is zero by definition, so none is lost in them.
_ZERO_GRADIENT = (StopGradient, Size, Floor, Ceil, Round, Sign, FloorDivide)
_GIVES_INTEGERS = "gives whole numbers, and so has no gradient"


def gradients(cotangents: Mapping[Symbol, Symbol], wrt: Sequence[Symbol]) -> list[Symbol]:
    """The vector-Jacobian product: the gradient of sum(output * cotangent) for each of `wrt`.

    An input that the outputs do not depend on gets zeros.
    """
    found = _vjp_of_graph(cotangents.items(), wrt)
    if missing := [x for x in wrt if x not in found]:
        _check_reachable(walk(cotangents), cotangents, missing)
    tracer().has_gradients = True
    return [found[x] if x in found else filled_like(x, 0) for x in wrt]


def _vjp_of_graph(seeds: Iterable[tuple[Symbol, Symbol]], wrt: Sequence[Symbol]) -> dict[Symbol, Symbol]:
    """The cotangent of each symbol between `wrt` and the outputs, given as (output, cotangent), unless it is zero."""
    seeds = list(seeds)
    nodes = walk(output for output, _ in seeds)
    active = _active(nodes, wrt)
    severed = _severed(nodes, active)
    accumulated: dict[Symbol, Symbol] = {}

    def accumulate(x: Symbol, gradient: Symbol) -> None:
        if x in severed and x.dtype.kind == "f":
            raise _no_gradient(severed[x], _GIVES_INTEGERS)
        if x in active:
            accumulated[x] = accumulated[x] + gradient if x in accumulated else gradient

    for output, cotangent in seeds:
        accumulate(output, cotangent)
    context, forward = tracer(), Replayer(nodes)
    caller, context.phase = (context.origin, context.phase), "backward"
    for node in reversed(nodes):
        output_cotangents = [accumulated.get(output) for output in node.outputs]
        if all(cotangent is None for cotangent in output_cotangents) or not any(x in active for x in node.inputs):
            continue
        if isinstance(node.op, RegionOutput):
            forward.replay(node, accumulated[node.outputs[0]])
        context.origin = node.origin
        for x, gradient in zip(node.inputs, _vjp(node, output_cotangents, active, forward), strict=False):
            if gradient is not None:
                accumulate(x, _unbroadcast(gradient, x, node) if x in active else gradient)
    context.origin, context.phase = caller
    return accumulated


def _active(nodes: list[Node], wrt: Sequence[Symbol]) -> set[Symbol]:
    """The tensors that carry a gradient to `wrt`. Nothing else needs one, so a frozen part costs nothing.

    They are the floats that change with it, and the quantized integers, whose gradients are floats.
    """
    active, integer_layers = set(wrt), set()
    for node in nodes:
        if (sources := [x for x in node.inputs if x in active]) and not isinstance(node.op, _ZERO_GRADIENT):
            if any(x.dtype.kind != "f" for x in sources):
                integer_layers.add(node.origin)  # which may compute in floats and cast back, as pooling does
            is_quantized = isinstance(node.op, StraightThrough) or node.origin in integer_layers
            active.update(y for y in node.outputs if y.dtype.kind in ("fiu" if is_quantized else "f"))
    return active


def _severed(nodes: list[Node], active: set[Symbol]) -> dict[Symbol, Node]:
    """The values that depend on active floats only through integers, each with the node that made those.

    Masks and indices choose among values, which keep their gradients, so they sever nothing.
    """
    severed: dict[Symbol, Node] = {}
    for node in nodes:
        if node.phase == "backward" or isinstance(node.op, (*_ZERO_GRADIENT, ControlFlow)):  # as a loop's counter
            continue
        operands = node.inputs[:1] if node.op.rearranges else node.inputs
        for y in (y for y in node.outputs if y not in active and y.dtype != BOOL):
            for x in operands:
                if x in active:
                    severed[y] = node
                elif x in severed and (x.dtype.kind == "f" or y.dtype.kind != "f" or _converts(node, severed[x])):
                    severed[y] = severed[x]
    return severed


def _converts(node: Node, source: Node) -> bool:
    """Whether a node makes floats of another layer's integers. Within one layer, that is the layer's definition."""
    return isinstance(node.op, Cast) and node.origin is not source.origin


def _vjp(
    node: Node, cotangents: list[Symbol | None], active: set[Symbol], forward: Replayer
) -> Sequence[Symbol | None]:
    """The cotangents of one node's inputs."""
    inputs, outputs = forward.values(node.inputs), tuple(forward.values(node.outputs))
    if isinstance(node.op, ControlFlow):
        return control_flow_vjp(node, inputs, cotangents, [x in active for x in node.inputs], _AUTODIFF)
    if not node.op.has("gradient"):
        if node.op.has("expand"):
            return _vjp_of_expansion(node.op, inputs, cotangents, [x in active for x in node.inputs])
        raise _no_gradient(node, "has no gradient rule")
    if len(node.outputs) == 1:
        return as_tuple(node.op.gradient(cotangents[0], outputs[0], *inputs))
    return as_tuple(node.op.gradient(cotangents, outputs, *inputs))


_AUTODIFF = Autodiff(_vjp_of_graph, _active)


def _vjp_of_expansion(
    op: Op, inputs: Sequence[Symbol], cotangents: Sequence[Symbol | None], is_active: Sequence[bool]
) -> list[Symbol | None]:
    """Differentiate an operator through its decomposition. The barriers keep f(x, x) from counting x twice."""
    marks = {i: IdentityBarrier()(x) for i, x in enumerate(inputs) if is_active[i]}
    seeds: dict[Symbol, Symbol] = {}
    outputs = as_tuple(op.expand(*(marks.get(i, x) for i, x in enumerate(inputs))))
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None:
            seeds[output] = seeds[output] + cotangent if output in seeds else cotangent
    found = dict(zip(marks, gradients(seeds, list(marks.values())), strict=True))
    return [found.get(i) for i in range(len(inputs))]


def _unbroadcast(gradient: Symbol, x: Symbol, node: Node) -> Symbol:
    """Sum a gradient over the broadcast axes, and give it the dtype of x."""
    extra = gradient.ndim - x.ndim
    if extra < 0 or not agree(gradient.shape[extra:], [None if dim == 1 else dim for dim in x.shape]):
        raise ShapeError(
            f"the gradient rule of {node.op.kind} gave the shape {gradient.shape} for an input of shape {x.shape}.",
            location=node.location,
        )
    return cast(sum_to(gradient, x), x.dtype if x.dtype.kind == "f" else tracer().float_type)


def _check_reachable(nodes: list[Node], cotangents: Mapping[Symbol, Symbol], missing: list[Symbol]) -> None:
    """Raise for an input that reaches the outputs only as a mask or an index, since its zero gradient would mislead."""
    if tracer().has_gradients:
        return  # a gradient's own masks are piecewise constant, so zero is the right second derivative
    blame: dict[Symbol, Node | None] = dict.fromkeys(cotangents)
    for node in reversed(nodes):
        reached = [output for output in node.outputs if output in blame]
        if reached and not isinstance(node.op, StopGradient | Size):
            is_step = all(output.dtype.kind != "f" for output in reached)
            for x in node.inputs:
                blame[x] = blame.get(x) or (node if is_step and x.dtype.kind == "f" else blame[reached[0]])
    for x in missing:
        if (culprit := blame.get(x)) is not None:
            raise _no_gradient(culprit, _GIVES_INTEGERS)


def _no_gradient(node: Node, reason: str) -> NoGradient:
    source = node.origin or node
    return NoGradient(
        f"{source.op.title} {reason}. Fix the parameters before it, or put sym.stop_gradient around its input.",
        location=source.location,
    )
