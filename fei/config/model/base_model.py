"""`model.from`: the pretrained model or the model file that a config's layers follow."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from fei.config.model.model_files import load_model_file
from fei.config.syntax.entry import ConfigEntry
from fei.formats.from_pretrained import load_pretrained
from fei.formats.lora import lora
from fei.formats.net import Net
from fei.graph.core import Group

_FILE_OPTIONS = ("trainable", "constants")
_PRETRAINED_OPTIONS = ("revision", "weights", "recompute")


class BaseModel:
    """The validated `model.from` and `model.lora`, which may be absent. `net` is loaded once, when first asked for."""

    def __init__(self, entry: ConfigEntry | None, adapters: ConfigEntry | None = None) -> None:
        self.entry, self.section = entry, dict[str, ConfigEntry]()
        if entry is not None and not isinstance(entry.value, dict):
            self.section = {"path": entry}
        elif entry is not None:
            entry.as_section("model.from", [], ["path", "pretrained", "cut", *_FILE_OPTIONS, *_PRETRAINED_OPTIONS])
            if "pretrained" in (written := entry.as_mapping("model.from")):
                self.section = entry.as_section("model.from", ["pretrained"], ["cut", *_PRETRAINED_OPTIONS])
            elif "path" in written:
                self.section = entry.as_section("model.from", ["path"], ["cut", *_FILE_OPTIONS])
            else:
                raise entry.error("model.from needs the key 'path' for a file, or 'pretrained' for a published model.")
        self.cut = self.section.get("cut")
        self.is_pretrained = "pretrained" in self.section
        self._adapters, self._lora_options = adapters, {} if adapters is None else _lora_options(adapters)
        if adapters is not None and entry is None:
            raise adapters.error("model.lora adapts a trained model. Name one in model.from.")

    @functools.cached_property
    def net(self) -> Net:
        """The model with any adapters, or an empty one."""
        net = self._load()
        if self._adapters is None:
            return net
        with self._adapters.locate_errors():
            return lora(net, **self._lora_options)

    def _load(self) -> Net:
        if self.is_pretrained:
            return self._load_pretrained(self.section["pretrained"])
        if (path := self.section.get("path")) is None:
            return Net(Group({}), {}, {})
        options = {
            key: [item.as_str(f"a name in {key}") for item in self.section[key].as_items()]
            for key in _FILE_OPTIONS
            if key in self.section
        }
        with path.locate_errors():
            return load_model_file(path.as_path("model.from"), **options)

    def is_same_as(self, written: Any) -> bool:
        """Whether a run's saved `model.from` is this one. A revision that is not given here matches any."""
        if not self.is_pretrained or not isinstance(written, dict):
            return False
        mine = {key: entry.plain() for key, entry in self.section.items()}
        theirs = {key: value for key, value in written.items() if value is not None}
        as_folder = str(replace(self.section["pretrained"]).as_path("pretrained").resolve())  # it may be gone by now
        pinned = {key: value for key, value in theirs.items() if key == "revision"}
        return theirs in (pinned | mine, pinned | mine | {"pretrained": as_folder})

    def pin(self, name: str, revision: str | None) -> None:
        """Record which files were used, for the config that the run saves."""
        assert self.entry is not None
        if Path(name).is_absolute():
            self.section["pretrained"].path = Path(name)
        elif revision is not None:
            self.entry.as_mapping("model.from")["revision"] = replace(self.entry, value=revision)

    def _load_pretrained(self, entry: ConfigEntry) -> Net:
        options: dict[str, Any] = {
            key: option.as_bool(key) if key == "recompute" else option.as_str(key)
            for key, option in self.section.items()
            if key in _PRETRAINED_OPTIONS
        }
        with entry.locate_errors():
            net = load_pretrained(entry.as_name_or_path("pretrained"), **options)
        self.pin(net.repository.name, net.repository.revision)
        return net


def _lora_options(entry: ConfigEntry) -> dict[str, Any]:
    section = entry.as_section("model.lora", [], ["rank", "alpha", "targets"])
    options: dict[str, Any] = {key: option.unquoted() for key, option in section.items()}
    if "targets" in section:
        options["targets"] = [item.as_str("a name in targets") for item in section["targets"].as_items()]
    return options
