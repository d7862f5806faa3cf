"""The config for a table: TabM, sized by rules on the table's rows and features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fei.cli.commands.init.column_inference import InferredArguments
from fei.cli.commands.init.templates import HEADING, comment, indented, source_lines, split_lines
from fei.cli.terminal import format_names

_WIDTH, _DEPTH = 256, 2  # the defaults of `zoo.tabm`
_MULTIPLY_ADDS = 6e11  # in the forward passes of a whole run: under a minute on two cores
_EMBEDDED = 512  # the most features that all embeddings add
_ROWS_TO_REFIT = 3000  # with more, the held-out rows add little


@dataclass(frozen=True)
class TableRecipe:
    """How to train on a table. `val` is the share of rows that is held out."""

    val: float
    batch_size: int
    epochs: int
    updates: int
    members: int
    embedding: int
    input_dropout: float
    smoothing: float
    refit: bool


def choose_table_recipe(rows: int, features: int, numbers: int, units: int) -> TableRecipe:
    """The recipe for `features` inputs, of which `numbers` are continuous, and `units` outputs."""
    val = 0.2 if rows < 1000 else 0.15 if rows < 5000 else 0.1 if rows < 100_000 else 0.05
    training, refit = rows * (1 - val), rows <= _ROWS_TO_REFIT
    batch_size = min(max(2 ** round(math.log2(training / 12)), 16), 256 if rows < 100_000 else 1024)
    per_epoch = math.ceil(training / batch_size)
    # Few rows for many features overfit within a few epochs, and a few held-out rows cannot show overconfidence.
    embedding = 0 if rows < 5 * numbers else min(8, _EMBEDDED // max(numbers, 1))
    input_dropout, smoothing = 0.2 if numbers >= 15 and rows < 100 * numbers else 0, 0.02 if rows < 1000 else 0
    epochs = min(max(math.ceil(1000 / per_epoch), 60), 120)
    # How many passes over the data one member could make within the budget.
    passes = _MULTIPLY_ADDS / (training * _WIDTH * (features + numbers * embedding + (_DEPTH - 1) * _WIDTH + units))
    passes /= 1.5 if refit else 1
    members = next((count for count in (32, 16) if count * epochs <= passes), 8)
    epochs = min(epochs, max(int(passes / members), 30 if rows < 50_000 else 10 if rows < 500_000 else 5))
    return TableRecipe(val, batch_size, epochs, epochs * per_epoch, members, embedding, input_dropout, smoothing, refit)


def table_config(
    path: str,
    inferred: InferredArguments,
    recipe: TableRecipe,
    classes: Sequence[str],
    mean_and_std: tuple[float, float],
) -> str:
    """The config's text. With no classes it is a regression, whose labels have `mean_and_std`."""
    (mean, deviation), warmup = mean_and_std, max(1, recipe.updates // 30)
    network = f"units: {len(classes) or 1}, members: {recipe.members}"
    if inferred.arguments.get("scaling") == "robust":
        network += f", numbers: $numbers, embedding: {recipe.embedding}"
    network += f", input_dropout: {recipe.input_dropout}" if recipe.input_dropout else ""
    loss = "softmax_cross_entropy" if classes else "mean_squared_error"
    loss = f"{{{loss}: {{smoothing: {recipe.smoothing}}}}}" if classes and recipe.smoothing else loss
    schedule = f"{{cosine: {{lr: 3e-3, steps: {max(1, recipe.updates - warmup)}}}}}"
    optimizer = [f"lr: {{warmup: {{steps: {warmup}, lr: {schedule}}}}}", "weight_decay: 0.1", "betas: [0.9, 0.95]"]
    if classes:
        about = f"There is one unit for each class: {format_names(classes)}."
    else:
        about = "The label's mean and deviation bring the answer back to your units."
        network += f", label_mean: {float(f'{mean:.7g}')}, label_scale: {float(f'{deviation:.4g}')}"
        if not 0.01 < deviation < 1e4:  # such gradients would vanish beside Adam's eps, or overflow when squared
            optimizer.append(f"rescale_grad: {deviation**-2:.1e}")
    lines = [
        HEADING,
        "data:",
        "  train:",
        "    csv:",
        *indented(source_lines(path, inferred), 6),
        *indented(split_lines(recipe.val, bool(classes)), 2),
        f"  batch_size: {recipe.batch_size}",
        "",
        "model:",
        "  layers:",
        *indented(comment(f"An ensemble of small networks. More members are a little better, and slower. {about}"), 4),
        f"    - tabm: {{{network}}}",
        f"  loss: {loss}",
        "",
        "train:",
        "  optimizer:",
        "    adamw:",
        "      # The rate falls to 0 over all epochs. Change `steps` in proportion to them.",
        *indented(optimizer, 6),
        f"  metrics: {'[accuracy]' if classes else '[rmse, mae]'}",
        f"  epochs: {recipe.epochs}  # the most passes over the training data",
        f"  callbacks: [{{early_stopping: {{patience: {max(3, recipe.epochs // 3)}, restore_best: true}}}}]",
        *["  refit: true  # then train anew on all rows, up to the best epoch"] * recipe.refit,
        "  seed: 0  # decides the split, the order and the starting weights",
    ]
    return "\n".join(lines) + "\n"
