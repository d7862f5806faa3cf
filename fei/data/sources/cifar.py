"""CIFAR-10's binary files: each row is a label byte, then the red, green and blue planes of a 32×32 image."""

from pathlib import Path

import numpy as np

from fei.data.batch import Batch, Indices
from fei.data.combinators import concatenate
from fei.data.dataset import SOURCES, Dataset
from fei.data.io.errors import reading
from fei.data.sources.common import Like, Split, absolute_path, check_split
from fei.errors import DataError, warn

_CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
_FILES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
_ROW_BYTES = 1 + 3 * 32 * 32


@SOURCES.register("cifar10")
def cifar10(
    split: Split = "train",
    *,
    path: str | Path,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """CIFAR-10, by Krizhevsky, Nair and Hinton: colour images in ten classes. It is not downloaded.

    Args:
        split: "train" or "test".
        path: The folder of the binary version, or one of its files.
        like: Ignored, since the classes are fixed.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, 3, 32, 32) in [0, 1], and "label", int64 (N,).

    Example:
        >>> np.zeros((2, 3073), np.uint8).tofile("test_batch.bin")
        >>> next(fei.data.cifar10("test", path=".").batches())["data"].shape
        (2, 3, 32, 32)
    """
    check_split(split)
    files = [absolute_path(path)] if absolute_path(path).is_file() else _find(absolute_path(path), _FILES[split])
    return concatenate([CifarFile(file) for file in files]).rebatch(batch_size, shuffle=shuffle, seed=seed)


def _find(folder: Path, names: list[str]) -> list[Path]:
    if (folder / "cifar-10-batches-bin").is_dir():
        folder /= "cifar-10-batches-bin"
    missing = [name for name in names if not (folder / name).is_file()]
    if missing == names:
        raise DataError(f"found no {names[0]} in {folder}. Unpack CIFAR-10's binary version, not the Python one.")
    if missing:
        warn(f"{folder} lacks {', '.join(missing)}, so some of CIFAR-10 is left out.")
    return [folder / name for name in names if name not in missing]


class CifarFile(Dataset):
    """One CIFAR-10 file, memory-mapped again for each batch."""

    def __init__(self, path: Path) -> None:
        rows, left_over = divmod(path.stat().st_size, _ROW_BYTES)
        if left_over or not rows:
            raise DataError(f"{path} is cut short or is not CIFAR-10: it does not hold rows of {_ROW_BYTES} bytes.")
        super().__init__(rows)
        self._path = path
        self.preprocessing = {"source": "cifar10", "size": [32, 32], "channels": 3, "classes": list(_CLASSES)}

    def read(self, indices: Indices) -> Batch:
        with reading(self._path, "CIFAR-10"):
            rows = np.asarray(np.memmap(self._path, np.uint8, "r", shape=(self.rows, _ROW_BYTES))[indices])
            labels = rows[:, 0].astype(np.int64)
            if labels.max() >= len(_CLASSES):
                raise ValueError(f"row {indices[labels.argmax()]} has the label {labels.max()}, not one from 0 to 9")
        return {"data": rows[:, 1:].reshape(-1, 3, 32, 32) / np.float32(255), "label": labels}
