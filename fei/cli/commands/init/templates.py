"""Templates of starter configs, with defaults for a first run and comments on what to change."""

import json
import math
import re
import textwrap
from collections.abc import Sequence

from fei.cli.commands.init.column_inference import InferredArguments
from fei.cli.terminal import format_names
from fei.terminal_text import printable

BATCH_SIZE = 32
VAL_FRACTION = 0.2
HEADING = "# A starting point. After a change, `fei check` finds mistakes without training."
_PLAIN = re.compile(r"(?!(true|false|null)$)(\.\./)*[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)
_MEANINGS = {
    "text": "The column to read, or two for pairs",
    "tokenizer": "What turns text into ids",
    "max_length": "The most tokens in a row",
    "size": "The height and width that the model is given",
    "label": "The column to predict",
    "task": "What the label is",
    "ignore": "Columns that are left out",
    "categorical": "Columns that are read as categories",
    "merge_spellings": "Case and spacing do not matter",
    "dates": "Columns of dates or times",
    "keep_na": "Columns in which NA is a value",
    "scaling": "How numbers are scaled",
    "max_categories": "The most categories that get an input each",
    "missing": "Missing values",
    "missing_values": "Texts that mark a gap",
    "unknown": "New categories when predicting",
    "drop_unlabelled": "Rows with no label",
}


def source_lines(path: str, inferred: InferredArguments) -> list[str]:
    """A source's arguments, each below its meaning and the reason for its value."""
    source = [f"path: {value(path)}  # relative to this file"]
    for key, given in inferred.arguments.items():
        reasons = inferred.reasons.get(key, [])
        if len(reasons) > 1:
            source += [f"# {_MEANINGS[key]}:", *(line for reason in reasons for line in comment(reason, "  "))]
        elif key in _MEANINGS:
            source += comment(" ".join([f"{_MEANINGS[key]}.", *reasons]))
        source.append(f"{key}: {value(given)}")
    return source


def split_lines(share: float, has_classes: bool) -> list[str]:
    """The lines of `data` that hold out a share of the rows, stratified if each row has one class."""
    val = f"val: {share:g}  # the share that is held out, to score each epoch on"
    return [val, *["stratify: true  # the same share of each class"] * has_classes]


def for_images(
    path: str, val: str | None, rows: int, classes: Sequence[str], size: Sequence[int], channels: int
) -> str:
    """A config for a small convolutional network, with one block for each halving of the image."""
    shape = [
        f"size: {value(list(size))}  # every image is stretched to this height and width",
        f"channels: {channels}  # 1 for gray, 3 for colour",
    ]
    source = [f"path: {value(path)}  # relative to this file; one subfolder for each class", *shape]
    data = ["train:", "  image_folder:", *indented(source, 4)]
    if val is not None:
        data.append(f"val: {{image_folder: {{path: {value(val)}, size: {value(list(size))}, channels: {channels}}}}}")
    layers, side = ["# Each block finds patterns. Batch norm makes a bias needless."], min(size)
    for number, filters in enumerate((16, 32, 64)[: 3 if side > 16 else 2], 1):
        layers += [f"- convolution: {{filters: {filters}, kernel: 3, pad: 1, bias: false, name: conv{number}}}"]
        layers += ["- batch_norm", "- relu"]
        if side >= 8:
            layers.append("- max_pool: {kernel: 2}")
            side //= 2
    layers += ["- flatten", "- dropout: {rate: 0.3}  # raise it if val_loss starts to climb", *_classifier(classes)]
    epochs = _epochs(rows, updates=400, minimum=8, maximum=60)
    return _config(data, layers, epochs, has_val=val is not None)


def value(given: object) -> str:
    """Format a value as YAML. JSON quoting keeps a name such as `null` or `a: b` a string."""
    if isinstance(given, list):
        return f"[{', '.join(map(value, given))}]"
    if isinstance(given, str) and _PLAIN.fullmatch(given):
        return given
    return json.dumps(given, ensure_ascii=not str(given).isprintable())


def _classifier(classes: Sequence[str]) -> list[str]:
    last = f"- fully_connected: {{units: {len(classes)}, name: scores}}"
    return [*comment(f"One unit for each class: {format_names(classes)}."), last]


def _epochs(rows: int, updates: int, minimum: int, maximum: int) -> int:
    """The number of epochs for about `updates` optimizer steps, rounded up to a multiple of 5."""
    per_epoch = math.ceil(rows * (1 - VAL_FRACTION) / BATCH_SIZE)
    return min(maximum, max(minimum, 5 * math.ceil(updates / per_epoch / 5)))


def _config(data: list[str], layers: list[str], epochs: int, has_val: bool) -> str:
    share = [] if has_val else split_lines(VAL_FRACTION, has_classes=True)
    lines = [
        HEADING,
        "data:",
        *indented([*data, *share, f"batch_size: {BATCH_SIZE}"], 2),
        "",
        "model:",
        "  layers:",
        *indented(layers, 4),
        "  loss: softmax_cross_entropy",
        "",
        "train:",
        "  # Lower lr if the loss jumps about, and raise it if the loss barely moves.",
        "  # Raise weight_decay if val_loss is far above train_loss.",
        "  optimizer: {adamw: {lr: 1e-3, weight_decay: 0.05}}",
        "  metrics: [accuracy]",
        f"  epochs: {epochs}  # passes over the training data",
        "  seed: 0  # decides the split, the order and the starting weights",
    ]
    return "\n".join(lines) + "\n"


def comment(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(printable(text), 72, initial_indent=f"# {indent}", subsequent_indent=f"# {indent * 2}")


def indented(lines: list[str], spaces: int) -> list[str]:
    return [" " * spaces + line for line in lines]
