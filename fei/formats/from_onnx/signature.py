"""What a file declares about itself. Its nodes carry this, so that an export can take the file's place."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Body
from fei.formats.from_onnx.node import OnnxNode
from fei.graph.core import Node

if TYPE_CHECKING:
    import onnx

_RECURRENT = ("LSTM", "GRU", "RNN")
# These leave the axes of their inputs where they are.
_KEEP_AXES = ("Add", "Cast", "Concat", "Div", "Dropout", "Identity", "MatMul", "Mul", "Relu", "Slice", "Split", "Sub")


@dataclass(frozen=True)
class Signature:
    """An input or output is its ONNX type and its shape, in which a dynamic axis is a name or None."""

    inputs: dict[str, tuple[int, list[int | str | None] | None]] = field(default_factory=dict)
    outputs: dict[str, tuple[int, list[int | str | None] | None]] = field(default_factory=dict)
    batch_axes: dict[str, int] = field(default_factory=dict)  # of the inputs, if the file has a batch of 1
    metadata: dict[str, str] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)  # fields of the ModelProto
    weight_type: int = 0  # that of the file's weights, if most of them are 16-bit floats
    exceptions: dict[str, int] = field(default_factory=dict)  # the float arrays that are stored otherwise

    @property
    def open_inputs(self) -> set[str]:
        """The inputs whose first axis is dynamic beside a batch of 1. It may be the batch, or something else."""
        dynamic = {name for name, (_, shape) in self.inputs.items() if shape and not isinstance(shape[0], int)}
        return dynamic - self.batch_axes.keys() if self.batch_axes else set()

    def shape(self, name: str, rank: int) -> list[int | str | None]:
        """What the file declares for an input with so many axes. If it declares no such thing, every length is 0."""
        shape = self.inputs[name][1] if name in self.inputs else None
        return shape if shape is not None and len(shape) == rank else [0] * rank

    def to_json(self) -> str:
        """The text for `OnnxNode.source`."""
        return json.dumps(asdict(self))


def describe(model: onnx.ModelProto, body: Body) -> Signature:
    """The record for a model whose graph is `body`."""
    from onnx import TensorProto

    graph, halves = model.graph, (TensorProto.FLOAT16, TensorProto.BFLOAT16)
    inputs = {value.name: _declared(value) for value in graph.input if value.name in body.inputs}
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    tensors |= {node.output[0]: x.t for node in graph.node if node.op_type == "Constant" for x in node.attribute}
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


def signature_of(nodes: Iterable[Node]) -> Signature:
    """The files that a graph came from, as one. Where they differ, the first wins."""
    merged = asdict(Signature())
    for text in dict.fromkeys(node.op.source for node in nodes if isinstance(node.op, OnnxNode) and node.op.source):
        try:
            for key, value in json.loads(text).items():
                merged[key] = value | merged[key] if isinstance(value, dict) else merged[key] or value
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ModelFileError("the graph's record of its ONNX file is damaged.") from None
    return Signature(**merged)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for text that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def _declared(value: onnx.ValueInfoProto) -> tuple[int, list[int | str | None] | None]:
    tensor = value.type.tensor_type
    shape: list[int | str | None] = [
        dim.dim_value
        if dim.dim_value > 0
        else None
        if dim.dim_param in ("", "?", "None", "-1")
        else _text(dim.dim_param)
        for dim in tensor.shape.dim
    ]
    return tensor.elem_type, shape if tensor.HasField("shape") else None


def _batch_axes(body: Body, shapes: dict[str, list[int | str | None]]) -> dict[str, int]:
    """Where each input has its batch of 1. There are none unless the main input has one."""
    time_major: set[str] = set()
    for step in reversed(body.steps):
        if step.op_type in _RECURRENT and not step.attributes.get("layout"):
            time_major.update(step.inputs[:1], step.inputs[5:7])
        elif not time_major.isdisjoint(step.outputs) and step.op_type in (*_KEEP_AXES, "Gather"):
            time_major.update(step.inputs[1:] if step.op_type == "Gather" else step.inputs)
    has_images = any("Conv" in step.op_type or "Pool" in step.op_type for step in body.steps)
    ids = {name for step in body.steps if step.op_type == "Gather" for name in step.inputs[1:]}
    # Beside an input of higher rank, a vector of length 1 may be only a setting.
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
