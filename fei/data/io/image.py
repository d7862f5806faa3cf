"""Decodes image files to arrays, with Pillow."""

import contextlib
import io
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fei.data.io.errors import reading

if TYPE_CHECKING:
    from PIL.Image import Image

SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm", ".ppm"}
    | {".tif", ".tiff", ".webp"}
)
FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")  # by Pillow's numbers for them
_MAX_ASPECT = 1000  # enlarging the shorter side of a thinner image would take gigabytes
# Pillow supports more formats, but some of them run external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
# A large image that declares a higher compression ratio than this has a damaged header.
_LARGE, _MAX_PIXELS_PER_BYTE = 1 << 22, 10_000
_CONVERTED_FIRST = {"La": "LA", "LAB": "RGB"}  # modes that Pillow converts to no other
_PNG_BIT_DEPTH = 24  # its offset in the file
_WHITE_IS_ZERO, _YCBCR = 0, 6  # TIFF's photometric interpretations


class _GrayRange(NamedTuple):
    """The maximum value and polarity of gray pixels that Pillow does not rescale."""

    brightest: int | None = None
    is_inverted: bool = False


class Pixels(NamedTuple):
    """An image of shape (1 or 3, height, width), and the value of white. It is uint8, or float32 if it is deeper."""

    values: NDArray[Any]
    brightest: int


def decode_image(
    source: Path | bytes, name: object, size: list[int] | None = None, channels: int = 3
) -> NDArray[np.float32]:
    """Decode an image to (channels, height, width) in [0, 1], EXIF-rotated, composited on white and resized."""
    values, brightest = decode_pixels(source, name, size, channels)
    return np.broadcast_to(values.astype(np.float32) / np.float32(brightest), (channels, *values.shape[1:]))


def decode_pixels(
    source: Path | bytes, name: object, size: list[int] | None = None, channels: int = 3, **geometry: Any
) -> Pixels:
    """Decode an image as `decode_image` does, without scaling its values. `geometry` is as for `_resize_and_crop`."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    Image.init()
    with reading(name, "an image"):
        content = source if isinstance(source, bytes) else source.read_bytes()
        try:
            image: Image.Image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
        except UnidentifiedImageError:
            raise ValueError("it is damaged, or in an unknown format") from None
        if image.width * image.height > max(_LARGE, _MAX_PIXELS_PER_BYTE * len(content)):
            raise ValueError(f"its {len(content):,} bytes cannot hold {image.width}×{image.height} pixels")
        gray_range = _tiff_gray_range(image) if image.format == "TIFF" else _GrayRange()
        image.load()
        if image.format == "PNG":
            _scale_png_transparency(image, bits=content[_PNG_BIT_DEPTH])
        # Pillow rotates the pixels first, and then rewrites the other tags, any of which may be damaged.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        image, brightest = _to_gray_or_rgb(image, gray_range, channels)
        if size is not None:
            image = _resize_and_crop(image, size, **geometry)
        values = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    # Some filters overshoot at edges, and Pillow clips only 8-bit pixels.
    return Pixels(values.clip(0, brightest) if "interpolation" in geometry else values, brightest)


def _resize_and_crop(
    image: "Image",
    size: list[int],
    resize: int | list[int] | None = None,
    interpolation: str = "bilinear",
    crop_rounding: str = "down",
) -> "Image":
    """Resize to a shorter side or to (height, width), and cut `size` from the centre.

    JPEG's draft mode and `reducing_gap` would be faster, but give other pixels than a published model was trained on.
    """
    sides = image.height, image.width
    height, width = [resize * side // min(sides) for side in sides] if isinstance(resize, int) else resize or size
    if max(height / width, width / height) > _MAX_ASPECT and isinstance(resize, int):
        raise ValueError(f"at {image.width}×{image.height}, one side is over {_MAX_ASPECT:,} times the other")
    image = image.resize((width, height), FILTERS.index(interpolation))
    rounded = round if crop_rounding == "even" else math.floor
    top, left = rounded((height - size[0]) / 2), rounded((width - size[1]) / 2)
    return image.crop((left, top, left + size[1], top + size[0]))


def _tiff_gray_range(image: Any) -> _GrayRange:
    """Read the gray range from a TIFF's tags. Raise for the layouts that Pillow silently decodes wrongly."""
    from PIL import TiffImagePlugin as tiff

    tags = image.tag_v2
    bits, kind = tags.get(tiff.BITSPERSAMPLE, (1,))[0], tags.get(tiff.PHOTOMETRIC_INTERPRETATION)
    is_compressed, is_big_endian = image.info["compression"] != "raw", tags.prefix == tiff.MM
    if tags.get(tiff.PLANAR_CONFIGURATION) == 2:
        is_plain = (bits in (1, 8) or (bits == 32 and not is_big_endian)) and tags.get(tiff.FILLORDER, 1) == 1
        is_plain &= kind not in (_WHITE_IS_ZERO, _YCBCR) and (bits, image.mode) != (1, "P")
        if image.mode in ("LA", "La", "PA", "LAB") or not (is_compressed or is_plain):
            raise ValueError(f"its {bits}-bit {image.mode} channels lie in separate planes. Save it interleaved")
    is_signed = tags.get(tiff.SAMPLEFORMAT, (1,))[0] == 2
    if is_compressed and is_big_endian and bits > 8 and (is_signed or image.mode == "F"):
        raise ValueError("it is compressed and big-endian, with signed or float pixels. Save it little-endian")
    if bits <= 8 and not is_signed:
        return _GrayRange()
    # No tag gives the range of 32-bit integers, which mostly hold the values of a 16-bit image.
    return _GrayRange(65535 if bits == 32 else 2 ** (bits - is_signed) - 1, is_inverted=kind == _WHITE_IS_ZERO)


def _scale_png_transparency(image: "Image", bits: int) -> None:
    """Scale a PNG's transparent colour to 8 bits, since Pillow scales only the pixels."""
    if "transparency" not in image.info:
        return
    if image.mode == "L":
        image.info["transparency"] = image.info["transparency"] % 2**bits * 255 // (2**bits - 1)
    elif image.mode == "RGB" and bits == 16:
        raise ValueError("it marks one 16-bit colour as transparent. Save it with an alpha channel")


def _to_gray_or_rgb(image: "Image", gray_range: _GrayRange, channels: int) -> tuple["Image", int]:
    """Convert to gray or RGB, and return the image with the pixel value of white."""
    from PIL import Image

    if image.mode.startswith("I") or image.mode == "F" or (image.mode == "L" and gray_range.brightest):
        # Pillow's own conversion clips deep pixels at 255, where they should be scaled.
        values, brightest = np.array(image, np.float32), 1 if image.mode == "F" else gray_range.brightest or 65535
        if not 0 <= values.min() <= values.max() <= brightest:
            raise ValueError(f"its pixels are not from 0 to {brightest}. Scale them, or use the npy source")
        if "transparency" in image.info:
            values[values == image.info["transparency"]] = brightest
        return Image.fromarray(brightest - values if gray_range.is_inverted else values), brightest
    if image.mode in _CONVERTED_FIRST:
        image = image.convert(_CONVERTED_FIRST[image.mode])
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode), 255
