"""MNIST and Fashion-MNIST, which have the same file names and format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fei.data.dataset import SOURCES, Dataset
from fei.data.io.download import cache_folder, download
from fei.data.io.idx import read_idx
from fei.data.sources.common import LabelledImages, Split, check_split
from fei.errors import DataError

_FILES = {
    "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
    "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
}


@dataclass(frozen=True)
class DownloadSpec:
    """A dataset's URL, the SHA-256 of each gzipped file, and its folder in a system package."""

    name: str
    url: str
    checksums: Mapping[str, str]
    system_folder: Path | None = None


MNIST = DownloadSpec(
    "mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    {
        "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
)
FASHION_MNIST = DownloadSpec(
    "fashion_mnist",
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    {
        "train-images-idx3-ubyte": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    # Debian's gzipped files are not byte for byte the published ones, so the checksums apply to downloads only.
    system_folder=Path("/usr/share/datasets/fashion-mnist"),
)


@SOURCES.register("mnist")
def mnist(
    split: Split = "train",
    *,
    path: str | Path | None = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """MNIST, by LeCun, Cortes and Burges: handwritten digits.

    Args:
        split: "train" (60,000 images) or "test" (10,000).
        path: A folder with the IDX files. By default they are downloaded once.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, 1, 28, 28) in [0, 1], and "label", int64 (N,).

    Example:
        >>> fei.data.mnist("test").rows  # doctest: +SKIP
        10000
        >>> fei.data.mnist("test", path="empty")  # with a path, nothing is downloaded
        Traceback (most recent call last):
        fei.errors.DataError: found neither t10k-images-idx3-ubyte nor ... in the folder empty.
    """
    return _load(MNIST, split, path).rebatch(batch_size, shuffle=shuffle, seed=seed)


@SOURCES.register("fashion_mnist")
def fashion_mnist(
    split: Split = "train",
    *,
    path: str | Path | None = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """Fashion-MNIST, by Xiao, Rasul and Vollgraf of Zalando Research: clothing in ten classes.

    Args:
        split: "train" (60,000 images) or "test" (10,000).
        path: A folder with the IDX files. By default, Debian's `dataset-fashion-mnist` package is used,
            or else they are downloaded once.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, 1, 28, 28) in [0, 1], and "label", int64 (N,).

    Example:
        >>> fei.data.fashion_mnist("test").rows  # doctest: +SKIP
        10000
    """
    return _load(FASHION_MNIST, split, path).rebatch(batch_size, shuffle=shuffle, seed=seed)


def _load(origin: DownloadSpec, split: Split, path: str | Path | None) -> Dataset:
    check_split(split)
    image_file, label_file = (_locate(origin, name, path) for name in _FILES[split])
    pixels, labels = read_idx(image_file), read_idx(label_file)
    if pixels.dtype != np.uint8 or pixels.shape[1:] != (28, 28):
        raise DataError(f"{image_file} should hold 28×28 images of bytes, not {pixels.dtype} of shape {pixels.shape}.")
    if labels.dtype != np.uint8 or labels.shape != (len(pixels),):
        raise DataError(
            f"{label_file} should hold one byte for each of the {len(pixels)} images, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    return LabelledImages(pixels, labels, brightest=255, source=origin.name)


def _locate(origin: DownloadSpec, name: str, path: str | Path | None) -> Path:
    if path is not None:
        # No fallback: after a misspelt folder it would silently train on other data.
        if file := _find_in(Path(path).expanduser(), name):
            return file
        raise DataError(f"found neither {name} nor {name}.gz in the folder {path}.")
    if origin.system_folder and (file := _find_in(origin.system_folder, name)):
        return file
    return download(f"{origin.url}/{name}.gz", origin.checksums[name], cache_folder(origin.name))


def _find_in(folder: Path, name: str) -> Path | None:
    # Some unpacking tools restore the names with a dot, as in train-images.idx3-ubyte.
    candidates = (folder / name, folder / f"{name}.gz", folder / name.replace("-idx", ".idx"))
    return next((file for file in candidates if file.is_file()), None)
