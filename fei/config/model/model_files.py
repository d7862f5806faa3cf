"""Loads a model from a file: ONNX, MXNet or a checkpoint."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from fei.errors import BadArgument, ModelFileError
from fei.formats.from_mxnet import load_mxnet
from fei.formats.from_onnx import load_onnx
from fei.formats.net import Net
from fei.graph.core import Group
from fei.graph.types import as_shape
from fei.train import checkpointing

_SYMBOL = "-symbol.json"


def is_foreign(path: Path) -> bool:
    """Whether a file is an ONNX or MXNet model."""
    if path.suffix.lower() in (".onnx", ".params") or path.name.endswith(_SYMBOL):
        return not path.is_dir()
    return path.suffix.lower() == ".json" and path.is_file() and b'"arg_nodes"' in path.read_bytes()


def load_model_file(path: Path, trainable: Sequence[str] = (), constants: Sequence[str] = ()) -> Net:
    """Load an ONNX file, an MXNet symbol or params file, a checkpoint or a run folder."""
    if (trainable or constants) and not (is_foreign(path) and path.suffix.lower() == ".onnx"):
        raise BadArgument("`trainable` and `constants` are for ONNX files. Use model.fixed to freeze a parameter.")
    if not is_foreign(path):
        saved = checkpointing.inference_arguments(checkpointing.read(path))
        inputs = {name: None if shape is None else as_shape(shape, name) for name, shape in saved["data"].items()}
        return Net(Group(saved["outputs"]), inputs, saved["params"], saved["loss"], tuple(saved["labels"]))
    if path.suffix.lower() == ".onnx":
        return load_onnx(path, trainable=trainable, constants=constants)
    if path.suffix.lower() == ".params":
        symbol = path.with_name(re.sub(r"-\d+$", "", path.stem) + _SYMBOL)
        if not symbol.exists():
            raise ModelFileError(f"{path} holds only values. Its graph, {symbol.name}, must be beside it.")
        return load_mxnet(symbol, path)
    prefix = glob.escape(path.name.removesuffix(_SYMBOL))
    return load_mxnet(path, max(path.parent.glob(f"{prefix}-{'[0-9]' * 4}.params"), default=None))
