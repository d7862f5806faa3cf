"""`fei eval`: evaluates a trained model on labelled data."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import data
from fei.cli.evaluation.predictions import main_answer
from fei.cli.evaluation.result import Evaluation, run_data
from fei.cli.model_loading import (
    find_checkpoint,
    held_out_checkpoint,
    input_renamer,
    load_trained,
    run_config,
    usual_metrics,
    with_transforms,
)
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
    """Score a trained model on labelled data, beside a baseline that always gives the same answer."""
    checkpoint = find_checkpoint(trained, best)
    checkpoint = held_out_checkpoint(checkpoint) if file is None else checkpoint
    module = load_trained(checkpoint)
    if module.loss is None:
        raise BadArgument(f"{checkpoint} has no loss, so there is nothing to score. Try `fei predict`.")
    config = run_config(checkpoint)
    if file is not None:
        preprocessing = module.preprocessing or {}
        given = table_options(options, for_texts=preprocessing.get("source") == "texts")
        dataset, source = _read_labelled(preprocessing, file, given), str(file)
        train, metrics = _training_data(module, config)
    elif config is not None:
        dataset, source, (train, _, metrics) = run_data(module, config)
    else:
        raise BadArgument(f"{trained} has no {CONFIG} that names its data. Add a labelled FILE to score it on.")

    if as_json or main_answer(module) is None:
        scores = module.score(dataset, metrics, make_binding=input_renamer(module))
    else:
        evaluation = Evaluation.run(module, dataset, source, metrics, train)
        if evaluation.predictions:
            echo(f"{checkpoint} on {evaluation.subject}\n{evaluation.figures}")
            return
        scores = {name: score for name, (score, _) in evaluation.figures.scores.items()}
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


def _training_data(module: Module, config: Path | None) -> tuple[data.Dataset | None, list[Metric]]:
    """The training data and the metrics in the run's config, or else None and defaults that suit the loss."""
    if config is not None:
        try:
            train, _, metrics = data_of(module, config)
            return train, metrics
        except FeiError as error:
            note(f"Using the usual metrics, since the run's config cannot be loaded: {error.message}")
    return None, [] if predicts_tokens(module.preprocessing) else usual_metrics(module)
