"""Image files in folders, decoded a batch at a time."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices
from fei.data.dataset import SOURCES, Dataset, normalized
from fei.data.io.errors import reading
from fei.data.io.image import SUFFIXES, decode_pixels
from fei.data.io.image_loader import ImageLoader, image_settings
from fei.data.sources.common import Like, absolute_path, class_ids, preprocessing_of
from fei.errors import DataError, warn

HELD_OUT = ("val", "valid", "validation", "test")  # usual names of the folder beside "train"
# Unsupported photo formats, which are skipped with a warning.
_UNREADABLE = frozenset({".heic", ".heif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm"})


@SOURCES.register("image_folder")
def image_folder(
    path: str | Path,
    size: int | tuple[int, int] | None = None,
    *,
    channels: int | None = None,
    resize: int | tuple[int, int] | None = None,
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] | None = None,
    crop_rounding: Literal["down", "even"] | None = None,
    mean: float | list[float] | None = None,
    std: float | list[float] | None = None,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset of images with one subfolder per class. Class ids follow the sorted folder names.

    Args:
        path: The folder that holds the classes' folders.
        size: The (height, width) of the prepared images, or one number. By default, the first image's.
        channels: 3 for colour (the default), or 1 for gray.
        resize: The shorter side, or the (height, width), that an image is resized to before `size` is cut from its
            centre. By default it is resized to `size`, and nothing is cut.
        interpolation: Pillow's filter for resizing, by default "bilinear".
        crop_rounding: How an offset of half a pixel is rounded: "down" (the default), or to an "even" number.
        mean, std: One number, or one per channel. Pixels become `(x - mean) / std`, after any transforms.
        like: A pretrained net, a dataset or its `preprocessing`, whose classes and settings are the defaults.
            With another `size`, its `resize` is scaled in proportion.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, channels, height, width), and "label", int64 (N,). Pixels are in
        [0, 1] unless there is a `mean` or `std`.

    Example:
        >>> import os, PIL.Image
        >>> os.makedirs("pets/cat")
        >>> PIL.Image.new("RGB", (20, 10)).save("pets/cat/1.png")
        >>> pets = fei.data.image_folder("pets", size=8)
        >>> pets.preprocessing["classes"], next(pets.batches())["data"].shape
        (['cat'], (1, 3, 8, 8))
    """
    folder, preprocessing = absolute_path(path), preprocessing_of(like)
    all_names = find_images(folder)
    names = [name for name in all_names if "/" in name]
    if not names:
        raise DataError(f"{path} needs one subfolder of images for each class, as in {folder / 'cat' / '1.jpg'}.")
    parts = {name.partition("/")[0] for name in names}
    if {part.lower() for part in parts} <= {"train", *HELD_OUT} and all(name.count("/") > 1 for name in names):
        raise DataError(f"{path} is split into parts, not classes. Give one, such as {Path(path, min(parts))}.")
    if len(names) < len(all_names):
        warn(f"{len(all_names) - len(names)} images in {path} are in no class's folder.")
    labels, classes = class_ids([_class_name(name.partition("/")[0]) for name in names], preprocessing, folder)
    given: dict[str, Any] = {"size": size, "channels": channels, "resize": resize, "interpolation": interpolation}
    given |= {"crop_rounding": crop_rounding, "mean": mean, "std": std}
    images = ImageFiles(folder, names, preprocessing, given, labels)
    images.preprocessing["classes"] = classes
    return normalized(images).rebatch(batch_size, shuffle=shuffle, seed=seed)


def _class_name(file_name: str) -> str:
    """Decode a folder name's surrogate escapes as UTF-8, so that a class has the same name in every locale."""
    return file_name.encode("utf-8", "surrogateescape").decode("utf-8", "surrogateescape")


def find_images(folder: Path) -> list[str]:
    """List the images at any depth, as sorted relative paths. Hidden files and folders are skipped."""
    with reading(folder, "a folder of images"):
        files = list(_walk(folder, "", frozenset()))
        names = [name for name in files if Path(name).suffix.lower() in SUFFIXES]
        if not names:
            raise ValueError(f"no file in it ends in {', '.join(sorted(SUFFIXES))}")
    if others := [name for name in files if Path(name).suffix.lower() in _UNREADABLE]:
        message = f"{folder} has images that fei cannot read: {len(others)}, such as {others[0]}. Save them as JPEG."
        warn(message)
    return names


def _walk(folder: Path, prefix: str, ancestors: frozenset[Path]) -> Iterator[str]:
    if folder.resolve() in ancestors:  # A link back to a parent.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", ancestors | {folder.resolve()})
        else:
            yield prefix + entry.name


class ImageFiles(Dataset):
    """A dataset of image files, given by their paths relative to a folder. Pixels are in [0, 1]."""

    preprocessing: dict[str, Any]
    ahead = 2

    def __init__(
        self,
        folder: Path,
        names: list[str],
        like: dict[str, Any],
        given: Mapping[str, Any] | None = None,
        labels: NDArray[np.int64] | None = None,
    ) -> None:
        super().__init__(len(names))
        self._folder, self._names, self._labels = folder, names, labels
        settings = image_settings(given or {}, like, lambda: decode_pixels(folder / names[0], folder / names[0]))
        self._loader = ImageLoader(settings, keeps=labels is not None)  # prediction reads each image once
        self.row_names, self.preprocessing = names, {"source": "image_folder", **settings}

    def read(self, indices: Indices) -> Batch:
        files = [self._folder / self._names[index] for index in indices]
        data = self._loader.load([(file, str(file)) for file in files])
        return {"data": data} if self._labels is None else {"data": data, "label": self._labels[indices]}
