"""The three sections together: what the model asks of the data, with the data or without it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from fei.config.data_section import DataSection
from fei.config.loader import read_config
from fei.config.model.losses import task_of
from fei.config.model.section import KEYS, Model, build_model, read_shapes
from fei.config.overrides import full_key
from fei.config.syntax.entry import Entry
from fei.config.train_section import TrainSection
from fei.data import Dataset
from fei.errors import FeiError
from fei.filesystem import PathLike
from fei.graph.types import agree
from fei.train.module import Module

SECTIONS = ("data", "model", "train")

_STAND_IN = 10  # classes, where neither the data nor the config can tell


class Plan:
    """A config whose sections are checked. `lacking` says why there is no training data, if there is none."""

    def __init__(
        self, path: PathLike, overrides: Iterable[str], required: Sequence[str] = SECTIONS, like: Any = None
    ) -> None:
        self.config = read_config(path, overrides)
        for key, each in self.config.value.items() if isinstance(self.config.value, dict) else ():
            if place := full_key(key):
                raise each.error(f"{key} belongs in a section, as {place}.")
        sections = self.config.as_section("the config", required, [x for x in (*SECTIONS, "base") if x not in required])
        if "base" in sections:
            raise sections["base"].error("base cannot be overridden. Change it in the file.")
        self.entry = sections["model"]
        self.section = self.entry.as_section("model", [], KEYS)
        self.training = TrainSection(sections["train"]) if "train" in sections else None
        seed, task = self.training.seed if self.training else 0, task_of(self.section.get("loss"))
        self.data = DataSection(sections["data"], seed, task, like) if "data" in sections else None
        self.lacking = None if self.data else "the config has no data section"
        assumed = self.section.get("classes_without_data")
        self.assumed = assumed.as_whole("model.classes_without_data", 1) if assumed else None
        self.notes: list[str] = []

    def stay_offline(self) -> None:
        """Never download, and note what is missing."""
        lacking = self.data.stay_offline() if self.data else {}
        self.notes += [f"data.{key} was not checked: {reason}." for key, reason in lacking.items()]
        self.lacking = self.lacking or lacking.get("train")

    def model(self, may_guess: bool = False) -> Model:
        """The graph. The data is opened only to count classes."""

        def count(entry: Entry) -> int:
            if self.data and not self.lacking:
                return self.data.count(entry)
            if self.assumed is None and not may_guess:
                advice = "Fetch the data, or set model.classes_without_data."
                raise entry.error(f"{entry.value} is counted in the data, but {self.lacking}. {advice}")
            note = f"{entry.value} was taken as {self.assumed or _STAND_IN}, since the data is not there."
            self.notes += [note] * (note not in self.notes)
            return self.assumed or _STAND_IN

        return build_model(self.entry, count)

    def with_data(self, model: Model) -> tuple[Model, Dataset, Dataset | None]:
        """The model with its shapes from the data, unless `model.inputs` gives them, and the data that feeds it."""
        if self.data is None or self.lacking:
            where = self.section.get("inputs", self.entry)
            raise where.error(f"the shapes come from the data, but {self.lacking}. Give them in model.inputs.")
        train, val = self.data.feeding(list(model.data), model.labels)
        batch = next(train.batches())
        arrays = batch if isinstance(batch, dict) else dict(zip((*model.data, *model.labels), batch, strict=False))
        shapes, declared = dict(model.data), read_shapes(self.section.get("inputs"), "model.inputs")
        for name in shapes.keys() & arrays.keys():
            found, own = (None, *arrays[name].shape[1:]), declared.get(name)
            if own is not None and not agree(own, found):
                message = f"{name} is declared as {own}, but the data gives {found}. The first axis is the batch."
                raise self.section["inputs"].error(message)
            shapes[name] = found if own is None else own
        return replace(model, data=shapes), train, val

    def bind(self, model: Model, training: TrainSection, context: Any) -> Module:
        """The module, with its metrics checked against its outputs."""
        if model.loss is None:
            raise self.entry.error("model needs the key 'loss'.")
        with self.entry.blamed():
            model.check_shapes()
            settings = {"context": context, "threads": training.threads, "seed": training.seed}
            module = Module(model.outputs, model.loss, **model.settings, **settings, cuda_graphs=training.cuda_graphs)
        with training.section.get("metrics", self.entry).blamed():
            module.steps.scorer(training.metrics)
        return module

    def try_out(self, module: Module, training: TrainSection, train: Dataset, val: Dataset | None) -> None:
        """Scoring one batch finds now what would otherwise stop the run after its folder is made, or after an epoch."""
        draws = dict(module.binding.draws)
        with training.section.get("metrics", self.entry).blamed():
            module.score([next(train.batches())], training.metrics)
        if val is not None and self.data and self.data.val_entry:
            try:
                module.score([next(val.batches())])
            except FeiError as error:
                message = f"the model fits data.train, but not data.val: {error.message}"
                raise self.data.val_entry.error(message) from None
        module.binding.draws = draws  # so that the noise is what the same model gets in Python
