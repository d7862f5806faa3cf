"""How a pretrained model's images are prepared, as transformers' and timm's configs state it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.errors import ModelFileError

_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers for them
# For each of transformers' processors: whether a single size is the shorter side, and its defaults.
_PROCESSORS: dict[str, tuple[bool, dict[str, Any]]] = {
    "ViT": (False, {"size": 224, "resample": 2}),
    "DeiT": (False, {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224}),
    "Bit": (True, {"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224}),
    "ConvNext": (True, {"size": 384, "resample": 3, "crop_pct": 0.875}),
}
_USUAL = {"vit": "ViT", "dinov2": "Bit", "resnet": "ConvNext"}


@dataclass(frozen=True)
class ImageSettings:
    """Resize with Pillow's filter `interpolation`, crop the centre, scale to [0, 1], subtract `mean`, divide by `std`.

    `resize` is the new shorter side, or (height, width). `size` is the final (height, width), after any crop.
    `crop_rounding` is "down" or "even", for a crop whose offset is not a whole number.
    """

    resize: int | tuple[int, int]
    size: tuple[int, int]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_rounding: str = "down"


def image_settings(config: Mapping[str, Any], preprocessor: Mapping[str, Any] | None) -> ImageSettings | None:
    """The settings in preprocessor_config.json or in timm's config.json, or None if there are none."""
    try:
        if "pretrained_cfg" in config:
            return _from_timm(config["pretrained_cfg"])
        return None if preprocessor is None else _from_transformers(preprocessor, config["model_type"])
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise ModelFileError(f"fei cannot follow its settings for preparing images ({error!s:.200})") from None


def _from_timm(settings: Mapping[str, Any]) -> ImageSettings:
    size, mode = _pair(settings["input_size"][1:]), settings.get("crop_mode", "center")
    if mode not in ("center", "squash") or settings["interpolation"] not in _FILTERS:
        raise ValueError(f"crop_mode {mode}, interpolation {settings['interpolation']}")
    resize = _pair([math.floor(side / settings.get("crop_pct", 0.875)) for side in size])
    if mode == "center" and size[0] != size[1]:
        raise ValueError("a centre crop that is not square")
    mean, std = _floats(settings["mean"]), _floats(settings["std"])
    # timm crops with torchvision, which uses Python's `round`.
    return ImageSettings(resize[0] if mode == "center" else resize, size, settings["interpolation"], mean, std, "even")


def _from_transformers(written: Mapping[str, Any], model_type: str) -> ImageSettings:
    kind = written.get("image_processor_type") or written.get("feature_extractor_type") or _USUAL[model_type]
    kind = kind.removesuffix("Fast").removesuffix("Pil").removesuffix("ImageProcessor").removesuffix("FeatureExtractor")
    is_shorter_side, defaults = _PROCESSORS[kind]
    settings = defaults | {key: value for key, value in written.items() if value is not None}
    if not settings.get("do_resize", True) or settings.get("do_pad"):
        raise ValueError("it must resize, and not pad")
    size = settings["size"]
    if isinstance(size, dict) and size.keys() == {"shortest_edge"}:
        size, is_shorter_side = size["shortest_edge"], True
    resize = size if is_shorter_side and isinstance(size, int) else _pair(size)
    size = _pair(settings["crop_size"] if settings.get("do_center_crop") else size)
    if kind == "ConvNext":  # which crops only below 384
        resize = int(size[0] / settings["crop_pct"]) if size[0] < 384 else size
    elif isinstance(resize, int) and not settings.get("do_center_crop"):
        raise ValueError("images would differ in size")
    mean, std = (
        (settings.get(key, 0.5) for key in ("image_mean", "image_std"))
        if settings.get("do_normalize", True)
        else (0, 1)
    )
    unit = 255 * settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 255
    return ImageSettings(resize, size, _FILTERS[settings["resample"]], _floats(mean, unit), _floats(std, unit))


def _pair(size: Any) -> tuple[int, int]:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else np.broadcast_to(size, 2)
    return int(height), int(width)


def _floats(values: Any, unit: float = 1) -> tuple[float, ...]:
    return tuple(round(float(value) / unit, 12) for value in np.ravel(values))
