"""Looks up an operator's schema and its standard function body in the `onnx` package."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from fei.formats.from_onnx.ir import Body, NodeDef, sorted_body
from fei.formats.from_onnx.reader.graph import GraphReader
from fei.formats.from_onnx.reader.tensors import TensorReader
from fei.graph.core import Symbol


def schema_of(op_type: str, opset: int) -> OpSchema | None:
    """An operator's schema, or None if the opset does not have it."""
    domain, _, name = op_type.rpartition(".")
    try:
        return onnx.defs.get_schema(name, max(0, min(opset, 1 << 16)), domain)
    except onnx.defs.SchemaError:
        return None


def type_of(x: Symbol) -> onnx.TypeProto:
    """The ONNX type of a traced symbol."""
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def as_proto(node: NodeDef, schema: OpSchema, inputs: Sequence[Symbol | None]) -> onnx.NodeProto:
    """A `NodeProto` with the inputs x0, x1, ... and the outputs y0, y1, ..."""
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    proto = helper.make_node(schema.name, names, [f"y{i}" for i in range(len(node.outputs))], domain=schema.domain)
    for key, value in node.attributes.items():
        if not (isinstance(value, list) and not value):
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            proto.attribute.append(helper.make_attribute(key, value))
    return proto


def has_body(schema: OpSchema) -> bool:
    """Whether the standard defines an operator in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(node: NodeDef, inputs: Sequence[Symbol | None]) -> Body | None:
    """The operator's function body for these inputs, or None. Its inputs are named as in `as_proto`."""
    schema = schema_of(node.op_type, node.opset)
    if schema is None or not has_body(schema) or node.bodies:
        return None
    proto = as_proto(node, schema, inputs)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [(onnx.TypeProto() if x is None else type_of(x)).SerializeToString() for x in inputs]
        data = schema.get_context_dependent_function(proto.SerializeToString(), types)  # type: ignore[attr-defined]
        function = onnx.FunctionProto.FromString(data)
    else:
        function = schema.function_body
    if not function.node:
        return None
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    call = NodeDef(node.op_type, node.opset, list(proto.input), list(proto.output), node.attributes)
    nodes = GraphReader(TensorReader(None)).inline(function, call, {"": schema.since_version})
    return sorted_body(list(filter(None, call.inputs)), call.outputs, nodes)
