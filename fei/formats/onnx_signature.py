"""Gives an export the types and declarations of the file that it came from, so that its callers need no change."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fei.formats.from_onnx.signature import Signature
from fei.graph.types import FLOAT32, Array

if TYPE_CHECKING:
    import onnx

_FLOATS = (1, 10, 11, 16)  # ONNX's float, float16, double and bfloat16
_HALVES = (10, 16)
_LARGE_CONSTANT = 256  # elements. A smaller one would save less than its cast costs


def restore_types(
    model: onnx.ModelProto, arrays: Mapping[str, Array], source: Signature, fresh: Callable[[], str]
) -> dict[str, Array]:
    """Put casts at the graph's edges, and give the `arrays`, which are inputs for now, as they are to be stored."""
    from onnx import helper, numpy_helper

    graph, stored, inner = model.graph, dict(arrays), dict[str, str]()
    first, last = [], []

    def retype(value: onnx.ValueInfoProto, code: int, is_input: bool) -> None:
        name, own = value.name, value.type.tensor_type.elem_type
        if own != code and own in _FLOATS and code in _FLOATS:
            if is_input:
                first.append(helper.make_node("Cast", [name], [inner.setdefault(name, fresh())], inner[name], to=own))
            elif name not in inner:
                last.append(helper.make_node("Cast", [inner.setdefault(name, fresh())], [name], fresh(), to=code))
            value.type.tensor_type.elem_type = code

    for value in graph.input:
        if value.name in arrays:
            code = source.exceptions.get(value.name, source.weight_type)
            if (narrow := _narrowed(arrays[value.name], code)) is not None:
                stored[value.name] = narrow
                retype(value, code, is_input=True)
        elif value.name in source.inputs:
            retype(value, source.inputs[value.name][0], is_input=True)
    # A new head gives 16-bit floats if all the old ones did.
    codes = {code for code, _ in source.outputs.values() if code in _FLOATS}
    usual = codes.pop() if len(codes) == 1 and codes <= set(_HALVES) else 0
    fed = {value.name: value.type for value in graph.input}
    for value in graph.output:
        if value.name in fed:
            value.type.CopyFrom(fed[value.name])
        else:
            retype(value, source.outputs.get(value.name, (usual,))[0], is_input=False)
    if not (inner or source.weight_type):
        return stored

    nodes = []
    for node in graph.node:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
        nodes.append(node)
        if node.op_type == "Constant" and (array := numpy_helper.to_array(node.attribute[0].t)).size >= _LARGE_CONSTANT:
            narrow = _narrowed(array, source.weight_type)
            if narrow is not None and np.array_equal(narrow.astype(FLOAT32), array):
                nodes[-1] = helper.make_node(
                    "Constant", [], [name := fresh()], name, value=numpy_helper.from_array(narrow)
                )
                nodes.append(helper.make_node("Cast", [name], node.output, node.name, to=1))
    del graph.node[:]
    graph.node.extend([*first, *nodes, *last])
    return stored


def _narrowed(array: Array, code: int) -> Array | None:
    """A float32 array in a 16-bit type, unless it would overflow there."""
    from onnx import helper

    if array.dtype != FLOAT32 or code not in _HALVES:
        return None
    with np.errstate(over="ignore"):
        narrow = array.astype(helper.tensor_dtype_to_np_dtype(code))
    return narrow if narrow.itemsize == 2 and np.array_equal(np.isfinite(narrow), np.isfinite(array)) else None


def restore_declarations(model: onnx.ModelProto, source: Signature) -> None:
    """The file's description, the names of its outputs' dynamic axes, and the inputs that it takes but never reads."""
    from onnx import helper

    graph = model.graph
    for key in ("doc_string", "domain", "model_version"):
        if key in source.header:
            setattr(model, key, source.header[key])
    for value in graph.output:
        axes, declared = value.type.tensor_type.shape.dim, source.outputs.get(value.name, (0, None))[1] or []
        for axis, name in zip(axes, declared, strict=True) if len(axes) == len(declared) else ():
            if isinstance(name, str) and not axis.HasField("dim_value"):
                axis.dim_param = name
    own = {value.name: value for value in graph.input}
    if {value.name for value in graph.output} == source.outputs.keys() and own.keys() < source.inputs.keys():
        taken = {name for node in graph.node for name in (*node.input, *node.output)} - own.keys()
        inputs = [
            own.get(name) or helper.make_tensor_value_info(name, code, shape or [])
            for name, (code, shape) in source.inputs.items()
            if name not in taken
        ]
        del graph.input[:]
        graph.input.extend(inputs)
