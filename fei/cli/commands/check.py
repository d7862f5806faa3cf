"""`fei check`: validates a config without training."""

import contextlib

from fei import viz
from fei.cli.model_loading import check_not_data, graph_arguments, is_pretrained, open_model
from fei.cli.options import Config, Overrides
from fei.cli.terminal import echo
from fei.config import check_config
from fei.errors import UnknownShape


def check(config: Config, overrides: Overrides = None) -> None:
    """Find a config's mistakes, and estimate its peak memory, without training."""
    if is_pretrained(config):
        model, notes = open_model(config, overrides or ()), list[str]()
    else:
        check_not_data(config)
        model, notes = check_config(config, overrides or (), memory=True)
    size, training = "", []
    with contextlib.suppress(UnknownShape):  # the notes say why
        table = viz.summary(**graph_arguments(model))
        size, training = f": a model of {table.parameters:,} parameters", table.training_notes()
        size += f", of which {table.trainable:,} train" * bool(training)
    echo(f"{config} is valid{size}.")
    for heading, text in training:
        echo(f"{heading}: {text}")
    for remark in notes:
        echo(f"note: {remark}")
