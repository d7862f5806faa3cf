"""The interface that an ONNX file declares. It is stored in the graph, so that an export can replace the file."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from fei.formats.from_onnx.ir import Body

if TYPE_CHECKING:
    import onnx

FOLLOW, OPEN = -1, -2  # see `OnnxNode.batch_axes`
_RECURRENT = ("LSTM", "GRU", "RNN")
# Operators that preserve the axis order of their inputs.
_KEEP_AXES = ("Add", "Cast", "Concat", "Div", "Dropout", "Identity", "MatMul", "Mul", "Relu", "Slice", "Split", "Sub")


@dataclass(frozen=True)
class Signature:
    """The inputs, outputs, metadata and weight types of an ONNX file.

    Each input and output is an ONNX type code and a shape, in which a dynamic axis is a name or None.
    """

    inputs: dict[str, tuple[int, list[int | str | None] | None]] = field(default_factory=dict)
    outputs: dict[str, tuple[int, list[int | str | None] | None]] = field(default_factory=dict)
    batch_axes: dict[str, int] = field(default_factory=dict)  # of the inputs, if the file has a batch of 1
    metadata: dict[str, str] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)  # fields of the ModelProto
    weight_type: int = 0  # the weights' ONNX type, if most are 16-bit floats
    exceptions: dict[str, int] = field(default_factory=dict)  # the float arrays that have another type

    @property
    def open_inputs(self) -> set[str]:
        """In a file with a batch of 1, the inputs whose first axis is dynamic and may or may not be the batch."""
        dynamic = {name for name, (_, shape) in self.inputs.items() if shape and not isinstance(shape[0], int)}
        return dynamic - self.batch_axes.keys() if self.batch_axes else set()

    def shape(self, name: str, rank: int) -> list[int | str | None]:
        """The declared shape of an input, or zeros if the file declares no shape of this rank."""
        shape = self.inputs[name][1] if name in self.inputs else None
        return shape if shape is not None and len(shape) == rank else [0] * rank

    def to_json(self) -> str:
        """The text for `OnnxNode.source`."""
        return json.dumps(asdict(self))


def describe(model: onnx.ModelProto, body: Body) -> Signature:
    """The signature of a model whose main graph is `body`."""
    from onnx import TensorProto

    graph, halves = model.graph, (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    inputs = {value.name: _declared(value) for value in graph.input if value.name in body.inputs}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {proto.output[0]: x.t for proto in graph.node if proto.op_type == "Constant" for x in proto.attribute}
    floats = {name: x for name, x in tensors.items() if x.data_type in (TensorProto.FLOAT, *halves)}
    sizes = {code: sum(math.prod(x.dims) for x in floats.values() if x.data_type == code) for code in (1, *halves)}
    usual = max(sizes, key=sizes.__getitem__)
    header = {key: getattr(model, key) for key in ("doc_string", "domain", "model_version")}
    return Signature(
        inputs,
        {value.name: _declared(value) for value in graph.output},
        _batch_axes(body, {name: shape for name, (_, shape) in inputs.items() if shape}),
        {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        {key: _text(value) if isinstance(value, bytes) else value for key, value in header.items() if value},
        usual if usual in halves else 0,
        {name: x.data_type for name, x in floats.items() if x.data_type != usual},
    )


def axis_name(dim: onnx.TensorShapeProto.Dimension) -> str | None:
    """The name of a dynamic axis, or None if it has only a placeholder."""
    return None if dim.dim_param in ("", "?", "None", "-1") else _text(dim.dim_param)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def _declared(value: onnx.ValueInfoProto) -> tuple[int, list[int | str | None] | None]:
    tensor = value.type.tensor_type
    shape = [dim.dim_value if dim.dim_value > 0 else axis_name(dim) for dim in tensor.shape.dim]
    return tensor.elem_type, shape if tensor.HasField("shape") else None


def _batch_axes(body: Body, shapes: dict[str, list[int | str | None]]) -> dict[str, int]:
    """The axis on which each input has a batch of 1. Empty unless the main input has one."""
    time_major: set[str] = set()
    for node in reversed(body.nodes):
        if node.op_type in _RECURRENT and not node.get("layout"):
            time_major.update(node.inputs[:1], node.inputs[5:7])
        elif not time_major.isdisjoint(node.outputs) and node.op_type in (*_KEEP_AXES, "Gather"):
            time_major.update(node.inputs[1:] if node.op_type == "Gather" else node.inputs)
    has_images = any("Conv" in node.op_type or "Pool" in node.op_type for node in body.nodes)
    ids = {name for node in body.nodes if node.op_type == "Gather" for name in node.inputs[1:]}
    # The main input is the first of rank 2 or more, since a vector of size 1 may be an option rather than a batch.
    main = next((name for name, shape in shapes.items() if len(shape) > 1), next(iter(shapes), None))
    axes = {}
    for name, shape in shapes.items():
        is_sequence = name != main or (len(shape) == (2 if name in ids else 3) and not has_images)
        if shape[1:2] == [1] and (name in time_major or (is_sequence and isinstance(shape[0], int) and shape[0] > 1)):
            axes[name] = 1
        elif name in time_major:
            return {}
        elif shape[0] == 1:
            axes[name] = 0
    return axes if main in axes else {}
