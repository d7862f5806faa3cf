"""What a converter is given, and the table of converters.

A converter is called as `convert(call, *inputs)` when the graph is traced, so its inputs have shapes and dtypes, and
values where those follow from constants and shapes. An optional input that the node leaves out is None.
It returns a symbol, or a tuple that covers at least the outputs that the node uses.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from fei.errors import ShapeNotAgree
from fei.graph.core import Symbol
from fei.graph.types import static_shape
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize
from fei.ops.tensor.gather_scatter import GatherRows

Converter = TypeVar("Converter", bound=Callable[..., Any])

CONVERTERS: dict[str, Callable[..., Any]] = {}


class Unconverted(Exception):
    """Raised for settings that a converter does not cover. The node then runs as it is, with no gradient."""


@dataclass(frozen=True)
class Call:
    """One node's settings. Text attributes are `str`, and tensors are arrays."""

    op_type: str
    opset: int
    attributes: Mapping[str, Any]
    outputs: int

    def get(self, key: str, default: Any = None) -> Any:
        """An attribute."""
        return self.attributes.get(key, default)


def converts(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a converter. An operator of another domain is named like `com.microsoft.Gelu`."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def sizes(vector: Symbol) -> list[DimSize]:
    """The elements of a shape: ints where they are known, and otherwise scalar symbols."""
    (count,) = static_shape(reshape(vector, -1).shape)
    elements = [GatherRows(0)(reshape(vector, -1), i) for i in range(count)]
    return [x if x.value is None or x.value.dtype == object else int(x.value) for x in elements]


def known(setting: Symbol, what: str) -> list[Any]:
    """The elements of an input that is really a setting, such as axes."""
    if setting.value is None or setting.value.dtype == object:
        raise ShapeNotAgree(f"its {what} must follow from constants, not from the values of an input")
    elements: list[Any] = setting.value.ravel().tolist()
    return elements
