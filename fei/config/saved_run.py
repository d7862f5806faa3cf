"""A fine-tuned model as its run saved it, so that resuming and evaluating need no copy of the base model."""

from pathlib import Path
from typing import Any

from fei.config.loader import read_config
from fei.config.model.base_model import BaseModel
from fei.config.model.section import Model
from fei.config.syntax.entry import ConfigEntry
from fei.formats.checkpoint import LATEST
from fei.graph.core import Group
from fei.train import checkpointing

CONFIG = "config.yaml"  # the copy in a run's folder


def saved_model(checkpoint: Path) -> tuple[Model, dict[str, Any] | None]:
    """The model in a checkpoint, and its preprocessing."""
    contents = checkpointing.read(checkpoint)
    saved = checkpointing.arguments(contents)
    fields = {key: saved[key] for key in ("loss", "data", "params", "fixed", "freeze_statistics")}
    model = Model(Group(saved["outputs"]), **fields, labels=tuple(saved["labels"]), label_shapes=saved["labels"])
    return model, contents.document["preprocessing"]


def model_of_run(run: Path, entry: ConfigEntry, base: BaseModel) -> tuple[Model, dict[str, Any] | None] | None:
    """The run's last model and preprocessing, if it was tuned from a pretrained one by the `model` section `entry`."""
    if not (base.is_pretrained and (run / CONFIG).is_file() and (run / LATEST).is_file()):
        return None
    mine: Any = entry.plain()
    config: Any = read_config(run / CONFIG).plain()
    theirs = config.get("model") if isinstance(config, dict) else None
    if not isinstance(theirs, dict) or not base.is_same_as(origin := theirs.get("from", {})):
        return None
    if mine | {"from": None} != theirs | {"from": None}:
        return None
    base.pin(origin["pretrained"], origin.get("revision"))
    return saved_model(run / LATEST)
