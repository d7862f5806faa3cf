"""`fei init`."""

import enum
import os
import statistics
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from fei import data
from fei.cli.commands.init import templates
from fei.cli.commands.init.column_inference import guess
from fei.cli.options import TableOptions, destination, refuse_overwriting, table_options
from fei.cli.terminal import command, counted, listing, say, say_pairs
from fei.data.io.image import decode_image
from fei.data.sources.image_folder import HELD_OUT
from fei.data.tables.fit import Task
from fei.errors import BadArgument, DataError
from fei.filesystem import write_text

Findings = list[tuple[str, str]]

_FEWEST_ROWS = 5  # so that a fifth of them can be held out
_LONGEST_SIDE = 48  # enough to tell most things apart, and quick on a CPU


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
    refuse_overwriting(out, [path])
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
    say_pairs(findings)
    say(f"\nwrote {out}. Next: {command('train', out)}")


def _table(
    path: Path, out: Path, label: str | None, task: Task | None, options: dict[str, Any]
) -> tuple[str, Findings]:
    found = guess(path, label, task, options)
    dataset = data.csv(path, **found.arguments)  # what training would refuse is refused now
    steps, classes = dataset.preprocessing, dataset.preprocessing.get("classes", [])
    batches = dataset.rebatch(4096).batches()
    labels = np.concatenate([each["label"] for each in batches if isinstance(each, dict)], dtype=np.float64)
    _require_enough(path, dataset.rows)
    if labels.min() == labels.max():
        raise DataError(f"{steps['label'][0]!r} has one value in all of {path}. Choose another column with --label.")

    names = [column["name"] for column in steps["columns"]]
    findings = [("data", f"{counted(dataset.rows, 'row')}, {counted(len(names), 'feature')}: {listing(names)}")]
    for key in ("label", "task", "missing"):
        if key in found.arguments:
            findings.append((key, "\n".join([str(found.arguments[key]), *found.reasons.get(key, [])])))
    findings += [("classes", listing(classes))] if classes else []
    titles = {
        "ignore": "ignore",
        "categorical": "categorical",
        "merge_spellings": "spelling",
        "drop_unlabelled": "no label",
    }
    findings += [(title, "\n".join(found.reasons[key])) for key, title in titles.items() if key in found.reasons]
    spread = float(labels.mean()), float(labels.std())
    return templates.for_table(_relative(path, out), found, dataset.rows, classes, spread), findings


def _images(path: Path, out: Path) -> tuple[str, Findings]:
    # A folder that is split already has the parts, not the classes, as its subfolders.
    parts = {each.name.lower(): each for each in path.iterdir() if each.is_dir()}
    is_split = "train" in parts and not parts.keys().isdisjoint(HELD_OUT)
    train = parts["train"] if is_split or parts.keys() == {"train"} else path
    held_out = [parts[name] for name in HELD_OUT if is_split and name in parts]
    val = next((each for each in held_out if any(inner.is_dir() for inner in each.iterdir())), None)

    dataset = data.image_folder(train)
    names, classes = dataset.row_names or [], (dataset.preprocessing or {})["classes"]
    _require_enough(train, dataset.rows)
    if len(classes) < 2:
        raise DataError(f"{train} has only the class {classes[0]!r}. Put each class's images in a subfolder.")
    shapes, is_gray = [], True
    for name in names[:: -(-len(names) // 24)]:
        image = decode_image(train / name, train / name)
        shapes.append(image.shape[1:])
        is_gray = is_gray and bool((image == image[0]).all())
    sides = [statistics.median(lengths) for lengths in zip(*shapes, strict=True)]
    size = [max(1, round(side * min(1, _LONGEST_SIDE / max(sides)))) for side in sides]

    findings = [
        ("data", f"{counted(dataset.rows, 'image')}, read as {size[0]}×{size[1]} in {'gray' if is_gray else 'colour'}"),
        ("classes", listing(classes)),
        *([("val", str(val))] if val else []),
    ]
    paths = _relative(train, out), None if val is None else _relative(val, out)
    return templates.for_images(*paths, dataset.rows, classes, size, 1 if is_gray else 3), findings


def _require_enough(path: Path, rows: int) -> None:
    if rows < _FEWEST_ROWS:
        raise DataError(f"{path} has {counted(rows, 'example')}. Training and validation need {_FEWEST_ROWS} or more.")


def _relative(path: Path, config: Path) -> str:
    """From the config's real folder, since `..` does not lead back through a link."""
    real = path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
    try:
        relative = Path(os.path.relpath(real, config.parent.resolve())).as_posix()
    except ValueError:  # another drive
        return real.as_posix()
    return f"./{relative}" if relative.startswith("~") else relative
