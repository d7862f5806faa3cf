"""The model that `--from` names: where to cut it, how to pool its features, and how its inputs are prepared."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fei import viz
from fei.cli.commands.init.templates import value
from fei.cli.commands.init.user_data import relative
from fei.errors import BadArgument, ModelFileError
from fei.formats.from_onnx import load_onnx
from fei.formats.from_pretrained import load_pretrained
from fei.formats.from_pretrained.image_settings import image_settings
from fei.formats.net import Net
from fei.graph.core import Symbol, walk
from fei.graph.graph import Graph
from fei.graph.shape_inference import infer_types
from fei.graph.types import public_shape
from fei.hub import read_json

TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IMAGE_MODEL = "timm/resnet18.a1_in1k"

_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_FEATURE_OUTPUTS = ("pooled", "sentence_embedding", "last_hidden_state", "token_embeddings", "pooler_output")
_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_IMAGENET_SIDE, _IMAGENET_CROP = 224, 0.875


@dataclass
class Cut:
    """The tensor that the new head follows, the layers that make it one vector a row, and the cost of computing it."""

    name: str
    reason: str
    features: int
    multiply_adds: int
    parameters: int
    pooling: list[str] = field(default_factory=list)


class Backbone:
    """A pretrained model or an ONNX file. `origin` is the start of `model.from` in the config `out`."""

    def __init__(self, name: str, out: Path) -> None:
        self.name, self.out = name, out
        self.file = Path(name).expanduser() if name.lower().endswith(".onnx") else None
        self.net: Net
        if self.file:
            self.net, self.origin = load_onnx(self.file), f"path: {value(relative(self.file, out))}"
        else:
            self.net = net = load_pretrained(name)
            folder = relative(Path(name).expanduser(), out) if net.repository.is_local else None
            written = name if folder is None else folder if folder.startswith((".", "/")) else f"./{folder}"
            self.origin = f"pretrained: {value(written)}"
        inputs = self.net.inputs
        self.reads_text = "input_ids" in inputs and inputs.keys() <= _TOKEN_INPUTS
        if not self.reads_text and [len(shape or ()) for shape in inputs.values()] != [4]:
            wanted = "input_ids and a tokenizer's other arrays, or one batch of images"
            raise BadArgument(f"{name} takes {inputs!s:.200}, but --from needs a model that takes {wanted}.")

    def tokenizer(self) -> tuple[Any, dict[str, Any], str]:
        """The tokenizer, the arguments that name it in a config, and where it is from."""
        if self.file is None:
            return self.net, {}, "The model's own."
        if (file := self._beside("tokenizer.json")) is None:
            raise ModelFileError(f"{self.name} needs its tokenizer. Put the model's tokenizer.json beside it.")
        return file, {"tokenizer": relative(file, self.out)}, "It is beside the ONNX file."

    def image_arguments(self) -> tuple[dict[str, Any], list[int], str]:
        """The arguments of `image_folder` that a config must give, the shape of one image, and where they are from."""
        ((name, shape),) = self.net.inputs.items()
        _, channels, *sides = shape or ()
        if (channels := channels or 3) not in (1, 3):
            raise ModelFileError(f"{self.name} takes {name} as {shape}, not as (N, channels, height, width).")
        if own := getattr(self.net, "preprocessing", None):
            return {}, [channels, *own["size"]], "Images are resized, cropped and normalized as for its own training."
        config, preprocessor = (self._json(file) for file in ("config.json", "preprocessor_config.json"))
        settings = image_settings({"model_type": "vit"} | (config or {}), preprocessor)
        if settings and all(side in (None, size) for side, size in zip(sides, settings.size, strict=True)):
            arguments = {"channels": channels} | json.loads(json.dumps(dataclasses.asdict(settings)))
            return arguments, [channels, *settings.size], "The preparation is from the files beside the model."
        size = [side or _IMAGENET_SIDE for side in sides]
        arguments, assumed = {"size": size, "channels": channels}, "pixels from 0 to 1"
        if channels == 3:
            arguments, assumed = arguments | _IMAGENET, "ImageNet's mean and deviation"
        if channels == 3 and size[0] == size[1] >= _IMAGENET_SIDE:
            arguments, assumed = arguments | {"resize": int(size[0] / _IMAGENET_CROP)}, f"{assumed} and a centre crop"
        reason = f"No preprocessor_config.json fits the model, so this assumes {assumed}. Check that in its documents."
        return arguments, [channels, *size], reason

    def cut(self, row_shape: list[int]) -> Cut:
        """Find the features: an output that holds them, or else the input of the last layer that has weights."""
        net, graph = self.net, Graph(self.net.outputs.values())
        data = dict.fromkeys(net.inputs, (1, *row_shape))
        shapes = {name: array.shape for name, array in net.params.items() if name in graph.variables}
        types = infer_types(graph, shapes | data)
        name = next(name for name in (*_FEATURE_OUTPUTS, *net.outputs) if name in net.outputs)
        tensor, reason = net.outputs[name], "It is the model's summary of each example."
        positions = types[tensor].shape[1:-1] if len(types[tensor].shape) == 3 else types[tensor].shape[2:]
        if name not in _FEATURE_OUTPUTS and ("logits" in name or set(positions) <= {1}):
            tensor, reason = self._last_layer_input(graph, tensor), "It is what the model's last layer reads."
            name = graph.name(tensor)
        shape, pooling = types[tensor].shape, list[str]()
        if len(shape) not in (2, 3, 4):
            raise ModelFileError(f"cannot put a head on {name!r:.80} of {self.name}, whose shape is {shape}.")
        if len(shape) > 2:
            reason = f"{reason if name not in net.outputs else 'It is the output.'} The head averages its positions."
            pooling = _pooling(name, len(shape), "attention_mask" in net.inputs)
        used = Graph([tensor]).variables
        params = {key: array for key, array in net.params.items() if key in used}
        summary = viz.summary(tensor, data={key: data[key] for key in data if key in used}, params=params)
        features = public_shape(shape)[1 if len(shape) == 4 else -1] or 1
        return Cut(name, reason, features, summary.multiply_adds or 0, summary.parameters, pooling)

    def _last_layer_input(self, graph: Graph, output: Symbol) -> Symbol:
        """The input of the last node that combines the data with a matrix or a kernel."""
        from_data = {graph.variables[name] for name in self.net.inputs if name in graph.variables}
        from_weights, last = set(), None
        for node in walk([output]):
            array = self.net.params.get(graph.names[node]) if not node.inputs else None
            inputs = [x for x in node.inputs if x.node in from_data]
            has_weights = any(x.node in from_weights for x in node.inputs)
            if inputs:
                from_data.add(node)
                last = inputs[0] if has_weights else last
            elif has_weights or (array is not None and array.ndim > 1 and array.squeeze().ndim > 1):
                from_weights.add(node)
        if last is None or not any(graph.names.get(node) in self.net.params for node in walk([last])):
            raise ModelFileError(f"{self.name} has no layer with weights before its last, so nothing to build on.")
        return last

    def _beside(self, name: str) -> Path | None:
        """A file beside the ONNX file. A Hugging Face repository keeps that in a subfolder named onnx."""
        if self.file is None:
            return None
        folder = self.file.absolute().parent
        files = [folder / name, *([folder.parent / name] if folder.name == "onnx" else [])]
        return next(filter(Path.is_file, files), None)

    def _json(self, name: str) -> dict[str, Any] | None:
        return read_json(file, self.name) if (file := self._beside(name)) else None


def _pooling(name: str, rank: int, has_mask: bool) -> list[str]:
    """The layers that average (N, channels, height, width), or (N, tokens, features) over the tokens that count."""
    if rank == 4 or not has_mask:
        return [f"- mean: {{axis: {[2, 3] if rank == 4 else 1}, name: mean_features}}"]
    return [
        "- not_equal: {inputs: [attention_mask, 0]}",
        "- expand_dims: {axis: -1, name: is_token}",
        "- sum: {axis: 1, name: token_count}",
        f"- where: {{inputs: [is_token, {value(name)}, 0]}}",
        "- sum: {axis: 1}",
        "- divide: {b: token_count, name: mean_features}",
    ]
