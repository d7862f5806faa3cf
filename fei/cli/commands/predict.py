"""`fei predict`: writes a model's predictions as CSV."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.model_loading import find_checkpoint, input_renamer, load_trained, with_transforms
from fei.cli.options import Best, TableOptions, Trained, check_output_path, table_options
from fei.cli.prediction_csv import Columns, prediction_columns, write_csv
from fei.cli.terminal import command, echo, pluralize
from fei.data.chat_format import predicts_tokens
from fei.data.next_tokens import NextTokenDataset
from fei.data.sources.texts import TextDataset
from fei.errors import BadArgument

_BATCH_SIZE = 256
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".parquet", ".npy", ".npz", ".tsv")


def predict(
    trained: Trained,
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A table, a JSON Lines or NumPy file, an image, or a folder of images."),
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
    checkpoint, out = find_checkpoint(trained, best), None if out == Path("-") else out
    module = load_trained(checkpoint)
    if predicts_tokens(module.preprocessing):
        raise BadArgument(
            f"{trained} is a language model, which writes text. Try: {command('generate', trained, 'PROMPT')}"
        )
    preprocessing = module.preprocessing or {}
    given = table_options(options, for_texts=preprocessing.get("source") == "texts")
    dataset, columns = _read(preprocessing, file, given, keep or [])
    if out is not None:
        images = [file / name for name in dataset.row_names or ()]
        check_output_path(out, [file, checkpoint, *checkpoint.parent.glob("*.fei"), *images])
    outputs = module.predict(dataset, make_binding=input_renamer(module))
    outputs = outputs if isinstance(outputs, dict) else dict.fromkeys(module.outputs, outputs)
    columns += prediction_columns(module, outputs, dataset.rows)
    write_csv(columns, out)
    if out is not None and out.is_file():
        echo(f"wrote {pluralize(dataset.rows, 'prediction')} to {out}")


def _read(
    preprocessing: dict[str, Any], file: Path, options: dict[str, Any], keep: list[str]
) -> tuple[data.Dataset, Columns]:
    """The input dataset, and the columns that identify its samples: file names, or those in `--keep`."""
    if not options and not keep:
        dataset = data.for_prediction(preprocessing, file, _BATCH_SIZE)
        return dataset, [("file", list(dataset.row_names))] if dataset.row_names else []
    if (source := preprocessing.get("source")) not in ("csv", "texts"):
        raise BadArgument("--keep and KEY=VALUE options are for a model that was trained on a CSV file or on texts.")
    if options.get("missing") == "drop" or options.get("drop_unlabelled"):
        raise BadArgument("every row gets a prediction, so none can be dropped. Give missing=mean or a number.")
    options = {"like": preprocessing, "ignore": preprocessing["label"], "batch_size": _BATCH_SIZE, **options}
    table = data.csv(file, **options) if source == "csv" else data.texts(file, **options)
    assert not isinstance(table, NextTokenDataset)
    table = table.in_small_batches() if isinstance(table, TextDataset) else table
    positions = [table.table.find(name) for name in keep]
    kept = [(table.table.header[position], list(table.table.column(position))) for position in positions]
    if taken := [name for name, _ in kept if name == "prediction"]:
        raise BadArgument(f"the column {taken[0]!r} cannot be kept, since the predictions have that name. Rename it.")
    return with_transforms(table, preprocessing), kept
