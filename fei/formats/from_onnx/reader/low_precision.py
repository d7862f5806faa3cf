"""Floats under 16 bits and integers under 8, which fei holds in wider types.

That is exact, except where a node takes its output's type from such a tensor. Those nodes are told the type outright.
"""

from collections.abc import Mapping
from dataclasses import replace

from onnx import TensorProto

from fei.formats.from_onnx.ir import Body, Step

NARROW = {
    code: name.lower()
    for name, code in TensorProto.DataType.items()
    if name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")) or name.endswith(("INT4", "INT2"))
}
# Any other operator that takes a narrow tensor only moves its elements.
_WIDENING = {"Cast", "CastLike", "DequantizeLinear", "Shape", "Size", "IsNaN", "IsInf"}


def with_narrow_types_stated(body: Body, declared: Mapping[str, int]) -> Body:
    """`declared` has the type of each input and stored tensor that is narrow."""
    narrow, steps = dict(declared), []
    for step in body.steps:
        attributes = dict(step.attributes)
        for key, each in step.attributes.items():
            if isinstance(each, Body):
                attributes[key] = with_narrow_types_stated(each, narrow)
        step, like = replace(step, attributes=attributes), narrow.get(step.inputs[-1]) if step.inputs else None
        if like and step.op_type == "CastLike":
            step = replace(step, op_type="Cast", inputs=step.inputs[:-1], attributes={"to": like})
        elif like and step.op_type == "QuantizeLinear" and len(step.inputs) == 3:
            step = replace(step, attributes=attributes | {"output_dtype": like})
        code = _made_by(step) or next((narrow[name] for name in step.reads if name in narrow), None)
        if code and step.op_type not in _WIDENING and (step.op_type != "QuantizeLinear" or _made_by(step)):
            narrow.update(dict.fromkeys(filter(None, step.outputs), code))
        steps.append(step)
    return replace(body, steps=steps)


def why_too_narrow(step: Step) -> str | None:
    """The reason that a node cannot run, if it rounds to a type that fei cannot round to."""
    if (code := _made_by(step)) and (step.op_type == "Cast" or "float" in NARROW[code]):
        return f"fei cannot round to {NARROW[code]}"
    return None


def _made_by(step: Step) -> int | None:
    code = step.attributes.get({"Cast": "to", "QuantizeLinear": "output_dtype"}.get(step.op_type, ""))
    return code if isinstance(code, int) and code in NARROW else None
