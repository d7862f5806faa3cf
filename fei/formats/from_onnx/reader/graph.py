"""Parses an ONNX graph into validated, topologically sorted nodes, with local functions inlined."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Body, NodeDef, check_unique, sorted_body, unused_name
from fei.formats.from_onnx.reader.low_precision import LOW_PRECISION, with_explicit_types
from fei.formats.from_onnx.reader.tensors import TensorReader
from fei.graph.types import Array

# Inlining can grow exponentially: each function may call the next one twice.
_MAX_INLINED = 500_000
_FOUR_BIT = (onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
_MAX_DEPTH = 50
_NOT_REAL: dict[int, str] = {
    TensorProto.STRING: "text",
    **dict.fromkeys([TensorProto.COMPLEX64, TensorProto.COMPLEX128], "complex numbers"),
}


@dataclass(frozen=True)
class ReadContext:
    """The opsets, tensor renaming and attribute arguments of a graph, a subgraph or one function call."""

    opsets: Mapping[str, int]
    rename: Callable[[str], str] = str
    arguments: Mapping[str, Any] = field(default_factory=dict)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain."""
    return {_domain(opset.domain): opset.version for opset in imports}


class GraphReader:
    """Converts a model's protobufs to a `Body` and arrays.

    `arrays` collects the stored tensors, including those of subgraphs, which are hoisted so that they can train.
    `literals` names the arrays from Constant nodes. `unreadable` maps each tensor that has no array to the reason.
    """

    def __init__(self, tensors: TensorReader, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.tensors = tensors
        self.arrays: dict[str, Array] = {}
        self.literals: set[str] = set()
        self.unreadable: dict[str, str] = {}
        self._low_precision: dict[str, int] = {}
        self._four_bit: set[str] = set()
        self._functions = {(function.domain, function.name, function.overload): function for function in functions}
        self._sizes: dict[tuple[str, str, str], int | None] = {}
        self._constants: dict[int, tuple[AttributeProto, Any]] = {}

    def main(self, model: onnx.ModelProto, outputs: list[str]) -> Body:
        """The part of the model's graph that `outputs` need. An input that has an initializer is not an input."""
        graph = model.graph
        if self._size(graph.node, 0) > _MAX_INLINED + len(graph.node):
            raise ModelFileError(f"its functions expand to more than {_MAX_INLINED} nodes")
        self.arrays.update(self._initializers(graph))
        self._note_low_precision(graph, str)
        inputs = [x.name for x in graph.input if x.name not in self.arrays and x.name not in self.unreadable]
        nodes = self.nodes(graph.node, ReadContext(opsets_of(model.opset_import)))
        body = sorted_body(inputs, outputs, nodes, self.arrays)
        for name in body.captured:
            if name not in self.arrays and name not in self.unreadable:
                user = next((f"{x.op_type} {x.name!r} reads" for x in nodes if name in x.reads), "it has the output")
                raise ModelFileError(f"{user} {name!r}, but nothing in the model gives that tensor")
        body = with_explicit_types(body, self._low_precision)
        values = {node: value for node in body.nodes if (value := _constant_of(node)) is not None}
        self.arrays.update((node.name, value) for node, value in values.items())
        self.literals.update(node.name for node in values)
        return replace(body, nodes=[node for node in body.nodes if node not in values])

    def nodes(self, protos: Iterable[onnx.NodeProto], scope: ReadContext) -> list[NodeDef]:
        """Convert nodes in the order given, inlining function calls."""
        nodes = []
        for proto in protos:
            domain = _domain(proto.domain)
            op_type = f"{domain}.{proto.op_type}" if domain else proto.op_type
            inputs, outputs = ([name and scope.rename(name) for name in names] for names in (proto.input, proto.output))
            if not all(isinstance(text, str) for text in (proto.op_type, domain, *proto.input, *proto.output)):
                raise ModelFileError("it has a name that is not valid text")
            while outputs and not outputs[-1]:
                outputs.pop()
            attributes = self.attributes(proto.attribute, scope)
            if op_type == "com.microsoft.GatherBlockQuantized" and self._four_bit.intersection(inputs[:1]):
                attributes["has_4_bit_type"] = 1  # once read, it looks like packed uint8
            node = NodeDef(op_type, scope.opsets.get(domain, 0), inputs, outputs, attributes)
            codes = (attribute.t.data_type for attribute in proto.attribute)
            self._low_precision.update((node.name, code) for code in codes if code in LOW_PRECISION)
            if function := self._functions.get((proto.domain, proto.op_type, proto.overload)):
                nodes += self.inline(function, node, scope.opsets)
            elif outputs:
                nodes.append(node)
        return nodes

    def inline(self, function: onnx.FunctionProto, call: NodeDef, opsets: Mapping[str, int]) -> list[NodeDef]:
        """The nodes of one function call. Local tensors get the call's first output name as a prefix."""
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelFileError(f"{call.op_type} {call.name!r} has more inputs or outputs than its function")
        given = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        copies = []
        for local, name in zip(function.output, call.outputs, strict=False):
            if name and given.setdefault(local, name) != name:
                copies.append(NodeDef("Identity", opsets.get("", 1), [given[local]], [name], {}))
        opsets = {**opsets, **opsets_of(function.opset_import)}
        scope = ReadContext(opsets, lambda local: given.get(local, f"{call.name}/{local}"))
        arguments = {**self.attributes(function.attribute_proto, scope), **call.attributes}
        return self.nodes(function.node, replace(scope, arguments=arguments)) + copies

    def attributes(self, attributes: Iterable[AttributeProto], scope: ReadContext) -> dict[str, Any]:
        """Convert attributes to numbers, strings, arrays, lists and bodies. Types and graph lists are dropped."""
        values = {}
        for attr in attributes:
            value = scope.arguments.get(attr.ref_attr_name) if attr.ref_attr_name else self._attribute(attr, scope)
            if value is not None:
                values[str(attr.name)] = value
        return values

    def _attribute(self, attribute: AttributeProto, scope: ReadContext) -> Any:
        match attribute.type:
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return onnx.helper.get_attribute_value(attribute)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in attribute.strings]
            case AttributeProto.TENSOR if attribute.t.data_type not in _NOT_REAL:
                # Calls of a function share the array. The cache holds the attribute so its id is not reused.
                if id(attribute) not in self._constants:
                    self._constants[id(attribute)] = attribute, self.tensors.dense(attribute.t)
                return self._constants[id(attribute)][1]
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._subgraph(attribute.g, scope)
            case AttributeProto.UNDEFINED:
                raise ModelFileError(f"the attribute {attribute.name!r:.200} has no type")
        return None

    def _subgraph(self, graph: onnx.GraphProto, outer: ReadContext) -> Body:
        moved = {}
        literals = {
            proto.output[0]: self.tensors.dense(proto.attribute[0].t) for proto in graph.node if _may_be_weight(proto)
        }
        for name, array in (self._initializers(graph) | literals).items():
            moved[name] = unused_name(outer.rename(name), self.arrays)
            self.arrays[moved[name]] = array
        self.literals.update(moved[name] for name in literals)
        scope = replace(outer, rename=lambda name: moved.get(name) or outer.rename(name))
        self._note_low_precision(graph, scope.rename)
        inputs = [scope.rename(value.name) for value in graph.input if value.name not in moved]
        nodes = self.nodes([proto for proto in graph.node if not _may_be_weight(proto)], scope)
        return sorted_body(inputs, [scope.rename(value.name) for value in graph.output], nodes)

    def _note_low_precision(self, graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
        codes = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        codes |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self._four_bit.update(rename(name) for name, code in codes.items() if code in _FOUR_BIT)
        self._low_precision.update({rename(name): code for name, code in codes.items() if code in LOW_PRECISION})

    def _initializers(self, graph: onnx.GraphProto) -> dict[str, Array]:
        self.unreadable |= {x.name: _NOT_REAL[x.data_type] for x in graph.initializer if x.data_type in _NOT_REAL}
        dense = [tensor for tensor in graph.initializer if tensor.data_type not in _NOT_REAL]
        names = [tensor.name for tensor in dense] + [tensor.values.name for tensor in graph.sparse_initializer]
        check_unique(names)
        arrays = [*map(self.tensors.dense, dense), *map(self.tensors.sparse, graph.sparse_initializer)]
        return dict(zip(names, arrays, strict=True))

    def _size(self, protos: Iterable[onnx.NodeProto], depth: int) -> int:
        """The number of nodes after inlining, counted without inlining them."""
        if depth > _MAX_DEPTH:
            raise ModelFileError(f"its functions and subgraphs are nested more than {_MAX_DEPTH} deep")
        total = 0
        for proto in protos:
            total += 1 + sum(self._size(attr.g.node, depth + 1) for attr in proto.attribute if attr.HasField("g"))
            if (key := (proto.domain, proto.op_type, proto.overload)) in self._functions:
                if key not in self._sizes:
                    self._sizes[key] = None
                    self._sizes[key] = self._size(self._functions[key].node, depth + 1)
                if (size := self._sizes[key]) is None:
                    raise ModelFileError(f"the function {proto.op_type!r:.200} calls itself")
                total += size
        return total


def _may_be_weight(proto: onnx.NodeProto) -> bool:
    """Whether a node is a Constant that could be a weight: floats, and not a scalar."""
    if proto.op_type != "Constant" or len(proto.output) != 1 or len(proto.attribute) != 1:
        return False
    tensor = proto.attribute[0].t
    return tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16) and bool(tensor.dims)


def _constant_of(node: NodeDef) -> Array | None:
    """The value of a numeric Constant node, or None for any other node."""
    for key, value in node.attributes.items() if node.op_type == "Constant" else ():
        if isinstance(value, np.ndarray):
            return value
        if key.startswith(("value_int", "value_float")):
            return np.array(value, np.int64 if "int" in key else np.float32)
    return None


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
