"""Builds ONNX protobuf messages. `onnx` is imported when first needed, so that `import fei` stays quick."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fei.graph.types import TensorType

if TYPE_CHECKING:
    import onnx


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str, attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    """Make a node. An attribute may be a dtype. None leaves it out, and an empty list is one of integers."""
    from onnx import AttributeProto, NodeProto, helper

    node = NodeProto(op_type=op_type, input=inputs, output=outputs, name=name)
    for key, value in attributes.items():
        if isinstance(value, np.dtype):
            value = helper.np_dtype_to_tensor_dtype(value)
        if key == "domain":
            node.domain = value
        elif isinstance(value, int):  # the usual cases, for which `make_attribute` is several times slower
            node.attribute.add(name=key, type=AttributeProto.INT, i=int(value))
        elif isinstance(value, list | tuple) and all(isinstance(item, int) for item in value):
            node.attribute.add(name=key, type=AttributeProto.INTS, ints=map(int, value))
        elif value is not None:
            node.attribute.append(helper.make_attribute(key, value))
    return node


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """A graph and its subgraphs, at any depth."""
    return [graph, *(x.g for node in all_nodes(graph.node) for x in node.attribute if x.HasField("g"))]


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Some nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        if node.op_type in ("If", "Loop", "Scan"):
            for attribute in node.attribute:
                yield from all_nodes(attribute.g.node)


def declare(name: str, type: TensorType) -> onnx.ValueInfoProto:
    """Declare an input or output of a graph."""
    from onnx import helper

    shape = [dim if isinstance(dim, int) else str(dim) for dim in type.shape]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(type.dtype), shape)
