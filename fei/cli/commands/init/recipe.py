"""Chooses what to freeze, the rates and the schedule, from the amount of data and the model's cost on a CPU."""

import math
from dataclasses import dataclass

from fei.cli.commands.init.backbone import Cut
from fei.cli.terminal import pluralize

_ROWS_TO_TUNE = 2000  # with fewer, tuning the whole model tends to overfit, and gains little over a new head
_PAIRS_TO_TUNE = 500  # frozen features say little about how two texts relate
_MINUTES_TO_TUNE = 30
_MULTIPLY_ADDS_A_MINUTE = 2e12  # roughly, on two cores
_LARGE_MODEL = 50_000_000  # parameters
_HEAD_RATE, _MAX_RATE = 1e-3, 0.05
_USUAL_FEATURES, _USUAL_UPDATES = 384, 250  # with fewer of either, the head needs a higher rate


@dataclass
class Recipe:
    """How to train. `lr` is the peak rate, which the head multiplies by `head_mult`."""

    frozen: bool
    reason: str
    batch_size: int
    epochs: int
    updates: int
    lr: float
    head_mult: int = 1


def choose_recipe(rows: int, cut: Cut, reads_text: bool, has_pairs: bool, freeze: bool | None) -> Recipe:
    """The recipe for `rows` training rows. `freeze` is the user's choice, if there is one."""
    batch_size = max(2, min(rows // 4, 16 if rows < 5000 else 32))
    per_epoch = math.ceil(rows / batch_size)
    epochs = _clip(math.ceil(400 / per_epoch), 3, 10)
    minutes = 3 * epochs * rows * cut.multiply_adds / _MULTIPLY_ADDS_A_MINUTE  # a backward pass costs two forward ones
    count, time = pluralize(rows, "training row"), f"roughly {pluralize(math.ceil(minutes), 'minute')} on two cores"
    other = "Or give --no-freeze."
    if freeze is not None:
        reason = "As you asked." if freeze else f"As you asked. It takes {time}."
    elif rows < (_PAIRS_TO_TUNE if has_pairs else _ROWS_TO_TUNE):
        freeze, reason = True, f"{count} are too few to tune {cut.parameters:,} parameters reliably. {other}"
    elif minutes > _MINUTES_TO_TUNE:
        freeze, reason = True, f"Tuning all of it on {count} would take {time}. {other}"
    else:
        freeze, reason = False, f"{count} are enough to tune all of it, in {time}. Or give --freeze."
    head_rate = min(_MAX_RATE, _HEAD_RATE * max(1, _USUAL_FEATURES / cut.features))  # Adam's steps add up over features
    if not freeze:
        lr = (2e-5 if cut.parameters > _LARGE_MODEL else 5e-5) * (1 if reads_text else 2)
        return Recipe(False, reason, batch_size, epochs, epochs * per_epoch, lr, round(one_digit(head_rate) / lr))
    # Epochs of the head cost little, except that each saves the whole model.
    per_epoch = max(1, rows // batch_size)
    epochs = _clip(math.ceil(600 / per_epoch), 5, 20)
    lr = one_digit(min(_MAX_RATE, head_rate * max(1, _USUAL_UPDATES / (epochs * per_epoch))))
    return Recipe(True, reason, batch_size, epochs, epochs * per_epoch, lr)


def one_digit(rate: float) -> float:
    """A learning rate rounded to one significant digit."""
    return float(f"{rate:.1g}")


def _clip(number: int, low: int, high: int) -> int:
    return max(low, min(high, number))
