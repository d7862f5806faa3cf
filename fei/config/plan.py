"""Joins the three sections: takes the model's shapes and class counts from the data, and binds the module."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fei.config.data_section import DataSection
from fei.config.loader import read_config
from fei.config.model.base_model import BaseModel
from fei.config.model.losses import infer_task
from fei.config.model.section import KEYS, Model, build_model, read_shapes
from fei.config.overrides import full_key
from fei.config.saved_run import model_of_run
from fei.config.syntax.entry import ConfigEntry
from fei.config.train_section import TrainSection
from fei.data import Dataset
from fei.errors import FeiError
from fei.filesystem import PathLike
from fei.graph.types import agree
from fei.train.batches import prepare_batch
from fei.train.module import Module
from fei.train.step.memory_estimate import estimate_training, shortage

SECTIONS = ("data", "model", "train")

_DEFAULT_CLASSES = 10  # assumed when neither the data nor the config gives a count


class Plan:
    """A config with validated sections. `no_data_reason` says why there is no training data, or is None.

    `like` is preprocessing to apply instead of fitting it. `run` is a folder that may already hold this model.
    """

    def __init__(
        self,
        path: PathLike,
        overrides: Iterable[str],
        required: Sequence[str] = SECTIONS,
        like: Any = None,
        run: Path | None = None,
    ) -> None:
        self.config = read_config(path, overrides)
        for key, entry in self.config.value.items() if isinstance(self.config.value, dict) else ():
            if dotted := full_key(key):
                raise entry.error(f"{key} belongs in a section, as {dotted}.")
        sections = self.config.as_section(
            "the config", required, [name for name in (*SECTIONS, "base") if name not in required]
        )
        if "base" in sections:
            raise sections["base"].error("base cannot be overridden. Change it in the file.")
        self.entry = sections["model"]
        self.section = self.entry.as_section("model", [], KEYS)
        self.training = TrainSection(sections["train"]) if "train" in sections else None
        seed, task = self.training.seed if self.training else 0, infer_task(self.section.get("loss"))
        self.base = BaseModel(self.section.get("from"), self.section.get("lora"))
        saved = model_of_run(run, self.entry, self.base) if run else None
        self.saved: Model | None = saved[0] if saved else None
        like = like or (saved[1] if saved else None)
        if isinstance(like, dict):  # the config adds its transforms itself
            like = {key: value for key, value in like.items() if key != "transforms"}
        self.data = DataSection(sections["data"], seed, task, self.base, like) if "data" in sections else None
        self.no_data_reason = None if self.data else "the config has no data section"
        assumed = self.section.get("classes_without_data")
        self.assumed = assumed.as_int("model.classes_without_data", 1) if assumed else None
        self.notes: list[str] = []

    def use_local_data(self) -> None:
        """Disable downloads, and add a note for each unavailable source."""
        missing = self.data.use_local_data() if self.data else {}
        self.notes += [f"data.{key} was not checked: {reason}." for key, reason in missing.items()]
        self.no_data_reason = self.no_data_reason or missing.get("train")

    def model(self, may_guess: bool = False) -> Model:
        """Build the model. The data is opened only to count classes."""
        if self.saved:
            return self.saved

        def count(entry: ConfigEntry) -> int:
            if self.data and not self.no_data_reason:
                return self.data.count(entry)
            if self.assumed is None and not may_guess:
                advice = "Fetch the data, or set model.classes_without_data."
                raise entry.error(f"{entry.value} is counted in the data, but {self.no_data_reason}. {advice}")
            note = f"{entry.value} was taken as {self.assumed or _DEFAULT_CLASSES}, since the data is not there."
            self.notes += [note] * (note not in self.notes)
            return self.assumed or _DEFAULT_CLASSES

        ignore_label = self.data.ignore_label if self.data and not self.no_data_reason else None
        return build_model(self.entry, count, self.base, ignore_label)

    def with_data(self, model: Model) -> tuple[Model, Dataset, Dataset | None]:
        """The model, with input shapes from the data unless `model.inputs` gives them, and its two datasets."""
        if self.data is None or self.no_data_reason:
            where = self.section.get("inputs", self.entry)
            raise where.error(f"the shapes come from the data, but {self.no_data_reason}. Give them in model.inputs.")
        train, val = self.data.for_model(list(model.data), model.labels)
        batch = next(train.batches())
        arrays = batch if isinstance(batch, dict) else dict(zip((*model.data, *model.labels), batch, strict=False))
        shapes, declared = dict(model.data), read_shapes(self.section.get("inputs"), "model.inputs")
        for name in shapes.keys() & arrays.keys():
            actual, expected = (None, *arrays[name].shape[1:]), declared.get(name)
            if self.data.is_tokenized:  # each batch is padded to its own length
                actual = (None,) * len(actual)
            if expected is not None and not agree(expected, actual):
                message = f"{name} is declared as {expected}, but the data gives {actual}. The first axis is the batch."
                raise self.section["inputs"].error(message)
            shapes[name] = actual if expected is None else expected
        return replace(model, data=shapes), train, val

    def bind(self, model: Model, training: TrainSection, context: Any) -> Module:
        """Create the module, and check the metrics against its outputs."""
        if model.loss is None:
            raise self.entry.error("model needs the key 'loss'.")
        with self.entry.locate_errors():
            model.check_shapes()
            settings = {"context": context, "threads": training.threads, "seed": training.seed}
            settings |= {"cuda_graphs": training.cuda_graphs, "precision": training.precision}
            module = Module(model.outputs, model.loss, **model.settings, **settings)
        with training.section.get("metrics", self.entry).locate_errors():
            module.steps.scorer(training.metrics)
        return module

    def memory_notes(self, module: Module, training: TrainSection, train: Dataset) -> list[str]:
        """The peak memory of training on the largest batch, and what would help if it cannot fit."""
        indices = max(train.batch_indices(), key=lambda rows: len(rows) * (train.width_of(rows) or 1))
        try:
            arrays = prepare_batch(module.binding.inputs, train.read(indices))
            estimate = estimate_training(module.steps, arrays, training.optimizer, bool(training.metrics))
        except FeiError:
            return []  # the dry run, or training, reports it at its line
        return [] if estimate is None else [shortage(module.steps, estimate) or f"training needs {estimate}."]

    def dry_run(self, module: Module, training: TrainSection, train: Dataset | None, val: Dataset | None) -> None:
        """Score one batch of each dataset, so that errors appear before the run folder is created."""
        rng_steps = dict(module.binding.rng_steps)
        if train is not None:
            with training.section.get("metrics", self.entry).locate_errors():
                module.score([next(train.batches())], training.metrics)
        if val is not None and self.data and self.data.val_entry:
            try:
                module.score([next(val.batches())])
            except FeiError as error:
                message = f"the model fits data.train, but not data.val: {error.message}"
                raise self.data.val_entry.error(message) from None
        module.binding.rng_steps = rng_steps  # restores the RNG step, so the run matches the same model in Python
