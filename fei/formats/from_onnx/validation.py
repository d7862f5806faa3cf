"""Finds, when a file is loaded, the nodes that cannot run at all."""

import math
from collections import defaultdict
from collections.abc import Mapping

import onnx

from fei.errors import ModelFileError
from fei.formats.from_onnx import dispatch as dispatch  # which fills CONVERTERS
from fei.formats.from_onnx.converters.control_flow import CONTROL
from fei.formats.from_onnx.converters.passthrough import why_not_opaque
from fei.formats.from_onnx.converters.registry import CONVERTERS
from fei.formats.from_onnx.ir import Body, Step, with_nested
from fei.formats.from_onnx.reader.low_precision import why_too_narrow
from fei.formats.from_onnx.reader.schemas import has_body, schema_of
from fei.formats.unsupported import Unsupported
from fei.graph.types import Array

_SHOWN = 50  # nodes of each kind
# Before these opsets, the operators had other attributes or inputs.
_FIRST_OPSETS = {"Pad": 2, "Reshape": 5, "Cast": 6, "Tile": 6, "Upsample": 7, "Scan": 9}
_LARGEST_FILL = 1 << 31  # elements


def numeric_outputs(graph: onnx.GraphProto) -> list[str]:
    """The names of the outputs, without those of text, such as a classifier's labels."""
    scores = {name for node in graph.node if node.op_type == "ZipMap" for name in node.output}
    for output in graph.output:
        if output.type.WhichOneof("value") not in (None, "tensor_type") and output.name not in scores:
            raise ModelFileError(f"its output {output.name!r} is not a tensor")
    names = [x.name for x in graph.output if x.type.tensor_type.elem_type != onnx.TensorProto.STRING]
    return names or [output.name for output in graph.output]


def stand_ins(body: Body, unreadable: Mapping[str, str]) -> dict[Step, Unsupported]:
    """An operator for each node that cannot run. The file is refused if there is no tensor to cut it at."""
    found, blocked = defaultdict(list), []
    for step in body.steps:
        for inner in with_nested([step]):
            held = next((f"it reads {unreadable[name]}" for name in inner.inputs if name in unreadable), None)
            if reason := held or why_too_narrow(inner) or _why_not(inner):
                found[f"{inner.op_type!r:.100}, since {reason}"].append(f"{inner.name!r:.200}")
                blocked.append(step)
    report = "".join(
        f"\n  {kind}: {', '.join(names[:_SHOWN])}" + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
        for kind, names in found.items()
    )
    ops = {step: Unsupported(step.op_type, report, len(step.outputs)) for step in blocked}
    inputs = set(body.inputs)
    if ops and not any(step not in ops and not inputs.isdisjoint(step.reads) for step in body.steps):
        raise ModelFileError(f"these nodes cannot run. Export the model without them:{report}")
    return ops


def refuse_huge_fills(steps: list[Step], arrays: Mapping[str, Array]) -> None:
    """A few bytes can ask for more memory than any machine has."""
    for step in with_nested(steps):
        if step.op_type in ("ConstantOfShape", "Expand") and step.inputs[-1] in arrays:
            shape = arrays[step.inputs[-1]].ravel()[:64].tolist()
            if math.prod(shape) > _LARGEST_FILL:
                raise ModelFileError(f"{step.op_type} {step.name!r} asks for the shape {shape}, which is too large")


def _why_not(step: Step) -> str | None:
    schema = schema_of(step.op_type, step.opset)
    if schema is not None:
        if not schema.min_input <= len(step.inputs) <= schema.max_input and step.op_type != "Loop":
            return f"it cannot take {len(step.inputs)} inputs"
        if len(step.outputs) > schema.max_output:
            return f"it cannot give {len(step.outputs)} outputs"
        if missing := [key for key, each in schema.attributes.items() if each.required and key not in step.attributes]:
            return f"it lacks the attribute {missing[0]}"
    if step.opset < _FIRST_OPSETS.get(step.op_type, 0):
        return f"fei reads it only from opset {_FIRST_OPSETS[step.op_type]}"
    if step.op_type == "Concat" and "axis" not in step.attributes:
        return "it lacks the attribute axis"
    if step.op_type == "Constant" and not step.attributes.keys() - {"value_string", "value_strings"}:
        return "it holds no real numbers"
    if step.op_type in CONVERTERS or step.op_type in CONTROL or (schema and has_body(schema) and not step.bodies):
        return None
    return why_not_opaque(step)
