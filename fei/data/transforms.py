"""Input transforms that configs can name and that are saved with the model."""

import dataclasses
import functools
import json
import math
import operator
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
_LUMA = np.array([0.299, 0.587, 0.114])  # the brightness of red, green and blue, by ITU-R BT.601
_CROP_ATTEMPTS = 10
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


@TRANSFORMS.register("random_resized_crop")
@dataclass
class random_resized_crop(Transform):
    """Cut a random box from each image and resize it bilinearly, as in Inception (Szegedy et al., 2015).

    Maps (N, C, H, W) to (N, C, height, width). In evaluation it cuts `size` from the centre, without resizing.

    Args:
        size: The result's (height, width), or one number for both, at most the images'. By default, the images'.
        area: The least and the greatest share of the image that the box covers.
        aspect: The least and the greatest ratio of the box's width to its height, drawn log-uniformly.

    Example:
        >>> images = fei.data.ArrayDataset({"data": np.ones((2, 3, 8, 8))})
        >>> next(images.transform(fei.data.random_resized_crop(6, area=(0.5, 1))).batches())["data"].shape
        (2, 3, 6, 6)
    """

    size: int | tuple[int, int] | None = None
    area: tuple[float, float] = (0.08, 1.0)
    aspect: tuple[float, float] = (3 / 4, 4 / 3)
    draws: ClassVar[int] = 2 + 2 * _CROP_ATTEMPTS

    def __post_init__(self) -> None:
        self.size = None if self.size is None else check_image_size(self.size)
        self.area, self.aspect = _range("area", self.area), _range("aspect", self.aspect)
        if self.area[1] > 1:
            raise BadArgument(f"area is a share of the image, at most 1, not {self.area[1]}.")

    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        _check_images("random_resized_crop", values)
        height, width = check_image_size(self.size or values.shape[-2:])
        spare = np.subtract(values.shape[-2:], (height, width))
        if spare.min() < 0:
            raise DataError(
                f"random_resized_crop cannot cut {height, width} from images of shape {values.shape[1:]}. "
                "Images are channels first. Use a smaller size, or load larger images."
            )
        dtype = values.dtype if values.dtype.kind == "f" else np.float32
        if draws is None:
            top, left = spare // 2
            return np.ascontiguousarray(values[..., top : top + height, left : left + width], dtype)
        result = np.empty((*values.shape[:-2], height, width), dtype)
        for image, resized, numbers in zip(values, result, draws, strict=True):
            box = image[..., *self._box(values.shape[-2], values.shape[-1], numbers)].astype(dtype)
            resized[...] = _resample(_resample(box, width, -1), height, -2)
        return result

    def _box(self, rows: int, columns: int, draws: NDArray[np.float64]) -> tuple[slice, slice]:
        """The first drawn box that fits in the image, or else the largest one with an allowed aspect."""
        (least, most), (narrowest, widest) = self.area, self.aspect
        for for_area, for_aspect in draws[2:].reshape(-1, 2):
            area = rows * columns * (least + (most - least) * for_area)
            aspect = narrowest * (widest / narrowest) ** for_aspect
            height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < height <= rows and 0 < width <= columns:
                break
        else:
            height, width = min(rows, math.ceil(columns / narrowest)), min(columns, math.ceil(rows * widest))
        top, left = int(draws[0] * (rows - height + 1)), int(draws[1] * (columns - width + 1))
        return slice(top, top + height), slice(left, left + width)


def _resample(values: NDArray[Any], length: int, axis: int) -> NDArray[Any]:
    """Resize a negative axis with a triangle filter, widened when shrinking, as Pillow's bilinear filter is."""
    scale = values.shape[axis] / length
    radius, centres = max(scale, 1), (np.arange(length) + 0.5) * scale - 0.5
    taps = np.floor(centres - radius).astype(np.intp) + np.arange(1, math.ceil(2 * radius) + 1)[:, np.newaxis]
    weights = np.maximum(0, radius - abs(taps - centres)) * ((taps >= 0) & (taps < values.shape[axis]))
    weights = (weights / weights.sum(axis=0)).astype(values.dtype).reshape(*taps.shape, *[1] * (-1 - axis))
    terms = [values.take(tap, axis, mode="clip") for tap in taps]
    for term, weight in zip(terms, weights, strict=True):
        term *= weight
    return np.asarray(functools.reduce(operator.iadd, terms))


@TRANSFORMS.register("color_jitter")
@dataclass
class color_jitter(Transform):
    """Change the colours of images of shape (N, 1 or 3, H, W) in [0, 1] at random. In evaluation nothing changes.

    The four changes are applied in this order, as one affine map of each pixel, and the result is clipped to [0, 1].

    Args:
        brightness, contrast, saturation: Each scales a pixel's distance from something by a factor between
            `max(0, 1 - x)` and `1 + x`: from black, from the image's mean gray, and from the pixel's own gray.
        hue: The greatest rotation of colours about the gray axis, in turns, up to 0.5.

    Example:
        >>> jitter = fei.data.color_jitter(brightness=0.5)
        >>> jitter(np.full((1, 1, 1, 1), 0.5), draws=np.zeros((1, 4))).round(6).item()
        0.25
    """

    brightness: float = 0.2
    contrast: float = 0.2
    saturation: float = 0.2
    hue: float = 0.0
    draws: ClassVar[int] = 4

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise BadArgument(f"{name} must be a number from 0 up, not {value!r:.80}.")
        if self.hue > 0.5:
            raise BadArgument(f"hue is in turns, from 0 to 0.5, not {self.hue}.")

    def __call__(self, values: NDArray[Any], draws: Draws = None) -> NDArray[Any]:
        if values.ndim != 4 or values.shape[1] not in (1, 3):
            raise DataError(f"color_jitter needs images of shape (1 or 3, height, width), not {values.shape[1:]}.")
        if draws is None:
            return values
        if values.dtype.kind != "f" or values.min() < -1e-3 or values.max() > 1 + 1e-3:
            raise DataError("color_jitter needs float pixels from 0 to 1. Put it before normalize, and before map.")
        spread = np.array([self.brightness, self.contrast, self.saturation])
        least = np.maximum(0, 1 - spread)
        factors, angles = least + (1 + spread - least) * draws[:, :3], 2 * np.pi * self.hue * (2 * draws[:, 3] - 1)
        pixels = values.reshape(*values.shape[:2], -1)
        luma = _LUMA if values.shape[1] == 3 else np.ones(1)
        result = np.empty(pixels.shape, values.dtype)
        for image, out, (brightness, contrast, saturation), angle in zip(pixels, result, factors, angles, strict=True):
            matrix = saturation * np.eye(len(luma)) + (1 - saturation) * luma
            if len(luma) == 3:
                matrix = _hue_rotation(angle) @ matrix
            np.matmul((brightness * contrast * matrix).astype(out.dtype), image, out=out)
            # The matrix leaves gray as it is, so the offset that contrast adds need not pass through it.
            out += float(brightness * (1 - contrast) * luma @ image.mean(axis=1))
            out.clip(0, 1, out=out)
        return result.reshape(values.shape)


def _hue_rotation(angle: float) -> NDArray[np.float64]:
    """The rotation of RGB about (1, 1, 1), by Rodrigues' formula. A third of a turn makes red green."""
    cross = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    return np.asarray(np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross)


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


def _range(name: str, value: Any) -> tuple[float, float]:
    ends = _numbers(name, value)
    if len(ends) != 2 or not 0 < ends[0] <= ends[1]:
        raise BadArgument(f"{name} must be two positive numbers, the smaller first, not {value!r:.80}.")
    return ends[0], ends[1]


def _numbers(name: str, value: Any) -> list[float]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.ndim > 1 or not array.size or not np.isfinite(array).all():
        raise BadArgument(f"{name} must be a finite number or a list of them, not {value!r:.80}.")
    return [float(number) for number in array.ravel()]
