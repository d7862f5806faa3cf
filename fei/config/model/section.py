"""The `model` section as symbols. It needs the data only to count classes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fei import sym
from fei.config.component import read_initializer
from fei.config.model.blocks import Count, Library
from fei.config.model.layers import Scope
from fei.config.model.losses import build_loss, own_layers
from fei.config.model.pretrained import load_start
from fei.config.syntax.entry import Entry
from fei.errors import ConfigError
from fei.formats.net import Net
from fei.graph.core import Group, Symbol
from fei.graph.graph import Graph
from fei.graph.shape_inference import trace
from fei.graph.tracer import Tracer, keep_typed
from fei.graph.types import Array, PartialShape, public_shape
from fei.init import Initializer
from fei.name_patterns import match
from fei.runtime.name_patterns import select

MAX_PARAMETERS = 20_000_000_000
KEYS = (
    *("inputs", "labels", "from", "blocks", "layers", "outputs", "loss"),
    *("initializers", "default_initializer", "fixed", "freeze_statistics", "classes_without_data"),
)

Shapes = dict[str, PartialShape | None]


@dataclass(frozen=True)
class Model:
    """A graph, and what `fei.Module` takes with it. A shape in `data` is None while only the data could tell it."""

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
        """Infer every shape, and refuse an absurd size before anything is allocated."""
        graph = Graph([*self.outputs.values(), *([] if self.loss is None else [self.loss])])
        given = self.data | self.label_shapes | {name: each.shape for name, each in (self.params or {}).items()}
        shapes = {name: shape for name, shape in given.items() if shape is not None}
        tracer = Tracer(keep_typed, float_type=graph.float_type())
        traced = trace(graph, [node.outputs[0] for node in graph.nodes], tracer, shapes, optional=self.labels)
        total = 0
        for name, node in graph.variables.items():
            if name not in self.data and name not in self.labels and node.outputs[0] in traced:
                total += math.prod(each or 1 for each in public_shape(traced[node.outputs[0]].shape))
            if total > MAX_PARAMETERS:
                message = f"{name} takes the model past {MAX_PARAMETERS:,} parameters."
                raise ConfigError(message, location=node.location)


def read_shapes(entry: Entry | None, what: str) -> Shapes:
    """Names, alone or with shapes. TOML has no null, so -1 or a word such as N also leaves a length open."""
    if entry is None:
        return {}
    if not isinstance(entry.value, dict):
        return {each.as_text(f"a name in {what}"): None for each in entry.as_items()}
    return {
        name: None if shape.value is None else tuple(map(_length, shape.as_list(f"the shape of {name:.80}")))
        for name, shape in entry.value.items()
    }


def _length(entry: Entry) -> int | None:
    is_open = entry.value in (None, -1) or (isinstance(entry.value, str) and entry.value.isidentifier())
    return None if is_open else entry.as_whole("a length", 1)


def build_model(entry: Entry, count: Count) -> Model:
    """The graph, with every name and pattern checked. Shapes are not inferred yet."""
    try:
        with entry.blamed():
            return _build(entry, entry.as_section("model", [], KEYS), count)
    except RecursionError:
        raise entry.error("too many layers wait for later ones. List them in the order that they run.") from None


def _build(entry: Entry, section: dict[str, Entry], count: Count) -> Model:
    listed = section["layers"].as_list("model.layers") if "layers" in section else []
    start, cut = _start(section.get("from"))
    if not listed and not start.outputs:
        raise section.get("layers", entry).error("model.layers needs at least one layer.")
    saved = Graph([*start.outputs.values(), *([] if start.loss is None else [start.loss])])
    given = {saved.name(each): each for node in saved.nodes for each in node.outputs} | dict(start.outputs)

    data: Shapes = {name: None if shape is None else tuple(shape) for name, shape in start.inputs.items()}
    data = data | read_shapes(section.get("inputs"), "model.inputs") or {"data": None}
    labels = read_shapes(section.get("labels"), "model.labels")
    if "labels" not in section:
        labels = dict.fromkeys(name for name in start.labels or ["label"] if name not in data)
    if both := data.keys() & labels.keys():
        raise section["labels"].error(f"{min(both)!r:.80} is both an input and a label.")
    given |= {name: sym.variable(name) for name in (*data, *labels) if name not in saved.variables}

    library = Library(section["blocks"].as_table("model.blocks") if "blocks" in section else {}, count, data | labels)
    ends = dict(start.outputs)
    if cut is not None:
        ends = {cut.as_text("cut"): Scope(library, given, []).tensor(cut)}
    layers = Scope(library, given, list(ends.values()) or [given[name] for name in data])
    layers.build(listed, {})
    outputs = _outputs(section, layers, entry) if listed or "outputs" in section else ends
    loss = None if listed or cut or "outputs" in section else start.loss
    if "loss" in section:
        loss = build_loss(section["loss"], layers, list(outputs.values()), [given[name] for name in labels])
    layers.check_used()

    graph = Graph([*outputs.values(), *([] if loss is None else [loss])])
    for key in ("inputs", "labels") if loss is not None else ():
        for name in read_shapes(section.get(key), key).keys() - graph.variables.keys():
            raise section[key].error(f"nothing uses {name!r:.80}, which is in model.{key}.")
    data, labels = ({name: x for name, x in each.items() if name in graph.variables} for each in (data, labels))
    names = dict.fromkeys(name for name in graph.variables if name not in data and name not in labels)
    # By node and not by name, so that a new head starts afresh even if it is called what the old one was.
    kept = {name: start.params.get(saved.names.get(graph.variables[name], "")) for name in names}
    statistics = section.get("freeze_statistics")
    return Model(
        Group(outputs),
        loss,
        data,
        tuple(labels),
        params={name: value for name, value in kept.items() if value is not None} or None,
        fixed=_fixed(section.get("fixed"), layers, names, graph),
        label_shapes=labels,
        initializers=_initializers(section.get("initializers"), names),
        default_initializer=read_initializer(default) if (default := section.get("default_initializer")) else None,
        freeze_statistics=statistics is None or statistics.as_flag("model.freeze_statistics"),
    )


def _start(entry: Entry | None) -> tuple[Net, Entry | None]:
    if entry is None:
        return Net(Group({}), {}, {}), None
    keys = ("trainable", "constants")
    section = entry.as_section("model.from", ["path"], ["cut", *keys]) if isinstance(entry.value, dict) else {}
    path = section.get("path", entry)
    chosen = {key: [x.as_text(f"a name in {key}") for x in section[key].as_items()] for key in keys if key in section}
    with path.blamed():
        return load_start(path.as_path("model.from"), **chosen), section.get("cut")


def _outputs(section: Mapping[str, Entry], layers: Scope, model: Entry) -> dict[str, Symbol]:
    """Those listed, or else the layers that nothing takes."""
    if (written := section.get("outputs")) is not None:
        table = written.value
        if not isinstance(table, dict):
            table = {each.as_text("an output"): each for each in written.as_items()}
        outputs = {name: layers.tensor(each) for name, each in table.items()}
    else:
        outputs, losses = {}, own_layers(section.get("loss"), layers)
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


def _fixed(entry: Entry | None, layers: Scope, names: Mapping[str, None], graph: Graph) -> tuple[str, ...]:
    chosen: set[str] = set()
    for each in entry.as_items() if entry else ():
        with each.blamed():
            if isinstance(each.value, dict):
                tensor = layers.tensor(each.as_section("an item of model.fixed", ["up_to"])["up_to"])
                chosen |= select(tensor, names, graph, "model.fixed")
            else:
                chosen |= select(each.as_text("an item of model.fixed"), names, graph, "model.fixed")
    return tuple(name for name in names if name in chosen)


def _initializers(entry: Entry | None, names: Mapping[str, None]) -> dict[str, Initializer]:
    table = entry.as_table("model.initializers") if entry else {}
    for pattern, each in table.items():
        with each.blamed():
            match(pattern, names, "model.initializers")
    return {pattern: read_initializer(each) for pattern, each in table.items()}
