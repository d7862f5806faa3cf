"""Restores an imported file's types and declarations in an export, so that it is a drop-in replacement."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from fei.formats.from_onnx.signature import Signature
from fei.graph.onnx.protos import all_nodes
from fei.graph.types import FLOAT32, Array

if TYPE_CHECKING:
    import onnx

_FLOATS = (1, 10, 11, 16)  # ONNX's float, float16, double and bfloat16
_HALVES = (10, 16)
_LARGE_CONSTANT = 256  # elements. For a smaller constant, the Cast node outweighs the saving


def restore_types(
    model: onnx.ModelProto, arrays: Mapping[str, Array], source: Signature, fresh: Callable[[], str]
) -> dict[str, Array]:
    """Insert casts so that inputs, outputs and weights have the types in `source`.

    `arrays` are the weights, which are still graph inputs at this point. Returns them in their storage types.
    """
    from onnx import helper

    graph, stored, inner = model.graph, dict(arrays), dict[str, str]()
    first, last = [], []

    def retype(value: onnx.ValueInfoProto, code: int, is_input: bool) -> None:
        name, old = value.name, value.type.tensor_type.elem_type
        if old != code and old in _FLOATS and code in _FLOATS:
            if is_input:
                first.append(helper.make_node("Cast", [name], [inner.setdefault(name, fresh())], inner[name], to=old))
            elif name not in inner:
                last.append(helper.make_node("Cast", [inner.setdefault(name, fresh())], [name], fresh(), to=code))
            value.type.tensor_type.elem_type = code

    for value in graph.input:
        if value.name in arrays:
            code = source.exceptions.get(value.name, source.weight_type)
            if (half := _to_half(arrays[value.name], code)) is not None:
                stored[value.name] = half
                retype(value, code, is_input=True)
        elif value.name in source.inputs:
            retype(value, source.inputs[value.name][0], is_input=True)
    # A new output has a 16-bit type if all the original outputs had that type.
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

    for node in all_nodes(graph.node):
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    nodes = [new for node in graph.node for new in _stored_as_half(node, source.weight_type, fresh)]
    del graph.node[:]
    graph.node.extend([*first, *nodes, *last])
    return stored


def _stored_as_half(node: onnx.NodeProto, code: int, fresh: Callable[[], str]) -> list[onnx.NodeProto]:
    """A large constant in a 16-bit type and a cast, if that loses nothing. Any other node stays."""
    from onnx import helper, numpy_helper

    if node.op_type != "Constant" or (array := numpy_helper.to_array(node.attribute[0].t)).size < _LARGE_CONSTANT:
        return [node]
    if (half := _to_half(array, code)) is None or not np.array_equal(half.astype(FLOAT32), array):
        return [node]
    name = fresh()
    constant = helper.make_node("Constant", [], [name], name, value=numpy_helper.from_array(half))
    return [constant, helper.make_node("Cast", [name], node.output, node.name, to=1)]


def _to_half(array: Array, code: int) -> Array | None:
    """A float32 array in the 16-bit ONNX type `code`. None for any other type, or if it would overflow."""
    from onnx import helper

    if array.dtype != FLOAT32 or code not in _HALVES:
        return None
    with np.errstate(over="ignore"):
        half = array.astype(helper.tensor_dtype_to_np_dtype(code))
    return half if half.itemsize == 2 and np.array_equal(np.isfinite(half), np.isfinite(array)) else None


def restore_declarations(model: onnx.ModelProto, source: Signature) -> None:
    """Restore the description, the names of the outputs' dynamic axes, and the unused inputs."""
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
    current = {value.name: value for value in graph.input}
    if {value.name for value in graph.output} == source.outputs.keys() and current.keys() < source.inputs.keys():
        taken = {name for node in graph.node for name in (*node.input, *node.output)} - current.keys()
        inputs = [
            current.get(name) or helper.make_tensor_value_info(name, code, shape or [])
            for name, (code, shape) in source.inputs.items()
            if name not in taken
        ]
        del graph.input[:]
        graph.input.extend(inputs)
