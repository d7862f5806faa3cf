"""`fei profile`: times each layer of a training step."""

from typing import Annotated

import typer

import fei
from fei.cli.options import Config, Overrides
from fei.cli.terminal import echo_table


def profile(
    config: Config,
    overrides: Overrides = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to take the median of.")] = 10,
) -> None:
    """Time each layer of a training step."""
    experiment = fei.load_config(config, overrides or ())
    result = fei.profile(experiment.module, next(experiment.train.batches()), experiment.optimizer, steps=steps)
    echo_table(result)
