"""What MODEL and DIR stand for on the command line."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fei import zoo
from fei.cli.options import named_shape
from fei.cli.terminal import COMMAND_LINE, command, note
from fei.config import Model, read_model
from fei.config.experiment import CONFIG
from fei.config.model.pretrained import is_foreign, load_start
from fei.config.model.section import build_model
from fei.config.overrides import apply_override
from fei.config.plan import Plan
from fei.config.syntax.entry import Entry
from fei.data import TRANSFORMS, Dataset
from fei.errors import BadArgument, CheckpointError, suggest
from fei.formats import checkpoint
from fei.formats.unsupported import runnable_part
from fei.sym import group
from fei.train import checkpointing
from fei.train.batches import MakeBinding
from fei.train.module import Module
from fei.train.run.run_dir import BEST

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def open_model(path: Path, overrides: Sequence[str] = ()) -> Model:
    """The graph in any kind of file. This is the one place that tells the kinds apart."""
    if path.is_dir() and not (path / checkpoint.LATEST).exists() and (path / CONFIG).exists():
        return _from_config(path / CONFIG, overrides)  # a run that has yet to save
    if path.is_dir() and not any(path.glob("*.fei")) and not any(path.glob("*/*.fei")):
        refuse_data(path)
    if path.is_dir() or _is_checkpoint(path) or is_foreign(path):
        if overrides:
            raise BadArgument(f"{overrides[0]!r:.80} would change a config, but {path} is a trained model.")
        if is_foreign(path):
            net = load_start(path)
            outputs, report = runnable_part(net.outputs)
            if report:
                note(f"This is the part of {path} before the nodes that fei cannot run:{report}")
            loss = None if report else net.loss
            return Model(group(outputs), loss, net.inputs, net.labels, net.params or None)
        saved = checkpointing.arguments(checkpointing.read(checkpoint_of(path, best=False)))
        labels = saved["labels"]
        own = {key: saved[key] for key in ("loss", "data", "params", "fixed")}
        return Model(group(saved["outputs"]), **own, labels=tuple(labels), label_shapes=labels)
    if not path.exists() and not path.suffix and path.name == str(path):
        return _from_zoo(path.name, overrides)
    refuse_data(path)
    return _from_config(path, overrides)


def refuse_data(path: Path) -> None:
    """Stop at a table or a folder that stands in the place of a config."""
    if path.is_dir() and (path / CONFIG).exists():
        raise BadArgument(f"{path} is a run's folder. Its config is {path / CONFIG}.")
    if path.is_dir() or path.suffix.lower() in (".csv", ".tsv"):
        raise BadArgument(f"{path} is not a config. To write one for this data: {command('init', path)}")


def _from_zoo(written: str, arguments: Sequence[str]) -> Model:
    """A network such as `resnet`, with `depth=50` among its arguments, or written `resnet50`."""
    name = written.lower()
    if (numbered := re.fullmatch(r"(\D+?)[-_]?([0-9]+)", name)) and name not in zoo.__all__:
        name, arguments = numbered[1], [f"depth={numbered[2]}", *arguments]
    if name not in zoo.__all__:
        raise BadArgument(f"{written} is neither a file nor a network of the zoo. {suggest(name, zoo.__all__)}")

    def entry(value: Any) -> Entry:
        return Entry(value, COMMAND_LINE, Path())

    def count(entry: Entry) -> int:
        raise entry.error(f"there is no data to count {entry.value} in. Give a number.")

    layer = entry({name: functools.reduce(apply_override, arguments, entry({}))})
    return build_model(entry({"layers": entry([layer])}), count)


def _from_config(path: Path, overrides: Sequence[str]) -> Model:
    """Where there is no data to tell the shapes, they stay open for `--input`. A drawing can do without them."""
    plan = Plan(path, overrides, required=["model"])
    plan.stay_offline()
    return plan.model() if plan.lacking else read_model(path, overrides)


def _is_checkpoint(path: Path) -> bool:
    """Under any name: a safetensors file has the length of its header in 8 bytes, and then JSON."""
    if path.suffix == ".fei" or not path.is_file():
        return path.suffix == ".fei"
    with path.open("rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def checkpoint_of(path: Path, best: bool) -> Path:
    """The file to load, given it or its run's folder."""
    if not path.exists():
        raise CheckpointError(f"there is no run or checkpoint at {path}. Give the folder that `fei train` wrote.")
    if path.suffix.lower() in (*_CONFIG_SUFFIXES, ".csv") and not path.is_dir() and not _is_checkpoint(path):
        raise CheckpointError(f"{path} is not a trained model. Give the folder that `fei train` wrote first.")
    runs = sorted(path.glob(f"*/{checkpoint.LATEST}"), key=lambda each: each.stat().st_mtime)
    if runs and not (path / checkpoint.LATEST).exists():
        raise CheckpointError(f"{path} is a folder of runs. Give one of them, such as the latest: {runs[-1].parent}")
    if not best:
        return checkpoint.locate(path)
    if not path.is_dir() and path.name != BEST:
        raise BadArgument(f"--best picks from a run's folder, but {path} is one checkpoint. Leave one of them out.")
    return path / BEST if path.is_dir() else path


def input_renamer(module: Module) -> MakeBinding:
    """Files give "data" and "label", whatever a model that was built in Python calls its inputs."""
    inputs = module.binding.inputs
    own = {usual: names[0] for usual, names in (("data", inputs.data), ("label", inputs.labels)) if len(names) == 1}

    def rename(names: Sequence[str], batch: Any) -> Any:
        if not isinstance(batch, dict):
            return batch
        return {key if key in names else own.get(key, key): values for key, values in batch.items()}

    return rename


def with_transforms(dataset: Dataset, steps: Mapping[str, Any]) -> Dataset:
    """Every row in order, after the transforms that the model was trained with."""
    transforms = [TRANSFORMS.build(*entry) for saved in steps.get("transforms", []) for entry in saved.items()]
    return dataset.transform(*transforms).in_order()


def graph_arguments(model: Model, shapes: Sequence[str] = (), with_loss: bool = False) -> dict[str, Any]:
    """What `fei.draw` and `fei.summary` take, with the shapes from `--input` in place of the model's own."""
    outputs = dict(model.outputs)
    if with_loss and model.loss is not None and not any(each is model.loss for each in outputs.values()):
        outputs["loss"] = model.loss
    data, labels = dict(model.data), dict(model.settings["labels"])
    for written in shapes:
        name, shape = named_shape(written, list(data), list(labels))
        (labels if name in labels else data)[name] = shape
        if len(shape) == 3 and shape[0] in (1, 3) and shape[1] is not None and shape[1] == shape[2]:
            note(f"The first axis is the batch. For images, write {name}=N,{','.join(map(str, shape))}.")
    # Without the loss, its labels and any parameters of its own are not in the graph.
    known = {*(graph := group(outputs)).list_arguments(), *graph.list_auxiliary_states()}
    return {
        "model": outputs,
        "data": {name: shape for name, shape in data.items() if name in known},
        "labels": {name: shape for name, shape in labels.items() if name in known},
        "params": {name: values for name, values in (model.params or {}).items() if name in known},
        "fixed": model.fixed if with_loss else _without_loss_only(model, known),
    }


def _without_loss_only(model: Model, known: set[str]) -> list[str]:
    gone = set() if model.loss is None else set(model.loss.list_arguments()) - known
    return [each for each in model.fixed if each not in gone]
