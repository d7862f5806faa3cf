"""Resolves the MODEL and DIR arguments to a model or a checkpoint, and adapts data to a loaded module."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fei import zoo
from fei.cli.options import parse_input_shape
from fei.cli.terminal import COMMAND_LINE, command, note
from fei.config import Model, read_model
from fei.config.experiment import CONFIG
from fei.config.model.model_files import is_foreign, load_model_file
from fei.config.model.section import build_model
from fei.config.overrides import apply_override
from fei.config.plan import Plan
from fei.config.saved_run import saved_model
from fei.config.syntax.entry import ConfigEntry
from fei.data import TRANSFORMS, Dataset
from fei.data.tables.files import SUFFIXES as TABLE_SUFFIXES
from fei.errors import BadArgument, CheckpointError, suggest
from fei.formats import checkpoint
from fei.formats.from_pretrained import load_pretrained
from fei.formats.unsupported import runnable_part
from fei.metrics import MAE, RMSE, Accuracy, Metric
from fei.sym import group
from fei.train.batches import MakeBinding
from fei.train.module import Module
from fei.train.run.run_dir import BEST, METRICS
from fei.train.state import for_inference

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")


def open_model(path: Path, overrides: Sequence[str] = ()) -> Model:
    """Load the graph from a config, run folder, checkpoint, ONNX or MXNet file, zoo name or pretrained model."""
    if is_pretrained(path):
        if overrides:
            raise BadArgument(f"{overrides[0]!r:.80} would change a config, but {path} is a pretrained model.")
        pretrained = load_pretrained(path if path.is_dir() else path.as_posix())
        return Model(pretrained.outputs, None, pretrained.inputs, (), pretrained.params)
    if path.is_dir() and not (path / checkpoint.LATEST).exists() and (path / CONFIG).exists():
        return _from_config(path / CONFIG, overrides)  # a run with no checkpoint yet
    if path.is_dir() and not any(path.glob("*.fei")) and not any(path.glob("*/*.fei")):
        check_not_data(path)
    if path.is_dir() or _is_checkpoint(path) or is_foreign(path):
        if overrides:
            raise BadArgument(f"{overrides[0]!r:.80} would change a config, but {path} is a trained model.")
        if is_foreign(path):
            net = load_model_file(path)
            outputs, report = runnable_part(net.outputs)
            if report:
                note(f"This is the part of {path} before the nodes that fei cannot run:{report}")
            loss = None if report else net.loss
            return Model(group(outputs), loss, net.inputs, net.labels, net.params or None)
        return saved_model(find_checkpoint(path, best=False))[0]
    if not path.exists() and not path.suffix and path.name == str(path):
        return _from_zoo(path.name, overrides)
    check_not_data(path)
    return _from_config(path, overrides)


def is_pretrained(path: Path) -> bool:
    """Whether a path is a pretrained model's folder, or reads as a Hugging Face name, `owner/model`, and not a file."""
    if path.exists():
        return (path / "config.json").is_file() and (any(path.glob("*.safetensors")) or any(path.glob("*.bin")))
    is_file_name = path.suffix.lower() in (*_CONFIG_SUFFIXES, ".fei", *TABLE_SUFFIXES) or is_foreign(path)
    is_name = len(path.parts) == 2 and not path.anchor and path.parts[0] != "runs"
    return is_name and not is_file_name and not path.parent.exists()


def check_not_data(path: Path) -> None:
    """Raise if a table or a folder is given where a config is expected."""
    if path.is_dir() and (path / CONFIG).exists():
        raise BadArgument(f"{path} is a run's folder. Its config is {path / CONFIG}.")
    if is_pretrained(path):
        raise BadArgument(f"{path} is not a config. To fine-tune it: {command('init', 'DATA', '--from', path)}")
    if path.is_dir() or path.suffix.lower() in (*TABLE_SUFFIXES, ".jsonl"):
        raise BadArgument(f"{path} is not a config. To write one for this data: {command('init', path)}")


def _from_zoo(written: str, arguments: Sequence[str]) -> Model:
    """Build a zoo network from its name and arguments. `resnet50` is short for `resnet depth=50`."""
    name = written.lower()
    if (numbered := re.fullmatch(r"(\D+?)[-_]?([0-9]+)", name)) and name not in zoo.__all__:
        name, arguments = numbered[1], [f"depth={numbered[2]}", *arguments]
    if name not in zoo.__all__:
        raise BadArgument(f"{written} is neither a file nor a network of the zoo. {suggest(name, zoo.__all__)}")

    def entry(value: Any) -> ConfigEntry:
        return ConfigEntry(value, COMMAND_LINE, Path())

    def count(entry: ConfigEntry) -> int:
        raise entry.error(f"there is no data to count {entry.value} in. Give a number.")

    layer = entry({name: functools.reduce(apply_override, arguments, entry({}))})
    return build_model(entry({"layers": entry([layer])}), count)


def _from_config(path: Path, overrides: Sequence[str]) -> Model:
    """Build a config's model. Without data, input shapes stay unknown, for `--input` to supply."""
    plan = Plan(path, overrides, required=["model"])
    plan.use_local_data()
    return plan.model() if plan.no_data_reason else read_model(path, overrides)


def _is_checkpoint(path: Path) -> bool:
    """Detect a checkpoint by suffix or content: a safetensors file starts with an 8-byte length, then JSON."""
    if path.suffix == ".fei" or not path.is_file():
        return path.suffix == ".fei"
    with path.open("rb") as file:
        return file.read(10)[4:] == b'\0\0\0\0{"'


def find_checkpoint(path: Path, best: bool) -> Path:
    """The checkpoint to load, given the file itself or its run folder."""
    if not path.exists():
        raise CheckpointError(f"there is no run or checkpoint at {path}. Give the folder that `fei train` wrote.")
    if path.suffix.lower() in (*_CONFIG_SUFFIXES, *TABLE_SUFFIXES) and not path.is_dir() and not _is_checkpoint(path):
        raise CheckpointError(f"{path} is not a trained model. Give the folder that `fei train` wrote first.")
    runs = sorted(path.glob(f"*/{checkpoint.LATEST}"), key=lambda run: run.stat().st_mtime)
    if runs and not (path / checkpoint.LATEST).exists():
        raise CheckpointError(f"{path} is a folder of runs. Give one of them, such as the latest: {runs[-1].parent}")
    if not best:
        return checkpoint.locate(path)
    if not path.is_dir() and path.name != BEST:
        raise BadArgument(f"--best picks from a run's folder, but {path} is one checkpoint. Leave one of them out.")
    return path / BEST if path.is_dir() else path


def load_trained(path: Path) -> Module:
    """The module in a checkpoint, with the averaged weights if it has them."""
    return for_inference(Module.load(path))


def final_settings(path: Path) -> dict[str, Any]:
    """For a final.fei, the `epoch` that it stands for and whether it is a `refit`. Empty for any other checkpoint."""
    return dict(checkpoint.read(path).document.get("final", {})) if path.name == checkpoint.FINAL else {}


def held_out_checkpoint(path: Path) -> Path:
    """The checkpoint to score on the run's validation data. A refitted model has trained on it, so that is best.fei."""
    if not final_settings(path).get("refit"):
        return path
    if not path.with_name(BEST).exists():
        raise BadArgument(f"{path} has trained on the validation rows, and there is no {BEST}. Score it on other data.")
    note(f"{path.name} was refitted on all rows. These are the scores of {BEST}, which never saw the validation rows.")
    return path.with_name(BEST)


def run_config(checkpoint: Path) -> Path | None:
    """The config of a checkpoint's run. Outside a run folder, one next to the checkpoint may describe another model."""
    config = checkpoint.parent / CONFIG
    return config if config.exists() and (checkpoint.parent / METRICS).exists() else None


def usual_metrics(module: Module) -> list[Metric]:
    """The metrics that suit a module's loss."""
    scored = [info for info in (module.objective.output_infos if module.objective else {}).values() if info.is_scored]
    if scored and all(info.multilabel is not None for info in scored):
        return [Accuracy()]
    return [RMSE(), MAE()] if len(module.outputs) == 1 and scored else []


def input_renamer(module: Module) -> MakeBinding:
    """A `make_binding` that maps a file's "data" and "label" arrays to the module's input names."""
    inputs = module.binding.inputs
    renames = {
        default: names[0] for default, names in (("data", inputs.data), ("label", inputs.labels)) if len(names) == 1
    }

    def rename(names: Sequence[str], batch: Any) -> Any:
        if not isinstance(batch, dict):
            return batch
        return {key if key in names else renames.get(key, key): values for key, values in batch.items()}

    return rename


def with_transforms(dataset: Dataset, preprocessing: Mapping[str, Any]) -> Dataset:
    """The dataset in file order, with the transforms saved in the model's preprocessing."""
    transforms = [TRANSFORMS.build(*entry) for saved in preprocessing.get("transforms", []) for entry in saved.items()]
    return dataset.transform(*transforms).in_order()


def graph_arguments(model: Model, shapes: Sequence[str] = (), with_loss: bool = False) -> dict[str, Any]:
    """The keyword arguments of `fei.draw` and `fei.summary`. `shapes` are `--input` options, which take precedence."""
    outputs = dict(model.outputs)
    if with_loss and model.loss is not None and not any(output is model.loss for output in outputs.values()):
        outputs["loss"] = model.loss
    data, labels = dict(model.data), dict(model.settings["labels"])
    for written in shapes:
        name, shape = parse_input_shape(written, list(data), list(labels))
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
        "fixed": model.fixed if with_loss else _frozen_outside_loss(model, known),
    }


def _frozen_outside_loss(model: Model, known: set[str]) -> list[str]:
    """The frozen parameters, except those that only the loss uses."""
    loss_only = set() if model.loss is None else set(model.loss.list_arguments()) - known
    return [name for name in model.fixed if name not in loss_only]
