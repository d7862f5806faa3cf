"""NumPy's .npy and .npz files, read by `np.load` without pickles, after checking each header against the file size."""

import io
import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices
from fei.data.dataset import SOURCES, Dataset
from fei.data.io.errors import check_unpacked_size, reading
from fei.data.sources.common import Like, absolute_path, class_ids, preprocessing_of
from fei.errors import DataError, suggest

Keys = dict[str, str]  # maps names in a batch to keys in a file

# Common (input, label) key pairs in .npz files.
_USUAL_NAMES = [("x", "y"), ("X", "y"), ("X", "Y"), ("arr_0", "arr_1"), ("data", "labels"), ("images", "labels")]


@SOURCES.register("npy")
def npy(
    path: str | Path,
    label: str | Path | None = None,
    *,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset from memory-mapped .npy files.

    Args:
        path: The file of "data", shape (rows, ...).
        label: The file of "label", shape (rows, ...). String labels become class ids.
        like: A dataset or its `preprocessing`, whose classes are used.
        batch_size, shuffle, seed: As for `Dataset`.

    Example:
        >>> np.save("x.npy", np.zeros((3, 4)))
        >>> np.save("y.npy", ["dog", "cat", "dog"])
        >>> next(fei.data.npy("x.npy", "y.npy").batches())["label"]
        array([1, 0, 1])
    """
    columns = {"data": MappedFile(absolute_path(path))}
    if label is not None:
        columns["label"] = MappedFile(absolute_path(label))
    rows = NumpyDataset(columns, {"source": "npy"}, absolute_path(path), preprocessing_of(like))
    return rows.rebatch(batch_size, shuffle=shuffle, seed=seed)


@SOURCES.register("npz")
def npz(
    path: str | Path,
    *,
    data: str | None = None,
    label: str | None = None,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset from the arrays of an .npz file, each of shape (rows, ...), read into memory.

    By default a single array is "data", a pair such as x and y is "data" and "label", and others keep their names.

    Args:
        path: The file.
        data: The key of the array to use as "data".
        label: The key of the array to use as "label". String labels become class ids.
        like: A dataset or its `preprocessing`, whose classes are used.
        batch_size, shuffle, seed: As for `Dataset`.

    Example:
        >>> np.savez("train.npz", x=np.zeros((3, 4)), y=np.arange(3))
        >>> {name: array.shape for name, array in next(fei.data.npz("train.npz").batches()).items()}
        {'data': (3, 4), 'label': (3,)}
    """
    columns, names = read_npz(absolute_path(path), lambda keys: _chosen_names(keys, data, label))
    rows = NumpyDataset(columns, {"source": "npz", "arrays": names}, absolute_path(path), preprocessing_of(like))
    return rows.rebatch(batch_size, shuffle=shuffle, seed=seed)


def _chosen_names(keys: list[str], data: str | None, label: str | None) -> Keys:
    if data is not None:
        label = label or ("label" if "label" in keys else None)
        return {"data": data} | ({"label": label} if label else {})
    if label is not None:
        inputs = [key for key in keys if key not in (label, "label")]
        return ({"data": inputs[0]} if len(inputs) == 1 else {key: key for key in inputs}) | {"label": label}
    for data, label in _USUAL_NAMES:
        if set(keys) == {data, label}:
            return {"data": data, "label": label}
    return {"data": keys[0]} if len(keys) == 1 else {key: key for key in keys}


def _check_size(file: IO[bytes], size: int) -> None:
    """Check the header's shape against the file's `size`, because NumPy allocates before it reads."""
    start, formats = io.BytesIO(file.read(1 << 16)), np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(start) == (1, 0) else formats.read_array_header_2_0
    shape, _, dtype = read(start)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which fei never loads. Save an array of numbers")
    claimed, available = math.prod(shape) * dtype.itemsize, size - start.tell()
    if min(shape, default=0) < 0 or claimed != available:
        raise ValueError(f"the shape {shape} takes {claimed:,} bytes, but it holds {available:,}")


class MappedFile:
    """The array in an .npy file. It is memory-mapped again for each read, so that earlier pages are released."""

    def __init__(self, path: Path) -> None:
        with reading(path, "an .npy file"), path.open("rb") as file:
            _check_size(file, path.stat().st_size)
            array = np.load(path, mmap_mode="r")
        self._path, self.shape, self.dtype, self._offset = path, array.shape, array.dtype, array.offset
        self._order: Literal["C", "F"] = "F" if np.isfortran(array) else "C"

    def __getitem__(self, indices: Indices) -> NDArray[Any]:
        with reading(self._path, "an .npy file"):
            return np.asarray(np.memmap(self._path, self.dtype, "r", self._offset, self.shape, self._order)[indices])


def read_npz(path: Path, choose: Callable[[list[str]], Keys]) -> tuple[dict[str, NDArray[Any]], Keys]:
    """Return the arrays that `choose` selects from an .npz file, and their keys. No others are decompressed."""
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as listing:
        entries = {info.filename[:-4]: info for info in listing.infolist() if info.filename.endswith(".npy")}
        if not entries:
            raise ValueError("it holds no arrays")
        keys = choose(list(entries))
        for key in keys.values():
            if key not in entries:
                raise DataError(f"{path} has no array named {key!r}. {suggest(key, entries)}")
        chosen = {name: entries[key] for name, key in keys.items()}
        packed = min(sum(entry.compress_size for entry in chosen.values()), path.stat().st_size)
        advice = "Save the arrays with np.savez, or as .npy files, which stay on disk"
        check_unpacked_size(sum(entry.file_size for entry in chosen.values()), packed, advice)
        arrays = {}
        with np.load(path) as archive:
            for name, entry in chosen.items():
                with reading(f"{entry.filename!r} in {path}", "an array"), listing.open(entry) as member:
                    _check_size(member, entry.file_size)
                    arrays[name] = archive[entry.filename]
    return arrays, keys


class NumpyDataset(Dataset):
    """A dataset of arrays from the file at `path`, in memory or memory-mapped."""

    def __init__(
        self, columns: Mapping[str, MappedFile | NDArray[Any]], fitted: dict[str, Any], path: Path, like: dict[str, Any]
    ) -> None:
        counts = {column.shape[:1] for column in columns.values()}
        if len(counts) != 1 or counts & {(), (0,)}:
            shapes = ", ".join(f"{name!r} has shape {column.shape}" for name, column in columns.items())
            raise DataError(f"the arrays for {path} must have the same number of rows, at least 1, but {shapes}.")
        super().__init__(counts.pop()[0])
        self._columns, self.preprocessing = dict(columns), fitted
        if "label" in columns and columns["label"].dtype.kind in "US":
            names = columns["label"][np.arange(self.rows)]
            with reading(path, "a file with class names"):
                ids, fitted["classes"] = class_ids(names.astype(str).ravel().tolist(), like, path)
            self._columns["label"] = ids.reshape(names.shape)
        for name, column in self._columns.items():
            if column.dtype.kind not in "biuf":
                raise DataError(f"{name!r} for {path} holds {column.dtype}, not real numbers.")

    def read(self, indices: Indices) -> Batch:
        return {
            name: np.ascontiguousarray(column[indices], column.dtype.newbyteorder("="))
            for name, column in self._columns.items()
        }
