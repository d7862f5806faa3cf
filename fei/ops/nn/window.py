"""Sliding-window geometry, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fei.errors import ShapeError
from fei.graph.core import Symbol, lift
from fei.graph.symbolic_dim import Dim, exceeds, specialize
from fei.graph.validation import check_ints
from fei.ops.base.reshape import reshape
from fei.ops.base.size import DimSize, length
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.slicing import pad_axes, slice_axis

PerAxis: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = int | tuple[int | tuple[int, ...], ...]
PaddingLike: TypeAlias = int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Window:
    """A sliding window. Each field has one entry for each spatial axis, and `pads` holds (before, after) pairs."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]

    @classmethod
    def over(cls, x: Symbol, kernel: PerAxis, stride: PerAxis, pad: Padding, dilation: PerAxis = 1) -> "Window":
        """The window for input x, with each argument broadcast over the spatial axes."""
        rank = spatial_rank(x)
        pads = [per_axis(amount, 2, "each pad") for amount in per_axis(pad, rank, "pad")]
        return cls(
            per_axis(kernel, rank, "kernel"),
            per_axis(stride, rank, "stride"),
            tuple((before, after) for before, after in pads),
            per_axis(dilation, rank, "dilation"),
        )

    @property
    def spans(self) -> tuple[int, ...]:
        """The extent of the dilated kernel along each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    @property
    def is_pointwise(self) -> bool:
        """Whether each element of the padded image is a window of its own."""
        return set(self.kernel) | set(self.strides) == {1}

    def travel(self, image: Sequence[Dim]) -> list[Dim]:
        """How far the window can move along each axis of a padded image."""
        distances = [dim + sum(pad) - span for dim, pad, span in zip(image, self.pads, self.spans, strict=True)]
        if any(exceeds(0, distance) for distance in distances):
            raise ShapeError(f"a window of {self.spans} does not fit in {tuple(image)} with its padding")
        return distances

    def positions(self, image: Sequence[Dim]) -> tuple[Dim, ...]:
        """The spatial shape of the output."""
        return tuple(room // stride + 1 for room, stride in zip(self.travel(image), self.strides, strict=True))

    def leftover(self, image: Sequence[Dim]) -> tuple[int, ...]:
        """For each axis, the number of trailing elements of the padded image that no window covers."""
        counts = [room - room // stride * stride for room, stride in zip(self.travel(image), self.strides, strict=True)]
        specialize(*counts)
        if not all(isinstance(count, int) for count in counts):
            raise ShapeError("a strided window needs the image's size in advance here")
        return tuple(count for count in counts if isinstance(count, int))

    def image(self, positions: Sequence[Dim], leftover: Sequence[int]) -> tuple[Dim, ...]:
        """The spatial shape of the input, from that of the output."""
        axes = zip(positions, self.strides, self.spans, self.pads, leftover, strict=True)
        shape = tuple((count - 1) * stride + span - sum(pad) + left for count, stride, span, pad, left in axes)
        if any(isinstance(dim, int) and dim < 1 for dim in shape):
            raise ShapeError("the padding would remove the whole image")
        return shape

    def attributes(self) -> dict[str, Any]:
        """The window as ONNX attributes."""
        pads = [pad[side] for side in (0, 1) for pad in self.pads]
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": pads, "dilations": self.dilations}

    def taps(self, x: Symbol) -> Iterator[Symbol]:
        """For each kernel element, in row-major order, the strided slice of x that it is applied to."""
        padded = pad_axes(x, dict(enumerate(self.pads, 2)))
        for offsets in itertools.product(*map(range, self.kernel)):
            tap = padded
            for i, offset in enumerate(offsets):
                count = (length(padded, i + 2) - self.spans[i]) // self.strides[i] + 1
                tap = slice_axis(tap, i + 2, offset * self.dilations[i], count, self.strides[i])
            yield tap

    def tap_indices(self, padded: Sequence[DimSize]) -> Symbol:
        """(kernel elements, output positions): the flat index of what each reads in a padded image of these sizes."""
        offsets = starts = lift(0)
        for i, size in enumerate(padded):
            count = (size - self.spans[i]) // self.strides[i] + 1
            offsets = reshape(offsets, (-1, 1)) * size + Iota()(self.kernel[i]) * self.dilations[i]
            starts = reshape(starts, (-1, 1)) * size + Iota()(count) * self.strides[i]
        return reshape(offsets, (-1, 1)) + reshape(starts, -1)


def spatial_rank(x: Symbol) -> int:
    """The number of axes after (batch, channels), which must be 1, 2 or 3."""
    if not 3 <= x.ndim <= 5:
        raise ShapeError("it must be (batch, channels) followed by 1, 2 or 3 spatial axes")
    return x.ndim - 2


def per_axis(value: Any, rank: int, what: str) -> tuple[Any, ...]:
    """Broadcast an argument that is one number, or one for each axis, to a tuple of `rank` items."""
    if isinstance(value, int):
        return (value,) * rank
    if len(value) != rank:
        raise ShapeError(f"{what} is {value}, but it needs one number or {rank}")
    return tuple(value)


def check_window(
    kernel: int | Sequence[int], stride: int | Sequence[int], pad: PaddingLike
) -> tuple[PerAxis, PerAxis, Padding]:
    """Validate a layer's `kernel`, `stride` and `pad` arguments, and return them as operator attributes."""
    kernel, stride = check_ints(kernel, "kernel", 1), check_ints(stride, "stride", 1)
    if isinstance(pad, list | tuple):
        return kernel, stride, tuple(check_ints(amount, "pad", 0) for amount in pad)
    return kernel, stride, check_ints(pad, "pad", 0)
