"""The `train` section."""

from typing import Any

from fei import callbacks, trackers, zoo  # noqa: F401 (importing them fills their registries)
from fei.backend.device import CONTEXT
from fei.config.component import Component
from fei.config.syntax.entry import Entry
from fei.metrics import METRICS
from fei.optim import OPTIMIZERS
from fei.registry import Registry
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.callbacks.tracker import TRACKERS

KEYS = ("optimizer", "epochs", "metrics", "callbacks", "trackers", "context", "threads", "cuda_graphs", "seed")


class TrainSection:
    """The objects and settings of a run. Making them touches no file and no device."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.section = section = entry.as_section("train", required=KEYS[:2], optional=KEYS[2:])
        self.optimizer = Component(section["optimizer"], OPTIMIZERS).build()
        self.epochs = section["epochs"].as_whole("train.epochs", 1)
        self.seed = section["seed"].as_whole("train.seed", 0) if "seed" in section else 0
        self.threads = section["threads"].as_whole("train.threads", 1) if "threads" in section else None
        self.cuda_graphs = "cuda_graphs" in section and section["cuda_graphs"].as_flag("train.cuda_graphs")
        self.metrics = self._listed("metrics", METRICS)
        self.callbacks: list[Callback] = [*self._listed("callbacks", CALLBACKS), *self._listed("trackers", TRACKERS)]
        self.context: Any = section["context"].plain() if "context" in section else "cpu"
        for each in section["context"].as_items() if "context" in section else ():
            if not CONTEXT.fullmatch(str(each.value)):
                raise each.wrong_type("train.context", "cpu, cuda, cuda:1, auto or a list of them")

    def _listed(self, key: str, registry: Registry[Any]) -> list[Any]:
        listed = self.section[key].as_list(f"train.{key}") if key in self.section else []
        return [Component(each, registry).build() for each in listed]
