"""What the onnx package knows about an operator: its schema, and the body that may define it."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.defs import OpSchema

from fei.formats.from_onnx.ir import Body, Step
from fei.formats.from_onnx.reader.graph import Reader, sorted_body
from fei.formats.from_onnx.reader.tensors import Tensors
from fei.graph.core import Symbol


def schema_of(op_type: str, opset: int) -> OpSchema | None:
    """None for an operator that the opset does not have."""
    domain, _, name = op_type.rpartition(".")
    try:
        return onnx.defs.get_schema(name, max(0, min(opset, 1 << 16)), domain)
    except onnx.defs.SchemaError:
        return None


def type_of(x: Symbol) -> onnx.TypeProto:
    """A traced symbol's type."""
    shape = [dim if isinstance(dim, int) else str(dim) for dim in x.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)


def as_proto(step: Step, schema: OpSchema, inputs: Sequence[Symbol | None]) -> onnx.NodeProto:
    """A node from x0, x1, ... to y0, y1, ..."""
    names = ["" if each is None else f"x{index}" for index, each in enumerate(inputs)]
    node = helper.make_node(schema.name, names, [f"y{i}" for i in range(len(step.outputs))], domain=schema.domain)
    for key, value in step.attributes.items():
        if not (isinstance(value, list) and not value):
            value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
            node.attribute.append(helper.make_attribute(key, value))
    return node


def has_body(schema: OpSchema) -> bool:
    """Whether the standard defines an operator in terms of others."""
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def body_of(step: Step, inputs: Sequence[Symbol | None]) -> Body | None:
    """That definition, for these inputs. Its own inputs are named as `as_proto` names them."""
    schema = schema_of(step.op_type, step.opset)
    if schema is None or not has_body(schema) or step.bodies:
        return None
    node = as_proto(step, schema, inputs)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        types = [(onnx.TypeProto() if each is None else type_of(each)).SerializeToString() for each in inputs]
        data = schema.get_context_dependent_function(node.SerializeToString(), types)  # type: ignore[attr-defined]
        function = onnx.FunctionProto.FromString(data)
    else:
        function = schema.function_body
    if not function.node:
        return None
    function.attribute_proto.extend(x.default_value for x in schema.attributes.values() if x.default_value.name)
    call = Step(step.op_type, step.opset, list(node.input), list(node.output), step.attributes)
    steps = Reader(Tensors(None)).inline(function, call, {"": schema.since_version})
    return sorted_body(list(filter(None, call.inputs)), call.outputs, steps)
