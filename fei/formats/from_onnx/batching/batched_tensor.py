"""`Batched`: the values that one tensor of a batch-1 model takes for several samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fei.errors import ShapeError
from fei.graph.core import Op, Symbol, lift
from fei.graph.symbolic_dim import differ
from fei.graph.types import Shape, TensorType
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape, transpose
from fei.ops.base.size import DimSize, dim_of, lengths, product
from fei.ops.tensor.dims import as_length
from fei.ops.tensor.slicing import concatenate, slice_axis, split_axis


class SymbolicBatch(Op):
    """A stack of a symbolic number of samples, given the first. It has a shape rule, but cannot run."""

    def infer(self, sample: Symbol, count: Symbol) -> TensorType:
        return TensorType((dim_of(count), *sample.shape[1:]), sample.dtype)


def dims(shape: Sequence[DimSize]) -> Shape:
    """Dimension sizes in a form that can be compared."""
    return tuple(size if isinstance(size, int) else dim_of(size) for size in shape)


def _elements(shape: Sequence[DimSize]) -> Shape:
    return dims([product(shape)])


def _joined_shape(shape: Sequence[DimSize], axis: int, count: DimSize) -> list[DimSize]:
    return [size * count if i == axis else size for i, size in enumerate(shape or [1])]


@dataclass(frozen=True, eq=False)
class Batched:
    """A batched tensor, as in vmap: `tensor` holds `count` samples, concatenated along `axis`."""

    tensor: Symbol
    count: DimSize
    axis: int
    shape: Sequence[DimSize]  # of one sample
    before: DimSize = 1  # the size of the axes before the batch axis, if a reshape removed that axis
    parts: Sequence[Symbol] = ()  # the separate samples, if they were computed one by one

    @staticmethod
    def along(tensor: Symbol, count: DimSize, axis: int) -> Batched:
        """Wrap a tensor that already holds `count` samples along `axis`."""
        shape = lengths(tensor)
        shape[axis] = as_length(lift(shape[axis] // count))
        return Batched(tensor, count, axis, shape)

    @staticmethod
    def broadcast(shared: Symbol, count: DimSize, axis: int) -> Batched:
        """Repeat an unbatched tensor for every sample."""
        shape = lengths(shared)
        front, back = shape[:axis], shape[axis:]
        copies = broadcast_to(reshape(shared, [*front, 1, *back]), [*front, count, *back])
        return Batched(reshape(copies, _joined_shape(shape, axis, count)), count, axis, shape)

    @staticmethod
    def from_samples(parts: Sequence[Symbol], count: DimSize) -> Batched:
        """The inverse of `split`."""
        if len({part.shape for part in parts}) > 1:
            raise ShapeError(
                "the model was exported with a batch of 1, and the shape of this result differs from one sample to "
                "the next. Give it one sample at a time"
            )
        shape = lengths(parts[0])
        leading = [reshape(part, [1, *shape]) for part in parts]
        tensor = concatenate(leading) if isinstance(count, int) else SymbolicBatch()(leading[0], count)
        tensor = reshape(cast(tensor, parts[0].dtype), _joined_shape(shape, 0, count))
        return Batched(tensor, count, 0, shape, parts=parts)

    @property
    def ndim(self) -> int:
        """The rank of one sample."""
        return len(self.shape)

    def split(self) -> Sequence[Symbol]:
        """The separate samples, or only the first if their number is symbolic."""
        if self.parts:
            return self.parts
        size = self.shape[self.axis] if self.shape else 1
        if not isinstance(self.count, int):
            return [reshape(slice_axis(self.tensor, self.axis, 0, size), self.shape)]
        return [reshape(part, self.shape) for part in split_axis(self.tensor, self.axis, [size] * self.count)]

    def reshaped(self, shape: Sequence[DimSize], axis: int = 0) -> Batched:
        """Reshape each sample to `shape`, and concatenate the samples along `axis`."""
        if differ(*_elements(shape), *_elements(self.shape)):
            raise ShapeError(f"one sample of the shape {dims(self.shape)} does not fit the shape {dims(shape)}")
        x, count = self.tensor, self.count
        old, new = self.shape[: self.axis], shape[:axis]
        if _elements(old) != _elements(new):
            if _elements(old) != (1,):
                x = transpose(reshape(x, [product(old), count, product(self.shape[self.axis :])]), (1, 0, 2))
            if _elements(new) != (1,):
                x = transpose(reshape(x, [count, product(new), product(shape[axis:])]), (1, 0, 2))
        return Batched(reshape(x, _joined_shape(shape, axis, count)), count, axis, shape)

    def placed(self, shape: Sequence[DimSize], axis: int) -> Batched:
        """Like `reshaped`, but falls back to axis 0, where users expect the batch, unless `axis` has size 1."""
        is_free = 0 <= axis < len(shape) and dims(shape)[axis] == 1
        if (axis := axis if is_free else 0) == self.axis and dims(shape) == dims(self.shape):
            return self
        return self.reshaped(shape, axis)

    def reshaped_tracking(self, shape: Sequence[DimSize]) -> Batched:
        """Like `reshaped`, onto the axis where the file's batch of 1 lands, as in (time, 1, features)."""
        before = product([*self.shape[: self.axis], self.before])
        for axis, dim in enumerate(dims(shape)):
            if dim == 1 and _elements(shape[:axis]) == dims([before]):
                return self.reshaped(shape, axis)
        return replace(self.reshaped(shape), before=1 if dims(shape[:1]) == (1,) else before)
