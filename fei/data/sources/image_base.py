"""What the built-in image sets share: their two splits, and pixels kept as bytes until they are read."""

from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from fei.data.dataset import Batch, Dataset, Indices
from fei.errors import BadArgument, suggest

Split = Literal["train", "test"]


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
