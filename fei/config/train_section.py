"""The `train` section: optimizer, metrics, callbacks and run settings."""

from typing import Any

from fei import callbacks, trackers, zoo  # noqa: F401 (importing them fills their registries)
from fei.backend.device import CONTEXT, PRECISIONS
from fei.config.component import Component
from fei.config.syntax.entry import ConfigEntry
from fei.metrics import METRICS
from fei.optim import OPTIMIZERS
from fei.registry import Registry
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.callbacks.tracker import TRACKERS
from fei.train.feature_cache import CACHE_BYTES

KEYS = (
    "optimizer",
    "epochs",
    "metrics",
    "callbacks",
    "trackers",
    "context",
    "threads",
    "cuda_graphs",
    "precision",
    "seed",
    "accumulate",
    "cache_bytes",
    "refit",
)


class TrainSection:
    """The validated `train` section. Constructing it opens no file and no device."""

    def __init__(self, entry: ConfigEntry) -> None:
        self.entry = entry
        self.section = section = entry.as_section("train", required=KEYS[:2], optional=KEYS[2:])
        self.optimizer = Component(section["optimizer"], OPTIMIZERS).build()
        self.epochs = section["epochs"].as_int("train.epochs", 1)
        self.accumulate = section["accumulate"].as_int("train.accumulate", 1) if "accumulate" in section else 1
        cache = section.get("cache_bytes")
        self.cache_bytes = CACHE_BYTES if cache is None else cache.as_int("train.cache_bytes", 0)
        self.seed = section["seed"].as_int("train.seed", 0) if "seed" in section else 0
        self.threads = section["threads"].as_int("train.threads", 1) if "threads" in section else None
        self.cuda_graphs = "cuda_graphs" in section and section["cuda_graphs"].as_bool("train.cuda_graphs")
        self.precision: Any = section["precision"].plain() if "precision" in section else "float32"
        if self.precision not in PRECISIONS:
            raise section["precision"].wrong_type("train.precision", " or ".join(PRECISIONS))
        self.refit = "refit" in section and section["refit"].as_bool("train.refit")
        self.metrics = self._build_list("metrics", METRICS)
        self.callbacks: list[Callback] = [
            *self._build_list("callbacks", CALLBACKS),
            *self._build_list("trackers", TRACKERS),
        ]
        self.context: Any = section["context"].plain() if "context" in section else "cpu"
        for device in section["context"].as_items() if "context" in section else ():
            if not CONTEXT.fullmatch(str(device.value)):
                raise device.wrong_type("train.context", "cpu, cuda, cuda:1, auto or a list of them")

    def _build_list(self, key: str, registry: Registry[Any]) -> list[Any]:
        items = self.section[key].as_list(f"train.{key}") if key in self.section else []
        return [Component(item, registry).build() for item in items]
