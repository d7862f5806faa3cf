"""The geometry of a sliding window, which convolution and pooling share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fei.errors import ShapeNotAgree
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import Dim
from fei.graph.validation import check_ints
from fei.ops.base.size import length
from fei.ops.tensor.slicing import pad_axes, slice_axis

PerAxis: TypeAlias = int | tuple[int, ...]
Padding: TypeAlias = int | tuple[int | tuple[int, ...], ...]
PaddingLike: TypeAlias = int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. `pads` holds (before, after)."""

    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    dilations: tuple[int, ...]

    @classmethod
    def over(cls, x: Symbol, kernel: PerAxis, stride: PerAxis, pad: Padding, dilation: PerAxis = 1) -> "Window":
        """Spread a layer's settings over the spatial axes of its input."""
        rank = spatial_rank(x)
        pads = [per_axis(each, 2, "each pad") for each in per_axis(pad, rank, "pad")]
        return cls(
            per_axis(kernel, rank, "kernel"),
            per_axis(stride, rank, "stride"),
            tuple((before, after) for before, after in pads),
            per_axis(dilation, rank, "dilation"),
        )

    @property
    def spans(self) -> tuple[int, ...]:
        """How far the window reaches along each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True))

    def travel(self, image: Sequence[Dim]) -> list[Dim]:
        """How far the window can move along each axis of a padded image."""
        room = [dim + sum(pad) - span for dim, pad, span in zip(image, self.pads, self.spans, strict=True)]
        if any(isinstance(each, int) and each < 0 for each in room):
            raise ShapeNotAgree(f"a window of {self.spans} does not fit in {tuple(image)} with its padding")
        return room

    def positions(self, image: Sequence[Dim]) -> tuple[Dim, ...]:
        """The spatial shape of the output."""
        return tuple(room // stride + 1 for room, stride in zip(self.travel(image), self.strides, strict=True))

    def leftover(self, image: Sequence[Dim]) -> tuple[int, ...]:
        """The trailing elements of a padded image that no window reaches."""
        left = [room - room // stride * stride for room, stride in zip(self.travel(image), self.strides, strict=True)]
        if not all(isinstance(each, int) for each in left):
            raise ShapeNotAgree("a strided window needs the image's size in advance here")
        return tuple(each for each in left if isinstance(each, int))

    def image(self, positions: Sequence[Dim], leftover: Sequence[int]) -> tuple[Dim, ...]:
        """The spatial shape of the input, from that of the output."""
        axes = zip(positions, self.strides, self.spans, self.pads, leftover, strict=True)
        shape = tuple((count - 1) * stride + span - sum(pad) + left for count, stride, span, pad, left in axes)
        if any(isinstance(dim, int) and dim < 1 for dim in shape):
            raise ShapeNotAgree("the padding would remove the whole image")
        return shape

    def attributes(self) -> dict[str, Any]:
        """As ONNX spells it."""
        pads = [pad[side] for side in (0, 1) for pad in self.pads]
        return {"kernel_shape": self.kernel, "strides": self.strides, "pads": pads, "dilations": self.dilations}

    def taps(self, x: Symbol) -> Iterator[Symbol]:
        """What each element of the window sees as it slides over x, in row-major order."""
        padded = pad_axes(x, dict(enumerate(self.pads, 2)))
        for offsets in itertools.product(*map(range, self.kernel)):
            tap = padded
            for i, offset in enumerate(offsets):
                count = (length(padded, i + 2) - self.spans[i]) // self.strides[i] + 1
                tap = slice_axis(tap, i + 2, offset * self.dilations[i], count, self.strides[i])
            yield tap


def spatial_rank(x: Symbol) -> int:
    """How many axes follow (batch, channels)."""
    if not 3 <= x.ndim <= 5:
        raise ShapeNotAgree("it must be (batch, channels) followed by 1, 2 or 3 spatial axes")
    return x.ndim - 2


def per_axis(value: Any, rank: int, what: str) -> tuple[Any, ...]:
    """A setting given once or for each axis, as one for each axis."""
    if isinstance(value, int):
        return (value,) * rank
    if len(value) != rank:
        raise ShapeNotAgree(f"{what} is {value}, but it needs one number or {rank}")
    return tuple(value)


def as_padding(pad: PaddingLike) -> Padding:
    """The `pad` argument as a setting: one number, or one for each axis, which may be (before, after)."""
    return (
        tuple(check_ints(each, "pad", 0) for each in pad)
        if isinstance(pad, list | tuple)
        else check_ints(pad, "pad", 0)
    )
