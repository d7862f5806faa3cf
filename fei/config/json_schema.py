"""A JSON Schema made from the registries, with which editors complete and check a config as it is typed."""

import json
import types
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

from fei.config.component import takes_schedule
from fei.config.model.layer_call import input_parameters
from fei.data import SOURCES, TRANSFORMS
from fei.graph.core import FUNCTIONS, Symbol
from fei.init import INITIALIZERS, Initializer
from fei.metrics import METRICS
from fei.optim import OPTIMIZERS
from fei.optim.schedules import SCHEDULES
from fei.registry import Registry, mentions, parameters_of
from fei.train.callbacks.base import CALLBACKS
from fei.train.callbacks.tracker import TRACKERS

Schema = dict[str, Any]

_TYPES = {int: "integer", float: "number", bool: "boolean", str: "string", Path: "string", type(None): "null"}
_TEXT, _WHOLE, _FLAG = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
_NAMES: Schema = {"type": ["string", "array", "object"]}
_OPTIONS: dict[str, Schema] = {"name": _TEXT, "inputs": {"type": ["string", "array"]}}


def schema(*, built_in_only: bool = False) -> Schema:
    """The schema of a config, with everything that is registered now. No key is required, as a base may give it."""

    def components(registry: Registry[Any], options: Mapping[str, Schema] = {}) -> Schema:
        names = sorted(name for name in registry if not built_in_only or registry[name].__module__.startswith("fei."))
        calls = {name: _arguments(registry[name], options, registry is FUNCTIONS) for name in names}
        one = {"type": "object", "maxProperties": 1, "properties": calls}
        if registry is FUNCTIONS:  # any other name may be a block's
            return {"anyOf": [{"enum": names}, _TEXT, one]}
        return {"anyOf": [{"enum": names}, one | {"additionalProperties": False}]}

    registries: dict[str, Registry[Any]] = {
        "source": SOURCES,
        "transform": TRANSFORMS,
        "optimizer": OPTIMIZERS,
        "schedule": SCHEDULES,
        "metric": METRICS,
        "callback": CALLBACKS,
        "tracker": TRACKERS,
        "initializer": INITIALIZERS,
    }
    definitions = {name: components(registry) for name, registry in registries.items()}
    definitions["initializer"]["anyOf"].append({"type": ["number", "array"]})
    extras: dict[str, Schema] = {"repeat": {"type": ["integer", "string"]}, "tie": _TEXT, "weight": {"type": "number"}}
    definitions["layer"] = components(FUNCTIONS, _OPTIONS | extras)
    data = _object(
        train=_named("source"),
        val={"anyOf": [{"type": ["number", "null"]}, _named("source")]},
        batch_size=_WHOLE,
        drop_last=_FLAG,
        transforms=_list("transform"),
        feed={"type": "object", "additionalProperties": _TEXT},
    )
    block = _object(layers=_list("layer"), arguments=_NAMES, inputs=_NAMES, outputs=_NAMES)
    model = _object(
        inputs=_NAMES,
        labels=_NAMES,
        **{"from": {"anyOf": [_TEXT, _object(path=_TEXT, cut=_TEXT, trainable=_NAMES, constants=_NAMES)]}},
        blocks={"type": "object", "additionalProperties": {"anyOf": [block, _list("layer")]}},
        layers=_list("layer"),
        outputs=_NAMES,
        loss={"anyOf": [_named("layer"), _list("layer")]},
        initializers={"type": "object", "additionalProperties": _named("initializer")},
        default_initializer=_named("initializer"),
        fixed=_NAMES,
        freeze_statistics=_FLAG,
        classes_without_data=_WHOLE,
    )
    train = _object(
        optimizer=_named("optimizer"),
        epochs=_WHOLE,
        metrics=_list("metric"),
        callbacks=_list("callback"),
        trackers=_list("tracker"),
        context={"type": ["string", "array"]},
        threads=_WHOLE,
        cuda_graphs={"type": "boolean"},
        seed=_WHOLE,
    )
    whole = _object(**{"$schema": _TEXT}, base=_TEXT, data=data, model=model, train=train)
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fei config"}
    return head | whole | {"definitions": definitions}


def as_text(value: Any, depth: int = 0) -> str:
    """JSON with one line for each component, so that a new one is a small change."""
    if depth > 5 or not isinstance(value, dict | list) or len(json.dumps(value)) < 100:
        return json.dumps(value)
    if isinstance(value, list):
        items, ends = [as_text(each, depth + 1) for each in value], "[]"
    else:
        items, ends = [f"{json.dumps(key)}: {as_text(each, depth + 1)}" for key, each in value.items()], "{}"
    indent = "\n" + " " * depth
    return f"{ends[0]}{indent} {f',{indent} '.join(items)}{indent}{ends[1]}"


def _object(**properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _named(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _list(name: str) -> Schema:
    return {"type": ["array", "null"], "items": _named(name)}


def _arguments(constructor: Callable[..., Any], options: Mapping[str, Schema], is_layer: bool) -> Schema:
    every = parameters_of(constructor).values()
    tensors = [each.name for each in input_parameters(constructor)] if is_layer else []
    properties = {}
    for each in every:
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found = {} if each.name in tensors else _type(each.annotation)
            if is_layer and found and "string" not in found.get("type", ()):  # any value may be a `$name`
                found = {"anyOf": [found, {"type": "string", "pattern": "^\\$"}]}
            properties[each.name] = found
    takes_any = any(each.kind is each.VAR_KEYWORD for each in every)
    return _object(**{**options, **properties}) | {"additionalProperties": takes_any}


def _type(annotation: Any) -> Schema:
    """What an annotation allows. The empty schema, which allows anything, stands in for the rest."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if mentions(annotation, Initializer):
        return _named("initializer")
    if takes_schedule(annotation):
        return {"anyOf": [{"type": "number"}, _named("schedule")]}
    if mentions(annotation, Symbol) or mentions(annotation, Any):
        return {}
    if origin is Literal:
        return {"enum": list(parts)}
    if origin in (Sequence, list, tuple):
        return {"type": ["array"]}
    if origin not in (Union, types.UnionType):
        return {"type": [_TYPES[annotation]]} if annotation in _TYPES else {}
    choices = [_type(each) for each in parts]
    if all("type" in each for each in choices):
        return {"type": sorted({name for each in choices for name in each["type"]})}
    return {"anyOf": choices} if all(choices) else {}
