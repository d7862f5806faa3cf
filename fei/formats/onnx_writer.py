"""Writes a traced graph as an ONNX file of standard operators, keeping the user's names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fei.errors import BadArgument
from fei.filesystem import PathLike, cannot_write, replacing
from fei.formats import onnx_signature
from fei.formats.from_onnx.signature import Signature
from fei.graph.core import Symbol, walk
from fei.graph.naming import user_line
from fei.graph.onnx import protos
from fei.graph.onnx.emitter import Emitter
from fei.graph.types import Array
from fei.ops.math.dequantize import Dequantize
from fei.ops.math.matmul import Gemm

if TYPE_CHECKING:
    import onnx

_LARGE_MODEL = 1 << 30  # bytes. A protobuf is limited to 2 GiB
_LARGE_ARRAY = 1 << 10  # bytes. Smaller arrays stay in the model file
_PAGE = 1 << 16  # alignment, so that a runtime can memory-map each array


@dataclass
class ExportGraph:
    """A traced graph to export, in which every operator has an ONNX form.

    A name in both `inputs` and `values` is an input with a default.
    """

    inputs: dict[str, Symbol] = field(default_factory=dict)
    outputs: dict[str, Symbol] = field(default_factory=dict)
    values: dict[str, tuple[Symbol, Array]] = field(default_factory=dict)
    layers: dict[str, Symbol] = field(default_factory=dict)  # names for intermediate tensors, if not taken
    metadata: dict[str, str] = field(default_factory=dict)
    source: Signature = field(default_factory=Signature)  # of the imported file, if there is one


class OnnxModel(NamedTuple):
    """A model without its initializers, and their arrays, which are not copied into it until it is written."""

    proto: onnx.ModelProto
    arrays: dict[str, Array]


def write(path: PathLike, exported: ExportGraph | OnnxModel, external_data: bool | None = None) -> None:
    """Write the file. With `external_data`, which large models need, the arrays go to `<path>.data`."""
    import onnx

    file, model = Path(path).expanduser(), onnx.ModelProto()
    proto, arrays = build(exported) if isinstance(exported, ExportGraph) else exported
    model.CopyFrom(proto)
    is_large = sum(array.nbytes for array in arrays.values()) > _LARGE_MODEL
    if is_large and external_data is False:
        raise BadArgument("a model over 1 GiB needs external_data.", location=user_line())
    outside = {name: x for name, x in arrays.items() if (is_large or external_data) and x.nbytes >= _LARGE_ARRAY}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, k) for k, x in arrays.items() if k not in outside)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(file, error) from None
    with replacing(file) as draft:
        if outside:
            model.graph.initializer.extend(_write_arrays(file.with_name(f"{file.name}.data"), outside))
        draft.write_bytes(model.SerializeToString())


def build(graph: ExportGraph) -> OnnxModel:
    """The graph as ONNX nodes, and the parameter arrays that it uses."""
    import onnx

    for name in graph.outputs.keys() & graph.inputs.keys():
        if graph.outputs[name] is not graph.inputs[name]:
            raise BadArgument(f"an output and an input are both named {name!r}. Rename one.", location=user_line())
    values = {name + "_value" * (name in graph.outputs): value for name, value in graph.values.items()}
    leaves = graph.inputs | {name: symbol for name, (symbol, _) in values.items()}
    emitter = Emitter([*leaves, *graph.outputs, *graph.layers], portable=True)
    emitter.names.update({symbol: name for name, symbol in leaves.items()})
    emitter.inputs.update(graph.inputs)
    nodes, read = walk(graph.outputs.values()), set(graph.outputs.values())
    for node in nodes:
        takes_codes = isinstance(node.op, Gemm) and node.op.exports_quantized(*node.inputs)
        read.update(node.inputs[:1] if takes_codes else node.inputs)
    for node in nodes:
        if not isinstance(node.op, Dequantize) or node.outputs[0] in read:
            emitter.emit(node)

    renamed: dict[str, str] = {}
    for name, symbol in graph.outputs.items():
        if name not in graph.inputs:
            tensor = emitter.name(symbol)
            renamed[emitter.node("Identity", tensor) if tensor in renamed or tensor in leaves else tensor] = name
    for name, symbol in graph.layers.items():
        tensor = emitter.names.get(symbol, "")
        if tensor and tensor not in leaves and name not in leaves and name not in graph.outputs:
            renamed.setdefault(tensor, name)
    emitter.nodes[:0], emitter.initializers = constant_nodes(emitter.initializers), {}
    rename_tensors(emitter.nodes, renamed)

    # The parameters are inputs while the shapes are inferred, which saves copying them.
    model = emitter.model({name: symbol.type for name, symbol in graph.outputs.items()})
    arrays = {name: array for name, (_, array) in values.items() if name in emitter.inputs}
    arrays = onnx_signature.restore_types(model, arrays, graph.source, emitter.fresh)
    model = onnx.shape_inference.infer_shapes(model, data_prop=False)
    del model.graph.input[len(graph.inputs) :]
    onnx_signature.restore_declarations(model, graph.source)
    onnx.helper.set_model_props(model, graph.metadata)
    return OnnxModel(model, arrays)


def constant_nodes(arrays: Mapping[str, Array]) -> list[onnx.NodeProto]:
    """Constants as nodes, so that importers do not mistake them for weights."""
    from onnx import helper, numpy_helper

    return [helper.make_node("Constant", [], [name], value=numpy_helper.from_array(x)) for name, x in arrays.items()]


def rename_tensors(nodes: Iterable[onnx.NodeProto], renamed: Mapping[str, str]) -> None:
    """Rename the nodes' inputs and outputs, and name each node after its first output."""
    for proto in protos.all_nodes(nodes):
        proto.input[:] = [renamed.get(name, name) for name in proto.input]
        proto.output[:] = [renamed.get(name, name) for name in proto.output]
        proto.name = proto.output[0]


def _write_arrays(file: Path, arrays: Mapping[str, Array]) -> list[onnx.TensorProto]:
    """Write arrays to an external data file, and return the initializers that refer to it."""
    import onnx

    tensors = []
    with replacing(file) as draft, draft.open("wb") as stream:
        for name, array in arrays.items():
            if array.nbytes >= _PAGE:
                stream.write(bytes(-stream.tell() % _PAGE))
            code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=code, data_location="EXTERNAL")
            for key, value in {"location": file.name, "offset": stream.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            stream.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).view(np.uint8).data)
            tensors.append(tensor)
    return tensors
