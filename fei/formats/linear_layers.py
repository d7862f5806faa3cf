"""Finds the linear layers of a graph, in fei's operators and in imported ONNX nodes, and names them as PyTorch does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fei.formats.from_onnx.node import OnnxNode
from fei.graph.core import ConstantOp, Node, Symbol
from fei.graph.graph import Graph
from fei.graph.variable import LAYER, Variable

_TRANSPOSES = ("Transpose", "transpose")
_KEEP_LAYOUT = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "cast", "identity")
_PRODUCTS = ("matmul", "MatMul", "Gemm", "FusedMatMul", "FusedGemm", "MatMulInteger")
_ATTENTION = ("attention", "Attention", "MultiHeadAttention", "GroupQueryAttention")
_IN_ATTENTION = re.compile(r"attn|attention|(^|\.)([qkvo]_proj|query|key|value|qkv)$", re.IGNORECASE)
_WEIGHT_NAME = re.compile(r"(.+?)(\.MatMul)?[._]q?weight(_\w+)?")


class Linear(NamedTuple):
    """A layer that computes `y` from `x`, with a stored matrix.

    `weight` names the matrix, and `is_transposed` says that it is stored as (inputs, units).
    """

    name: str
    x: Symbol
    y: Symbol
    inputs: int
    units: int
    weight: str
    is_transposed: bool


def linear_layers(graph: Graph, shape_of: Callable[[str], tuple[int, ...] | None]) -> list[Linear]:
    """The linear layers, in order. Uses of one layer have one name. `shape_of` gives a parameter's shape."""
    consumers, layers, weights = _consumers(graph), [], dict[str, str]()
    for node in graph.nodes:
        if layer := _as_linear(node, graph, shape_of, consumers):
            name, count = layer.name, 1
            while weights.setdefault(name, layer.weight) != layer.weight:
                name, count = f"{layer.name}_{count}", count + 1
            layers.append(layer._replace(name=name))
    return layers


def attention_projections(graph: Graph, layers: list[Linear]) -> list[str]:
    """The layers whose names place them in attention, or failing that, the nearest on both sides of each attention."""
    if named := [layer.name for layer in layers if _IN_ATTENTION.search(layer.name)]:
        return named
    consumers, ends = _consumers(graph), {layer.y.node: layer.name for layer in layers}
    found: set[str] = set()

    def search(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> None:
        pending, seen = list(neighbours(start)), set()
        while pending:
            if (node := pending.pop()) in ends:
                found.add(ends[node])
            elif node not in seen and _kind(node) not in ("Shape", "Size", "size"):
                seen.add(node)
                pending += neighbours(node)

    for node in graph.nodes:
        is_weighted_sum = _kind(node) in _PRODUCTS and node not in ends and _is_softmax(node.inputs[0].node)
        if is_weighted_sum or _kind(node) in _ATTENTION:
            search(node, lambda node: [x.node for x in node.inputs])
            search(node, consumers.__getitem__)
    return [layer.name for layer in layers if layer.name in found]


def _is_softmax(node: Node) -> bool:
    while _kind(node) in (*_KEEP_LAYOUT, "Dropout", "dropout", "Where", "Reshape"):
        node = node.inputs[-1 if _kind(node) == "Where" else 0].node
    return _kind(node).lower() == "softmax"


def _kind(node: Node) -> str:
    return node.op.title.rpartition(".")[2]


def _consumers(graph: Graph) -> Mapping[Node, list[Node]]:
    consumers = defaultdict(list)
    for node in graph.nodes:
        for x in node.inputs:
            consumers[x.node].append(node)
    return consumers


def _as_linear(
    node: Node,
    graph: Graph,
    shape_of: Callable[[str], tuple[int, ...] | None],
    consumers: Mapping[Node, list[Node]],
) -> Linear | None:
    kind, settings = _kind(node), node.op.node_def.attributes if isinstance(node.op, OnnxNode) else {}
    if kind not in (*_PRODUCTS, "fully_connected", "MatMulNBits"):
        return None
    if any(settings.get(key) for key in ("transA", "transBatchA", "transBatchB", "activation")):
        return None
    x, y, source = node.inputs[0], node.outputs[0], node.inputs[1].node
    is_transposed = kind in _PRODUCTS and not settings.get("transB")
    while _kind(source) in (*_TRANSPOSES, *_KEEP_LAYOUT):
        is_transposed ^= _kind(source) in _TRANSPOSES and "[0, 1]" not in source.op.text_settings().values()
        source = source.inputs[0].node
    weight, shape = graph.names[source], None
    if isinstance(source.op, Variable | ConstantOp):
        shape = source.op.value.shape if isinstance(source.op, ConstantOp) else shape_of(weight)
    if shape and kind == "MatMulNBits":
        shape = settings["N"], settings["K"]
    if shape is None or len(shape) != 2:
        return None
    if kind == "MatMulInteger":  # the layer runs from the floats that were quantized to the product scaled back
        for expected in ("Cast", "Mul"):
            if [_kind(user) for user in consumers[y.node]] != [expected]:
                return None
            y = consumers[y.node][0].outputs[0]
        if _kind(x.node) not in ("DynamicQuantizeLinear", "QuantizeLinear"):
            return None
        x = x.node.inputs[0]
    if isinstance(node.op, OnnxNode):
        operands = [other.node for user in [node, *consumers[y.node]] for other in user.inputs]
        name = source.op.text_settings().get(LAYER) or _onnx_name(
            weight, graph.names[node], [graph.names[other] for other in operands]
        )
    else:
        name = graph.names[node].partition("#")[0]
    units, inputs = shape[::-1] if is_transposed else shape
    return Linear(name, x, y, inputs, units, weight, is_transposed)


def _onnx_name(weight: str, output: str, nearby: list[str]) -> str:
    """The layer's name in the model that was exported, from its weight, its output's path or its bias."""
    named = _WEIGHT_NAME.fullmatch(weight)
    if named and "embed" not in weight and "wte" not in weight:  # a tied output layer has the embedding's weight
        return named[1]
    if output.startswith("/") and (parts := output.split("/")[1:-1]):
        # PyTorch writes the items of a list as /layers/layers.0/.
        return ".".join(x for x, after in zip(parts, [*parts[1:], ""], strict=True) if not after.startswith(f"{x}."))
    biases = [name.removesuffix(".bias") for name in nearby if name.endswith(".bias")]
    return biases[0] if biases else named[1] if named else weight
