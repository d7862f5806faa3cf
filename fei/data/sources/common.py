"""Helpers shared by the data sources: paths, `like=`, class ids, splits and in-memory images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Protocol, get_args, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Batch, Dataset, Indices, Preprocessing
from fei.errors import BadArgument, DataError, suggest


@runtime_checkable
class Model(Protocol):
    """A model that knows how its inputs are prepared, such as a pretrained net."""

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The settings, as a dataset has them."""


Like = Dataset | Model | Preprocessing | None
Split = Literal["train", "test"]


def absolute_path(path: str | Path) -> Path:
    """Make a path absolute. Files are reopened for each batch, and the working directory may change."""
    return Path(path).expanduser().absolute()


def preprocessing_of(like: Like) -> dict[str, Any]:
    """Return the preprocessing of a `like=` argument, or an empty dict."""
    if isinstance(like, Dataset):
        return like.preprocessing or {}
    if isinstance(like, Model):
        if like.preprocessing is None:
            raise BadArgument("the model in like= does not say how its inputs are prepared. Give the settings instead.")
        return like.preprocessing
    if like is not None and not isinstance(like, dict):
        raise BadArgument(f"like takes a dataset or its `preprocessing`, or a pretrained net, not {like!r:.80}.")
    return like or {}


def class_ids(names: Sequence[Any], preprocessing: dict[str, Any], path: Path) -> tuple[NDArray[np.int64], list[Any]]:
    """Return each name's class id, and the classes: those of `preprocessing`, or else the sorted names."""
    classes = list(preprocessing.get("classes") or sorted(set(names)))
    ids = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(set(names) - ids.keys()):
        advice = suggest(unknown[0], map(str, classes))
        raise DataError(f"{path} has the class {unknown[0]!r}, which the training data does not have. {advice}")
    return np.array([ids[name] for name in names], np.int64), classes


def check_split(split: str) -> None:
    """Raise `BadArgument` unless the split is "train" or "test"."""
    if split not in get_args(Split):
        raise BadArgument(f"there is no split named {split!r}. {suggest(split, get_args(Split))}")


class LabelledImages(Dataset):
    """Gray images in memory: "data" is float32 (N, 1, H, W) in [0, 1], and "label" is int64 (N,).

    `pixels` has shape (rows, H, W) and values up to `brightest`. It stays uint8 until read, to save memory.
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
