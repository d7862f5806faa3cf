"""Parameter initializers."""

import contextlib
import dataclasses
import inspect
import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fei.errors import BadArgument, BadInitValue
from fei.graph.naming import user_line
from fei.graph.types import Array, DType
from fei.registry import Registry

__all__ = [
    "Constant",
    "Function",
    "He",
    "Initializer",
    "Normal",
    "Ones",
    "Orthogonal",
    "Uniform",
    "Values",
    "Xavier",
    "Zeros",
]

Shape: TypeAlias = tuple[int, ...]
Fan: TypeAlias = Literal["in", "out", "average"]
Distribution: TypeAlias = Literal["uniform", "gaussian"]

INITIALIZERS: Registry["Initializer"] = Registry("initializer")
_UNSAVED = "function"  # the stored name of an initializer that cannot be serialized


class Initializer:
    """Base class of initializers.

    A subclass defines `__call__(shape, rng)`, which returns an array of that shape. It must take all its random
    numbers from `rng`, a `np.random.Generator`.

    Example:
        >>> class Eye(fei.init.Initializer):
        ...     def __call__(self, shape, rng):
        ...         return np.eye(*shape)
        >>> fei.bind(sym.variable("w", shape=(2, 2), init=Eye())).parameters["w"].value.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        raise NotImplementedError

    def to_text(self) -> str:
        """Returns the JSON text that a variable's `__init__` attribute stores."""
        name = INITIALIZERS.name_of(type(self))
        if name is None or not dataclasses.is_dataclass(self):
            return json.dumps([_UNSAVED, {}])
        return json.dumps([name, dataclasses.asdict(self)])


InitializerLike: TypeAlias = Initializer | str | ArrayLike | Callable[..., ArrayLike]


def _require(condition: object, message: str) -> None:
    if not condition:
        raise BadInitValue(message, location=user_line())


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and math.isfinite(value)


@INITIALIZERS.register("zeros")
@INITIALIZERS.register("zero")
@dataclass(frozen=True)
class Zeros(Initializer):
    """Fills a parameter with 0.

    Example:
        >>> w = sym.variable("w", shape=(2,), init=fei.init.Zeros())
        >>> value = fei.bind(w).parameters["w"].value
        >>> value.tolist()
        [0.0, 0.0]
    """

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return np.zeros(shape)


@INITIALIZERS.register("ones")
@INITIALIZERS.register("one")
@dataclass(frozen=True)
class Ones(Initializer):
    """Fills a parameter with 1.

    Example:
        >>> w = sym.variable("w", shape=(2,), init=fei.init.Ones())
        >>> value = fei.bind(w).parameters["w"].value
        >>> value.tolist()
        [1.0, 1.0]
    """

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return np.ones(shape)


@INITIALIZERS.register("constant")
@dataclass(frozen=True)
class Constant(Initializer):
    """Fills a parameter with one number.

    Args:
        value: A finite number.

    Example:
        >>> w = sym.variable("w", shape=(2,), init=fei.init.Constant(0.5))
        >>> value = fei.bind(w).parameters["w"].value
        >>> value.tolist()
        [0.5, 0.5]
    """

    value: float

    def __post_init__(self) -> None:
        _require(_is_number(self.value), f"Constant needs one finite number, not {self.value!r:.80}.")
        object.__setattr__(self, "value", float(self.value))

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return np.full(shape, self.value)


@INITIALIZERS.register("values")
@dataclass(frozen=True, eq=False)
class Values(Initializer):
    """Sets a parameter to given values.

    Args:
        values: An array of the parameter's shape, a flat list of all its elements, or one number.

    Example:
        >>> w = sym.variable("w", shape=(2, 2), init=fei.init.Values([1, 2, 3, 4]))
        >>> value = fei.bind(w).parameters["w"].value
        >>> value.tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """

    values: Any

    def __post_init__(self) -> None:
        try:
            array = np.array(self.values)
        except ValueError:
            array = np.array(None)
        _require(array.dtype.kind in "fiub", f"starting values must be an array of numbers, not {self.values!r:.80}.")
        object.__setattr__(self, "values", array)

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        values: Array = self.values
        if values.ndim == 0:
            return np.full(shape, values)
        return values.reshape(shape) if values.shape == (math.prod(shape),) else values

    def to_text(self) -> str:
        return json.dumps(self.values.tolist())


@INITIALIZERS.register("uniform")
@dataclass(frozen=True)
class Uniform(Initializer):
    """Samples from a uniform distribution centered on 0.

    Args:
        scale: The values lie between `-scale` and `scale`.

    Example:
        >>> w = sym.variable("w", shape=(100, 100), init=fei.init.Uniform(0.5))
        >>> value = fei.bind(w).parameters["w"].value
        >>> print(value.min().round(2), value.max().round(2))
        -0.5 0.5
    """

    scale: float = 0.07

    def __post_init__(self) -> None:
        _require(_is_number(self.scale) and self.scale >= 0, f"scale must be 0 or more, not {self.scale!r:.80}.")

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return rng.uniform(-self.scale, self.scale, shape)


@INITIALIZERS.register("normal")
@dataclass(frozen=True)
class Normal(Initializer):
    """Samples from a normal distribution.

    Args:
        sigma: The standard deviation.
        mean: The mean.

    Example:
        >>> w = sym.variable("w", shape=(100, 100), init=fei.init.Normal(0.1))
        >>> value = fei.bind(w).parameters["w"].value
        >>> print(value.std().round(2))
        0.1
    """

    sigma: float = 0.01
    mean: float = 0.0

    def __post_init__(self) -> None:
        _require(_is_number(self.sigma) and self.sigma >= 0, f"sigma must be 0 or more, not {self.sigma!r:.80}.")
        _require(_is_number(self.mean), f"mean must be a number, not {self.mean!r:.80}.")

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return rng.normal(self.mean, self.sigma, shape)


@INITIALIZERS.register("xavier")
@dataclass(frozen=True)
class Xavier(Initializer):
    """Xavier (Glorot) initialization: mean 0 and variance `gain**2 / fan`.

    A weight's shape is (out, in, *kernel), and both fans include the kernel's size. Both fans of a vector are its
    size.

    Args:
        distribution: "uniform" or "gaussian".
        fan: "in", "out" or their "average".
        gain: Multiplies the standard deviation.

    Example:
        >>> w = sym.variable("w", shape=(100, 100), init=fei.init.Xavier())
        >>> value = fei.bind(w).parameters["w"].value
        >>> print(value.std().round(2))
        0.1
    """

    distribution: Distribution = "uniform"
    fan: Fan = "average"
    gain: float = 1.0

    def __post_init__(self) -> None:
        _require(self.distribution in ("uniform", "gaussian"), "distribution must be 'uniform' or 'gaussian'.")
        _require(self.fan in ("in", "out", "average"), "fan must be 'in', 'out' or 'average'.")
        _require(_is_number(self.gain) and self.gain >= 0, f"gain must be 0 or more, not {self.gain!r:.80}.")

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        outputs, inputs, *kernel = shape if len(shape) > 1 else (math.prod(shape),) * 2
        fan = {"in": inputs, "out": outputs, "average": (inputs + outputs) / 2}[self.fan] * math.prod(kernel)
        sigma = self.gain / math.sqrt(fan)
        return (Uniform(sigma * math.sqrt(3)) if self.distribution == "uniform" else Normal(sigma))(shape, rng)


@INITIALIZERS.register("he")
@dataclass(frozen=True)
class He(Xavier):
    """He (Kaiming) initialization: variance `2 / fan_in` by default, which preserves scale through a ReLU.

    It is `Xavier` with other defaults, for weights of shape (out, in, *kernel).

    Args:
        distribution: "uniform" or "gaussian".
        fan: "in", "out" or their "average".
        gain: Multiplies the standard deviation.

    Example:
        >>> w = sym.variable("w", shape=(200, 50), init=fei.init.He())
        >>> value = fei.bind(w).parameters["w"].value
        >>> print(value.std().round(2))
        0.2
    """

    distribution: Distribution = "gaussian"
    fan: Fan = "in"
    gain: float = math.sqrt(2)


@INITIALIZERS.register("orthogonal")
@dataclass(frozen=True)
class Orthogonal(Initializer):
    """Samples a random matrix with orthonormal rows or columns, whichever are fewer.

    All axes after the first are flattened into the columns.

    Args:
        gain: Multiplies the matrix.

    Example:
        >>> w = sym.variable("w", shape=(2, 5), init=fei.init.Orthogonal())
        >>> value = fei.bind(w).parameters["w"].value
        >>> np.allclose(value @ value.T, np.eye(2), atol=1e-6)
        True
    """

    gain: float = 1.0

    def __post_init__(self) -> None:
        _require(_is_number(self.gain), f"gain must be a number, not {self.gain!r:.80}.")

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        rows, columns = math.prod(shape[:1]), math.prod(shape[1:])
        q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
        q *= np.sign(np.diag(r))  # QR's sign convention would bias the distribution
        return np.reshape(self.gain * (q if rows >= columns else q.T), shape)


@dataclass(frozen=True)
class Function(Initializer):
    """Calls a user's function. A saved graph cannot store the function, but a checkpoint stores its result.

    Args:
        function: `function(shape, rng)` returns an array of that shape, with its random numbers taken from `rng`.

    Example:
        >>> w = sym.variable("w", shape=(2, 2), init=fei.init.Function(lambda shape, rng: np.eye(*shape)))
        >>> value = fei.bind(w).parameters["w"].value
        >>> value.tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """

    function: Callable[[Shape, "np.random.Generator"], ArrayLike]

    def __post_init__(self) -> None:
        try:
            inspect.signature(self.function).bind((), None)
        except TypeError:
            _require(False, "an initializer function must take (shape, rng), and draw its numbers from rng.")
        except ValueError:
            pass  # built-in functions may have no signature

    def __call__(self, shape: Shape, rng: "np.random.Generator") -> ArrayLike:
        return self.function(shape, rng)


def as_initializer(value: InitializerLike) -> Initializer:
    """Converts an instance, a class, a name, `__init__` text, a function or literal values to an initializer."""
    if isinstance(value, type) and issubclass(value, Initializer):
        return value()
    if isinstance(value, Initializer):
        return value
    parsed: Any = value
    if callable(parsed):
        return Function(parsed)
    if isinstance(value, str):
        try:
            parsed = [value, {}] if value.isidentifier() else json.loads(value)
        except (ValueError, RecursionError):
            message = f'{value!r:.80} is not an initializer. Write it like ["normal", {{"sigma": 0.1}}].'
            raise BadInitValue(message) from None
    if not (isinstance(parsed, list | tuple) and parsed and isinstance(parsed[0], str)):
        return Values(parsed)
    if len(parsed) != 2 or not isinstance(parsed[1], dict):
        raise BadInitValue(f"{value!r:.80} is not an initializer: it needs a name and a mapping of arguments.")
    if parsed[0] == _UNSAVED:
        raise BadInitValue("its initializer was a Python function, which is not saved. Give its value in `params`.")
    try:
        constructor = INITIALIZERS.find(parsed[0])
        # Built-in initializers validate their arguments, so calling them directly avoids importing pydantic.
        if constructor.__module__ == __name__ and parsed[1].keys() <= inspect.signature(constructor).parameters.keys():
            with contextlib.suppress(TypeError):
                return constructor(**parsed[1])
        return INITIALIZERS.build(*parsed)
    except BadArgument as error:
        raise BadInitValue(error.message) from None


def initial_value(initializer: Initializer, name: str, shape: Shape, dtype: DType, seed: int) -> Array:
    """Returns a parameter's initial value. Its RNG depends only on the seed and the name, not on other layers."""
    encoded = name.encode(errors="surrogatepass")
    rng = np.random.default_rng([seed, zlib.crc32(encoded), *encoded])
    value = np.asarray(initializer(shape, rng))
    if value.shape != shape or value.dtype.kind not in "fiub":
        raise BadInitValue(f"it needs numbers of shape {shape}, but got {value.dtype} of shape {value.shape}.")
    if np.isnan(value).any():
        raise BadInitValue("its initializer gave NaN.")
    return value.astype(dtype)
