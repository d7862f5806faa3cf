"""A whole config as the objects that training needs, and the lighter ways to read one."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fei.config.loader import write_config
from fei.config.model.section import Model
from fei.config.plan import Plan
from fei.config.syntax.entry import Entry
from fei.data import Dataset
from fei.filesystem import PathLike
from fei.graph.naming import located
from fei.metrics import Metric
from fei.optim import Optimizer
from fei.train.callbacks.base import Callback
from fei.train.module import Module
from fei.train.run.context import Run
from fei.train.run.history import History

CONFIG = "config.yaml"  # the copy in a run's folder


@dataclass
class Experiment:
    """A module and the arguments of its `fit_dataset`. `location` is blamed for errors during training."""

    module: Module
    train: Dataset
    val: Dataset | None
    optimizer: Optimizer
    metrics: list[Metric]
    callbacks: list[Callback]
    epochs: int
    location: str
    config: Entry = field(repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword arguments for `fit_dataset`."""
        return {key: getattr(self, key) for key in ("optimizer", "epochs", "metrics", "callbacks")}

    def run(self, run_dir: PathLike | None = None, *, resume: bool = False, progress: bool = True) -> History:
        """Train, and return one dict of scores for each epoch. `run_dir` also gets config.yaml, which reruns this."""
        settings: dict[str, Any] = self.settings | {"callbacks": [_SaveConfig(self.config), *self.callbacks]}
        with located(self.location):
            return self.module.fit_dataset(
                self.train, self.val, **settings, progress=progress, run_dir=run_dir, resume=resume
            )


@dataclass
class _SaveConfig(Callback):
    """A callback starts only once the folder is held and accepted, so a refused folder is never touched."""

    config: Entry

    def on_start(self, run: Run) -> None:
        if run.folder:
            write_config(self.config, run.folder / CONFIG)


class Data(NamedTuple):
    """What scoring a saved module takes."""

    train: Dataset
    val: Dataset | None
    metrics: list[Metric]


def load_config(path: PathLike, overrides: Iterable[str] = ()) -> Experiment:
    """Read a config, apply overrides such as "train.epochs=3", and build what it describes."""
    plan = Plan(path, overrides)
    training = plan.training
    assert training is not None
    model, train, val = plan.with_data(plan.model())
    module = plan.bind(model, training, training.context)
    plan.try_out(module, training, train, val)
    objects = training.optimizer, training.metrics, training.callbacks
    return Experiment(module, train, val, *objects, training.epochs, training.entry.location, plan.config)


def read_model(path: PathLike, overrides: Iterable[str] = ()) -> Model:
    """The graph with its input shapes. It opens the data only for what the config leaves to it, and never downloads."""
    plan = Plan(path, overrides, required=["model"])
    plan.stay_offline()
    model = plan.model()
    if None in model.data.values():
        model = plan.with_data(model)[0]
    with plan.entry.blamed():
        model.check_shapes()
    return model


def check_config(path: PathLike, overrides: Iterable[str] = ()) -> tuple[Model, list[str]]:
    """Check all that can be checked without a download. Returns the model, and notes on what could not be."""
    plan = Plan(path, overrides)
    training = plan.training
    assert training is not None
    plan.stay_offline()
    model = plan.model(may_guess=True)
    if not plan.lacking:
        model, train, val = plan.with_data(model)
        plan.try_out(plan.bind(model, training, "cpu"), training, train, val)
    elif None not in model.data.values() or model.loss is None:
        plan.bind(model, training, "cpu")
    else:
        plan.notes.append("shapes were not checked: neither the data nor model.inputs gives them.")
    if training.context not in ("cpu", "auto"):
        plan.notes.append(f"train.context {training.context} was not tried: the check ran on the CPU.")
    return model, plan.notes


def load_data(path: PathLike, overrides: Iterable[str] = (), like: Any = None) -> Data:
    """The data and the metrics. `like` is a saved module's `preprocessing`, which is then applied and not refitted."""
    if isinstance(like, dict):  # the config adds its transforms itself
        like = {key: value for key, value in like.items() if key != "transforms"}
    plan = Plan(path, overrides, like=like)
    assert plan.data is not None and plan.training is not None
    model = plan.model()
    return Data(*plan.data.feeding(list(model.data), model.labels), plan.training.metrics)
