"""Chooses and quantizes the large matrices of a pretrained model."""

import dataclasses
from collections.abc import Mapping

from fei.backend.packed_array import PackedArray, quantize
from fei.errors import ModelFileError
from fei.formats.base_weights import checksum
from fei.graph.core import Group, Node
from fei.graph.graph import Graph, replace_ops
from fei.graph.types import Array
from fei.ops.base.elementwise import Identity
from fei.ops.math.matmul import MatMul
from fei.ops.nn.embedding import Embedding
from fei.ops.nn.linear import FullyConnected

_SMALLEST = 1 << 12  # elements. A smaller matrix would save little


def quantized(outputs: Group, tensors: Mapping[str, Array], bits: int) -> tuple[Group, dict[str, PackedArray]]:
    """The weights of the linear layers and embeddings in so many bits, and the graph with those frozen.

    Embeddings and output layers always get 8 bits, since their errors reach the result directly.
    """
    graph = Graph(outputs.values())
    ends = {y.node.inputs[0].node if isinstance(y.node.op, Identity) else y.node for y in outputs.values()}
    users: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if isinstance(node.op, FullyConnected | MatMul | Embedding):
            name = graph.names[node.inputs[1].node]
            if name in tensors and tensors[name].ndim == 2 and tensors[name].size >= _SMALLEST:
                users.setdefault(name, []).append(node)
    packed = {}
    for name, nodes in users.items():
        is_sensitive = any(isinstance(node.op, Embedding) or node in ends for node in nodes)
        try:
            array = quantize(tensors[name], 8 if is_sensitive else bits, isinstance(nodes[0].op, MatMul))
        except ValueError as error:
            raise ModelFileError(f"the tensor {name!r} cannot be quantized, as {error}") from None
        packed[name] = dataclasses.replace(array, origin=checksum(tensors[name]))
    frozen = {graph.variables[name]: dataclasses.replace(graph.variable(name), trainable=False) for name in packed}
    return replace_ops(outputs, frozen), packed
