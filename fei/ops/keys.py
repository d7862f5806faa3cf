"""What goes between square brackets, as text that can be saved and drawn.

`x[1:, None, ids]` has the items "1:", "None" and "?". Each "?" stands for the node's next input.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from fei.errors import BadArgument
from fei.graph.core import Symbol
from fei.graph.op import Constant, as_constant_array, lift, require
from fei.graph.types import BOOL, INT64
from fei.graph.validation import whole
from fei.ops.math.logic import Comparison

Item: TypeAlias = Any  # an int, a slice, a symbol, None or Ellipsis

_BOOLEAN = (
    "a boolean symbol cannot be an index, because the result's shape would depend on its values. "
    "Use sym.where(mask, a, b) instead."
)


def encode(key: Any) -> tuple[tuple[str, ...], list[Symbol]]:
    """A key's items as text, and the inputs that they refer to."""
    inputs: list[Symbol] = []

    def refer(symbol: Symbol) -> str:
        inputs.append(symbol)
        return "?"

    def bound(value: Any) -> str:
        if isinstance(value, Symbol):
            return refer(value)
        return "" if value is None else str(whole(value, "a slice's bound"))

    def text(item: Item) -> str:
        if item is None or item is Ellipsis:
            return "None" if item is None else "..."
        if isinstance(item, slice):
            step = 1 if item.step is None else whole(item.step, "a slice's step")
            require(step, "a slice's step cannot be 0.")
            return f"{bound(item.start)}:{bound(item.stop)}" + (f":{step}" if step != 1 else "")
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            return str(item)
        return refer(_as_symbol(item))

    items = tuple(map(text, key if isinstance(key, tuple) else (key,)))
    require(items.count("...") < 2, "an index can have only one ellipsis (...).")
    return items, inputs


def _as_symbol(item: Item) -> Symbol:
    if isinstance(item, Symbol):
        require(not isinstance(item.node.op, Comparison), _BOOLEAN)
        return item
    array = as_constant_array(item)
    if array.dtype.kind == "f":
        is_whole = array.size == 0 or (array.ndim and np.isfinite(array).all() and (array % 1 == 0).all())
        require(is_whole, f"an index must hold integers, not {item!r:.80}.")
        array = array.astype(INT64)
    return lift(array)


def decode(items: Iterable[str], inputs: Iterable[Symbol]) -> list[Item]:
    """For rules: the key that `encode` was given."""
    remaining = iter(inputs)
    try:
        return [_decode_item(text, remaining) for text in items]
    except (ValueError, TypeError, StopIteration):
        raise BadArgument(f"{list(items)} is not an index") from None


def _decode_item(text: str, inputs: Iterator[Symbol]) -> Item:
    if text in ("None", "..."):
        return None if text == "None" else Ellipsis
    parts = [next(inputs) if part == "?" else int(part) if part else None for part in text.split(":")]
    if is_mask(parts[0]) and not isinstance(parts[0].node.op, Constant):  # type: ignore[union-attr]
        raise BadArgument(_BOOLEAN)
    return slice(*parts) if len(parts) > 1 else parts[0]


def is_mask(item: Item) -> bool:
    """Whether a decoded item is an array of booleans."""
    return isinstance(item, Symbol) and item.dtype == BOOL
