"""`fei eval`."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.model_loading import checkpoint_of, input_renamer, with_transforms
from fei.cli.options import Best, TableOptions, Trained, table_options
from fei.cli.terminal import counted, note, say, say_pairs
from fei.config import load_data
from fei.config.experiment import CONFIG
from fei.errors import BadArgument, DataError, FeiError
from fei.metrics import MAE, RMSE, Accuracy, Metric
from fei.train.module import Module
from fei.train.run.run_dir import METRICS

_SOURCE_BY_SUFFIX = {".npz": "npz", ".rec": "recordio", ".libsvm": "libsvm", ".svm": "libsvm"}


def evaluate(
    trained: Trained,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="Labelled data. By default, the run's validation data.")
    ] = None,
    options: TableOptions = None,
    best: Best = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as one JSON object.")] = False,
) -> None:
    """Score a trained model on labelled data."""
    checkpoint = checkpoint_of(trained, best)
    module = Module.load(checkpoint)
    if module.loss is None:
        raise BadArgument(f"{checkpoint} has no loss, so there is nothing to score. Try `fei predict`.")
    # A config that merely lies beside a checkpoint may describe another model.
    config = checkpoint.parent / CONFIG
    has_config = config.exists() and (checkpoint.parent / METRICS).exists()
    if file is not None:
        dataset, source = _labelled(module.preprocessing or {}, file, table_options(options)), str(file)
        metrics = _metrics(module, config if has_config else None)
    elif has_config:
        train, val, metrics = load_data(config, like=module.preprocessing)
        dataset, source = (train.in_order(), "the training data") if val is None else (val, "the validation data")
        if val is None:
            note("The run has no validation data, and scores on the training data flatter a model.")
    else:
        raise BadArgument(f"{trained} has no {CONFIG} that names its data. Add a labelled FILE to score it on.")

    scores = module.score(dataset, metrics, make_binding=input_renamer(module))
    if as_json:
        print(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}))
    else:
        say(f"{checkpoint} on {counted(dataset.rows, 'row')} of {source}")
        say_pairs([(f"  {name}", f"{score:.6g}") for name, score in scores.items()])


def _labelled(steps: dict[str, Any], file: Path, options: dict[str, Any]) -> data.Dataset:
    """A file's rows with their labels, read as the training data was."""
    if not file.exists():
        raise DataError(f"there is no file or folder {file}.")
    trained_on = steps.get("source")
    source = "image_folder" if file.is_dir() else _SOURCE_BY_SUFFIX.get(file.suffix.lower(), trained_on)
    # Any other pair would skip the saved steps, or number the classes afresh.
    if source != trained_on and not ("size" in steps and source in ("image_folder", "recordio")) and steps:
        source = source if source == "npz" and trained_on in ("npy", "arrays") else None
    is_misread = source == "image_folder" and not file.is_dir()
    if is_misread or source not in ("csv", "image_folder", "libsvm", "npz", "recordio", "text"):
        raise DataError(
            f"cannot read {file} with labels for this model, which was trained on {trained_on or 'arrays'}. "
            "Give the kind of file that it was trained on, a folder of classes for images, or an .npz file for arrays."
        )
    if source == "csv":
        options = {"label": steps["label"], **options}
    elif options:
        raise BadArgument("KEY=VALUE options are for a model that was trained on a CSV file.")
    if source == "image_folder" and "classes" not in steps:
        steps = steps | {"classes": [str(number) for number in range(1000)]}  # a folder's name is then its class id
    return with_transforms(data.SOURCES.find(source)(file, like=steps or None, **options), steps)


def _metrics(module: Module, config: Path | None) -> list[Metric]:
    """The run's own, or else the usual ones for its loss."""
    if config is not None:
        try:
            return list(load_data(config, like=module.preprocessing)[2])
        except FeiError as error:
            note(f"Using the usual metrics, since the run's config cannot be loaded: {error.message}")
    heads = [head for head in (module.objective.heads if module.objective else {}).values() if head.is_scored]
    if heads and all(head.multilabel is not None for head in heads):
        return [Accuracy()]
    return [RMSE(), MAE()] if len(module.outputs) == 1 and heads else []
