"""The settings that prepare images, and the loader that applies them to a batch in threads."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fei.data.io.errors import reading
from fei.data.io.image import FILTERS, Pixels, decode_pixels
from fei.data.prefetch import map_in_threads
from fei.data.transforms import normalize
from fei.data.validation import check_image_size
from fei.errors import BadArgument, suggest

CACHE_BYTES = 256 << 20  # for each source
_ENTRY_BYTES = 512  # what Python needs to keep an image, beside its pixels
_MAX_THREADS = 8  # each holds one image at its full size
#: The settings that `preprocessing` leaves out when they have these values. docs/data.md says what each one means.
DEFAULTS = {"resize": None, "interpolation": "bilinear", "crop_rounding": "down", "mean": None, "std": None}
_CHOICES = {"interpolation": FILTERS, "crop_rounding": ("down", "even")}


def image_settings(given: Mapping[str, Any], like: Mapping[str, Any], first: Callable[[], Pixels]) -> dict[str, Any]:
    """Resolve each setting: as given, else as in `like`, else the default. The default size is the first image's."""
    given = {key: value for key, value in given.items() if value is not None}
    settings = {key: like.get(key, default) for key, default in (DEFAULTS | {"size": None, "channels": 3}).items()}
    settings |= given
    if settings["channels"] not in (1, 3):
        raise BadArgument(f"channels must be 1 for gray or 3 for colour, not {settings['channels']!r:.80}.")
    for key, choices in _CHOICES.items():
        if settings[key] not in choices:
            raise BadArgument(f"there is no {key} {settings[key]!r:.80}. {suggest(str(settings[key]), choices)}")
    resize, channels = settings["resize"], int(settings["channels"])
    sides = given["size"] if "size" in given else like.get("size") or resize or first().values.shape[1:]
    size = list(check_image_size(sides))
    if resize is not None:
        resize = _resize(resize, size, size if "resize" in given else like["size"])
    settings |= {"resize": resize} | _normalization(settings["mean"], settings["std"], channels)
    stated = {key: settings[key] for key, default in DEFAULTS.items() if settings[key] != default}
    return {"size": size, "channels": channels, **stated}


def _resize(resize: Any, size: list[int], for_size: list[int]) -> int | list[int] | None:
    """Check a `resize` that was meant for another size, and scale it so that the crop keeps the same share."""
    sides = list(check_image_size(resize, "resize"))
    is_pair = isinstance(resize, tuple | list)
    if is_pair:
        sides = [side * new // old for side, new, old in zip(sides, size, for_size, strict=True)]
    else:
        sides = [sides[0] * max(size) // max(for_size)] * 2
    if sides[0] < size[0] or sides[1] < size[1]:
        raise BadArgument(f"images that are resized to {resize} are too small for a crop of size {size}.")
    return (None if sides == size else sides) if is_pair else sides[0]


def _normalization(mean: Any, std: Any, channels: int) -> dict[str, Any]:
    checked = normalize(0 if mean is None else mean, 1 if std is None else std)
    if not {np.size(checked.mean), np.size(checked.std)} <= {1, channels}:
        raise BadArgument(f"mean and std must each be one number, or one for each of the {channels} channels.")
    mean, std = (np.broadcast_to(values, channels).tolist() for values in (checked.mean, checked.std))
    return {"mean": None, "std": None} if {*mean} == {0} and {*std} == {1} else {"mean": mean, "std": std}


class ImageLoader:
    """Decodes, resizes and crops images. With `keeps`, the first `CACHE_BYTES` of the results are kept."""

    def __init__(self, settings: Mapping[str, Any], keeps: bool) -> None:
        self._settings = {key: value for key, value in settings.items() if key not in ("mean", "std")}
        self._cache: dict[str, tuple[object, Pixels]] = {}
        self._room = CACHE_BYTES if keeps else 0

    def load(self, images: Sequence[tuple[Path | bytes, str]]) -> NDArray[np.float32]:
        """Turn (file or content, unique name) pairs into an array (N, channels, height, width) in [0, 1]."""
        decoded = map_in_threads(lambda image: self._pixels(*image), images, min(os.cpu_count() or 1, _MAX_THREADS))
        batch = np.empty((len(images), self._settings["channels"], *self._settings["size"]), np.float32)
        for row, pixels in zip(batch, decoded, strict=True):
            np.divide(pixels.values, np.float32(pixels.brightest), out=row, dtype=np.float32)
        return batch

    def _pixels(self, source: Path | bytes, name: str) -> Pixels:
        with reading(name, "an image"):
            version = hash(source) if isinstance(source, bytes) else ((s := source.stat()).st_mtime_ns, s.st_size)
        kept = self._cache.get(name)
        if kept and kept[0] == version:
            return kept[1]
        pixels = decode_pixels(source, name, **self._settings)
        if (cost := pixels.values.nbytes + _ENTRY_BYTES) <= self._room:
            self._room -= cost
            self._cache[name] = version, pixels
        return pixels
