"""Buffers that hold parameters and other state, on the host or on a GPU."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fei.backend import cuda
from fei.backend.ort import explained, open_session, runtime, session_options
from fei.backend.packed_array import PackedArray
from fei.errors import BadInitValue
from fei.filesystem import release_pages
from fei.graph.onnx.emitter import Emitter
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.tracer import Tracer
from fei.graph.types import FLOAT32, INT64, Array, DType, TensorType, static_shape

_CACHE_LINE = 64


class Buffer(abc.ABC):
    """A zero-initialized tensor that persists across runs. `gpu` is the index of its GPU, or None on the host."""

    type: TensorType
    gpu: int | None
    version = 0  # grows with each write, and with each optimizer update
    row_change: tuple[int, Sequence[Array]] = (0, ())  # a version, and the only rows in which it differs from the last

    @abc.abstractmethod
    def view(self) -> Array:
        """The contents, without a copy where possible. Valid only until the next step."""

    @abc.abstractmethod
    def write(self, values: ArrayLike) -> None:
        """Replace the contents."""

    def read(self) -> Array:
        """A copy that the caller owns."""
        return self.view().copy()

    def read_rows(self, ids: Array) -> Array:
        """A copy of some rows of a matrix."""
        return self.view().take(ids, 0)

    def write_rows(self, ids: Array, values: Array) -> None:
        """Overwrite some rows of a matrix in place, as an update does. A negative id is skipped."""
        raise NotImplementedError

    def stored(self) -> Array | PackedArray:
        """The contents in the form that they are held in, to bind elsewhere."""
        return self.view()

    def can_hold(self, values: Array) -> bool:
        """Whether writing these values, of the buffer's type, would keep them exactly."""
        return True

    def new_like(self, values: ArrayLike | None = None) -> "Buffer":
        """A new buffer of the same type, on the same device."""
        return allocate(static_shape(self.type.shape), self.type.dtype, values, self.gpu)


def allocate(shape: tuple[int, ...], dtype: DType, values: ArrayLike | None, gpu: int | None) -> Buffer:
    """A buffer on that GPU, or on the host."""
    return HostBuffer(shape, dtype, values) if gpu is None else GpuBuffer(shape, dtype, values, gpu)


class HostBuffer(Buffer):
    """A buffer in host memory. Its address never changes, so each compiled step binds to it only once."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, values: ArrayLike | None = None) -> None:
        self.type, self.gpu = TensorType(shape, dtype), None
        size = math.prod(shape) * dtype.itemsize
        memory = np.zeros(size + _CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % _CACHE_LINE
        self._array = memory[start : start + size].view(dtype).reshape(shape)
        if values is not None:
            self.write(values)

    @classmethod
    def packed(cls, types: Mapping[str, TensorType]) -> tuple[Array, dict[str, Buffer]]:
        """One flat vector, and a buffer for each type that is a view into it. All types must have the same dtype."""
        dtype, shapes = next(iter(types.values())).dtype, [static_shape(type.shape) for type in types.values()]
        starts = np.cumsum([0, *(-(-math.prod(shape) // 16) * 16 for shape in shapes)])  # cache-line aligned
        vector = cls((int(starts[-1]),), dtype).view()
        buffers: dict[str, Buffer] = {}
        for name, shape, start in zip(types, shapes, starts, strict=False):
            buffer = buffers[name] = cls((), dtype)
            buffer.type, buffer._array = types[name], vector[start : start + math.prod(shape)].reshape(shape)
        return vector, buffers

    @classmethod
    def adopting(cls, array: Array) -> "HostBuffer":
        """A buffer whose memory is a contiguous array's own."""
        buffer = cls((), array.dtype)
        buffer.type, buffer._array = TensorType(array.shape, array.dtype), array
        return buffer

    def view(self) -> Array:
        return self._array

    def write(self, values: ArrayLike) -> None:
        self._array[...] = values
        self.version += 1

    def write_rows(self, ids: Array, values: Array) -> None:
        self._array[ids[ids >= 0]] = values[ids >= 0]


class GpuBuffer(Buffer):
    """A double buffer in GPU memory.

    A step reads `value` and writes the next value to `spare`, since an update in place would be a race. The two are
    then swapped.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, values: ArrayLike | None, gpu: int) -> None:
        self.type, self.gpu = TensorType(shape, dtype), gpu
        self.value = gpu_memory(shape, dtype, gpu)
        self.write(0 if values is None else values)

    @functools.cached_property
    def spare(self) -> Any:
        """A second block of memory, which only state that is updated needs."""
        assert self.gpu is not None
        return gpu_memory(static_shape(self.type.shape), self.type.dtype, self.gpu)

    def view(self) -> Array:
        array: Array = self.value.numpy()
        return array

    def write(self, values: ArrayLike) -> None:
        array = np.broadcast_to(np.asarray(values, self.type.dtype), static_shape(self.type.shape))
        self.version += 1
        if array.size:
            self.value.update_inplace(np.asarray(array, order="C"))

    def read_rows(self, ids: Array) -> Array:
        rows: Array = self._run(self._gather, [ids[:, None]], None).copy_outputs_to_cpu()[0]
        return rows

    def write_rows(self, ids: Array, values: Array) -> None:
        # ScatterND copies the table to its output first, unless the two are the same memory.
        self._run(self._scatter, [ids[ids >= 0, None], values[ids >= 0]], self.value)

    @functools.cached_property
    def _gather(self) -> Any:
        return self._row_session("GatherND")

    @functools.cached_property
    def _scatter(self) -> Any:
        return self._row_session("ScatterND")

    def _row_session(self, op_type: str) -> Any:
        onnx, count = Emitter(), SymbolicDim("count")
        ids, rows = TensorType((count, 1), INT64), self.type._replace(shape=(count, *self.type.shape[1:]))
        *inputs, result = (self.type, ids, rows, self.type) if op_type == "ScatterND" else (self.type, ids, rows)
        model = onnx.model({onnx.node(op_type, *(Tracer().input("x", type) for type in inputs)): result})
        return open_session(model.SerializeToString(), session_options(1), cuda.PROVIDER, {"device_id": str(self.gpu)})

    def _run(self, session: Any, arrays: Sequence[Array], output: Any) -> Any:
        """Runs a session on the table and some arrays. Without an `output`, the runtime allocates one on the host."""
        binding, (table, *inputs), (result,) = session.io_binding(), session.get_inputs(), session.get_outputs()
        with explained("the runtime failed"):
            binding.bind_ortvalue_input(table.name, self.value)
            for declared, array in zip(inputs, arrays, strict=True):
                binding.bind_cpu_input(declared.name, array)
            if output is None:
                binding.bind_output(result.name)
            else:
                binding.bind_ortvalue_output(result.name, output)
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        return binding


class PackedBuffer(Buffer):
    """A frozen float32 matrix that is held in a smaller form. Steps read its `parts`, as the inputs of `array.op`."""

    def __init__(self, array: PackedArray, gpu: int | None) -> None:
        self.type, self.gpu = TensorType(array.shape, FLOAT32), gpu
        self.parts: list[Buffer]
        if array.is_quantized and gpu is None:  # codes never change, so they need no copy
            self.parts = [HostBuffer.adopting(part) for part in array.parts]
        else:
            self.parts = [_copied(part, gpu) for part in array.parts]
        self.array = dataclasses.replace(array, parts=tuple(x.view() for x in self.parts)) if gpu is None else array

    def view(self) -> Array:
        return np.asarray(self.array)

    def read(self) -> Array:
        return self.view()

    def stored(self) -> PackedArray:
        return self.array

    def can_hold(self, values: Array) -> bool:
        with np.errstate(over="ignore"):
            held = self.view() if self.array.is_quantized else values.astype(self.parts[0].type.dtype).astype(FLOAT32)
        return np.array_equal(held, values, equal_nan=True)

    def write(self, values: ArrayLike) -> None:
        if not self.can_hold(np.asarray(values, FLOAT32)):
            raise BadInitValue(f"a frozen weight that is stored as {self.array.op.storage} cannot hold its new values.")
        if not self.array.is_quantized:
            self.parts[0].write(np.asarray(values, FLOAT32))
        self.version += 1


def commit(changes: Sequence[Callable[[], None]]) -> None:
    """Makes all the changes to some buffers, even after Ctrl-C. Each must be safe to repeat."""
    try:
        for change in changes:
            change()
    except KeyboardInterrupt:
        commit(changes)  # never leave the weights half updated
        raise


def allocate_frozen(array: PackedArray, gpu: int | None) -> Buffer:
    """A buffer that keeps a matrix as it is stored. For a GPU, half floats are widened."""
    if gpu is None or array.is_quantized:
        return PackedBuffer(array, gpu)
    return allocate(array.shape, FLOAT32, array, gpu)


def _copied(array: Array, gpu: int | None) -> Buffer:
    buffer = allocate(array.shape, array.dtype, array, gpu)
    release_pages(array)
    return buffer


def gpu_memory(shape: tuple[int, ...], dtype: DType, gpu: int) -> Any:
    """Allocates an uninitialized ONNX Runtime tensor on a GPU."""
    with explained(f"cuda:{gpu} has no room for a tensor of the shape {shape}"):
        return runtime().OrtValue.ortvalue_from_shape_and_type(list(shape), dtype, "cuda", gpu)
