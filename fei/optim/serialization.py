"""Converts optimizers to and from JSON, in the form that configs use."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fei.errors import FeiError
from fei.graph.core import require
from fei.optim.optimizer import OPTIMIZERS, Optimizer
from fei.optim.schedules import SCHEDULES, Schedule
from fei.registry import Registry, T


def describe(optimizer: Optimizer) -> dict[str, Any]:
    """Returns an optimizer as the JSON object `{name: {arguments}}`.

    A schedule is nested in the same form. An unregistered class or function is named `<name>`.

    Example:
        >>> fei.optim.describe(fei.optim.SGD(fei.optim.Constant(0.1)))["sgd"]["lr"]
        {'constant': {'lr': 0.1}}
    """
    return _encode(optimizer, OPTIMIZERS)


def rebuild(description: Mapping[str, Any]) -> Optimizer | None:
    """The inverse of `describe`. Returns None if any part of the description is not registered.

    Example:
        >>> fei.optim.rebuild({"sgd": {"lr": 0.1}}) == fei.optim.SGD(0.1)
        True
    """
    try:
        return _decode(description, OPTIMIZERS)
    except (FeiError, TypeError):  # An unregistered name, or a user's class whose arguments have changed.
        return None


def _encode(component: object, registry: Registry[Any]) -> dict[str, Any]:
    cls = type(component)
    name = registry.name_of(cls) or f"<{getattr(component, '__qualname__', cls.__qualname__)}>"
    if not isinstance(component, Optimizer | Schedule):
        return {name: {}} if name.startswith("<") else {f"<{name}>": {}}
    keys = [field.name for field in dataclasses.fields(component) if field.init]
    if "__dataclass_fields__" not in vars(cls):  # A subclass with its own __init__ keeps its arguments as attributes.
        keys += [key for key in vars(component) if not key.startswith("_")]
    return {name: {key: _encode_value(getattr(component, key, None)) for key in keys}}


def _encode_value(value: object) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, float):
        return str(value)  # JSON has no infinity.
    if isinstance(value, tuple | list):
        return [_encode_value(item) for item in value]
    return _encode(value, SCHEDULES)


def _decode(description: Mapping[str, Any], registry: Registry[T]) -> T:
    require(len(description) == 1 and next(iter(description)) in registry, f"not a registered {registry.kind}.")
    ((name, arguments),) = description.items()
    return registry.build(name, {key: _decode_value(value) for key, value in arguments.items()})


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    return _decode(value, SCHEDULES) if isinstance(value, Mapping) else value
