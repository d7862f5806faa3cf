import io

import pytest
from rich.console import Console

from fei.train.run.progress import ProgressDisplay

RECORD = {"epoch": 10, "train_loss": 0.5, "train_accuracy": 0.75, "val_loss": 1234.0, "val_accuracy": 1.0}
ONE = "epoch 10/55  train_loss 0.5000  train_accuracy 0.7500  val_loss 1234  val_accuracy 1.000  0.3s\n"
TWO = """\
epoch 10/55  train_loss 0.5000  train_accuracy 0.7500
                 val_loss 1234     val_accuracy 1.000  0.3s
"""


@pytest.mark.parametrize(("is_terminal", "width", "expected"), [(True, 80, TWO), (True, 120, ONE), (False, 80, ONE)])
def test_an_epoch_fits_the_terminal_and_is_one_line_of_a_log(is_terminal, width, expected):
    display, shown = ProgressDisplay(55, enabled=True), io.StringIO()
    display.console = Console(file=shown, force_terminal=is_terminal, width=width, highlight=False, soft_wrap=True)
    display.epoch_done(RECORD, 0.3)
    assert shown.getvalue() == expected
