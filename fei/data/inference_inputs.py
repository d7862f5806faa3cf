"""Loads inputs for prediction, with the preprocessing of the training data."""

from pathlib import Path
from typing import Any

import numpy as np

from fei.data import tables
from fei.data.batch import Batch
from fei.data.chat_format import predicts_tokens
from fei.data.dataset import Dataset, Preprocessing, normalized
from fei.data.io.image import SUFFIXES
from fei.data.sources.cifar import CifarFile
from fei.data.sources.common import absolute_path
from fei.data.sources.image_folder import ImageFiles, find_images
from fei.data.sources.libsvm import LibsvmDataset
from fei.data.sources.numpy import Keys, MappedFile, NumpyDataset, read_npz
from fei.data.sources.recordio import ImageRecords, RecordFile
from fei.data.sources.text import prompts
from fei.data.sources.texts import TextDataset, texts
from fei.data.tables.files import SUFFIXES as TABLE_SUFFIXES
from fei.data.transforms import TRANSFORMS
from fei.errors import BadArgument, DataError
from fei.keywords import suggests_keywords

_KINDS = {
    **dict.fromkeys(SUFFIXES, "image"),
    **dict.fromkeys(TABLE_SUFFIXES, "csv"),
    **dict.fromkeys([".libsvm", ".svm", ".svmlight"], "libsvm"),
    **{".npy": "arrays", ".npz": "arrays", ".rec": "recordio"},
}


@suggests_keywords
def for_prediction(preprocessing: Preprocessing | None, path: str | Path, batch_size: int = 256) -> Dataset:
    """Load unlabelled inputs in order, and apply saved preprocessing.

    Args:
        preprocessing: The training dataset's `preprocessing`, or None.
        path: An image, a folder of images, or a .npy, .npz, .rec, CSV, Excel, Parquet, JSON Lines, LibSVM or text file.
        batch_size: Rows per batch. Long texts get fewer, to bound memory.

    Example:
        >>> train = fei.data.data_frame({"x": [1, 3], "kind": ["a", "b"]}, "kind")
        >>> np.save("new.npy", [[5.0]])
        >>> next(fei.data.for_prediction(train.preprocessing, "new.npy").batches())["data"].tolist()
        [[3.0]]
    """
    preprocessing = dict(preprocessing or {})
    transforms = [TRANSFORMS.build(*entry) for saved in preprocessing.pop("transforms", []) for entry in saved.items()]
    rows = _read(preprocessing, absolute_path(path)).rebatch(batch_size)
    rows = rows.in_small_batches() if isinstance(rows, TextDataset) else normalized(rows)
    return rows.transform(*transforms).in_order()


def _read(preprocessing: Preprocessing, path: Path) -> Dataset:
    if not path.exists():
        raise DataError(f"there is no file or folder {path}.")
    if predicts_tokens(preprocessing):
        raise BadArgument("a language model writes text, one token at a time. Use fei.generate, or `fei generate`.")
    source = preprocessing.get("source")
    kind = "image" if path.is_dir() else _KINDS.get(path.suffix.lower())
    if kind == "arrays":
        return _arrays(preprocessing, path)
    if kind in ("image", "recordio"):
        if source in ("csv", "libsvm", "text", "texts"):
            raise DataError(f"the model was trained on {source} data, so it cannot read the images in {path}.")
        if kind == "recordio":
            return ImageRecords(RecordFile(path), preprocessing, labelled=False)
        return ImageFiles(*((path, find_images(path)) if path.is_dir() else (path.parent, [path.name])), preprocessing)
    # Text formats have many suffixes, so the training source takes precedence.
    if source == "text":
        return prompts(path, preprocessing["vocabulary"], preprocessing["length"])
    if source == "texts":
        return texts(path, like=preprocessing, ignore=preprocessing["label"])
    if source == "csv" and kind != "libsvm":
        return tables.csv(path, like=preprocessing, ignore=preprocessing["label"])
    if source == "cifar10" and path.suffix == ".bin":
        return CifarFile(path).map(lambda batch: {"data": batch["data"]})
    if kind == "csv":
        return _plain_table(path)
    if source != "csv" and "libsvm" in (source, kind):
        return LibsvmDataset(path, preprocessing)
    raise DataError(
        f"cannot tell how to read {path} for this model. "
        "Give a file like the training data, or an image, a folder of images, or a .npy, .npz, .csv or .libsvm file."
    )


def _plain_table(path: Path) -> Dataset:
    table = tables.csv(path, standardize=False)
    # Category codes fitted to this file would not match the model's inputs.
    for column in table.preprocessing["columns"]:
        if "categories" in column:
            raise DataError(f"column {column['name']!r} of {path} holds text, but the model has no codes for it.")
    return table


def _arrays(preprocessing: Preprocessing, path: Path) -> Dataset:
    columns: dict[str, Any]
    if path.suffix.lower() == ".npz":
        columns, _ = read_npz(path, lambda keys: _npz_inputs(preprocessing, keys))
    else:
        columns = {"data": MappedFile(path)}
    rows = NumpyDataset(columns, preprocessing or {"source": path.suffix.lower()[1:]}, path, {})
    if preprocessing.get("source") == "csv":
        # The columns are raw values, as in the training table, and still have to be standardized.
        names, values = [column["name"] for column in preprocessing["columns"]], next(iter(columns.values()))
        if len(columns) > 1 or values.shape[1:] != (len(names),):
            raise DataError(f"{path} must hold one array with the columns {names}. Or give a CSV file.")
        frame = dict(zip(names, values[np.arange(rows.rows)].T, strict=True))
        return tables.data_frame(frame, like=preprocessing | {"units": {}})  # an array cannot hold a percent sign
    if "size" in preprocessing and "data" in columns:
        shape = (preprocessing["channels"], *preprocessing["size"])

        def as_image(batch: dict[str, Any]) -> Batch:
            images = batch["data"][:, np.newaxis] if (1, *batch["data"].shape[1:]) == shape else batch["data"]
            # The model was trained on pixels in [0, 1].
            scaled = images / np.float32(preprocessing.get("brightest", 255)) if images.dtype == np.uint8 else images
            return batch | {"data": scaled}

        return rows.map(as_image)
    return rows


def _npz_inputs(preprocessing: Preprocessing, keys: list[str]) -> Keys:
    """Choose the arrays of an .npz file that are model inputs."""
    saved = preprocessing.get("arrays", {"data": "data"} if preprocessing.get("source", "arrays") != "arrays" else {})
    inputs = {name: key for name, key in saved.items() if name != "label"}
    unlabelled = [key for key in keys if key not in ("label", saved.get("label"))]
    if len(unlabelled) == 1 and list(inputs) in ([], ["data"]):
        return {"data": unlabelled[0]}
    if len(inputs) == 1:
        return inputs
    # The labels cannot be identified here, so pass every array. The model reports a missing input by name.
    return {name: key for name, key in inputs.items() if key in keys} or {key: key for key in unlabelled}
