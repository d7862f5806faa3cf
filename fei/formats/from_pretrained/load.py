"""`fei.load_pretrained`: builds a family's graph from config.json, and matches its variables with the tensors."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from fei.backend.packed_array import PackedArray, as_stored
from fei.errors import BadArgument, FeiError, ModelFileError, suggest, warn
from fei.filesystem import PathLike
from fei.formats.base_weights import Base, checksum
from fei.formats.from_pretrained.image_settings import ImageSettings, image_settings
from fei.formats.from_pretrained.quantized import quantized
from fei.formats.from_pretrained.tensors import read_tensors
from fei.formats.net import Net
from fei.graph.core import Group, Node, Symbol
from fei.graph.graph import Graph, as_outputs, replace_ops
from fei.graph.naming import user_line
from fei.graph.types import Array, PartialShape
from fei.graph.variable import Variable
from fei.hub import Repository, token_limit
from fei.keywords import suggests_keywords
from fei.passes.recompute import RegionOutput
from fei.zoo.pretrained import FAMILIES
from fei.zoo.pretrained.family import mark_dropout, recomputing

_ORIGIN = "__pretrained__"  # an attribute of each input, so that a saved graph knows the model that it came from
_PYTORCH_SLOTS = {"gamma": "weight", "beta": "bias"}
_NOT_IMPLEMENTED = {
    "auto_map": "it needs code from its repository, which fei never runs",
    "quantization_config": "its weights are quantized. Use the original model",
    "pruned_heads": "fei does not implement pruned heads",
}
# Heads for other tasks, and buffers, which a checkpoint may hold beside the model that fei builds.
TASK_HEADS = re.compile(r"^(cls|lm_head|vocab_\w+|qa_outputs|(pre_)?classifier|decoder)\.")
_SPARE = re.compile(
    rf"{TASK_HEADS.pattern}|(^|\.)(pooler\.|mask_token$|position_ids$|token_type_ids$|num_batches_tracked$|"
    r"attn\.(masked_)?bias$|rotary_emb\.inv_freq$)"
)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class PretrainedNet(Net):
    """A `Net` that also knows its model's files. `config` is the content of its config.json."""

    repository: Repository
    config: Mapping[str, Any]

    @functools.cached_property
    def image_settings(self) -> ImageSettings | None:
        """How the model's images are prepared, or None if its files do not say."""
        is_timm = "pretrained_cfg" in self.config
        return image_settings(self.config, None if is_timm else self.repository.json("preprocessor_config.json"))

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        """`image_settings` as a dataset's `preprocessing`, which is what `image_folder(path, like=net)` reads."""
        if "pixel_values" not in self.inputs or self.image_settings is None:
            return None
        settings = json.loads(json.dumps(dataclasses.asdict(self.image_settings)))
        return {"channels": (self.inputs["pixel_values"] or (None, 3))[1], **settings}

    @property
    def max_length(self) -> int | None:
        """The most tokens that a text model has positions for."""
        return token_limit(self.config)


@suggests_keywords
def load_pretrained(
    name: PathLike,
    *,
    weights: Literal["float32", "int8", "int4"] = "float32",
    recompute: bool = False,
    revision: str | None = None,
) -> PretrainedNet:
    """A published model as symbols and arrays, ready to be cut, extended and trained.

    It reads config.json and safetensors files. No code from the model runs, and no pickle is opened.

    Args:
        name: A name on the Hugging Face Hub, or a folder.
        weights: With "int8" or "int4", the large matrices are quantized and frozen. With "float32" all can train, and
            those that do not train stay in memory as the file stores them.
        recompute: Keep only each block's input for the backward pass, as `sym.recompute` does.
        revision: A branch, tag or commit of a Hub name.

    Returns:
        A `Net` whose parameters have the checkpoint's names and layouts. A text encoder takes `input_ids`,
        `attention_mask` and any `token_type_ids`, each (batch, tokens), and gives `last_hidden_state` and its masked
        mean `pooled`. An image model takes `pixel_values` (batch, channels, height, width), and gives `pooled`.
        Either also gives `logits` if the checkpoint has a classifier. A language model takes `input_ids` and
        `attention_mask`, and gives `logits` (batch, tokens, vocabulary) and `last_hidden_state`.

    Example:
        net = fei.load_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        logits = sym.fully_connected(net.outputs["pooled"], 3, name="head")
    """
    if weights not in ("float32", "int8", "int4"):
        raise BadArgument(f"weights must be 'float32', 'int8' or 'int4', not {weights!r:.80}.", location=user_line())
    repository = Repository(name, revision)
    config = repository.json("config.json") or {}
    try:
        family = _family_of(config)
        tensors = read_tensors(repository)
        if config.get("tie_word_embeddings", family == "gpt2") and _has_own_output_layer(tensors):
            warn(f"{name} ties its output layer to its embedding, but their tensors differ, so both are kept.")
            config = config | {"tie_word_embeddings": False}
        origin = json.dumps({"name": repository.name, "revision": repository.revision})
        with recomputing(recompute):
            built = mark_dropout(_build(family, config, tensors))
        if recompute and not any(isinstance(node.op, RegionOutput) for node in Graph(built.values()).nodes):
            warn(f"recompute=True has no effect on {name}: its family's function does not use sym.recompute.")
        outputs, inputs = _with_checkpoint_names(built, tensors, origin)
        used, packed = _match(outputs, inputs, tensors), dict[str, PackedArray]()
        if weights != "float32":
            outputs, packed = quantized(outputs, used, 8 if weights == "int8" else 4)
        # To its users, a packed array is a float32 array.
        params: dict[str, Any] = {key: packed[key] if key in packed else as_stored(x) for key, x in used.items()}
        base = _base(repository, weights, params)
        outputs = _with_base_marked(outputs, base, packed) if packed else outputs
        net = PretrainedNet(outputs, inputs, params, base=base, repository=repository, config=config)
    except FeiError as error:
        raise ModelFileError(f"cannot load {name}: {error.message.rstrip('.')}.") from None
    if unused := [key for key in tensors if key not in net.params and not _SPARE.search(key)]:
        warn(f"{name} has {len(unused)} tensors that its config.json has no use for, such as {unused[0]!r:.200}.")
    if (shape := inputs.get("pixel_values")) and None in shape[2:]:
        try:
            size = net.image_settings.size if net.image_settings else None
        except ModelFileError:
            size = None  # which is raised again if the settings are asked for
        inputs["pixel_values"] = (*shape[:2], *(size or shape[2:]))
    return net


def origin_of(symbols: Iterable[Symbol]) -> tuple[str, str | None] | None:
    """The name and revision of the pretrained model in a graph, if there is one."""
    graph = Graph(symbols)
    for name in graph.variables:
        if text := graph.variable(name).attrs.get(_ORIGIN):
            origin = json.loads(text)
            return origin["name"], origin["revision"]
    return None


def _base(repository: Repository, weights: str, params: Mapping[str, Array]) -> Base:
    """The record of the model's files. A tensor is hashed only when something asks."""
    options, loaded = {"revision": repository.revision, "weights": weights}, dict(params)
    source = {"format": "pretrained", "name": repository.name, "options": options}
    return Base(source, functools.cache(lambda name: checksum(loaded[name]) if name in loaded else None))


def _with_base_marked(outputs: Group, base: Base, names: Iterable[str]) -> Group:
    """The graph in which some variables record their base, so that checkpoints leave them out."""
    graph = Graph(outputs.values())
    return replace_ops(outputs, {graph.variables[name]: base.mark(name, graph.variable(name)) for name in names})


def _family_of(config: Mapping[str, Any]) -> str:
    family = config.get("model_type", "timm" if "architecture" in config else None)
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelFileError(
            f"fei does not know its model_type {family!r:.80}. It reads {', '.join(sorted(FAMILIES))}. Add the family "
            "with fei.register_family, or load the model's ONNX export with fei.load_onnx"
        )
    for key, reason in _NOT_IMPLEMENTED.items():
        if config.get(key) and key not in inspect.signature(FAMILIES[family]).parameters:
            raise ModelFileError(f"its config.json has {key}: {reason}")
    return family


def _has_own_output_layer(tensors: Mapping[str, Array]) -> bool:
    """Whether a language model stores an output layer that differs from its embedding."""
    table = next((tensors[key] for key in tensors if key.endswith(("embed_tokens.weight", "wte.weight"))), None)
    if table is None or "lm_head.weight" not in tensors:
        return False
    head = tensors["lm_head.weight"]
    return head.shape != table.shape or not all(map(np.array_equal, np.atleast_2d(head), np.atleast_2d(table)))


def _build(family: str, config: Mapping[str, Any], tensors: Mapping[str, Array]) -> dict[str, Symbol]:
    """Call the family's function with the settings that it lists."""
    settings = {}
    for key, parameter in list(inspect.signature(FAMILIES[family]).parameters.items())[1:]:
        if key in config:
            try:
                settings[key] = FAMILIES.check_argument(family, key, config[key])
            except BadArgument as error:
                raise ModelFileError(f"fei does not implement a setting of its config.json: {error.message}") from None
        elif parameter.default is parameter.empty:
            raise ModelFileError(f"its config.json lacks {key}")
    for key, value in settings.items():
        counts = value if isinstance(value, list | tuple) else [value]
        if (
            key != "max_window_layers"
            and key.endswith(("layers", "n_layer", "depths"))
            and sum(x for x in counts if isinstance(x, int)) > len(tensors)
        ):
            raise ModelFileError(
                f"its config.json has {key} = {value!r:.80}, but there are only {len(tensors)} tensors"
            )
    try:
        return as_outputs(FAMILIES[family](tensors.keys(), **settings))
    except (ValueError, ArithmeticError) as error:
        raise ModelFileError(f"the settings in its config.json do not fit together ({error})") from error


def _with_checkpoint_names(
    outputs: Mapping[str, Symbol], tensors: Mapping[str, Array], origin: str
) -> tuple[Group, dict[str, PartialShape | None]]:
    """The graph with its norms' parameters named as the checkpoint names them, and the shapes of its inputs."""
    graph, replaced = Graph(outputs.values()), dict[Node, Variable]()
    inputs: dict[str, PartialShape | None] = {}
    for name, node in graph.variables.items():
        op, shape = graph.variable(name), graph.declared_shape(name)
        if shape and shape[0] is None:
            inputs[name], replaced[node] = shape, Variable(op.attrs | {_ORIGIN: origin})
        elif name not in tensors and op.slot in _PYTORCH_SLOTS:
            replaced[node] = Variable(op.attrs, _PYTORCH_SLOTS[op.slot], op.trainable)
    return replace_ops(outputs, replaced), inputs


def _match(outputs: Group, inputs: Mapping[str, PartialShape | None], tensors: Mapping[str, Array]) -> dict[str, Array]:
    """The tensor for each parameter, checked against the shape that the config gives it."""
    shapes = outputs.infer_shape()
    expected = {name: shape for name, shape in (shapes.arguments | shapes.auxiliary).items() if name not in inputs}
    if missing := [name for name in expected if name not in tensors]:
        others = f" and {len(missing) - 1} more" * (len(missing) > 1)
        spare = [key for key in tensors if key not in expected and not _SPARE.search(key)]
        advice = suggest(missing[0], spare, limit=3) if spare else "The weights may be incomplete, or of another model"
        raise ModelFileError(f"its config.json calls for the tensor {missing[0]!r}{others}, which it lacks. {advice}")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise ModelFileError(
                f"the tensor {name!r} has the shape {tensors[name].shape}, but config.json makes it {shape}. "
                "The two files may be of different models"
            )
        if tensors[name].dtype.kind in "iub":
            raise ModelFileError(f"the tensor {name!r} is {tensors[name].dtype}, not floats. Use the original model")
    return {name: tensors[name] for name in expected}
