"""`fei init`: writes a starter config for a table, texts, chats or an image folder."""

import enum
import os
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.commands.init import fine_tuning, language, tabular, templates, text_columns
from fei.cli.commands.init.backbone import IMAGE_MODEL, LANGUAGE_MODEL, TEXT_MODEL
from fei.cli.commands.init.column_inference import ENCODING, InferredArguments, infer_csv_arguments
from fei.cli.commands.init.user_data import Findings, image_splits, read_images, read_labels, relative
from fei.cli.options import TableOptions, applies_to_texts, check_output_path, destination, table_options
from fei.cli.terminal import command, echo, echo_pairs, format_names, pluralize
from fei.data.io.image import decode_image
from fei.data.tables import json_lines
from fei.data.tables.encoder import FeatureEncoder
from fei.data.tables.fit import Task
from fei.errors import BadArgument, DataError
from fei.filesystem import write_text

_TITLES = {"merge_spellings": "spelling", "drop_unlabelled": "no label", "keep_na": "NA", "missing_values": "gaps"}
_MAX_IMAGE_SIDE = 48  # large enough for most tasks, and fast on a CPU


class TaskName(enum.StrEnum):
    classification = "classification"
    regression = "regression"
    multilabel = "multilabel"


def init(
    path: Annotated[
        Path,
        typer.Argument(
            metavar="PATH", help="A CSV, Excel, Parquet or JSON Lines file, or a folder of images by class."
        ),
    ],
    options: TableOptions = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column to predict, or several for texts. By default it is guessed."),
    ] = None,
    base: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="NAME", help="A model to fine-tune: a Hugging Face name, a folder or an ONNX file."
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="The column of text, or twice for pairs. By default it is guessed."),
    ] = None,
    freeze: Annotated[
        bool | None,
        typer.Option(
            "--freeze/--no-freeze", help="Train only a new head, or the whole model. By default the data decides."
        ),
    ] = None,
    task: Annotated[
        TaskName | None,
        typer.Option(metavar="TASK", help="classification, regression or multilabel. By default it is guessed."),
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
    if path.is_dir() and (label or text or options or task not in (None, TaskName.classification)):
        raise BadArgument("images are labelled by their subfolders. --label, --task and KEY=VALUE are for a CSV file.")
    given = table_options(
        options, also=("ignore", "categorical", "merge_spellings", *ENCODING), for_texts=base is not None
    )
    chosen: Any = task and task.value
    words = [
        path,
        *filter(applies_to_texts, options or ()),
        *(word for name in label or () for word in ("--label", name)),
    ]
    words += [*(word for name in text or () for word in ("--text", name)), *(("--task", chosen) if task else ())]
    for_texts = command("init", *words, "--from", TEXT_MODEL)
    is_labelled = bool(label or chosen)
    has_chats = not (is_labelled or text) and language.holds_chats(path, given.get("encoding"))
    if base is not None and path.is_dir():
        config, findings = fine_tuning.for_images(path, out, base, freeze)
    elif base is not None and (has_chats or (not is_labelled and language.names_language_model(base))):
        if freeze is not None:
            raise BadArgument("--freeze and --no-freeze are for a new head. A language model is tuned with LoRA.")
        if has_chats and given.keys() - {"encoding"}:
            raise BadArgument(f"{path} holds chats, so the only KEY=VALUE option is encoding.")
        inferred = InferredArguments(given) if has_chats else text_columns.infer_plain_text(path, text or [], given)
        config, findings = language.for_language_model(path, out, base, inferred)
    elif has_chats:
        for_chats = command("init", *words, "--from", LANGUAGE_MODEL)
        raise BadArgument(f"{path} holds chats, which need a language model to tune, as in: {for_chats}")
    elif base is not None:
        inferred = text_columns.infer_text_arguments(path, text or [], label or [], chosen, given)
        config, findings = fine_tuning.for_texts(path, out, base, freeze, inferred)
    elif freeze is not None:
        raise BadArgument("--freeze and --no-freeze are for a pretrained model. Name one with --from.")
    elif path.is_dir():
        config, findings = _images(path, out)
        for_photos = command("init", path, "--from", IMAGE_MODEL, "-o", out, "--force")
        findings.append(("photos", f"A pretrained model learns photos from far fewer examples:\n{for_photos}"))
    elif text or chosen == "multilabel" or len(label or ()) > 1 or path.suffix.lower() in json_lines.SUFFIXES:
        what = "JSON Lines, --text and several labels are for texts, which need"
        raise BadArgument(f"{what} a pretrained model, as in: {for_texts}")
    else:
        sentences, has_others = text_columns.find_sentences(path, label or [], given)
        if sentences and not has_others:
            raise DataError(f"{sentences!r:.40} holds text, which needs a pretrained model, as in: {for_texts}")
        config, findings = _table(path, out, label[0] if label else None, chosen, given)
        if sentences:
            for_texts = command("init", *words, "--from", TEXT_MODEL, "-o", out, "--force")
            findings.append(("text", f"To learn from the sentences in {sentences!r:.40} instead:\n{for_texts}"))
    write_text(destination(out), config)
    echo_pairs(findings)
    echo(f"\nwrote {out}. Next: {command('train', out)}")


def _table(
    path: Path, out: Path, label: str | None, task: Task | None, options: dict[str, Any]
) -> tuple[str, Findings]:
    inferred = infer_csv_arguments(path, label, task, options)
    dataset = data.csv(path, **inferred.arguments)  # raises now for data that training would reject
    preprocessing, classes = dataset.preprocessing, dataset.preprocessing.get("classes", [])
    labels = read_labels(path, dataset)

    names = [column["name"] for column in preprocessing["columns"]]
    counts = f"{pluralize(dataset.rows, 'row')}, {pluralize(len(names), 'feature')}"
    findings = [("data", f"{counts}: {format_names(names)}")]
    for key in ("label", "task", "missing"):
        if key in inferred.arguments:
            findings.append((key, "\n".join([str(inferred.arguments[key]), *inferred.reasons.get(key, [])])))
    findings += [("classes", format_names(classes))] if classes else []
    for key in ("ignore", "categorical", "dates", "keep_na", "missing_values", "merge_spellings", "drop_unlabelled"):
        if key in inferred.reasons:
            findings.append((_TITLES.get(key, key), "\n".join(inferred.reasons[key])))
    mean_and_std = float(labels.mean()), float(labels.std())
    features, numbers = len(FeatureEncoder(preprocessing).features), len(preprocessing.get("numbers", ()))
    recipe = tabular.choose_table_recipe(dataset.rows, features, numbers, len(classes) or 1)
    refit = ", and then anew on all rows" * recipe.refit
    findings.append(("model", f"TabM with {recipe.members} members, for up to {recipe.epochs} epochs{refit}"))
    return tabular.table_config(relative(path, out), inferred, recipe, classes, mean_and_std), findings


def _images(path: Path, out: Path) -> tuple[str, Findings]:
    train, val = image_splits(path)
    dataset = read_images(train)
    names, classes = dataset.row_names or [], (dataset.preprocessing or {})["classes"]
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
    paths = relative(train, out), None if val is None else relative(val, out)
    return templates.for_images(*paths, dataset.rows, classes, size, 1 if is_gray else 3), findings
