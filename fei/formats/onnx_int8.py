"""Quantizes an exported model to 8-bit integers with ONNX Runtime's tools."""

from __future__ import annotations

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fei.backend import ort
from fei.errors import BadArgument
from fei.formats.onnx_writer import OnnxModel, write
from fei.graph.onnx.protos import all_graphs, all_nodes
from fei.graph.types import Array

_LARGEST = 1 << 30  # bytes. The tools copy the model through protobufs, which are limited to 2 GiB
_DYNAMIC_OPS = ["MatMul", "Gather", "LSTM"]  # Gemm becomes MatMul, and Gather reads embeddings
_STATIC_OPS = ["Conv", "Gemm", "MatMul", "Add", "Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Concat"]


def is_convolutional(model: OnnxModel) -> bool:
    """Whether convolutions outside loops do the model's work. In a vision transformer, one only cuts the patches."""
    kinds = {node.op_type for node in model.proto.graph.node}
    return "Conv" in kinds and not kinds & {"LayerNormalization", "LSTM"}


def quantize(model: OnnxModel, calibration: Iterable[Mapping[str, Array]] | None = None) -> OnnxModel:
    """The model with int8 weights, which have a scale for each output channel.

    With `calibration` batches, the activations' ranges are fixed from them (static quantization, as QDQ nodes),
    and the bodies of loops and branches, which the tools cannot calibrate, stay in floats.
    Without, they are measured at each call (dynamic quantization), and convolutions stay in floats, since
    ONNX Runtime's dynamic ones are slower than those.
    """
    import onnx

    if sum(array.nbytes for array in model.arrays.values()) > _LARGEST:
        raise BadArgument("a model over 1 GiB cannot be quantized.")
    tools = ort.quantization_tools()
    # Weights use 7 bits, since with 8 the sums of products saturate on x86 processors that lack VNNI.
    settings: dict[str, Any] = {"weight_type": tools.QuantType.QInt8, "per_channel": True, "reduce_range": True}
    batches = iter(list(calibration or ()))
    with tempfile.TemporaryDirectory(prefix="fei-") as folder:
        source, folded, result = (Path(folder, f"{name}.onnx") for name in ("source", "folded", "result"))
        write(source, model)
        with _silenced(), ort.explained("ONNX Runtime cannot quantize this model"):
            # This folds batch norms and transposes into the weights. Symbolic shapes would need sympy.
            tools.quant_pre_process(source, folded, skip_symbolic_shape=True)
            settings["nodes_to_exclude"] = _products_without_channels(folded)
            if calibration is None:
                extra = {"DefaultTensorType": onnx.TensorProto.FLOAT, "EnableSubgraph": True}
                tools.quantize_dynamic(folded, result, _DYNAMIC_OPS, extra_options=extra, **settings)
            else:
                reader = SimpleNamespace(get_next=lambda: next(batches, None))
                settings |= {
                    "activation_type": tools.QuantType.QUInt8,
                    "calibration_providers": ["CPUExecutionProvider"],
                }
                tools.quantize_static(folded, result, reader, op_types_to_quantize=_STATIC_OPS, **settings)
        proto = onnx.load(result)
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}
    if not any(x.data_type in (x.INT8, x.UINT8) for graph in all_graphs(proto.graph) for x in graph.initializer):
        raise BadArgument("the model has no float32 weights of a kind that ONNX Runtime quantizes.")
    domains = {"", *(node.domain for node in all_nodes(proto.graph.node))}
    opsets = [opset for opset in proto.opset_import if opset.domain in domains]
    del proto.graph.initializer[:], proto.opset_import[:], proto.metadata_props[:]
    proto.opset_import.extend(opsets)
    proto.metadata_props.extend(model.proto.metadata_props)
    return OnnxModel(proto, arrays)


def _products_without_channels(file: Path) -> list[str]:
    """The products whose weight is a vector or a stack of matrices. ONNX Runtime has no scales by channel for those."""
    import onnx

    graph = onnx.load(file).graph
    weights = {x.name for inner in all_graphs(graph) for x in inner.initializer if len(x.dims) != 2}
    return [node.name for node in all_nodes(graph.node) if node.op_type == "MatMul" and node.input[1] in weights]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides the tools' advice, which they print, or log through a root handler that they would leave installed."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        root.removeHandler(handler)
