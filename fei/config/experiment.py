"""`Experiment`, and the public functions that load all or part of a config."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fei.config.component import Component
from fei.config.loader import write_config
from fei.config.model.section import Model
from fei.config.plan import Plan
from fei.config.refit import Refit
from fei.config.saved_run import CONFIG as CONFIG
from fei.config.syntax.entry import ConfigEntry
from fei.config.train_section import TrainSection
from fei.data import Dataset
from fei.filesystem import PathLike
from fei.graph.naming import located
from fei.keywords import suggests_keywords
from fei.metrics import Metric
from fei.optim import Optimizer
from fei.train.callbacks.base import Callback
from fei.train.distributed.communicator import init_communicator
from fei.train.feature_cache import CACHE_BYTES
from fei.train.module import Module
from fei.train.run.context import Run
from fei.train.run.history import History

_LARGE_MODEL = 5_000_000  # loaded parameters, from which a dry run would delay the start by seconds


@suggests_keywords
@dataclass
class Experiment:
    """A module and the arguments of its `fit_dataset`, as `load_config` returns them.

    Errors during training point at `location`, the config's `train` section.
    """

    module: Module
    train: Dataset
    val: Dataset | None
    optimizer: Optimizer
    metrics: list[Metric]
    callbacks: list[Callback]
    epochs: int
    location: str
    config: ConfigEntry = field(repr=False)
    accumulate: int = 1
    cache_bytes: int = CACHE_BYTES
    refit: Refit | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments for `fit_dataset`."""
        keys = ("optimizer", "epochs", "metrics", "callbacks", "accumulate", "cache_bytes")
        return {key: getattr(self, key) for key in keys}

    def run(self, run_dir: PathLike | None = None, *, resume: bool = False, progress: bool = True) -> History:
        """Train the module. With `train.refit`, `module` is then replaced by one that is trained on all rows.

        Args:
            run_dir: A folder for checkpoints and metrics. It also gets config.yaml, which reproduces the run.
            resume: Continue from the last checkpoint in `run_dir`.
            progress: Show the progress display.

        Returns:
            One dict of metric values for each epoch.
        """
        settings: dict[str, Any] = self.settings | {"callbacks": [_SaveConfig(self.config), *self.callbacks]}
        with located(self.location):
            history = self.module.fit_dataset(
                self.train, self.val, **settings, progress=progress, run_dir=run_dir, resume=resume
            )
            if self.refit and history:
                folder = Path(run_dir).expanduser() if run_dir and not init_communicator().rank else None
                self.module = self.refit.run(history, self.optimizer, self.accumulate, folder, progress)
        return history


@dataclass
class _SaveConfig(Callback):
    """Saves config.yaml. As a callback it runs after the folder is locked and accepted, so a rejected one is intact."""

    config: ConfigEntry

    def on_start(self, run: Run) -> None:
        if run.folder:
            write_config(self.config, run.folder / CONFIG)


class Data(NamedTuple):
    """The datasets and metrics that `load_data` returns, for evaluating a saved module."""

    train: Dataset
    val: Dataset | None
    metrics: list[Metric]


@suggests_keywords
def load_config(path: PathLike, overrides: Iterable[str] = (), *, resume_from: PathLike | None = None) -> Experiment:
    """Read a config, and build its module, datasets and optimizer.

    Args:
        path: A YAML, TOML or JSON file.
        overrides: Changes such as "train.epochs=3".
        resume_from: The folder of the run that will be resumed. A pretrained model and its tokenizer then come from
            its checkpoint, with no download, unless the `model` section has changed.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("net.yaml").write_text('''
        ... data: {train: digits}
        ... model: {layers: [flatten, {fully_connected: {units: $classes}}], loss: softmax_cross_entropy}
        ... train: {optimizer: adam, epochs: 10}
        ... ''')
        >>> experiment = fei.load_config("net.yaml", ["train.epochs=1"])
        >>> len(experiment.run(progress=False))
        1
    """
    plan = Plan(path, overrides, run=None if resume_from is None else Path(resume_from))
    training = plan.training
    assert training is not None
    model, train, val = plan.with_data(plan.model())
    module = plan.bind(model, training, training.context)
    if sum(values.size for values in (model.params or {}).values()) < _LARGE_MODEL:
        plan.dry_run(module, training, train, val)
    elif plan.data and isinstance(plan.data.val, Component):  # a second source, which the shapes did not come from
        plan.dry_run(module, training, None, val)
    objects = training.optimizer, training.metrics, training.callbacks
    options = training.accumulate, training.cache_bytes, _refit(plan, model, training)
    return Experiment(module, train, val, *objects, training.epochs, training.entry.location, plan.config, *options)


def _refit(plan: Plan, model: Model, training: TrainSection) -> Refit | None:
    if not training.refit or plan.data is None:
        return None
    if not isinstance(plan.data.val, float):
        raise training.section["refit"].error("train.refit needs data.val to be a share. Set train.refit=false.")
    if plan.base.is_pretrained:
        raise training.section["refit"].error("train.refit is for models that train from scratch.")
    rows = plan.data.all_rows(list(model.data), model.labels)
    return Refit(rows, lambda: plan.bind(model, training, training.context))


@suggests_keywords
def read_model(path: PathLike, overrides: Iterable[str] = ()) -> Model:
    """Build a config's model. The data is opened only for missing shapes and counts, and is never downloaded.

    Args:
        path: A config, which needs only its `model` section.
        overrides: As in `load_config`.

    Example:
        >>> from pathlib import Path
        >>> from fei.config import read_model
        >>> _ = Path("net.yaml").write_text("model: {inputs: {x: [N, 4]}, layers: [relu]}")
        >>> read_model("net.yaml").data
        {'x': (None, 4)}
    """
    plan = Plan(path, overrides, required=["model"])
    plan.use_local_data()
    model = plan.model()
    if None in model.data.values():
        model = plan.with_data(model)[0]
    with plan.entry.locate_errors():
        model.check_shapes()
    return model


@suggests_keywords
def check_config(path: PathLike, overrides: Iterable[str] = (), *, memory: bool = False) -> tuple[Model, list[str]]:
    """Validate a config without training or downloading.

    Args:
        path, overrides: As for `load_config`.
        memory: Also compile the training step, and add a note with an estimate of the peak memory.

    Returns:
        The model, and notes on what could not be checked.
    """
    plan = Plan(path, overrides)
    training = plan.training
    assert training is not None
    plan.use_local_data()
    model = plan.model(may_guess=True)
    if not plan.no_data_reason:
        model, train, val = plan.with_data(model)
        module = plan.bind(model, training, "cpu")
        if memory and training.context in ("cpu", "auto"):
            plan.notes += plan.memory_notes(module, training, train)
        plan.dry_run(module, training, train, val)
    elif None not in model.data.values() or model.loss is None:
        plan.bind(model, training, "cpu")
    else:
        plan.notes.append("shapes were not checked: neither the data nor model.inputs gives them.")
    if training.context not in ("cpu", "auto"):
        plan.notes.append(f"train.context {training.context} was not tried: the check ran on the CPU.")
    return model, plan.notes


@suggests_keywords
def load_data(path: PathLike, overrides: Iterable[str] = (), like: Any = None) -> Data:
    """Load a config's datasets and metrics.

    Args:
        path: A config.
        overrides: As in `load_config`.
        like: A saved module's `preprocessing`, which is applied instead of fitted again.
    """
    plan = Plan(path, overrides, like=like, run=Path(path).parent if Path(path).name == CONFIG else None)
    assert plan.data is not None and plan.training is not None
    model = plan.model()
    return Data(*plan.data.for_model(list(model.data), model.labels), plan.training.metrics)


def data_of(module: Module, config: Path) -> Data:
    """The datasets and metrics in the config of a module that is already loaded. No model is built."""
    plan, inputs = Plan(config, (), like=module.preprocessing), module.binding.inputs
    assert plan.data is not None and plan.training is not None
    return Data(*plan.data.for_model(list(inputs.data), list(inputs.labels)), plan.training.metrics)
