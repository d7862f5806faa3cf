"""`fei predict`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.model_loading import checkpoint_of, input_renamer, with_transforms
from fei.cli.options import Best, TableOptions, Trained, refuse_overwriting, table_options
from fei.cli.prediction_csv import Columns, answers, write_csv
from fei.cli.terminal import counted, say
from fei.errors import BadArgument
from fei.train.module import Module

_BATCH_SIZE = 256
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".parquet", ".npy", ".npz", ".tsv")


def predict(
    trained: Trained,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A CSV file, an image, a folder of images, or a NumPy file.")
    ],
    options: TableOptions = None,
    out: Annotated[
        Path | None, typer.Option("--out", "-o", metavar="FILE", help="The CSV file to write, in place of printing.")
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column, such as an id. May be repeated.")
    ] = None,
    best: Best = False,
) -> None:
    """Write a prediction for each row or image.

    The rows keep their order, and are prepared as the training data was. Columns are found by name.
    """
    if out is not None and out.suffix.lower() in _OTHER_FORMATS:
        raise BadArgument(f"predictions are written as CSV, not as {out.suffix}. Give -o {out.with_suffix('.csv')}.")
    checkpoint, out = checkpoint_of(trained, best), None if out == Path("-") else out
    module = Module.load(checkpoint)
    dataset, columns = _read(module.preprocessing or {}, file, table_options(options), keep or [])
    if out is not None:
        images = [file / name for name in dataset.row_names or ()]
        refuse_overwriting(out, [file, checkpoint, *checkpoint.parent.glob("*.fei"), *images])
    found = module.predict(dataset, make_binding=input_renamer(module))
    columns += answers(module, found if isinstance(found, dict) else dict.fromkeys(module.outputs, found), dataset.rows)
    write_csv(columns, out)
    if out is not None and out.is_file():
        say(f"wrote {counted(dataset.rows, 'prediction')} to {out}")


def _read(steps: dict[str, Any], file: Path, options: dict[str, Any], keep: list[str]) -> tuple[data.Dataset, Columns]:
    """The inputs, and the columns that say which row is which."""
    if not options and not keep:
        dataset = data.for_prediction(steps, file, _BATCH_SIZE)
        return dataset, [("file", list(dataset.row_names))] if dataset.row_names else []
    if steps.get("source") != "csv":
        raise BadArgument("--keep and KEY=VALUE options are for a model that was trained on a CSV file.")
    if options.get("missing") == "drop" or options.get("drop_unlabelled"):
        raise BadArgument("every row gets a prediction, so none can be dropped. Give missing=mean or a number.")
    table = data.csv(file, like=steps, ignore=steps["label"], batch_size=_BATCH_SIZE, **options)
    positions = [table.table.find(name) for name in keep]
    kept = [(table.table.header[at], table.table.cells[:, at].tolist()) for at in positions]
    if taken := [name for name, _ in kept if name == "prediction"]:
        raise BadArgument(f"the column {taken[0]!r} cannot be kept, since the answers have that name. Rename it.")
    return with_transforms(table, steps), kept
