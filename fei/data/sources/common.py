"""Helpers shared by the file sources: paths, `like=` and class ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Batch, Dataset, Indices, Preprocessing
from fei.errors import BadArgument, DataError, suggest

Like = Dataset | Preprocessing | None
Split = Literal["train", "test"]


def absolute_path(path: str | Path) -> Path:
    """The absolute path, since files are opened again for each batch, perhaps from another working folder."""
    return Path(path).expanduser().absolute()


def preprocessing_of(like: Like) -> dict[str, Any]:
    """The preprocessing that `like=` stands for, which is empty if there is none."""
    if isinstance(like, Dataset):
        return like.preprocessing or {}
    if like is not None and not isinstance(like, dict):
        raise BadArgument(f"like takes a dataset or its `preprocessing`, not {like!r:.80}.")
    return like or {}


def class_ids(names: Sequence[Any], preprocessing: dict[str, Any], path: Path) -> tuple[NDArray[np.int64], list[Any]]:
    """Each name's id, and the classes: those of `preprocessing`, or else the sorted names."""
    classes = list(preprocessing.get("classes") or sorted(set(names)))
    ids = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(names) - ids.keys()):
        advice = suggest(unknown[0], map(str, classes))
        raise DataError(f"{path} has the class {unknown[0]!r}, which the training data does not have. {advice}")
    return np.array([ids[name] for name in names], np.int64), classes


def check_split(split: str) -> None:
    """Refuse a split that the built-in sets do not have."""
    if split not in get_args(Split):
        raise BadArgument(f"there is no split named {split!r}. {suggest(split, get_args(Split))}")


class LabelledImages(Dataset):
    """Gives "data", float32 images of shape (N, 1, height, width) in [0, 1], and "label", int64 classes.

    `pixels` is (N, height, width), from 0 to `brightest`. Bytes take a quarter of the memory of floats.
    """

    def __init__(self, pixels: NDArray[np.uint8], labels: NDArray[np.uint8], brightest: int, source: str) -> None:
        super().__init__(len(pixels))
        self.preprocessing = {"source": source, "size": list(pixels.shape[1:]), "channels": 1, "brightest": brightest}
        self._pixels = pixels[:, np.newaxis]
        self._labels = labels.astype(np.int64)
        self._brightest = brightest

    def read(self, indices: Indices) -> Batch:
        images = self._pixels[indices].astype(np.float32)
        images /= self._brightest
        return {"data": images, "label": self._labels[indices]}
