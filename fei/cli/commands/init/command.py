"""`fei init`: writes a starter config for a CSV file or an image folder."""

import enum
import os
import statistics
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fei import data
from fei.cli.commands.init import templates
from fei.cli.commands.init.column_inference import infer_csv_arguments
from fei.cli.options import TableOptions, check_output_path, destination, table_options
from fei.cli.terminal import command, echo, echo_pairs, format_names, pluralize
from fei.data.io.image import decode_image
from fei.data.sources.image_folder import HELD_OUT
from fei.data.tables.fit import Task
from fei.errors import BadArgument, DataError
from fei.filesystem import write_text

Findings = list[tuple[str, str]]

_TITLES = {"merge_spellings": "spelling", "drop_unlabelled": "no label"}
_MIN_SAMPLES = 5  # so that a fifth of them can be held out
_MAX_IMAGE_SIDE = 48  # large enough for most tasks, and fast on a CPU


class TaskName(enum.StrEnum):
    classification = "classification"
    regression = "regression"


def init(
    path: Annotated[
        Path, typer.Argument(metavar="PATH", help="A CSV file, or a folder with a subfolder of images for each class.")
    ],
    options: TableOptions = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="The column to predict. By default it is guessed.")
    ] = None,
    task: Annotated[
        TaskName | None, typer.Option(metavar="TASK", help="classification or regression. By default it is guessed.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The config to write. By default NAME.yaml.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the config if it exists.")] = False,
) -> None:
    """Write a starter config for your data.

    It says what it chose and why, here and in the config's comments.
    """
    if not path.exists():
        raise DataError(f"there is no file or folder {path}. Give the data to train on: a CSV file or image folder.")
    out = out or Path(f"{path.resolve().name if path.is_dir() else path.stem}.yaml")
    check_output_path(out, [path])
    if os.path.lexists(out) and not (force and out.is_file()):
        raise BadArgument(f"{out} already exists. Choose another name with -o, or replace it with --force.")
    if not path.is_dir():
        given = table_options(options, also=("ignore", "categorical", "merge_spellings"))
        chosen: Task | None = None if task is None else task.value
        text, findings = _table(path, out, label, chosen, given)
    elif label or options or task is TaskName.regression:
        raise BadArgument("images are labelled by their subfolders. --label, --task and KEY=VALUE are for a CSV file.")
    else:
        text, findings = _images(path, out)
    write_text(destination(out), text)
    echo_pairs(findings)
    echo(f"\nwrote {out}. Next: {command('train', out)}")


def _table(
    path: Path, out: Path, label: str | None, task: Task | None, options: dict[str, Any]
) -> tuple[str, Findings]:
    inferred = infer_csv_arguments(path, label, task, options)
    dataset = data.csv(path, **inferred.arguments)  # raises now for data that training would reject
    preprocessing, classes = dataset.preprocessing, dataset.preprocessing.get("classes", [])
    batches = dataset.rebatch(4096).batches()
    labels = np.concatenate([batch["label"] for batch in batches if isinstance(batch, dict)], dtype=np.float64)
    _check_sample_count(path, dataset.rows)
    if labels.min() == labels.max():
        name = preprocessing["label"][0]
        raise DataError(f"{name!r} has one value in all of {path}. Choose another column with --label.")

    names = [column["name"] for column in preprocessing["columns"]]
    counts = f"{pluralize(dataset.rows, 'row')}, {pluralize(len(names), 'feature')}"
    findings = [("data", f"{counts}: {format_names(names)}")]
    for key in ("label", "task", "missing"):
        if key in inferred.arguments:
            findings.append((key, "\n".join([str(inferred.arguments[key]), *inferred.reasons.get(key, [])])))
    findings += [("classes", format_names(classes))] if classes else []
    for key in ("ignore", "categorical", "merge_spellings", "drop_unlabelled"):
        if key in inferred.reasons:
            findings.append((_TITLES.get(key, key), "\n".join(inferred.reasons[key])))
    mean_and_std = float(labels.mean()), float(labels.std())
    return templates.for_table(_relative(path, out), inferred, dataset.rows, classes, mean_and_std), findings


def _images(path: Path, out: Path) -> tuple[str, Findings]:
    # In a pre-split dataset, the subfolders are splits, not classes.
    parts = {folder.name.lower(): folder for folder in path.iterdir() if folder.is_dir()}
    is_split = "train" in parts and not parts.keys().isdisjoint(HELD_OUT)
    train = parts["train"] if is_split or parts.keys() == {"train"} else path
    held_out = [parts[name] for name in HELD_OUT if is_split and name in parts]
    val = next((folder for folder in held_out if any(inner.is_dir() for inner in folder.iterdir())), None)

    dataset = data.image_folder(train)
    names, classes = dataset.row_names or [], (dataset.preprocessing or {})["classes"]
    _check_sample_count(train, dataset.rows)
    if len(classes) < 2:
        raise DataError(f"{train} has only the class {classes[0]!r}. Put each class's images in a subfolder.")
    shapes, is_gray = [], True
    for name in names[:: -(-len(names) // 24)]:
        image = decode_image(train / name, train / name)
        shapes.append(image.shape[1:])
        is_gray = is_gray and bool((image == image[0]).all())
    sides = [statistics.median(dims) for dims in zip(*shapes, strict=True)]
    size = [max(1, round(side * min(1, _MAX_IMAGE_SIDE / max(sides)))) for side in sides]

    read_as = f"{size[0]}×{size[1]} in {'gray' if is_gray else 'colour'}"
    findings = [("data", f"{pluralize(dataset.rows, 'image')}, read as {read_as}"), ("classes", format_names(classes))]
    findings += [("val", str(val))] if val else []
    paths = _relative(train, out), None if val is None else _relative(val, out)
    return templates.for_images(*paths, dataset.rows, classes, size, 1 if is_gray else 3), findings


def _check_sample_count(path: Path, rows: int) -> None:
    if rows < _MIN_SAMPLES:
        count = pluralize(rows, "example")
        raise DataError(f"{path} has {count}. Training and validation need {_MIN_SAMPLES} or more.")


def _relative(path: Path, config: Path) -> str:
    """The path relative to the config's resolved folder, because `..` does not lead back through a symlink."""
    real = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    try:
        relative = Path(os.path.relpath(real, config.parent.resolve())).as_posix()
    except ValueError:  # another drive
        return real.as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
