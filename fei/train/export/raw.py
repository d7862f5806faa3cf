"""A raw export: the network, with a front end that prepares its inputs and a back end that gives the answers."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from fei.errors import BadArgument, ShapeError
from fei.formats.onnx_writer import OnnxModel, constant_nodes, rename_tensors
from fei.graph.naming import user_line
from fei.graph.onnx.emitter import Emitter
from fei.graph.onnx.protos import all_graphs, all_nodes
from fei.graph.types import FLOAT32, INT64, Array
from fei.train.answers import Answer, answers, class_names
from fei.train.export.raw_images import prepare_images
from fei.train.export.raw_tables import ML_DOMAIN, ML_OPSET, input_dtype, prepare_table
from fei.train.export.resize import UINT8
from fei.train.state import ModuleState

if TYPE_CHECKING:
    from onnx import ValueInfoProto

_TEXT = np.dtype(object)
_FIXED_NAMES = ("image", "label", "probabilities", "prediction")

RowType = tuple[np.dtype, Sequence[int | str]]  # a tensor's dtype, and its shape without the batch axis


@dataclass
class FrontEnd:
    """The raw inputs, and the tensor that replaces each of the network's inputs. Any other input stays as it is."""

    inputs: dict[str, RowType] = field(default_factory=dict)
    prepared: dict[str, str] = field(default_factory=dict)


#: Adds nodes, given the saved preprocessing and the network's inputs.
Prepare = Callable[[Emitter, Mapping[str, Any], Sequence["ValueInfoProto"]], FrontEnd]


def front_end_for(preprocessing: Mapping[str, Any] | None) -> Prepare:
    """The front end for the data that a model was trained on."""
    source = (preprocessing or {}).get("source")
    if preprocessing and "size" in preprocessing:
        return _images
    if preprocessing and source == "texts" and not preprocessing.get("transforms"):
        return lambda *_: FrontEnd()  # standard ONNX has no tokenizer, so that goes in a file of its own
    if preprocessing and source == "csv" and not preprocessing.get("transforms"):
        results = {"label", "probabilities"} if "classes" in preprocessing else {"prediction"}
        if taken := results & {*_column_names(preprocessing)}:
            message = f"a raw export keeps the name {min(taken)!r} for an output. Rename that column and train again."
            raise BadArgument(message, location=user_line())
        return _table
    origin = f"{source} data" if source else "data whose preparation was not saved"
    origin += " with transforms" if source in ("csv", "texts") else ""
    raise BadArgument(
        f"a raw export takes images, texts or a table, but this model was trained on {origin}. Export it without raw.",
        location=user_line(),
    )


def with_preparation(network: OnnxModel, module: ModuleState) -> OnnxModel:
    """The network between its front end and its back end."""
    from onnx import ModelProto, helper

    model = ModelProto()
    model.CopyFrom(network.proto)
    graph = model.graph
    names = {*network.arrays, *(x.name for inner in all_graphs(graph) for x in inner.input)}
    names.update(y for node in all_nodes(graph.node) for y in node.output)
    fixed = [*_FIXED_NAMES, *_column_names(module.preprocessing or {})]
    onnx = Emitter({*names, *fixed}, portable=True)
    renamed = {name: onnx.fresh() for name in fixed if name in names}
    rename_tensors(graph.node, renamed)
    outputs = {value.name: value for value in graph.output}
    for value in (*graph.input, *graph.output, *graph.value_info):
        value.name = renamed.get(value.name, value.name)

    front = front_end_for(module.preprocessing)(onnx, module.preprocessing or {}, graph.input)
    batch = _shape(graph.input[0])[0]
    for name, tensor in front.prepared.items():
        onnx.nodes.append(helper.make_node("Identity", [tensor], [name], name))
    front_nodes, onnx.nodes = onnx.nodes, []
    answer = answers(module, outputs)[0]
    results, classes = _back_end(onnx, outputs[answer.name], answer)
    rename_tensors(onnx.nodes, {tensor: name for name, (tensor, _) in results.items()})

    def declare(name: str, row: RowType) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(row[0]), [batch, *row[1]])

    nodes = [*constant_nodes(onnx.initializers), *front_nodes, *graph.node, *onnx.nodes]
    inputs = [declare(*item) for item in front.inputs.items()] + [
        x for x in graph.input if x.name not in front.prepared
    ]
    others = [value for name, value in outputs.items() if name != answer.name]
    graph.value_info.extend([*(x for x in graph.input if x.name in front.prepared), outputs[answer.name]])
    declared = [declare(name, row) for name, (_, row) in results.items()] + others
    graph.CopyFrom(helper.make_graph(nodes, graph.name, inputs, declared, value_info=graph.value_info))
    if any(node.domain == ML_DOMAIN for node in front_nodes):
        model.opset_import.add(domain=ML_DOMAIN, version=ML_OPSET)
    # A reader of fei.preprocessing would prepare the inputs a second time.
    metadata = {entry.key: entry.value for entry in model.metadata_props if entry.key != "fei.preprocessing"}
    helper.set_model_props(model, metadata | ({"fei.classes": json.dumps(classes)} if classes else {}))
    return OnnxModel(model, {renamed.get(name, name): array for name, array in network.arrays.items()})


def _images(onnx: Emitter, preprocessing: Mapping[str, Any], inputs: Sequence[ValueInfoProto]) -> FrontEnd:
    pixels, row = prepare_images(onnx, "image", preprocessing)
    shapes = [_shape(value)[1:] for value in inputs]
    pairs = zip(shapes[0], row, strict=False)
    if [len(shape) for shape in shapes] != [3] or any(isinstance(size, int) and size != own for size, own in pairs):
        message = f"the saved preparation gives images of shape {row}, but the model takes rows of {shapes}."
        raise ShapeError(f"{message} Export it without raw.", location=user_line())
    pixels = onnx.node("Cast", onnx.node("Reshape", pixels, [0, *row]), to=inputs[0].type.tensor_type.elem_type)
    return FrontEnd({"image": (UINT8, ["height", "width", 3])}, {inputs[0].name: pixels})


def _table(onnx: Emitter, preprocessing: Mapping[str, Any], inputs: Sequence[ValueInfoProto]) -> FrontEnd:
    features, width = prepare_table(onnx, preprocessing)
    if (shapes := [_shape(value)[1:] for value in inputs]) != [[width]]:
        message = f"the saved preparation gives {width} features, but the model takes rows of {shapes}."
        raise ShapeError(f"{message} Export it without raw.", location=user_line())
    columns: dict[str, RowType] = {column["name"]: (input_dtype(column), []) for column in preprocessing["columns"]}
    return FrontEnd(columns, {inputs[0].name: onnx.node("Cast", features, to=inputs[0].type.tensor_type.elem_type)})


def _column_names(preprocessing: Mapping[str, Any]) -> list[str]:
    return [column["name"] for column in preprocessing["columns"]] if preprocessing.get("source") == "csv" else []


def _back_end(
    onnx: Emitter, output: ValueInfoProto, answer: Answer
) -> tuple[dict[str, tuple[str, RowType]], list[str]]:
    """The tensor and the type of each result, and the names of the probabilities' columns."""
    from onnx import helper

    shape, info = _shape(output), answer.info
    sizes = [size for size in shape[1:] if isinstance(size, int)]
    width, kind = math.prod(sizes), answer.kind(math.prod(sizes))
    is_float = helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type).kind not in "iub"
    if not is_float or len(sizes) != len(shape) - 1 or (kind == "multiclass" and width != max(sizes, default=1)):
        raise ShapeError(
            f"a raw export needs one row of scores or numbers for each sample, but {answer.name!r} holds "
            f"{'floats' if is_float else 'integers'} of shape {shape}. Export it without raw.",
            location=user_line(),
        )
    scores = onnx.node("Flatten", onnx.node("Cast", output.name, to=FLOAT32))
    if kind == "numbers":
        row = [width] if width > 1 else []
        return {"prediction": (onnx.node("Reshape", scores, [-1, *row]), (FLOAT32, row))}, []

    if kind == "multiclass":
        names = class_names(range(width), answer.classes)
        probabilities = onnx.node("Softmax" if info.from_logits else "Identity", scores)
        label = onnx.node("Gather", _strings(names), onnx.node("ArgMax", scores, axis=1, keepdims=0))
    else:
        names = answer.flag_names(width)
        probabilities = onnx.node("Sigmoid" if info.from_logits else "Identity", scores)
        threshold = np.array(0 if info.from_logits else 0.5, FLOAT32)
        chosen = onnx.node("Cast", onnx.node("Greater", scores, threshold), to=INT64)
        if width == 1:
            no = onnx.node("Sub", np.array(1, FLOAT32), probabilities)
            probabilities = onnx.node("Concat", no, probabilities, axis=1)
        label = onnx.node("Gather", _strings(names), chosen) if width == 1 else _joined(onnx, chosen, names)
        label = onnx.node("Squeeze", label, [1])
    return {"label": (label, (_TEXT, [])), "probabilities": (probabilities, (FLOAT32, [len(names)]))}, names


def _joined(onnx: Emitter, chosen: str, names: Sequence[str]) -> str:
    """Join each row's chosen names with "|", giving (N, 1). The columns are joined in pairs until one is left."""
    count = 1 << (len(names) - 1).bit_length()
    table = _strings([text for name in names for text in ("", name, f"|{name}")])
    position = onnx.node("Min", onnx.node("CumSum", chosen, np.array(1)), np.array(2))
    ids = onnx.node("Add", onnx.node("Mul", chosen, position), 3 * np.arange(len(names)))
    parts = onnx.node("Gather", table, onnx.node("Pad", ids, [0, 0, 0, count - len(names)]))
    while count > 1:
        pairs = (onnx.node("Gather", parts, np.arange(first, count, 2), axis=1) for first in (0, 1))
        parts, count = onnx.node("StringConcat", *pairs), count // 2
    return parts


def _strings(texts: Sequence[str]) -> Array:
    """A folder's name need not be valid UTF-8, which ONNX requires. It is escaped as in `fei predict`."""
    return np.array([text.encode(errors="backslashreplace") for text in texts], _TEXT)


def _shape(value: ValueInfoProto) -> list[int | str]:
    return [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
