"""`NumpyOp`: an operator that a step computes by calling back into Python."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np

from fei.errors import BackendError, NoGradient, ShapeError
from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import specialize
from fei.graph.tracer import as_tuple, tracer
from fei.graph.types import Array, TensorType, as_dtype
from fei.ops.base.reshape import filled_like

# Emits the nodes that call an operator's `run`. Only a step on the CPU sets one, while it is lowered.
EmitCall: TypeAlias = Callable[["NumpyOp", Emitter, Sequence[Symbol]], Sequence[str]]
EMIT_CALL: ContextVar[EmitCall | None] = ContextVar("emit_call", default=None)


def _validated(infer: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a shape rule give lists for shapes and names for dtypes, as NumPy's functions take them."""

    @functools.wraps(infer)
    def rule(op: "NumpyOp", *inputs: Symbol) -> TensorType | tuple[TensorType, ...]:
        types = as_tuple(infer(op, *inputs))
        if len(types) != op.output_count or not all(isinstance(x, TensorType) for x in types):
            raise ShapeError(f"{op.title}.infer must give a TensorType for each of output_count = {op.output_count}")
        types = tuple(TensorType(tuple(x.shape), as_dtype(x.dtype, op.title)) for x in types)
        return types if len(types) > 1 else types[0]

    return rule


class NumpyOp(Op):
    """The base class of operators that are written in NumPy, for trying an idea. They cannot be exported.

    A subclass defines `forward`, and for training either `backward` in NumPy or `gradient` on symbols. Its outputs have
    the first input's shape and dtype, unless it defines `infer`. Both functions must depend only on their arguments and
    the operator's fields, since a step may leave out, merge or repeat calls.

    Example:
        >>> class Sinc(fei.extend.NumpyOp):
        ...     def forward(self, x):
        ...         return np.sinc(x)
        ...
        ...     def backward(self, cotangent, y, x):
        ...         return cotangent * (np.cos(np.pi * x) - y) / x
        >>> value, (slope,) = fei.value_and_grad(Sinc())(0.5)
        >>> print(value.round(4), slope.round(4))
        0.6366 -1.2732
    """

    def __init_subclass__(cls, kind: str | None = None, eq: bool = True) -> None:
        super().__init_subclass__(kind, eq)
        if "infer" in vars(cls):
            cls.infer = _validated(cls.infer)  # type: ignore[method-assign]

    def forward(self, *arrays: Any, **_: Any) -> Any:
        """The output, or a tuple of `output_count` outputs, in exactly the shapes and dtypes that `infer` gives."""
        raise NotImplementedError(f"{self.title} must define forward.")

    def backward(self, *head_output_and_inputs: Any, **_: Any) -> Any:
        """The VJP on arrays, `backward(cotangent, output, *inputs)`: a gradient like each input, or None for zero.

        With several outputs, `cotangent` and `output` are tuples. The cotangent of integers is zeros.
        """
        raise NotImplementedError

    def accepts(self, count: int) -> bool:
        try:
            inspect.signature(self.forward).bind(*range(count))
        except TypeError:
            return False
        return count > 0

    def infer(self, *inputs: Symbol) -> TensorType | tuple[TensorType, ...]:
        if not self.accepts(len(inputs)):
            raise ShapeError(f"{self.title}.forward cannot take {len(inputs)} inputs")
        return (TensorType(inputs[0].shape, inputs[0].dtype),) * self.output_count

    def gradient(self, cotangent: Any, y: Any, *inputs: Symbol) -> Sequence[Symbol | None]:
        if type(self).backward is NumpyOp.backward:
            origin, advice = tracer().origin, "Define backward, or put sym.stop_gradient around its inputs."
            raise NoGradient(f"{self.title} has no gradient. {advice}", location=origin.location if origin else None)
        outputs = as_tuple(y)
        dys = [filled_like(x, 0) if dy is None else dy for dy, x in zip(as_tuple(cotangent), outputs, strict=True)]
        floats = tuple(x.dtype.kind == "f" for x in inputs)
        gradients = iter(NumpyBackward(self, floats).apply(*dys, *outputs, *inputs))
        return [next(gradients) if is_float else None for is_float in floats]

    def emit(self, onnx: Emitter, *inputs: Symbol) -> Sequence[str]:
        if (emit_call := EMIT_CALL.get()) is None:
            raise not_portable(self)
        specialize(*(dim for x in inputs for dim in x.shape))
        return emit_call(self, onnx, inputs)

    def run(self, arrays: Sequence[Array], types: Sequence[TensorType]) -> list[Array]:
        """Calls `forward`, and checks its results against their types."""
        results = self.forward(*arrays)
        results = _several(results, len(types), f"{self.title}.forward", "outputs")
        return [
            _checked(result, type, f"output {i} of {self.title}.forward", "`infer` says")
            for i, (result, type) in enumerate(zip(results, types, strict=True))
        ]


class NumpyBackward(NumpyOp):
    """The call of an operator's `backward`. It has an output for each input that `floats` marks."""

    op: NumpyOp
    floats: tuple[bool, ...]

    @property
    def title(self) -> str:
        return self.op.title

    @property
    def output_count(self) -> int:
        return sum(self.floats)

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return tuple(TensorType(x.shape, x.dtype) for x in inputs[-len(self.floats) :] if x.dtype.kind == "f")

    def gradient(self, *_: Any) -> Sequence[Symbol | None]:
        message = f"{self.title}.backward is written in NumPy, so it cannot be differentiated again."
        origin, advice = tracer().origin, "Define `gradient` on symbols instead."
        raise NoGradient(f"{message} {advice}", location=origin.location if origin else None)

    def run(self, arrays: Sequence[Array], types: Sequence[TensorType]) -> list[Array]:
        count, name = self.op.output_count, f"{self.title}.backward"
        dys, outputs, inputs = tuple(arrays[:count]), tuple(arrays[count : 2 * count]), arrays[2 * count :]
        results = self.op.backward(*((dys, outputs) if count > 1 else (*dys, *outputs)), *inputs)
        results = _several(results, len(inputs), name, "inputs")
        positions = [i for i, is_float in enumerate(self.floats) if is_float]
        return [
            np.zeros_like(inputs[i])
            if results[i] is None
            else _checked(results[i], type, f"gradient {i} of {name}", "its input is")
            for i, type in zip(positions, types, strict=True)
        ]


def not_portable(op: NumpyOp, location: str | None = None) -> BackendError:
    """The error for an export or a GPU."""
    message = f"{op.title} is written in NumPy, so it runs only in fei on the CPU, and cannot be exported."
    return BackendError(f"{message} Write it with symbols, or as an Op with an `emit` rule.", location=location)


def _several(results: Any, count: int, function: str, of: str) -> tuple[Any, ...]:
    if len(results := as_tuple(results)) != count:
        raise ShapeError(f"{function} gave {len(results)} results, but the operator has {count} {of}.")
    return tuple(results)


def _checked(result: Any, type: TensorType, name: str, source: str) -> Array:
    array = np.asarray(result)
    if (array.shape, array.dtype) != type[:2]:
        found = f"{result!r:.80}" if array.dtype == object else f"{array.dtype} of the shape {array.shape}"
        raise ShapeError(f"{name} is {found}, but {source} {type.dtype} of the shape {type.shape}.")
    return array
