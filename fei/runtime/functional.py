"""The functional API: evaluate and differentiate functions of symbols on numbers and arrays."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fei.backend.device import Device
from fei.errors import BadInput
from fei.graph.core import Symbol, lift, require
from fei.graph.graph import Graph
from fei.graph.integer_inputs import integer_uses
from fei.graph.naming import user_line
from fei.graph.pytree import flatten, structure
from fei.graph.types import FLOAT32, FLOAT64, Array, DType
from fei.ops.base.elementwise import identity
from fei.ops.base.variables import variable
from fei.passes.grad_ops import grad
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder

_MAX_COMPILED = 64


def evaluate(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of symbols, to be called on numbers, arrays, and pytrees of them.

    It is traced and compiled once for each set of shapes. Arrays keep their precision; Python's floats take that of the
    arrays, or float64 if there are none.

    Example:
        >>> fei.evaluate(sym.relu)(np.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    return _compiled(function, differentiate=False)


def value_and_grad(function: Callable[..., Any]) -> Callable[..., tuple[Any, tuple[Any, ...]]]:
    """Compile a function with a scalar result, as `evaluate` does, to return `(value, gradients)`.

    There is one gradient for each argument, in its structure. Integers are differentiated as floats, except that those
    that lead to indices, and booleans, get None. Called on symbols it gives symbols, so it can be nested.

    Example:
        >>> value, (dx, dy) = fei.value_and_grad(lambda x, y: x * y)(2.0, 5.0)
        >>> float(value), float(dx), float(dy)
        (10.0, 5.0, 2.0)
    """
    return _compiled(function, differentiate=True)


def _compiled(function: Callable[..., Any], differentiate: bool) -> Callable[..., Any]:
    cache: dict[Hashable, _CompiledFunction] = {}

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        leaves, rebuild = flatten(args)
        if any(isinstance(leaf, Symbol) for leaf in leaves):
            # Each argument gets an identity of its own, so that f(x, x) has two separate gradients.
            symbols = [identity(leaf) for leaf in leaves]
            value = function(*rebuild(symbols))
            return (value, rebuild(grad(_scalar(value), symbols))) if differentiate else value
        arrays = _as_arrays(leaves)
        are_long = tuple(differentiate and _has_long_integers(array, FLOAT32) for array in arrays)
        key = (structure(args), are_long, *[(array.shape, array.dtype) for array in arrays])
        traced = cache.pop(key, None) or _CompiledFunction(function, arrays, rebuild, differentiate)
        cache[key] = traced
        if len(cache) > _MAX_COMPILED:
            del cache[next(iter(cache))]
        return traced.run(arrays)

    return call


def _scalar(value: Any) -> Symbol:
    is_one = len(flatten(value)[0]) == 1 and flatten(value)[0][0] is value
    require(is_one, f"value_and_grad needs a function that returns one scalar, not {value!r:.80}.")
    return lift(float(value) if isinstance(value, int) else value)


def _as_arrays(leaves: Sequence[Any]) -> list[Array]:
    arrays = [np.asarray(leaf) for leaf in leaves]
    for leaf, array in zip(leaves, arrays, strict=True):
        if array.dtype.kind not in "iub" and array.dtype not in (FLOAT32, FLOAT64):
            message = f"arguments must be float32, float64, integers or booleans, not {array.dtype}: {leaf!r:.80}"
            raise BadInput(message, location=user_line())
    precision = _precision([array for leaf, array in zip(leaves, arrays, strict=True) if type(leaf) is not float])
    return [
        array.astype(precision) if type(leaf) is float else array for leaf, array in zip(leaves, arrays, strict=True)
    ]


def _precision(arrays: Sequence[Array]) -> DType:
    return max((array.dtype for array in arrays if array.dtype.kind == "f"), default=FLOAT64)


def _has_long_integers(array: Array, dtype: DType) -> bool:
    """Whether an array holds integers with more digits than a float has."""
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    return array.dtype.kind in "iu" and max(int(array.max(initial=0)), -int(array.min(initial=0))) > limit


class _CompiledFunction:
    """A function's graph for one set of shapes."""

    def __init__(
        self, function: Callable[..., Any], arrays: Sequence[Array], rebuild: Callable[..., Any], differentiate: bool
    ) -> None:
        def declare(dtypes: Sequence[DType]) -> list[Symbol]:
            return [variable(f"argument {i}", shape=arrays[i].shape, dtype=dtype) for i, dtype in enumerate(dtypes)]

        dtypes, precision = [array.dtype for array in arrays], _precision(arrays)
        self._integer_positions: list[int] = []  # the integers that are differentiated
        inputs = declare(dtypes)
        result = function(*rebuild(inputs))
        if differentiate:
            _, indices = integer_uses(Graph([_scalar(result)]))
            self._integer_positions = positions = [
                i for i, x in enumerate(inputs) if dtypes[i].kind in "iu" and x.name not in indices
            ]
            if positions:
                precision = FLOAT64 if any(_has_long_integers(arrays[i], FLOAT32) for i in positions) else precision
                dtypes = [precision if i in positions else dtype for i, dtype in enumerate(dtypes)]
                inputs = declare(dtypes)
                result = function(*rebuild(inputs))
            value = _scalar(result)
            wrt = [x if dtype.kind == "f" else None for x, dtype in zip(inputs, dtypes, strict=True)]
            result = (value, rebuild(grad(value, wrt)))
        leaves, self._rebuild = flatten(result)
        self._outputs = [lift(leaf) for leaf in leaves]
        self._names = [str(x.name) for x in inputs]
        # The unused variable carries the precision to constants, even where no argument is a float.
        everything = [*self._outputs, *inputs, variable("argument precision", shape=(), dtype=precision)]
        self._binding = Binding(everything, data=self._names, trainable=False, device=Device.named())

    def run(self, arrays: Sequence[Array]) -> Any:
        def build(step: StepBuilder) -> None:
            for i, symbol in enumerate(self._outputs):
                step.output(i, step[symbol])

        if any(_has_long_integers(arrays[i], FLOAT64) for i in self._integer_positions):
            message = "value_and_grad differentiates integers as floats, which cannot hold those past 2 ** 53."
            raise BadInput(f"{message} Subtract an offset first.", location=user_line())
        prepared = self._binding.inputs.prepare(dict(zip(self._names, arrays, strict=True)), self._names)
        results, _ = self._binding.run("call", self._outputs, prepared, build)
        return self._rebuild(results[i][()] if results[i].ndim == 0 else results[i] for i in range(len(self._outputs)))
