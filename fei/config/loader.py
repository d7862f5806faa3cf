"""Reads a config file, merges it with its bases and overrides, and saves the result as one file."""

import functools
import io
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ruamel.yaml import YAML

from fei.config.overrides import apply_override
from fei.config.syntax.entry import ConfigEntry
from fei.config.syntax.json_toml import read_json, read_toml
from fei.config.syntax.yaml import read_yaml
from fei.data.io.text import as_text
from fei.errors import ConfigError
from fei.filesystem import PathLike, duplicate, write_text

MAX_BYTES = 1_000_000
MAX_BASES = 50

_READERS = {".json": read_json, ".toml": read_toml}
_HEADER = "# Written by fei: the config of this run, with its bases and overrides applied.\n"
# Key paths that hold a component, `name: {arguments}`. Its arguments may be components too.
_COMPONENTS = [
    ("data", "train"),
    ("data", "val"),
    ("model", "loss"),
    ("model", "default_initializer"),
    ("train", "optimizer"),
]


def read_config(path: PathLike, overrides: Iterable[str] = ()) -> ConfigEntry:
    """Read a file, merge it over its bases, and apply the overrides."""
    config = _with_bases(Path(os.path.expanduser(path)), ())  # noqa: PTH111 (Path's raises for an unknown user)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        config = apply_override(config, override)
    return config


def read_file(path: Path) -> ConfigEntry:
    """Parse one file. It is YAML unless its suffix is .json or .toml."""
    text = _read_text(path)
    lines = text.split("\n")

    @functools.cache
    def locate(line: int) -> str:
        return f"{path}:{line + 1}   {lines[line].strip():.100}".rstrip()

    if text.lstrip().startswith("```"):
        raise ConfigError("this is a Markdown code block. Remove the lines of backticks.", location=locate(0))
    if reader := _READERS.get(path.suffix.lower()):
        return reader(text, locate, path)
    return read_yaml(text, locate, path.absolute().parent)


def write_config(config: ConfigEntry, path: Path) -> None:
    """Save a config as YAML. An existing file that fei did not write is first copied to a numbered name."""
    if path.is_file() and not path.read_bytes().startswith(_HEADER.encode()):
        names = (path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
        duplicate(path, next(name for name in names if not name.exists()))
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width = 100_000
    yaml.representer.sort_base_mapping_type_on_output = False  # the order of inputs and of patterns matters
    yaml.dump(config.plain(), text)
    write_text(path, _HEADER + text.getvalue())


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have.")
    try:
        return as_text(content, name=path, advice="If that is wrong, save it as UTF-8.")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError("this is not UTF-8 text. Save the file as UTF-8.", location=f"{path}:{line}") from None


def _with_bases(path: Path, children: tuple[Path, ...]) -> ConfigEntry:
    config = read_file(path)
    if not isinstance(config.value, dict):
        return config
    config.value.pop("$schema", None)  # for editors
    base_entry = config.value.pop("base", None)
    if base_entry is None or base_entry.value is None:
        return config
    base, chain = base_entry.as_path("base"), (*children, path)
    if os.path.realpath(base) in map(os.path.realpath, chain):
        raise base_entry.error(f"the bases form a cycle: {' -> '.join(file.name for file in (*chain, base))}.")
    if len(chain) > MAX_BASES:
        raise base_entry.error(f"there are more than {MAX_BASES} bases, one on another.")
    with base_entry.locate_errors():
        base_config = _with_bases(base, chain)
    base_config.as_mapping("a base")
    return _merge(base_config, config, ())


def _merge(old: ConfigEntry, new: ConfigEntry, keys: tuple[str, ...]) -> ConfigEntry:
    """Merge mappings by key. Any other value is replaced, as is a component with a different name."""
    if not isinstance(old.value, dict) or not isinstance(new.value, dict):
        return new
    is_component = len(keys) % 2 == 0 if keys[:2] in _COMPONENTS else keys[:-1] == ("model", "initializers")
    if is_component and old.value.keys() != new.value.keys():
        return new
    merged = dict(old.value)
    for key, child in new.value.items():
        merged[key] = _merge(merged[key], child, (*keys, key)) if key in merged else child
    return replace(new, value=merged)
