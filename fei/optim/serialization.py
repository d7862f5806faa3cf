"""Optimizers as plain JSON, in the form that a config gives them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fei.errors import FeiError
from fei.optim.optimizer import OPTIMIZERS, Optimizer
from fei.optim.schedules import SCHEDULES, Schedule
from fei.registry import Registry


class _Unregistered(Exception):
    """A description holds something that has no registered name."""


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """`{name: {arguments}}`, with a schedule nested in the same way. What is not registered is named as `<name>`."""
    return _component(optimizer, OPTIMIZERS)


def rebuild(description: Mapping[str, Any]) -> Optimizer | None:
    """The optimizer that `describe` was given, or None if any part of it is not registered."""
    try:
        built: Optimizer = _build(description, OPTIMIZERS)
    except (_Unregistered, FeiError, TypeError):  # The last two: a user's class has changed its arguments.
        return None
    return built


def _component(thing: object, registry: Registry[Any]) -> dict[str, Any]:
    kind = type(thing)
    name = registry.name_of(kind) or f"<{getattr(thing, '__qualname__', kind.__qualname__)}>"
    if not isinstance(thing, Optimizer | Schedule):
        return {name: {}} if name.startswith("<") else {f"<{name}>": {}}
    keys = [field.name for field in dataclasses.fields(thing) if field.init]
    if "__dataclass_fields__" not in vars(kind):  # A subclass with its own __init__ keeps its settings as attributes.
        keys += [key for key in vars(thing) if not key.startswith("_")]
    return {name: {key: _plain(getattr(thing, key, None)) for key in keys}}


def _plain(value: object) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, float):
        return str(value)  # JSON has no infinity.
    if isinstance(value, tuple | list):
        return [_plain(each) for each in value]
    return _component(value, SCHEDULES)


def _build(description: Mapping[str, Any], registry: Registry[Any]) -> Any:
    if len(description) != 1 or next(iter(description)) not in registry:
        raise _Unregistered
    ((name, arguments),) = description.items()
    return registry.build(name, {key: _value(value) for key, value in arguments.items()})


def _value(value: Any) -> Any:
    if isinstance(value, list):
        return [_value(each) for each in value]
    return _build(value, SCHEDULES) if isinstance(value, Mapping) else value
