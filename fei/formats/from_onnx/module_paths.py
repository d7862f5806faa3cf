"""Reads which module of the original model each ONNX node came from. Drawings and summaries group nodes by it."""

import re
from itertools import pairwise

import onnx


def module_paths(model: onnx.ModelProto) -> dict[str, str]:
    """The module that computes each tensor, as in "/encoder/layer.0". The root is "/", and an unknown module ""."""
    is_own = model.producer_name == "fei"
    paths: dict[str, str] = {}
    for node in model.graph.node:
        if node.output and isinstance(node.name, str) and isinstance(node.output[0], str):
            parts = _from_layer_name(node) if is_own else _from_metadata(node) or _from_node_name(node)
            paths |= dict.fromkeys(node.output, "/" + "/".join(filter(None, parts)) if parts else "")
    return paths


def torch_scopes(node: onnx.NodeProto) -> list[str]:
    """The full names of the modules around a node of PyTorch's dynamo exporter, outermost first. The root's is ""."""
    notes = {entry.key: entry.value for entry in node.metadata_props if isinstance(entry.value, str)}
    scopes = re.findall("'([^']*)'", notes.get("pkg.torch.onnx.name_scopes", ""))
    scopes = scopes or [part.partition(": ")[0] for part in notes.get("namespace", "").split("/")]
    if scopes[0].startswith("_empty_nn_module_stack"):  # a node that one of the exporter's passes made
        return []
    return scopes[:-1]  # the last is the node's own


def _from_metadata(node: onnx.NodeProto) -> list[str]:
    return [inner.removeprefix(f"{outer}.") for outer, inner in pairwise(["", *torch_scopes(node)])]


def _from_node_name(node: onnx.NodeProto) -> list[str]:
    """Parses "/encoder/layer.0/Add" or "model/dense/BiasAdd". TensorFlow joins the names of fused nodes with ";"."""
    name: str = node.name if "/" in node.name else node.output[0]
    return name.partition(";")[0].split("/")[:-1]


def _from_layer_name(node: onnx.NodeProto) -> list[str]:
    """In fei's own exports, a layer's result has the layer's name, and the steps before it are numbered."""
    name: str = node.output[0]
    return [] if re.fullmatch(r"t\d+", name) else name.split(".")
