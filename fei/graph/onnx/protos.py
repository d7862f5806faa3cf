"""Builds ONNX's messages without importing the `onnx` package, which can take longer than compiling a step does."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fei.graph.types import Array, DType, TensorType

if TYPE_CHECKING:
    import onnx


@functools.cache
def messages() -> Any:
    """The package's generated protobuf module. It needs nothing else from the package."""
    package = importlib.util.find_spec("onnx")
    file = Path(package.origin).with_name("onnx_ml_pb2.py") if package and package.origin else None
    spec = importlib.util.spec_from_file_location("onnx.onnx_ml_pb2", file) if file and file.exists() else None
    if "onnx" in sys.modules or spec is None or spec.loader is None:
        return importlib.import_module("onnx")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def dtype_code(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    return int(
        getattr(messages().TensorProto, {"float32": "FLOAT", "float64": "DOUBLE"}.get(dtype.name, dtype.name.upper()))
    )


def make_node(
    op_type: str, inputs: Sequence[str], outputs: Sequence[str], name: str, attributes: Mapping[str, Any]
) -> onnx.NodeProto:
    """An attribute may be a dtype. None leaves it out, and an empty list is one of integers."""
    node: onnx.NodeProto = messages().NodeProto(op_type=op_type, input=inputs, output=outputs, name=name)
    kinds = messages().AttributeProto
    for key, value in attributes.items():
        if isinstance(value, np.dtype):
            node.attribute.add(name=key, type=kinds.INT, i=dtype_code(value))
        elif isinstance(value, int):
            node.attribute.add(name=key, type=kinds.INT, i=int(value))
        elif isinstance(value, float):
            node.attribute.add(name=key, type=kinds.FLOAT, f=value)
        elif key == "domain":
            node.domain = value
        elif isinstance(value, str):
            node.attribute.add(name=key, type=kinds.STRING, s=value.encode())
        elif isinstance(value, list | tuple) and all(isinstance(each, int) for each in value):
            node.attribute.add(name=key, type=kinds.INTS, ints=map(int, value))
        elif value is not None:
            from onnx import helper

            node.attribute.append(helper.make_attribute(key, value))
    return node


def make_tensor(name: str, array: Array) -> onnx.TensorProto:
    """An array with its data."""
    data = array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()
    tensor: onnx.TensorProto = messages().TensorProto(
        name=name, dims=array.shape, data_type=dtype_code(array.dtype), raw_data=data
    )
    return tensor


def declare(name: str, type: TensorType) -> onnx.ValueInfoProto:
    """An input or output of a graph."""
    value: onnx.ValueInfoProto = messages().ValueInfoProto(name=name)
    value.type.tensor_type.elem_type = dtype_code(type.dtype)
    value.type.tensor_type.shape.SetInParent()  # or a scalar would read as a tensor of unknown rank
    for dim in type.shape:
        value.type.tensor_type.shape.dim.add(**{"dim_value": dim} if isinstance(dim, int) else {"dim_param": str(dim)})
    return value
