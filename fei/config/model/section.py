"""Builds the `model` section into a graph. The data is needed only to count classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fei import sym
from fei.config.component import read_initializer
from fei.config.model.base_model import BaseModel
from fei.config.model.blocks import BlockLibrary, Count
from fei.config.model.layers import LayerScope
from fei.config.model.losses import build_loss, loss_layer_names
from fei.config.syntax.entry import ConfigEntry
from fei.data.chat_format import is_language_model
from fei.errors import ConfigError
from fei.formats.net import Net
from fei.graph.core import Group, Symbol
from fei.graph.graph import Graph, replace_ops, with_loss
from fei.graph.shape_inference import trace
from fei.graph.tracer import Tracer, keep_typed
from fei.graph.types import Array, PartialShape, public_shape
from fei.graph.validation import check_number
from fei.init import Initializer
from fei.name_patterns import match
from fei.runtime.name_patterns import select

MAX_PARAMETERS = 20_000_000_000
KEYS = (
    *("inputs", "labels", "from", "lora", "blocks", "layers", "outputs", "loss"),
    *("initializers", "default_initializer", "fixed", "lr_mult", "freeze_statistics", "classes_without_data"),
)

Shapes = dict[str, PartialShape | None]


@dataclass(frozen=True)
class Model:
    """A config's graph, with the other arguments of `fei.Module`. A shape in `data` is None until the data gives it."""

    outputs: Group
    loss: Symbol | None
    data: Shapes
    labels: tuple[str, ...]
    params: dict[str, Array] | None = None
    fixed: tuple[str, ...] = ()
    label_shapes: Shapes = field(default_factory=dict)
    initializers: dict[str, Initializer] = field(default_factory=dict)
    default_initializer: Initializer | None = None
    freeze_statistics: bool = True

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments for `fei.Module`."""
        keys = ("data", "params", "fixed", "initializers", "default_initializer", "freeze_statistics")
        labels = {name: self.label_shapes.get(name) for name in self.labels}
        return {key: getattr(self, key) for key in keys} | {"labels": labels}

    def check_shapes(self) -> None:
        """Infer all shapes, and reject a model with too many parameters before anything is allocated."""
        graph = Graph(with_loss(self.outputs.values(), self.loss))
        given = self.data | self.label_shapes | {name: value.shape for name, value in (self.params or {}).items()}
        shapes = {name: shape for name, shape in given.items() if shape is not None}
        tracer = Tracer(keep_typed, float_type=graph.float_type())
        traced = trace(graph, [node.outputs[0] for node in graph.nodes], tracer, shapes, optional=self.labels)
        total = 0
        for name, node in graph.variables.items():
            if name not in self.data and name not in self.labels and node.outputs[0] in traced:
                total += math.prod(dim or 1 for dim in public_shape(traced[node.outputs[0]].shape))
            if total > MAX_PARAMETERS:
                message = f"{name} takes the model past {MAX_PARAMETERS:,} parameters."
                raise ConfigError(message, location=node.location)


def read_shapes(entry: ConfigEntry | None, what: str) -> Shapes:
    """Read a list of names, or names with shapes. A dynamic dimension is null, or for TOML -1 or a word such as N."""
    if entry is None:
        return {}
    if not isinstance(entry.value, dict):
        return {item.as_str(f"a name in {what}"): None for item in entry.as_items()}
    return {
        name: None if shape.value is None else tuple(map(_read_dim, shape.as_list(f"the shape of {name:.80}")))
        for name, shape in entry.value.items()
    }


def _read_dim(entry: ConfigEntry) -> int | None:
    is_dynamic = entry.value in (None, -1) or (isinstance(entry.value, str) and entry.value.isidentifier())
    return None if is_dynamic else entry.as_int("a length", 1)


def build_model(
    entry: ConfigEntry, count: Count, base: BaseModel | None = None, ignore_label: int | None = None
) -> Model:
    """Build the graph, and validate every name and pattern. Shapes are not inferred yet.

    `base` is the section's `from`, and `ignore_label` the label that the data marks as not counting.
    """
    try:
        with entry.locate_errors():
            return _build(entry, entry.as_section("model", [], KEYS), count, base or BaseModel(None), ignore_label)
    except RecursionError:
        raise entry.error("too many layers wait for later ones. List them in the order that they run.") from None


def _build(
    entry: ConfigEntry, section: dict[str, ConfigEntry], count: Count, base: BaseModel, ignore_label: int | None
) -> Model:
    layer_entries = section["layers"].as_list("model.layers") if "layers" in section else []
    pretrained, cut = base.net, base.cut
    if not layer_entries and not pretrained.outputs:
        raise section.get("layers", entry).error("model.layers needs at least one layer.")
    saved = Graph(with_loss(pretrained.outputs.values(), pretrained.loss))
    given = {saved.name(output): output for node in saved.nodes for output in node.outputs} | dict(pretrained.outputs)

    data, labels = _inputs_and_labels(section, pretrained)
    given |= {name: sym.variable(name) for name in (*data, *labels) if name not in saved.variables}

    library = BlockLibrary(
        section["blocks"].as_mapping("model.blocks") if "blocks" in section else {}, count, data | labels
    )
    ends = dict(pretrained.outputs)
    if "logits" in ends and (ignore_label is not None or is_language_model(getattr(pretrained, "config", {}))):
        ends = {"logits": ends["logits"]}  # a language model's hidden state is no output
    if cut is not None:
        ends = {cut.as_str("cut"): LayerScope(library, given, []).tensor(cut)}
    layers = LayerScope(library, given, list(ends.values()) or [given[name] for name in data])
    layers.build(layer_entries, {})
    outputs = _outputs(section, layers, entry) if layer_entries or "outputs" in section else ends
    loss = None if layer_entries or cut or "outputs" in section else pretrained.loss
    if "loss" in section:
        loss = build_loss(
            section["loss"], layers, list(outputs.values()), [given[name] for name in labels], ignore_label
        )
    layers.check_used()

    graph = Graph(with_loss(outputs.values(), loss))
    for key in ("inputs", "labels") if loss is not None else ():
        if unused := [name for name in read_shapes(section.get(key), key) if name not in graph.variables]:
            raise section[key].error(f"nothing uses {unused[0]!r:.80}, which is in model.{key}.")
    data, labels = (
        {name: shape for name, shape in shapes.items() if name in graph.variables} for shapes in (data, labels)
    )
    names = dict.fromkeys(name for name in graph.variables if name not in data and name not in labels)
    # Match by node, not by name, so that a new output layer is reinitialized even if it reuses the old name.
    kept = {name: pretrained.params.get(saved.names.get(graph.variables[name], "")) for name in names}
    statistics = section.get("freeze_statistics")
    model = Model(
        Group(outputs),
        loss,
        data,
        tuple(labels),
        params={name: value for name, value in kept.items() if value is not None} or None,
        fixed=_fixed(section.get("fixed"), layers, names, graph),
        label_shapes=labels,
        initializers=_initializers(section.get("initializers"), names),
        default_initializer=read_initializer(default) if (default := section.get("default_initializer")) else None,
        freeze_statistics=statistics is None or statistics.as_bool("model.freeze_statistics"),
    )
    return _with_lr_mult(section["lr_mult"], model, names, graph) if "lr_mult" in section else model


def _inputs_and_labels(section: Mapping[str, ConfigEntry], pretrained: Net) -> tuple[Shapes, Shapes]:
    """The declared inputs and labels. They default to the base model's, or else to `data` and `label`."""
    data: Shapes = {name: None if shape is None else tuple(shape) for name, shape in pretrained.inputs.items()}
    data = data | read_shapes(section.get("inputs"), "model.inputs") or {"data": None}
    labels = read_shapes(section.get("labels"), "model.labels")
    if "labels" not in section:
        labels = dict.fromkeys(name for name in pretrained.labels or ["label"] if name not in data)
    if both := data.keys() & labels.keys():
        raise section["labels"].error(f"{min(both)!r:.80} is both an input and a label.")
    return data, labels


def _outputs(section: Mapping[str, ConfigEntry], layers: LayerScope, model: ConfigEntry) -> dict[str, Symbol]:
    """The outputs in `model.outputs`, or by default the layers that no other layer consumes."""
    if (written := section.get("outputs")) is not None:
        table = written.value
        if not isinstance(table, dict):
            table = {item.as_str("an output"): item for item in written.as_items()}
        outputs = {name: layers.tensor(item) for name, item in table.items()}
    else:
        outputs, losses = {}, loss_layer_names(section.get("loss"), layers)
        for layer in layers.ends():
            name = layer.name if "name" in layer.written else None
            if layer.results and layer.name not in losses:
                name = name or layer.results[0].name or "output"
                if name in outputs:
                    raise layer.entry.error(f"nothing takes this {layer.kind}, so it is an output. Give it a name.")
                outputs[name] = layer.results[0]
    if not outputs:
        raise (written or model).error("the model has no output. Name what it predicts in model.outputs.")
    return outputs


def _fixed(entry: ConfigEntry | None, layers: LayerScope, names: Mapping[str, None], graph: Graph) -> tuple[str, ...]:
    frozen: set[str] = set()
    for item in entry.as_items() if entry else ():
        with item.locate_errors():
            if isinstance(item.value, dict):
                tensor = layers.tensor(item.as_section("an item of model.fixed", ["up_to"])["up_to"])
                frozen |= select(tensor, names, graph, "model.fixed")
            else:
                frozen |= select(item.as_str("an item of model.fixed"), names, graph, "model.fixed")
    return tuple(name for name in names if name in frozen)


def _initializers(entry: ConfigEntry | None, names: Mapping[str, None]) -> dict[str, Initializer]:
    table = entry.as_mapping("model.initializers") if entry else {}
    for pattern, value in table.items():
        with value.locate_errors():
            match(pattern, names, "model.initializers")
    return {pattern: read_initializer(value) for pattern, value in table.items()}


def _with_lr_mult(entry: ConfigEntry, model: Model, names: Mapping[str, None], graph: Graph) -> Model:
    """The model with `__lr_mult__` set on the chosen parameters. An exact name wins, and then the first pattern."""
    factors: dict[str, str] = {}
    for pattern, factor in entry.as_mapping("model.lr_mult").items():
        with factor.locate_errors():
            text = str(check_number(factor.unquoted(), f"lr_mult of {pattern:.80}", 0))
            chosen = match(pattern, names, "model.lr_mult")
        factors |= {name: text for name in chosen if name == pattern or name not in factors}
    replaced = {
        graph.variables[name]: replace(graph.variable(name), attrs=graph.variable(name).attrs | {"__lr_mult__": text})
        for name, text in factors.items()
    }
    numbered = {str(index): root for index, root in enumerate(with_loss(model.outputs.values(), model.loss))}
    roots = list(replace_ops(numbered, replaced).values())
    outputs = Group(dict(zip(model.outputs, roots, strict=False)))
    return replace(model, outputs=outputs, loss=None if model.loss is None else roots[-1])
