"""Chooses the data that `fei eval` and `fei report` score a model on: a labelled file, or else its run's own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fei import data
from fei.cli.model_loading import run_config, usual_metrics, with_transforms
from fei.cli.options import table_options
from fei.cli.terminal import note
from fei.config.experiment import CONFIG, data_of
from fei.data.chat_format import predicts_tokens
from fei.data.sources.texts import TextDataset
from fei.errors import BadArgument, DataError, FeiError
from fei.metrics import Metric
from fei.train.module import Module

_SOURCE_BY_SUFFIX = {".npz": "npz", ".rec": "recordio", ".libsvm": "libsvm", ".svm": "libsvm"}


class LabelledData(NamedTuple):
    """The arguments of `Evaluation.run` that follow the module."""

    dataset: data.Dataset
    source: str
    metrics: list[Metric]
    train: data.Dataset | None


def labelled_data(module: Module, checkpoint: Path, file: Path | None, options: Sequence[str] | None) -> LabelledData:
    """Read `file` with its KEY=VALUE `options`, or else the data in the config of the checkpoint's run."""
    if module.loss is None:
        raise BadArgument(f"{checkpoint} has no loss, so there is nothing to score. Try `fei predict`.")
    config = run_config(checkpoint)
    if file is not None:
        preprocessing = module.preprocessing or {}
        given = table_options(options, for_texts=preprocessing.get("source") == "texts")
        dataset = _read_labelled(preprocessing, file, given)
        train, metrics = _training_data(module, config)
        return LabelledData(dataset, str(file), metrics, train)
    if config is None:
        raise BadArgument(f"{checkpoint} has no {CONFIG} that names its data. Add a labelled FILE to score it on.")
    train, val, metrics = data_of(module, config)
    if val is None:
        note("The run has no validation data, and scores on the training data flatter a model.")
        return LabelledData(train.in_order(), "the training data", metrics, train)
    return LabelledData(val, "the validation data", metrics, train)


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
