"""`fei init --from`: writes the config that fine-tunes a model on texts or images."""

import math
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fei import data
from fei.cli.commands.init.backbone import IMAGE_MODEL, TEXT_MODEL, Backbone, Cut
from fei.cli.commands.init.column_inference import InferredArguments
from fei.cli.commands.init.recipe import Recipe, choose_recipe
from fei.cli.commands.init.templates import HEADING, VAL_FRACTION, comment, indented, source_lines, split_lines, value
from fei.cli.commands.init.user_data import Findings, image_splits, read_images, read_labels, relative
from fei.cli.terminal import format_names, pluralize
from fei.errors import BadArgument

_MAX_TOKENS = 256  # attention's cost grows with the square of the length
_WHOLE_ROWS = 0.95  # the share of rows that `max_length` should leave uncut
_LOSSES = {  # with their metrics
    "classification": ("softmax_cross_entropy", "[accuracy]"),
    "multilabel": ("sigmoid_cross_entropy", "[accuracy, f1]"),
    "regression": ("mean_squared_error", "[rmse, mae]"),
}


def for_texts(
    path: Path, out: Path, name: str, freeze: bool | None, inferred: InferredArguments
) -> tuple[str, Findings]:
    """The config for a table of texts, and the choices to print."""
    backbone = Backbone(name, out)
    if not backbone.reads_text:
        raise BadArgument(f"{name} is a model of images, but {path} is a table. For text, try --from {TEXT_MODEL}")
    tokenizer, arguments, reason = backbone.tokenizer()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*cut to max_length")  # which is not chosen yet
        dataset = data.texts(path, **inferred.arguments, tokenizer=tokenizer)
    labels, fitted = read_labels(path, dataset), dataset.preprocessing
    if missing := backbone.net.inputs.keys() - fitted["inputs"]:
        raise BadArgument(f"{name} takes {min(missing)}, but its tokenizer gives none. Put its config.json beside it.")
    if fixed := [shape for shape in backbone.net.inputs.values() if shape and shape[-1]]:
        raise BadArgument(f"{name} takes exactly {fixed[0][-1]} tokens. Export it with a dynamic sequence axis.")
    for key, given in arguments.items():
        inferred.choose(key, given, reason)
    usual = np.quantile(dataset.widths, _WHOLE_ROWS, method="higher")
    length = min(max(64, 16 * math.ceil(usual / 16)), _MAX_TOKENS, fitted["max_length"])
    whole = np.mean((dataset.widths <= length) & (dataset.widths < fitted["max_length"]))
    inferred.choose("max_length", length, f"{math.floor(100 * whole)}% of the rows fit. A longer limit is slower.")

    findings = [("data", pluralize(dataset.rows, "row"))]
    for key in ("text", "label", "task", "tokenizer", "max_length", "merge_spellings", "drop_unlabelled"):
        if (given := inferred.arguments.get(key)) is not None:
            shown = ", ".join(map(str, given if isinstance(given, list) else [given]))
            findings.append((key, "\n".join([shown, *inferred.reasons.get(key, [])])))
    findings += [("classes", format_names(fitted["classes"]))] if fitted.get("classes") else []
    cut = backbone.cut([min(length, int(np.quantile(dataset.widths, _WHOLE_ROWS)))])  # about a batch's longest row
    recipe = choose_recipe(_training_rows(dataset.rows), cut, True, len(fitted["text"]) == 2, freeze)
    source = ["train:", "  texts:", *indented(source_lines(relative(path, out), inferred), 4)]
    source += split_lines(VAL_FRACTION, fitted["task"] == "classification")
    config, choices = _config(source, backbone, cut, recipe, fitted["task"], labels)
    return config, findings + choices


def for_images(path: Path, out: Path, name: str, freeze: bool | None) -> tuple[str, Findings]:
    """The config for a folder of images, and the choices to print."""
    train, val = image_splits(path)
    dataset, backbone = read_images(train), Backbone(name, out)
    if backbone.reads_text:
        raise BadArgument(f"{name} is a model of text, but {path} holds images. For those, try --from {IMAGE_MODEL}")
    arguments, shape, reason = backbone.image_arguments()
    findings = [("data", pluralize(dataset.rows, "image")), *([("val", str(val))] if val else [])]
    findings += [("classes", format_names((dataset.preprocessing or {})["classes"]))]
    findings += [("size", f"{shape[1]}×{shape[2]}\n{reason}")]
    lines = [f"path: {value(relative(train, out))}  # relative to this file; one subfolder for each class"]
    lines += [*comment(reason), *(f"{key}: {value(given)}" for key, given in arguments.items())]
    source = ["train:", "  image_folder:", *indented(lines, 4)]
    if val:
        source.append(f"val: {{image_folder: {{path: {value(relative(val, out))}}}}}")
    else:
        source += split_lines(VAL_FRACTION, has_classes=True)
    source += comment("A flip helps if it keeps the class, but a frozen model then runs in every epoch.")
    source.append("# transforms: [random_flip]")
    cut = backbone.cut(shape)
    recipe = choose_recipe(dataset.rows if val else _training_rows(dataset.rows), cut, False, False, freeze)
    config, choices = _config(source, backbone, cut, recipe, "classification", None)
    return config, findings + choices


def _training_rows(rows: int) -> int:
    return rows - round(rows * VAL_FRACTION)


def _head(recipe: Recipe, task: str, labels: NDArray[np.float64] | None) -> tuple[list[str], str]:
    """The new layers, and a description of them."""
    layers = ["# Models differ widely in the scale of their features, so normalize them."]
    # Frozen features stay put, so each can be standardized by its own statistics. Tuned ones drift.
    momentum = 0.9 if recipe.updates >= 250 else 0.8  # the running statistics must settle early in the run
    norm = f"batch_norm: {{momentum: {momentum}, eps: 1e-4, " if recipe.frozen else "layer_norm: {"
    rate = 0.1 if not recipe.frozen else 0.5 if task == "regression" else 0.2
    layers += [f"- {norm}name: new_head.norm}}", f"- dropout: {{rate: {rate}}}  # raise it if val_loss starts to climb"]
    reason = "Normalized features suit the rate on any model, and one linear layer needs the least data."
    if task != "regression" or labels is None:
        return [*layers, "- fully_connected: {units: $classes, name: scores}"], reason
    means, deviations = ([float(f"{x:.7g}") for x in numbers] for numbers in (labels.mean(0), labels.std(0)))
    return [
        *layers,
        f"- fully_connected: {{units: {len(means)}, name: scores}}",
        "# The label's deviation and mean bring the answer back to your units.",
        f"- multiply: {{b: {value(deviations)}}}",
        f"- add: {{b: {value(means)}, name: prediction}}",
    ], reason


def _config(
    source: list[str], backbone: Backbone, cut: Cut, recipe: Recipe, task: str, labels: NDArray[np.float64] | None
) -> tuple[str, Findings]:
    layers, head_reason = _head(recipe, task, labels)
    (loss, metrics), cut_name = _LOSSES[task], value(cut.name)
    schedule = f"cosine: {{lr: {recipe.lr:g}, steps: {recipe.updates}, floor: {recipe.lr / 50:.1g}}}"
    if recipe.frozen:
        source = [*source, "drop_last: true  # batch norm needs full batches"]
        trains, options = "only the new head", "weight_decay: 0.01"
        freezing = f"fixed: [{{up_to: {cut_name}}}]"
        rate, shape = f"{recipe.lr:g}", "The rate falls along a cosine, so that the last epochs settle."
        length = "The frozen model runs once for each row, so epochs cost little."
    else:
        schedule = f"warmup: {{steps: {max(1, recipe.updates // 10)}, lr: {{{schedule}}}}}"
        trains, options = "the whole model", "weight_decay: 0.01, clip_norm: 1"
        freezing = f'lr_mult: {{"new_head.*": {recipe.head_mult}, "scores.*": {recipe.head_mult}}}'
        rate = f"{recipe.lr:g}, and {recipe.head_mult} times that for the head"
        shape = "A low rate after a warmup keeps what the model has learnt. It then falls along a cosine."
        length = "A pretrained model needs few, and overfits after them."
    if task == "regression" and labels is not None and not 0.1 < (deviation := float(labels.std(0).max())) < 10:
        options += f", rescale_grad: {deviation**-2:.1e}"  # as for labels with a deviation of 1
    model = [
        *comment(f"The new layers follow the cut. {cut.reason}"),
        f"from: {{{backbone.origin}, cut: {cut_name}}}",
        "layers:",
        *indented([*cut.pooling, *layers], 2),
        "initializers: {scores.weight: 0}  # random scores would only add noise",
        *comment(f"Train {trains}. {recipe.reason}"),
        freezing,
        f"loss: {loss}",
    ]
    train = [
        *comment(f"{shape} Its `steps` count the updates of all epochs: change both together."),
        "optimizer:",
        f"  adamw: {{lr: {{{schedule}}}, {options}}}",
        f"metrics: {metrics}",
        *comment(f"Passes over the training data. {length}"),
        f"epochs: {recipe.epochs}",
        "seed: 0  # decides the split, the order and the dropout",
    ]
    lines = [HEADING, "data:"]
    lines += [*indented([*source, f"batch_size: {recipe.batch_size}"], 2), "", "model:", *indented(model, 2)]
    lines += ["", "train:", *indented(train, 2)]
    return "\n".join(lines) + "\n", [
        ("model", f"{backbone.name}, {cut.parameters:,} parameters"),
        ("cut", f"{cut.name}, {pluralize(cut.features, 'feature')}\n{cut.reason}"),
        ("head", f"{'batch' if recipe.frozen else 'layer'} norm, dropout and a linear layer\n{head_reason}"),
        ("freeze", f"{'all of it' if recipe.frozen else 'nothing'}, to train {trains}\n{recipe.reason}"),
        ("rate", f"{rate}\n{shape}"),
        ("epochs", f"{recipe.epochs}, in batches of {recipe.batch_size}\n{length}"),
    ]
