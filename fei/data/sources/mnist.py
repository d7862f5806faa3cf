"""MNIST and Fashion-MNIST, which share their file names and format, and where to find them."""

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
    """Where a dataset is published, with the SHA-256 of each gzipped file, and where a system package puts it."""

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
    """Handwritten digits of shape (1, 28, 28): 60,000 in "train" and 10,000 in "test".

    Reads the IDX files in the folder `path`, or else downloads them once. By LeCun, Cortes and Burges.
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
    """Ten kinds of clothing, of shape (1, 28, 28): 60,000 in "train" and 10,000 in "test".

    Reads the IDX files in the folder `path`, or else those of Debian's `dataset-fashion-mnist` package,
    or else downloads them once. By Xiao, Rasul and Vollgraf of Zalando Research.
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
        # Looking elsewhere after a misspelt folder would train on other data than the user meant.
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
