"""Load-time checks: finds the nodes that cannot run, and rejects oversized fills."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx

from fei.errors import ModelFileError, abbreviate
from fei.formats.from_onnx.converters.control_flow import CONTROL
from fei.formats.from_onnx.converters.passthrough import why_no_passthrough
from fei.formats.from_onnx.converters.registry import CONVERTERS
from fei.formats.from_onnx.ir import Body, NodeDef, walk_nested
from fei.formats.from_onnx.reader.schemas import has_body, schema_of
from fei.formats.unsupported import Unsupported
from fei.graph.types import Array

_SHOWN = 50  # nodes of each kind
# Before these opsets, the operators had other attributes or inputs.
_FIRST_OPSETS = {"Pad": 2, "Reshape": 5, "Cast": 6, "Tile": 6, "Upsample": 7, "Scan": 9}
_MAX_FILL = 1 << 31  # elements


def numeric_outputs(graph: onnx.GraphProto) -> list[str]:
    """The names of the outputs, except string outputs such as a classifier's labels."""
    scores = {name for proto in graph.node if proto.op_type == "ZipMap" for name in proto.output}
    for output in graph.output:
        if output.type.WhichOneof("value") not in (None, "tensor_type") and output.name not in scores:
            raise ModelFileError(f"its output {output.name!r} is not a tensor")
    names = [x.name for x in graph.output if x.type.tensor_type.elem_type != onnx.TensorProto.STRING]
    return names or [output.name for output in graph.output]


def unsupported_ops(body: Body, unreadable: Mapping[str, str]) -> dict[NodeDef, Unsupported]:
    """A placeholder for each node that cannot run. Raises if no part of the model can run."""
    problems, blocked = defaultdict(list), []
    for node in body.nodes:
        for inner in walk_nested([node]):
            held = next((f"it reads {unreadable[name]}" for name in inner.inputs if name in unreadable), None)
            if reason := held or _unsupported_reason(inner):
                problems[f"{inner.op_type!r:.100}, since {reason}"].append(f"{inner.name!r:.200}")
                blocked.append(node)
    report = "".join(f"\n  {kind}: {abbreviate(names, _SHOWN)}" for kind, names in problems.items())
    ops = {node: Unsupported(node.op_type, report, len(node.outputs)) for node in blocked}
    inputs = set(body.inputs)
    if ops and not any(node not in ops and not inputs.isdisjoint(node.reads) for node in body.nodes):
        raise ModelFileError(f"these nodes cannot run. Export the model without them:{report}")
    return ops


def check_fill_sizes(nodes: list[NodeDef], arrays: Mapping[str, Array]) -> None:
    """Reject a ConstantOfShape or Expand whose stored shape would exhaust memory."""
    for node in walk_nested(nodes):
        if node.op_type in ("ConstantOfShape", "Expand") and node.inputs[-1] in arrays:
            shape = arrays[node.inputs[-1]].ravel()[:64].tolist()
            if math.prod(shape) > _MAX_FILL:
                raise ModelFileError(f"{node.op_type} {node.name!r} asks for the shape {shape}, which is too large")


def _unsupported_reason(node: NodeDef) -> str | None:
    schema = schema_of(node.op_type, node.opset)
    if schema is not None:
        if not schema.min_input <= len(node.inputs) <= schema.max_input and node.op_type != "Loop":
            return f"it cannot take {len(node.inputs)} inputs"
        if len(node.outputs) > schema.max_output:
            return f"it cannot give {len(node.outputs)} outputs"
        if missing := [key for key, spec in schema.attributes.items() if spec.required and key not in node.attributes]:
            return f"it lacks the attribute {missing[0]}"
    if node.opset < _FIRST_OPSETS.get(node.op_type, 0):
        return f"fei reads it only from opset {_FIRST_OPSETS[node.op_type]}"
    if node.op_type == "Concat" and "axis" not in node.attributes:
        return "it lacks the attribute axis"
    if node.op_type == "Constant" and not node.attributes.keys() - {"value_string", "value_strings"}:
        return "it holds no real numbers"
    if node.op_type in CONVERTERS or node.op_type in CONTROL or (schema and has_body(schema) and not node.bodies):
        return None
    return why_no_passthrough(node)
