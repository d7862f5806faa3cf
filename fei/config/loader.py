"""Config files in any format and encoding, laid over their bases, and written back as one file."""

import functools
import io
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ruamel.yaml import YAML

from fei.config.overrides import apply_override
from fei.config.syntax.entry import Entry
from fei.config.syntax.json_toml import read_json, read_toml
from fei.config.syntax.yaml import read_yaml
from fei.data.io.text import as_text
from fei.errors import ConfigError
from fei.filesystem import PathLike, duplicate, write_text

MAX_BYTES = 1_000_000
MAX_BASES = 50

_READERS = {".json": read_json, ".toml": read_toml}
_HEADER = "# Written by fei: the config of this run, with its bases and overrides applied.\n"
# The places that hold `name: {arguments}`, whose arguments may hold the same again.
_COMPONENTS = [
    ("data", "train"),
    ("data", "val"),
    ("model", "loss"),
    ("model", "default_initializer"),
    ("train", "optimizer"),
]


def read_config(path: PathLike, overrides: Iterable[str] = ()) -> Entry:
    """A file over its bases, and the overrides over that."""
    config = _with_bases(Path(os.path.expanduser(path)), ())  # noqa: PTH111 (Path's raises for an unknown user)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        config = apply_override(config, override)
    return config


def read_file(path: Path) -> Entry:
    """The config in one file. It is YAML unless its suffix says otherwise."""
    text = _read_text(path)
    lines = text.split("\n")

    @functools.cache
    def locate(line: int) -> str:
        return f"{path}:{line + 1}   {lines[line].strip():.100}".rstrip()

    if text.lstrip().startswith("```"):
        raise ConfigError("this is a Markdown code block. Remove the lines of backticks.", location=locate(0))
    return _READERS.get(path.suffix.lower(), read_yaml)(text, locate, path.absolute().parent)


def write_config(config: Entry, path: Path) -> None:
    """Save a config as YAML. If a file of the user's has that name, it is kept under a numbered one."""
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
        return as_text(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError("this is not UTF-8 text. Save the file as UTF-8.", location=f"{path}:{line}") from None


def _with_bases(path: Path, above: tuple[Path, ...]) -> Entry:
    config = read_file(path)
    if not isinstance(config.value, dict):
        return config
    config.value.pop("$schema", None)  # for editors
    written = config.value.pop("base", None)
    if written is None or written.value is None:
        return config
    base, chain = written.as_path("base"), (*above, path)
    if os.path.realpath(base) in map(os.path.realpath, chain):
        raise written.error(f"the bases form a cycle: {' -> '.join(each.name for each in (*chain, base))}.")
    if len(chain) > MAX_BASES:
        raise written.error(f"there are more than {MAX_BASES} bases, one on another.")
    with written.blamed():
        below = _with_bases(base, chain)
    below.as_table("a base")
    return _merge(below, config, ())


def _merge(old: Entry, new: Entry, keys: tuple[str, ...]) -> Entry:
    """Mappings are merged by key. Anything else is replaced, and so is a component by one of another name."""
    if not isinstance(old.value, dict) or not isinstance(new.value, dict):
        return new
    is_component = len(keys) % 2 == 0 if keys[:2] in _COMPONENTS else keys[:-1] == ("model", "initializers")
    if is_component and old.value.keys() != new.value.keys():
        return new
    merged = dict(old.value)
    for key, each in new.value.items():
        merged[key] = _merge(merged[key], each, (*keys, key)) if key in merged else each
    return replace(new, value=merged)
