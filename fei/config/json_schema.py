"""The JSON Schema of a config, generated from the registries, for completion and validation in editors."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from fei.backend.device import PRECISIONS
from fei.config.component import takes_arrays, takes_schedule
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

_TEXT, _INT, _BOOL = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
_VARIABLE = {"type": "string", "pattern": "^\\$"}  # any argument of a layer may be a `$name`
_NAMES: Schema = {"type": ["string", "array", "object"]}
_OPTIONS: dict[str, Schema] = {"name": _TEXT, "inputs": {"type": ["string", "array"]}}


def schema(*, built_in_only: bool = False) -> Schema:
    """Return the JSON Schema of a config. No key is required, because a base may supply it.

    Args:
        built_in_only: Leave out the components that user code has registered.
    """

    def components(registry: Registry[Any], options: Mapping[str, Schema] = {}) -> Schema:
        names = sorted(name for name in registry if not built_in_only or registry[name].__module__.startswith("fei."))
        calls = {name: _arguments(registry[name], options, registry is FUNCTIONS) for name in names}
        with_arguments = {"type": "object", "maxProperties": 1, "properties": calls}
        if registry is FUNCTIONS:  # any other name may be a block's
            return {"anyOf": [{"enum": names}, _TEXT, with_arguments]}
        return {"anyOf": [{"enum": names}, with_arguments | {"additionalProperties": False}]}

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
        train=_ref("source"),
        val={"anyOf": [{"type": ["number", "null"]}, _ref("source")]},
        batch_size=_INT,
        drop_last=_BOOL,
        stratify=_BOOL,
        transforms=_list("transform"),
        feed={"type": "object", "additionalProperties": _TEXT},
    )
    block = _object(layers=_list("layer"), arguments=_NAMES, inputs=_NAMES, outputs=_NAMES)
    from_file = _object(path=_TEXT, cut=_TEXT, trainable=_NAMES, constants=_NAMES)
    from_pretrained = _object(pretrained=_TEXT, cut=_TEXT, revision=_TEXT, weights=_TEXT, recompute=_BOOL)
    model = _object(
        inputs=_NAMES,
        labels=_NAMES,
        **{"from": {"anyOf": [_TEXT, from_file, from_pretrained]}},
        lora=_object(rank=_INT, alpha={"type": "number"}, targets=_NAMES),
        blocks={"type": "object", "additionalProperties": {"anyOf": [block, _list("layer")]}},
        layers=_list("layer"),
        outputs=_NAMES,
        loss={"anyOf": [_ref("layer"), _list("layer")]},
        initializers={"type": "object", "additionalProperties": _ref("initializer")},
        default_initializer=_ref("initializer"),
        fixed=_NAMES,
        lr_mult={"type": "object", "additionalProperties": {"type": "number", "minimum": 0}},
        freeze_statistics=_BOOL,
        classes_without_data=_INT,
    )
    train = _object(
        optimizer=_ref("optimizer"),
        epochs=_INT,
        accumulate=_INT,
        cache_bytes=_INT,
        refit=_BOOL,
        metrics=_list("metric"),
        callbacks=_list("callback"),
        trackers=_list("tracker"),
        context={"type": ["string", "array"]},
        threads=_INT,
        cuda_graphs=_BOOL,
        precision={"enum": list(PRECISIONS)},
        seed=_INT,
    )
    root = _object(**{"$schema": _TEXT}, base=_TEXT, data=data, model=model, train=train)
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fei config"}
    return header | root | {"definitions": definitions}


def format_schema(value: Any, depth: int = 0) -> str:
    """Format a schema as JSON with one line for each component, which keeps diffs small."""
    if depth > 5 or not isinstance(value, dict | list) or len(json.dumps(value)) < 100:
        return json.dumps(value)
    if isinstance(value, list):
        items, brackets = [format_schema(item, depth + 1) for item in value], "[]"
    else:
        items, brackets = [f"{json.dumps(key)}: {format_schema(item, depth + 1)}" for key, item in value.items()], "{}"
    indent = "\n" + " " * depth
    return f"{brackets[0]}{indent} {f',{indent} '.join(items)}{indent}{brackets[1]}"


def _object(**properties: Schema) -> Schema:
    return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _list(name: str) -> Schema:
    return {"type": ["array", "null"], "items": _ref(name)}


def _arguments(constructor: Callable[..., Any], options: Mapping[str, Schema], is_layer: bool) -> Schema:
    params = parameters_of(constructor).values()
    tensors = [param.name for param in input_parameters(constructor)] if is_layer else []
    properties = {}
    for param in params:
        if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD):
            allowed = {} if param.name in tensors else _annotation_schema(param.annotation)
            if is_layer and allowed and _TEXT not in (choices := allowed.get("anyOf", [allowed])):
                allowed = {"anyOf": [*choices, _VARIABLE]}
            properties[param.name] = allowed
    takes_any = any(param.kind is param.VAR_KEYWORD for param in params)
    return _object(**{**options, **properties}) | {"additionalProperties": takes_any}


def _annotation_schema(annotation: Any) -> Schema:
    """The schema of one argument. A type with no self-contained JSON form gets the empty schema, which allows all."""
    if mentions(annotation, Initializer):
        return _ref("initializer")
    if takes_schedule(annotation):
        return {"anyOf": [{"type": "number"}, _ref("schedule")]}
    if mentions(annotation, Symbol) or mentions(annotation, Any) or takes_arrays(annotation):
        return {}
    try:
        result = TypeAdapter(annotation).json_schema()
    except PydanticUserError:
        return {}
    return {} if "$defs" in result else result
