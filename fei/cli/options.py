"""Arguments that several commands take."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.config.syntax.yaml import read_yaml
from fei.data import SOURCES
from fei.errors import BadArgument, BadShapeValue, suggest
from fei.filesystem import cannot_write

ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A config, run, checkpoint, ONNX or MXNet file, or a name: resnet18."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=SHAPE", help="An input's shape, as in data=1,3,224,224. N is any length."),
]
Weights = Annotated[bool, typer.Option("--weights", help="Show each parameter too.")]
Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML, TOML or JSON file, such as `fei init` writes.")]
Trained = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder, or a checkpoint.")]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best epoch, not its last.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the config, such as train.epochs=3.")
]
TableOptions = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="How to read a CSV file, as in missing=mean or decimal=','."),
]

_TEXTS = ("separator", "decimal", "encoding")
_READING = (*_TEXTS, "header", "skip_lines", "skip_last", "missing", "missing_values", "drop_unlabelled", "unknown")


def table_options(written: Sequence[str] | None, also: Sequence[str] = ()) -> dict[str, Any]:
    """Arguments of `fei.data.csv`, written as its error messages ask for them."""
    options: dict[str, Any] = {}
    for each in written or ():
        key, equals, text = each.partition("=")
        if not equals:
            raise BadArgument(f"expected an option such as missing=mean, not {each!r:.80}. Give one file at a time.")
        if key not in (*_READING, *also):
            raise BadArgument(f"there is no option {key!r:.80} here. {suggest(key, (*_READING, *also))}")
        # A lone comma or bar is not valid YAML.
        value = text.strip("'\"").replace("\\t", "\t") if key in _TEXTS else _yaml(text, each)
        SOURCES.check_argument("csv", key, value)
        options[key] = value
    return options


def _yaml(text: str, option: str) -> object:
    return read_yaml(text, lambda line: f"the option {option:.100}", Path()).plain()


def refuse_overwriting(out: Path, inputs: Iterable[Path]) -> None:
    """Stop unless `out` can be a file, and is none of the inputs under any name."""
    if out.is_dir():
        raise BadArgument(f"{out} is a folder. Give -o the name of a file.")
    if out.exists() and any(each.exists() and out.samefile(each) for each in inputs):
        raise BadArgument(f"{out} is an input of this command, and would be lost. Give -o another file.")


def destination(out: Path) -> Path:
    """The file that `out` stands for, behind any link, in a folder that exists."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(out, error) from None
    return out.resolve() if out.is_symlink() else out


def named_shape(written: str, data: list[str], labels: list[str]) -> tuple[str, tuple[int | None, ...]]:
    name, _, text = written.rpartition("=")
    name = name or (data[0] if len(data) == 1 else "")
    if name not in data + labels:
        raise BadShapeValue(f"--input {written:.80} names no input of the model. {suggest(name, data + labels)}")
    lengths = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}|N|T|None|\?|-1", each) for each in lengths):
        raise BadShapeValue(f"--input {written:.80} is not a shape. Write it as {name}=1,3,224,224, with N for any.")
    return name, tuple(int(each) if each.isdecimal() else None for each in lengths)
