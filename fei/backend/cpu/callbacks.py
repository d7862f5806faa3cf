"""Runs operators that are written in NumPy, as kernel nodes whose function is a Python callback."""

import contextlib
import ctypes
import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from fei.backend.cpu import jit
from fei.backend.cpu.kernel import Kernel, describe_call, link_node, make_node
from fei.errors import BackendError
from fei.graph.core import Symbol
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import is_known
from fei.graph.tracer import as_tuple
from fei.graph.types import FLOAT64, INT64, Array, DType, TensorType, static_shape
from fei.ops.base.numpy_op import EMIT_CALL, NumpyOp

_ADDRESSES = ctypes.POINTER(ctypes.c_void_p)


class _Request(ctypes.Structure):
    """The argument from `call_python` in csrc/runtime/ort_custom_op.c."""

    _fields_ = (("inputs", _ADDRESSES), ("outputs", _ADDRESSES), ("succeeded", ctypes.c_int))


class Callbacks:
    """The Python calls of one step. A failed call stops the run, before any update, and leaves its exception here.

    The outputs of a kernel node share one dtype, so all travel as float64, and 64-bit integers as two halves.
    """

    def __init__(self) -> None:
        self.library: bytes | None = None  # which the session must register, if there is a call
        self.errors: list[BaseException] = []
        self._kept: list[object] = []  # the session holds only their addresses

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Takes the calls of every graph that is emitted inside."""
        token = EMIT_CALL.set(self._emit)
        try:
            yield
        finally:
            EMIT_CALL.reset(token)

    def _emit(self, op: NumpyOp, onnx: Emitter, inputs: Sequence[Symbol]) -> list[str]:
        given, types = [x.type for x in inputs], as_tuple(op.infer(*inputs))
        if not all(is_known(dim) for type in (*given, *types) for dim in type.shape):
            raise BackendError(f"{op.title} is written in NumPy, so its shapes cannot depend on a tensor's values.")
        try:
            self.library = jit.runtime_path()
        except BackendError as error:
            raise BackendError(f"{op.title} is written in NumPy, and calling it needs a C compiler. {error}") from None
        next(server := _serve(op, given, types, self.errors))
        function = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Request))(server.send)
        shapes = tuple(static_shape(type.shape) for type in types for _ in range(1 + _is_long(type.dtype)))
        sizes = [math.prod(type.shape) * type.dtype.itemsize for type in given]
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        call = np.array(describe_call(Kernel("", (), shapes), {"": address}, 0, sizes), INT64)
        self._kept += [function, call]
        parts = [onnx.fresh() for _ in shapes]
        onnx.nodes.append(make_node([onnx.name(x) for x in inputs], parts, f"Callback_{parts[0]}", FLOAT64))
        link_node(onnx.nodes[-1], call)
        remaining = iter(parts)
        return [_decode(onnx, remaining, type.dtype) for type in types]


def _serve(
    op: NumpyOp, given: Sequence[TensorType], types: Sequence[TensorType], errors: list[BaseException]
) -> Generator[None, Any, None]:
    """Runs the operator for each request that is sent, and records any exception, since none can pass through C.

    A Ctrl-C during the earlier nodes is raised as soon as Python runs again. A generator is then already inside its
    `try`, where a function would not be.
    """
    while True:
        try:
            while True:
                request = (yield).contents
                # Copies, which the function may change or keep: the runtime's memory holds weights, or is reused.
                arrays = [_at(request.inputs[i], static_shape(x.shape), x.dtype).copy() for i, x in enumerate(given)]
                _store(op.run(arrays, types), request.outputs)
                request.succeeded, arrays = True, []
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)


def _store(results: Sequence[Array], addresses: Any) -> None:
    for i, part in enumerate(part for result in results for part in _encode(result)):
        _at(addresses[i], part.shape, FLOAT64)[...] = part


def _at(address: int | None, shape: tuple[int, ...], dtype: DType) -> Array:
    """A view of a tensor of the runtime. An empty one has no address."""
    memory: Any = (
        (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address) if address else bytearray()
    )
    return np.frombuffer(memory, dtype).reshape(shape)


def _is_long(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def _encode(array: Array) -> list[Array]:
    return [array.view(INT64) >> 32, array.view(INT64) & 0xFFFFFFFF] if _is_long(array.dtype) else [array]


def _decode(onnx: Emitter, parts: Iterator[str], dtype: DType) -> str:
    name = next(parts)
    if _is_long(dtype):
        high, low = (onnx.node("Cast", part, to=INT64) for part in (name, next(parts)))
        name = onnx.node("Add", onnx.node("Mul", high, np.array(2**32)), low)
    return onnx.node("Cast", name, to=dtype)
