"""The parameters and placeholders of a bound graph."""

import enum
import functools

import numpy as np
from numpy.typing import ArrayLike

from fei.backend.buffers import Buffer
from fei.errors import BadInitValue, ShapeError
from fei.graph.naming import user_line
from fei.graph.types import Array, DType


class Kind(enum.StrEnum):
    """A variable's role in one binding."""

    PLACEHOLDER = "placeholder"  # data and labels
    FIXED = "fixed"
    GRADIENT = "gradient"
    AUXILIARY = "auxiliary"  # updated by the forward pass


class Parameter:
    """A named tensor. Its buffer may be shared with another binding, where it can be of another kind."""

    def __init__(self, name: str, kind: Kind, buffer: Buffer | None) -> None:
        self.name = name
        self.kind = kind
        self._buffer = buffer

    def __repr__(self) -> str:
        return f"<Parameter {self.name}: {self.kind}{'' if self._buffer is None else f' {self.buffer.type.shape}'}>"

    @property
    def buffer(self) -> Buffer:
        """The memory that steps read and update."""
        assert self._buffer is not None
        return self._buffer

    @functools.cached_property
    def gradient_buffer(self) -> Buffer:
        """The memory for the gradient, allocated on first use."""
        return self.buffer.new_like()

    @property
    def value(self) -> Array | None:
        """A copy of the value. A placeholder has that of the last forward pass. Assign to it to change it."""
        return None if self._buffer is None else self._buffer.read()

    @value.setter
    def value(self, values: ArrayLike) -> None:
        self.buffer.write(self.checked(values))

    @property
    def grad(self) -> Array | None:
        """A copy of the last gradient, or None for a parameter that gets none."""
        return None if self.kind is not Kind.GRADIENT else self.gradient_buffer.read()

    def checked(self, values: ArrayLike) -> Array:
        """Convert a new value to the parameter's dtype, and check its shape."""
        array = as_values(values, self.name, self.buffer.type.dtype)
        if array.shape != self.buffer.type.shape:
            raise ShapeError(
                f"{self.name} has the shape {self.buffer.type.shape}, but was given {array.shape}.",
                location=user_line(),
            )
        if not self.buffer.can_hold(array):
            raise BadInitValue(
                f"{self.name} is frozen and stored in a smaller type than float32, which cannot hold these values "
                "exactly. Bind a new module, with the values in `params`.",
                location=user_line(),
            )
        return array


class Placeholder(Parameter):
    """An input. Its value comes with each batch."""

    def __init__(self, name: str) -> None:
        super().__init__(name, Kind.PLACEHOLDER, None)
        self.last_value: Array | None = None
        self.last_gradient: Array | None = None

    @property
    def value(self) -> Array | None:
        return None if self.last_value is None else self.last_value.copy()

    @value.setter
    def value(self, values: ArrayLike) -> None:
        raise BadInitValue(f"{self.name} is an input, so its value is passed to forward.", location=user_line())

    @property
    def grad(self) -> Array | None:
        return None if self.last_gradient is None else self.last_gradient.copy()


def as_values(values: ArrayLike, name: str, dtype: DType | None = None) -> Array:
    """A user's value for a parameter, as an array of numbers."""
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fiub":
        raise BadInitValue(
            f"the value for {name} must be an array of numbers, not {values!r:.80}.", location=user_line()
        )
    return array if dtype is None else array.astype(dtype, copy=False)
