"""The leaves of a graph: the user's variables, and the inputs that replace them in a trace."""

import ast
import json
import math
from typing import Any

import numpy as np

from fei.errors import BadArgument, BadShapeValue
from fei.graph.core import Op, Symbol
from fei.graph.types import DType, PartialShape, TensorType, as_dtype, as_shape

# The attribute of an imported copy of another weight: that weight's name and whether it is transposed, as JSON.
TIED = "__tied__"
LAYER = "__layer__"  # the attribute of an imported weight whose file says which layer it belonged to


class Variable(Op, kind="variable", eq=False):
    """A named tensor. Binding decides whether it is an input or a parameter.

    `slot` is set for a variable that a layer created. `initializer` holds a user's function, which has no
    text form and so is not saved.
    """

    attrs: dict[str, str]
    slot: str = ""
    trainable: bool = True
    initializer: Any = None

    @property
    def suffix(self) -> str:
        return self.slot and f".{self.slot}"

    def settings(self) -> dict[str, Any]:
        return {"attrs": self.attrs, "slot": self.slot, "trainable": self.trainable}

    def text_settings(self) -> dict[str, str]:
        return dict(self.attrs)

    def accepts(self, count: int) -> bool:
        return count == 0

    def shape(self, name: str) -> PartialShape | None:
        """The declared shape."""
        if (text := self.attrs.get("__shape__")) is None:
            return None
        try:
            lengths = ast.literal_eval(text[:1000].strip().replace("null", "None"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise BadShapeValue(f"the shape of {name} cannot be {text!r:.80}. Write it like (2, 3).") from None
        return as_shape(lengths, name)

    def dtype(self, name: str) -> DType | None:
        """The declared dtype."""
        return as_dtype(self.attrs["__dtype__"], name) if "__dtype__" in self.attrs else None

    def multiplier(self, name: str, key: str, default: float = 1) -> float:
        """`__lr_mult__` or `__wd_mult__`."""
        text = self.attrs.get(key, default)
        try:
            if math.isfinite(float(text)) and float(text) >= 0:
                return float(text)
        except ValueError:
            pass
        raise BadArgument(f"{key.strip('_')} of {name} must be a number that is 0 or more, not {text!r:.80}.")

    def literal_shape(self) -> tuple[int, ...] | None:
        """The shape of the initial value, if that is written out as numbers."""
        try:
            values = np.array(json.loads(self.attrs["__init__"]))
        except (KeyError, ValueError, RecursionError):
            return None
        return values.shape if values.dtype.kind in "fiub" else None


class Input(Op, eq=False):
    """A tensor that is supplied when a traced graph runs."""

    name: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type


class IdentityBarrier(Op):
    """An identity that is never merged, so that a gradient can be taken with respect to one use of a tensor."""

    mergeable, is_elementwise = False, True

    def infer(self, x: Symbol) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def expand(self, x: Symbol) -> Symbol:
        return x

    def gradient(self, cotangent: Symbol, y: Symbol, x: Symbol) -> Symbol:
        return cotangent
