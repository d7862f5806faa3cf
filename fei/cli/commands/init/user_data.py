"""Opens the data that `fei init` is given, and refuses what cannot be trained on."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fei import data
from fei.cli.terminal import pluralize
from fei.data.sources.image_folder import HELD_OUT
from fei.errors import DataError

Findings = list[tuple[str, str]]  # what is printed: a heading, and a choice with its reason

_MIN_SAMPLES = 5  # so that a fifth of them can be held out


def image_splits(path: Path) -> tuple[Path, Path | None]:
    """The folder of training images, and that of validation images if there is one."""
    # In a pre-split dataset, the subfolders are splits, not classes.
    parts = {folder.name.lower(): folder for folder in path.iterdir() if folder.is_dir()}
    is_split = "train" in parts and not parts.keys().isdisjoint(HELD_OUT)
    train = parts["train"] if is_split or parts.keys() == {"train"} else path
    held_out = [parts[name] for name in HELD_OUT if is_split and name in parts]
    val = next((folder for folder in held_out if any(inner.is_dir() for inner in folder.iterdir())), None)
    return train, val


def read_images(train: Path) -> data.Dataset:
    """A folder of images that has enough of them, in two classes or more."""
    dataset = data.image_folder(train)
    classes = (dataset.preprocessing or {})["classes"]
    check_sample_count(train, dataset.rows)
    if len(classes) < 2:
        raise DataError(f"{train} has only the class {classes[0]!r}. Put each class's images in a subfolder.")
    return dataset


def read_labels(path: Path, dataset: data.Dataset) -> NDArray[np.float64]:
    """All labels of a table that has enough rows, and labels that differ."""
    batches = dataset.rebatch(4096).batches()
    labels = np.concatenate([batch["label"] for batch in batches if isinstance(batch, dict)], dtype=np.float64)
    check_sample_count(path, dataset.rows)
    if (labels == labels[0]).all():
        name = (dataset.preprocessing or {})["label"][0]
        raise DataError(f"{name!r} has one value in all of {path}. Choose another column with --label.")
    return labels


def check_sample_count(path: Path, rows: int) -> None:
    """Refuse data with too few rows to split."""
    if rows < _MIN_SAMPLES:
        count = pluralize(rows, "example")
        raise DataError(f"{path} has {count}. Training and validation need {_MIN_SAMPLES} or more.")


def relative(path: Path, config: Path) -> str:
    """The path relative to the config's resolved folder, because `..` does not lead back through a symlink."""
    real = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    try:
        relative = Path(os.path.relpath(real, config.parent.resolve())).as_posix()
    except ValueError:  # another drive
        return real.as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
