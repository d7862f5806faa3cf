"""A tensor of a model that was exported with a batch of 1, for several samples at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from fei.errors import ShapeNotAgree
from fei.graph.core import Op, Symbol, lift
from fei.graph.symbolic_dim import differ
from fei.graph.types import Shape, TensorType
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import broadcast_to, reshape, transpose
from fei.ops.base.size import DimSize, dim_of, lengths, product
from fei.ops.tensor.dims import as_length
from fei.ops.tensor.slicing import concatenate, slice_axis, split_axis


class UnknownRows(Op):
    """One row on a leading axis, standing for a number of rows that is not known. It gives a type, but cannot run."""

    def infer(self, row: Symbol, count: Symbol) -> TensorType:
        return TensorType((dim_of(count), *row.shape[1:]), row.dtype)


def dims(shape: Sequence[DimSize]) -> Shape:
    """Lengths in a form that can be compared."""
    return tuple(size if isinstance(size, int) else dim_of(size) for size in shape)


def _elements(shape: Sequence[DimSize]) -> Shape:
    return dims([product(shape)])


def _joined_shape(shape: Sequence[DimSize], axis: int, count: DimSize) -> list[DimSize]:
    return [size * count if i == axis else size for i, size in enumerate(shape or [1])]


@dataclass(frozen=True, eq=False)
class Rows:
    """`tensor` is `count` rows, concatenated along `axis`. A row is what the file computes for one sample."""

    tensor: Symbol
    count: DimSize
    axis: int
    shape: Sequence[DimSize]  # of one row
    before: DimSize = 1  # the elements that came before the batch axis when a reshape took it away
    parts: Sequence[Symbol] = ()  # the separate rows, if they were computed that way

    @staticmethod
    def along(tensor: Symbol, count: DimSize, axis: int) -> Rows:
        """A tensor that holds rows already."""
        shape = lengths(tensor)
        shape[axis] = as_length(lift(shape[axis] // count))
        return Rows(tensor, count, axis, shape)

    @staticmethod
    def repeating(shared: Symbol, count: DimSize, axis: int) -> Rows:
        """The same tensor for every sample."""
        shape = lengths(shared)
        front, back = shape[:axis], shape[axis:]
        copies = broadcast_to(reshape(shared, [*front, 1, *back]), [*front, count, *back])
        return Rows(reshape(copies, _joined_shape(shape, axis, count)), count, axis, shape)

    @staticmethod
    def joining(parts: Sequence[Symbol], count: DimSize) -> Rows:
        """The inverse of `split`."""
        if len({part.shape for part in parts}) > 1:
            raise ShapeNotAgree(
                "the model was exported with a batch of 1, and the shape of this result differs from one sample to "
                "the next. Give it one sample at a time"
            )
        shape = lengths(parts[0])
        leading = [reshape(part, [1, *shape]) for part in parts]
        tensor = concatenate(leading) if isinstance(count, int) else UnknownRows()(leading[0], count)
        tensor = reshape(cast(tensor, parts[0].dtype), _joined_shape(shape, 0, count))
        return Rows(tensor, count, 0, shape, parts=parts)

    @property
    def ndim(self) -> int:
        """That of one row."""
        return len(self.shape)

    def split(self) -> Sequence[Symbol]:
        """Each row, or only the first if their number is not known."""
        if self.parts:
            return self.parts
        size = self.shape[self.axis] if self.shape else 1
        if not isinstance(self.count, int):
            return [reshape(slice_axis(self.tensor, self.axis, 0, size), self.shape)]
        return [reshape(part, self.shape) for part in split_axis(self.tensor, self.axis, [size] * self.count)]

    def reshaped(self, shape: Sequence[DimSize], axis: int = 0) -> Rows:
        """Each row in another shape, and the rows concatenated along `axis`."""
        if differ(*_elements(shape), *_elements(self.shape)):
            raise ShapeNotAgree(f"one sample of the shape {dims(self.shape)} does not fit the shape {dims(shape)}")
        x, count = self.tensor, self.count
        old, new = self.shape[: self.axis], shape[:axis]
        if _elements(old) != _elements(new):
            if _elements(old) != (1,):
                x = transpose(reshape(x, [product(old), count, product(self.shape[self.axis :])]), (1, 0, 2))
            if _elements(new) != (1,):
                x = transpose(reshape(x, [count, product(new), product(shape[axis:])]), (1, 0, 2))
        return Rows(reshape(x, _joined_shape(shape, axis, count)), count, axis, shape)

    def placed(self, shape: Sequence[DimSize], axis: int) -> Rows:
        """`reshaped`, onto `axis` only if that has the length 1, and otherwise onto axis 0, as a user expects rows."""
        is_free = 0 <= axis < len(shape) and dims(shape)[axis] == 1
        if (axis := axis if is_free else 0) == self.axis and dims(shape) == dims(self.shape):
            return self
        return self.reshaped(shape, axis)

    def following(self, shape: Sequence[DimSize]) -> Rows:
        """`reshaped`, with the rows on the axis that the stored 1 stands on, as in (time, 1, features)."""
        before = product([*self.shape[: self.axis], self.before])
        for axis, dim in enumerate(dims(shape)):
            if dim == 1 and _elements(shape[:axis]) == dims([before]):
                return self.reshaped(shape, axis)
        return replace(self.reshaped(shape), before=1 if dims(shape[:1]) == (1,) else before)
