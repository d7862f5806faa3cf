"""The `data` section: sources, batching, transforms, and the mapping from arrays to model inputs."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fei.config.component import Component
from fei.config.model.base_model import BaseModel
from fei.config.syntax.entry import ConfigEntry
from fei.data import SOURCES, TRANSFORMS, Dataset
from fei.data.dataset import RenamedDataset
from fei.data.io.download import cache_folder
from fei.data.sources.mnist import FASHION_MNIST, MNIST
from fei.errors import suggest, warn
from fei.formats.from_pretrained import PretrainedNet

KEYS = ("train", "val", "stratify", "batch_size", "drop_last", "transforms", "feed")

DatasetPair = tuple[Dataset, Dataset | None]

_DOWNLOADED = {origin.name: origin for origin in (MNIST, FASHION_MNIST)}


class DataSection:
    """The validated `data` section. Data is loaded lazily, so config errors are reported before any download.

    `task` and `like` are passed to the training source if it accepts them. With no `like`, a pretrained `base` says
    how texts and images are prepared.
    """

    def __init__(self, entry: ConfigEntry, seed: int, task: str | None, base: BaseModel, like: Any = None) -> None:
        self.entry, self.seed, self.task, self.base, self.like = entry, seed, task, base, like
        section = entry.as_section("data", required=KEYS[:1], optional=KEYS[1:])
        self.batch_size = section["batch_size"].as_int("data.batch_size", 1) if "batch_size" in section else 32
        self.drop_last = section["drop_last"].as_bool("data.drop_last") if "drop_last" in section else False
        self.train = Component(section["train"], SOURCES)
        self.val_entry = section.get("val")
        self.val = None if self.val_entry is None else _fraction_or_source(self.val_entry)
        self.stratify = "stratify" in section and section["stratify"].as_bool("data.stratify")
        transforms = section["transforms"].as_list("data.transforms") if "transforms" in section else []
        self.transforms = [Component(item, TRANSFORMS).build() for item in transforms]
        self.feed = section["feed"].as_mapping("data.feed") if "feed" in section else {}
        self._counts: dict[str, int] = {}
        for source in (self.train, self.val):
            if isinstance(source, Component) and (tokenizer := source.written.get("tokenizer")):
                source.arguments["tokenizer"] = tokenizer.as_name_or_path("tokenizer")

    @property
    def is_tokenized(self) -> bool:
        """Whether the source gives a tokenizer's arrays."""
        return "tokenizer" in self.train.parameters

    @property
    def ignore_label(self) -> int | None:
        """The label that marks the tokens that do not count, if the source has one."""
        return (self.datasets[0].preprocessing or {}).get("ignore_label") if self.is_tokenized else None

    def use_local_data(self) -> dict[str, str]:
        """Disable downloads. Returns why "train" or "val" is unavailable, and drops an unavailable `val`."""
        sources = {"train": self.train, "val": self.val}
        missing = {
            key: what
            for key, source in sources.items()
            if isinstance(source, Component) and (what := _unavailable_reason(source))
        }
        if "val" in missing:
            self.val = None
        return missing

    @functools.cached_property
    def _source(self) -> Dataset:
        source = self.train.build(**{"like": self.like} if self.like else {"task": self.task, **self._from_base()})
        return _with_settings(source, self.train, {"batch_size": self.batch_size, "shuffle": True, "seed": self.seed})

    def _for_training(self, dataset: Dataset) -> Dataset:
        return dataset.rebatch(drop_last=self.drop_last or None).transform(*self.transforms)

    @functools.cached_property
    def datasets(self) -> DatasetPair:
        """The training data, shuffled by the seed, and the validation data if there is any."""
        train, val = self._source, None
        if isinstance(self.val, Component):
            val = _with_settings(self.val.build(like=train), self.val, {"batch_size": self.batch_size}).in_order()
        elif self.val is not None and self.val_entry is not None:
            with self.val_entry.locate_errors():
                train, val = train.split(self.val, self.seed, **{"stratify": True} if self.stratify else {})
        with self.entry.locate_errors():
            return self._for_training(train), None if val is None else val.transform(*self.transforms)

    def all_rows(self, inputs: Sequence[str], labels: Sequence[str]) -> Dataset:
        """The training data of `for_model`, with the rows that `val` holds out."""
        return self._select_arrays(self._for_training(self._source), inputs, labels, self.train.entry)

    def _from_base(self) -> dict[str, Any]:
        """The source's arguments that a pretrained model supplies: its tokenizer, or its way to prepare images."""
        if not self.base.is_pretrained or not isinstance(net := self.base.net, PretrainedNet):
            return {}
        name, reads_images = net.repository.name, "mean" in self.train.parameters
        if self.is_tokenized and "pixel_values" in net.inputs:
            raise self.train.entry.error(f"{name} is a model of images, but {self.train.name} gives text.")
        if "input_ids" in net.inputs and (reads_images or self.train.name == "csv"):
            raise self.train.entry.error(f"{name} is a model of text. Its source is `texts`, not {self.train.name}.")
        if "pixel_values" not in net.inputs:
            return {"tokenizer": net}
        if self.train.arguments.keys() >= {"size", "resize", "mean", "std"}:
            return {}
        with self.train.entry.locate_errors():
            if reads_images and net.preprocessing:
                return {"like": net}
        if "mean" not in self.train.arguments and not self.transforms:
            warn(f"the images of {self.train.name} are not resized or normalized as those that {name} learnt from.")
        return {}

    def count(self, entry: ConfigEntry) -> int:
        """The value of `$classes`, `$vocabulary` or `$numbers`. `$classes.NAME` counts the ids in the array NAME."""
        if str(entry.value).partition(".")[0] == "$numbers":
            if entry.value != "$numbers" or "numbers" not in (fitted := self.datasets[0].preprocessing or {}):
                raise entry.error("$numbers counts the continuous features of a table with `scaling: robust`.")
            return len(fitted["numbers"])
        if (text := str(entry.value)) not in self._counts:
            what, _, array = text[1:].partition(".")
            default = "label" if what == "classes" else "data"
            names = (self.datasets[0].preprocessing or {}).get(what) if array in ("", default) else None
            self._counts[text] = len(names) if names else self._count_ids(array or default, entry)
        return self._counts[text]

    def _count_ids(self, array: str, entry: ConfigEntry) -> int:
        largest = 0
        for dataset in self.datasets:
            for batch in () if dataset is None else dataset.in_order().rebatch(256).batches():
                arrays = batch if isinstance(batch, dict) else dict(zip(("data", "label"), batch, strict=False))
                if array not in arrays:
                    advice = f"Add one of {list(arrays)}, as in {str(entry.value).partition('.')[0]}.NAME."
                    raise entry.error(f"the data has no array {array!r:.80} to count ids in. {advice}")
                ids = np.asarray(arrays[array])
                if ids.dtype.kind not in "iubf" or not np.isfinite(ids).all() or (ids != ids.astype(np.int64)).any():
                    raise entry.error(f"{entry.value} counts ids, but {array} does not hold whole numbers.")
                largest = max(largest, int(ids.max()))
        return largest + 1

    def for_model(self, inputs: Sequence[str], labels: Sequence[str]) -> DatasetPair:
        """Both datasets, with batches reduced to the model's inputs and labels and keyed by their names."""
        for name, entry in self.feed.items():
            if name not in (*inputs, *labels):
                raise entry.error(f"the model has no input or label {name!r:.80}. {suggest(name, [*inputs, *labels])}")
        train, val = self.datasets
        fed = self._select_arrays(train, inputs, labels, self.train.entry)
        return fed, None if val is None else self._select_arrays(val, inputs, labels, self.val_entry or self.entry)

    def _select_arrays(
        self, dataset: Dataset, inputs: Sequence[str], labels: Sequence[str], entry: ConfigEntry
    ) -> Dataset:
        with entry.locate_errors():
            batch = next(dataset.batches())
        if not isinstance(batch, dict):  # a tuple is in the order of inputs then labels
            return dataset
        keys = {}
        for names, default in ((inputs, "data"), (labels, "label")):
            unmatched = [name for name in names if name not in self.feed and name not in batch]
            for name in names:
                keys[name] = default if unmatched == [name] and default in batch and default not in names else name
                if name in self.feed:
                    keys[name] = self.feed[name].as_str(f"data.feed.{name}")
                if keys[name] not in batch:
                    advice = f"{suggest(keys[name], batch)} data.feed says which array feeds which input or label."
                    raise self.feed.get(name, entry).error(f"the data has no array {keys[name]!r:.80}. {advice}")
        if keys == {key: key for key in batch}:
            return dataset
        return RenamedDataset(dataset, keys)


def _fraction_or_source(entry: ConfigEntry) -> float | Component[Dataset]:
    value = entry.unquoted()
    if isinstance(value, float) and 0 < value < 1:
        return value
    if isinstance(value, str | dict):
        return Component(entry, SOURCES)
    raise entry.wrong_type("data.val", "a share between 0 and 1, or a data source")


def _with_settings(dataset: Dataset, source: Component[Dataset], settings: Mapping[str, Any]) -> Dataset:
    """Apply the section's batch settings, except those that the source's arguments set."""
    return dataset.rebatch(**{key: value for key, value in settings.items() if key not in source.arguments})


def _unavailable_reason(source: Component[Dataset]) -> str | None:
    """Why a source is unavailable offline, or None. A downloadable source gets the path of its local copy."""
    if (origin := _DOWNLOADED.get(source.name)) and source.arguments.get("path") is None:
        stem = "t10k" if source.arguments.get("split") == "test" else "train"
        for folder in filter(None, [origin.system_folder, cache_folder(origin.name)]):
            if all(any(folder.glob(f"{stem}-{part}*")) for part in ("images", "labels")):
                source.arguments["path"] = folder
                return None
        return f"{source.name} has not been downloaded"
    paths = [value for value in source.arguments.values() if isinstance(value, Path)]
    return next((f"{path} does not exist" for path in paths if not os.path.lexists(path)), None)
