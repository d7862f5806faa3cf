"""`fei eval`: evaluates a trained model on labelled data."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.model_loading import find_checkpoint, input_renamer, run_config, usual_metrics, with_transforms
from fei.cli.options import Best, TableOptions, Trained, table_options
from fei.cli.terminal import echo, echo_pairs, note, pluralize
from fei.config.experiment import CONFIG, data_of
from fei.data.chat_format import predicts_tokens
from fei.data.sources.texts import TextDataset
from fei.errors import BadArgument, DataError, FeiError
from fei.metrics import Metric
from fei.train.module import Module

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
    checkpoint = find_checkpoint(trained, best)
    module = Module.load(checkpoint)
    if module.loss is None:
        raise BadArgument(f"{checkpoint} has no loss, so there is nothing to score. Try `fei predict`.")
    config = run_config(checkpoint)
    if file is not None:
        dataset, source = _read_labelled(module.preprocessing or {}, file, table_options(options)), str(file)
        metrics = _metrics(module, config)
    elif config is not None:
        train, val, metrics = data_of(module, config)
        dataset, source = (train.in_order(), "the training data") if val is None else (val, "the validation data")
        if val is None:
            note("The run has no validation data, and scores on the training data flatter a model.")
    else:
        raise BadArgument(f"{trained} has no {CONFIG} that names its data. Add a labelled FILE to score it on.")

    scores = module.score(dataset, metrics, make_binding=input_renamer(module))
    if predicts_tokens(module.preprocessing):
        scores.setdefault("perplexity", math.exp(scores["loss"]) if not scores["loss"] > 700 else math.inf)
    if as_json:
        print(json.dumps({name: score if math.isfinite(score) else None for name, score in scores.items()}))
    else:
        echo(f"{checkpoint} on {pluralize(dataset.rows, 'row')} of {source}")
        echo_pairs([(f"  {name}", f"{score:.6g}") for name, score in scores.items()])


def _read_labelled(preprocessing: dict[str, Any], file: Path, options: dict[str, Any]) -> data.Dataset:
    """Read a labelled file or folder with the model's saved preprocessing."""
    if not file.exists():
        raise DataError(f"there is no file or folder {file}.")
    trained_on = preprocessing.get("source")
    if predicts_tokens(preprocessing):  # one row at a time fits wherever training did
        return data.SOURCES.find(str(trained_on))(file, like=preprocessing, **{"batch_size": 1, **options}).in_order()
    source = "image_folder" if file.is_dir() else _SOURCE_BY_SUFFIX.get(file.suffix.lower(), trained_on)
    both_images = "size" in preprocessing and source in ("image_folder", "recordio")
    # Any other combination would skip the saved preprocessing, or renumber the classes.
    if preprocessing and source != trained_on and not both_images:
        source = source if source == "npz" and trained_on in ("npy", "arrays") else None
    is_misread = source == "image_folder" and not file.is_dir()
    if is_misread or source not in ("csv", "image_folder", "libsvm", "npz", "recordio", "text", "texts"):
        raise DataError(
            f"cannot read {file} with labels for this model, which was trained on {trained_on or 'arrays'}. "
            "Give the kind of file that it was trained on, a folder of classes for images, or an .npz file for arrays."
        )
    if source in ("csv", "texts"):
        options = {"label": preprocessing["label"], **options}
    elif options:
        raise BadArgument("KEY=VALUE options are for a model that was trained on a CSV file or on texts.")
    if source == "texts":
        rows = data.texts(file, like=preprocessing, **options)
        return with_transforms(rows.in_small_batches() if isinstance(rows, TextDataset) else rows, preprocessing)
    if source == "image_folder" and "classes" not in preprocessing:  # a folder's name is then its class id
        preprocessing = preprocessing | {"classes": [str(number) for number in range(1000)]}
    return with_transforms(data.SOURCES.find(source)(file, like=preprocessing or None, **options), preprocessing)


def _metrics(module: Module, config: Path | None) -> list[Metric]:
    """The metrics in the run's config, or else defaults that suit the loss."""
    if config is not None:
        try:
            return list(data_of(module, config)[2])
        except FeiError as error:
            note(f"Using the usual metrics, since the run's config cannot be loaded: {error.message}")
    return [] if predicts_tokens(module.preprocessing) else usual_metrics(module)
