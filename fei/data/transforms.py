"""Input transforms that configs can name and that are saved with the model."""

import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices, Visit
from fei.data.validation import check_image_size
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int
from fei.registry import Registry

Draws = NDArray[np.float64] | None
TRANSFORMS: "Registry[Transform]" = Registry("transform")


class Transform(ABC):
    """The base class of transforms. A subclass is a dataclass of JSON values, registered in `TRANSFORMS`.

    Example:
        >>> class negate(fei.data.Transform):
        ...     def __call__(self, values, draws=None):
        ...         return -values
        >>> negate()(np.array([1, 2]))
        array([-1, -2])
    """

    #: The number of random values needed per row.
    draws: ClassVar[int] = 0

    @abstractmethod
    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        """Return the transformed batch.

        Args:
            values: The input, shape (N, ...).
            draws: Uniform numbers in [0, 1) of shape (N, self.draws), or None in evaluation.
        """


@TRANSFORMS.register("random_crop")
@dataclass
class random_crop(Transform):
    """Zero-pad images and crop them at a random position, or at the centre in evaluation.

    Maps (N, C, H, W) to (N, C, height, width).

    Args:
        size: The crop's (height, width), or one number for both.
        pad: The number of zeros added on each side first.

    Example:
        >>> fei.data.random_crop(6, pad=1)(np.ones((2, 3, 8, 8))).shape
        (2, 3, 6, 6)
    """

    size: int | tuple[int, int]
    pad: int = 0
    draws: ClassVar[int] = 2

    def __post_init__(self) -> None:
        self.size = check_image_size(self.size)
        self.pad = check_int(self.pad, "pad", minimum=0)

    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        _check_images("random_crop", values)
        size = check_image_size(self.size)
        spare = np.array(values.shape[-2:]) + 2 * self.pad - size
        if spare.min() < 0:
            raise DataError(
                f"random_crop cannot cut {size} from images of shape {values.shape[1:]} with pad={self.pad}. "
                "Images are channels first. Use a smaller size, or more padding."
            )
        padded = np.pad(values, [(0, 0)] * (values.ndim - 2) + [(self.pad, self.pad)] * 2)
        top, left = spare // 2 if draws is None else (draws * (spare + 1)).astype(np.intp).T
        windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(-2, -1))
        return np.ascontiguousarray(windows[np.arange(len(values)), ..., top, left, :, :])


@TRANSFORMS.register("random_flip")
@dataclass
class random_flip(Transform):
    """Flip images of shape (N, C, H, W) horizontally at random. In evaluation none is flipped.

    Args:
        probability: The probability that an image is flipped.

    Example:
        >>> images = fei.data.ArrayDataset({"data": [[[[1, 2, 3]]]]}).transform(fei.data.random_flip(1.0))
        >>> next(images.batches())["data"].tolist()
        [[[[3, 2, 1]]]]
    """

    probability: float = 0.5
    draws: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if not isinstance(self.probability, int | float) or not 0 <= self.probability <= 1:
            raise BadArgument(f"probability must be a number from 0 to 1, not {self.probability!r:.80}.")

    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        _check_images("random_flip", values)
        if draws is None:
            return values
        chosen = draws[:, 0] < self.probability
        flipped = values.copy()
        flipped[chosen] = values[chosen, ..., ::-1]
        return flipped


@TRANSFORMS.register("normalize")
@dataclass
class normalize(Transform):
    """Compute `(x - mean) / std` on inputs of shape (N, C, ...).

    Args:
        mean: One number, or one per channel.
        std: One positive number, or one per channel.

    Example:
        >>> fei.data.normalize([1, 2], 2)(np.array([[3.0, 8.0]])).tolist()
        [[1.0, 3.0]]
    """

    mean: float | list[float]
    std: float | list[float]

    def __post_init__(self) -> None:
        self.mean, self.std = _numbers("mean", self.mean), _numbers("std", self.std)
        if min(self.std) <= 0:
            raise BadArgument(f"std must be above 0, not {min(self.std)}.")

    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        dtype: Any = np.float64 if values.dtype == np.float64 else np.float32
        mean, std = (np.array(x, dtype).reshape(-1, *[1] * (values.ndim - 2)) for x in (self.mean, self.std))
        channels = values.shape[1] if values.ndim > 1 else 1
        if not {len(mean), len(std)} <= {1, channels}:
            raise DataError(
                f"normalize has {len(mean)} means and {len(std)} deviations, but rows of shape {values.shape[1:]} "
                f"have {channels} channels. Give one number, or one for each channel."
            )
        return np.asarray((values.astype(dtype, copy=False) - mean) / std)


def describe(transform: Transform) -> dict[str, Any]:
    """Return a transform in config form: `{name: {arguments}}`."""
    name = TRANSFORMS.name_of(type(transform))
    if name is None or not dataclasses.is_dataclass(transform):
        raise BadArgument(
            f"transform takes registered transforms, such as fei.data.random_flip(), not {transform!r:.80}. "
            "For a function of batches, use map."
        )
    return {name: json.loads(json.dumps(dataclasses.asdict(transform)))}


def apply(transforms: Sequence[Transform], batch: Batch, rows: Indices, visit: Visit, first_stream: int) -> Batch:
    """Apply transforms to the batch's "data", or else to its first array. Each has its own RNG stream."""
    arrays: dict[Any, NDArray[Any]] = dict(batch) if isinstance(batch, dict) else dict(enumerate(batch))
    key = "data" if "data" in arrays else next(iter(arrays))
    for stream, transform in enumerate(transforms, first_stream):
        draws = visit.draws(rows, stream, transform.draws) if visit.random else None
        arrays[key] = transform(arrays[key], draws)
    return arrays if isinstance(batch, dict) else tuple(arrays.values())


def _check_images(name: str, values: NDArray[Any]) -> None:
    if values.ndim < 3:
        raise DataError(f"{name} needs images of shape (channels, height, width), not rows of {values.shape[1:]}.")


def _numbers(name: str, value: Any) -> list[float]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise BadArgument(f"{name} must be a finite number or a list of them, not {value!r:.80}.")
    return [float(number) for number in array.ravel()]
