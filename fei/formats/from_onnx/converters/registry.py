"""The table of ONNX converters.

A converter is called as `convert(node, *inputs)` at trace time. Its inputs have shapes and dtypes, and values where
those follow from constants and shapes. An absent optional input is None. It returns a symbol, or a tuple that covers at
least the outputs that the node uses.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from fei.errors import ShapeError
from fei.graph.core import Symbol
from fei.graph.host_values import constant_value

F = TypeVar("F", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class Unconverted(Exception):
    """Raised for attributes that a converter does not cover. The node then falls back, as in `dispatch.py`."""


def converts(*op_types: str) -> Callable[[F], F]:
    """Register a converter. An operator of another domain is named like `com.microsoft.Gelu`."""

    def register(converter: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def static_list(setting: Symbol, what: str) -> list[Any]:
    """The elements of an input whose value must be known at trace time, such as axes."""
    if (value := constant_value(setting)) is None:
        raise ShapeError(f"its {what} must follow from constants, not from the values of an input")
    elements: list[Any] = value.ravel().tolist()
    return elements
