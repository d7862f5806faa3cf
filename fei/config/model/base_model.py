"""`model.from`: the pretrained model or the model file that a config's layers follow."""

import functools
from dataclasses import replace
from pathlib import Path
from typing import Any

from fei.config.model.model_files import load_model_file
from fei.config.syntax.entry import ConfigEntry
from fei.formats.from_pretrained import load_pretrained
from fei.formats.net import Net
from fei.graph.core import Group

_FILE_OPTIONS = ("trainable", "constants")
_PRETRAINED_OPTIONS = ("recompute", "revision", "weights")


class BaseModel:
    """The validated `model.from`, which may be absent. `net` is loaded once, when first asked for."""

    def __init__(self, entry: ConfigEntry | None) -> None:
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

    @functools.cached_property
    def net(self) -> Net:
        """The model, or an empty one."""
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
            key: (option.as_bool if key == "recompute" else option.as_str)(key)
            for key, option in self.section.items()
            if key in _PRETRAINED_OPTIONS
        }
        with entry.locate_errors():
            net = load_pretrained(entry.as_name_or_path("pretrained"), **options)
        self.pin(net.repository.name, net.repository.revision)
        return net
