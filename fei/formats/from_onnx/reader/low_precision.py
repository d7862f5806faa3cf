"""Low-precision types (floats under 16 bits, integers under 8), which fei stores in wider types.

Widening is exact, except where a node takes its output type from such a tensor. Those nodes get an explicit type.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnx import TensorProto

from fei.formats.from_onnx.ir import Body, NodeDef

LOW_PRECISION = {
    code: name.lower()
    for name, code in TensorProto.DataType.items()
    if name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")) or name.endswith(("INT4", "INT2"))
}
# Every other operator that takes a low-precision tensor only moves its elements.
_CONVERTING = {"Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Shape", "Size", "IsNaN", "IsInf"}


def with_explicit_types(body: Body, declared: Mapping[str, int]) -> Body:
    """Make low-precision output types explicit. `declared` has the low-precision inputs and arrays."""
    narrow, nodes = dict(declared), []
    for node in body.nodes:
        attributes = dict(node.attributes)
        for key, value in node.attributes.items():
            if isinstance(value, Body):
                attributes[key] = with_explicit_types(value, narrow)
        node, like = replace(node, attributes=attributes), narrow.get(node.inputs[-1]) if node.inputs else None
        if like and node.op_type == "CastLike":
            node = replace(node, op_type="Cast", inputs=node.inputs[:-1], attributes=attributes | {"to": like})
        elif like and node.op_type == "QuantizeLinear" and len(node.inputs) == 3:
            node = replace(node, attributes=attributes | {"output_dtype": like})
        moved = (narrow[name] for name in node.reads if name in narrow and node.op_type not in _CONVERTING)
        if code := _made_by(node) or next(moved, None):
            narrow.update(dict.fromkeys(filter(None, node.outputs), code))
        nodes.append(node)
    return replace(body, nodes=nodes)


def _made_by(node: NodeDef) -> int | None:
    code = node.get({"Cast": "to", "QuantizeLinear": "output_dtype"}.get(node.op_type, ""))
    return code if isinstance(code, int) and code in LOW_PRECISION else None
