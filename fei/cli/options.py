"""Arguments and options that several commands share, with their parsing and checks."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.config.syntax.yaml import read_yaml
from fei.data import SOURCES
from fei.errors import BadArgument, BadShapeValue, suggest
from fei.filesystem import cannot_write
from fei.registry import parameters_of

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
Labelled = Annotated[
    Path | None, typer.Argument(metavar="FILE", help="Labelled data. By default, the run's validation data.")
]
Best = Annotated[bool, typer.Option("--best", help="Take the run's best epoch, not its last.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Changes to the config, such as train.epochs=3.")
]
TableOptions = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="How to read a CSV file, as in missing=mean or decimal=','."),
]

_STRING_OPTIONS = ("separator", "decimal", "encoding", "sheet")
_YAML_OPTIONS = (
    "header",
    "skip_lines",
    "skip_last",
    "missing",
    "missing_values",
    "drop_unlabelled",
    "unknown",
    "day_first",
)


def table_options(written: Sequence[str] | None, also: Sequence[str] = (), for_texts: bool = False) -> dict[str, Any]:
    """Parse KEY=VALUE options into arguments of `fei.data.csv`, or of `texts`. `also` lists further allowed keys."""
    options: dict[str, Any] = {}
    known = (*_STRING_OPTIONS, *_YAML_OPTIONS, *also)
    for option in written or ():
        key, equals, text = option.partition("=")
        if not equals:
            raise BadArgument(f"expected an option such as missing=mean, not {option!r:.80}. Give one file at a time.")
        if key not in known:
            raise BadArgument(f"there is no option {key!r:.80} here. {suggest(key, known)}")
        if for_texts and not applies_to_texts(option):
            raise BadArgument(f"{key}= is for a table's features, and a model of texts has none. Leave it out.")
        # A lone comma or bar is not valid YAML.
        value = text.strip("'\"").replace("\\t", "\t") if key in _STRING_OPTIONS else _yaml(text, option)
        SOURCES.check_argument("csv", key, value)
        options[key] = value
    return options


def applies_to_texts(option: str) -> bool:
    """Whether `fei.data.texts` takes the key of a KEY=VALUE option."""
    return option.partition("=")[0] in parameters_of(SOURCES.find("texts"))


def _yaml(text: str, option: str) -> object:
    return read_yaml(text, lambda line: f"the option {option:.100}", Path()).plain()


def check_output_path(out: Path, inputs: Iterable[Path]) -> None:
    """Raise if `out` is a folder, or is the same file as one of the inputs."""
    if out.is_dir():
        raise BadArgument(f"{out} is a folder. Give -o the name of a file.")
    if out.exists() and any(path.exists() and out.samefile(path) for path in inputs):
        raise BadArgument(f"{out} is an input of this command, and would be lost. Give -o another file.")


def destination(out: Path) -> Path:
    """Create the parent folder of `out`, and return the path to write, following a symlink."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise cannot_write(out, error) from None
    return out.resolve() if out.is_symlink() else out


def parse_input_shape(written: str, data: list[str], labels: list[str]) -> tuple[str, tuple[int | None, ...]]:
    """Parse `--input NAME=SHAPE`. The name is optional for a model with one input."""
    name, _, text = written.rpartition("=")
    name = name or (data[0] if len(data) == 1 else "")
    if name not in data + labels:
        raise BadShapeValue(f"--input {written:.80} names no input of the model. {suggest(name, data + labels)}")
    dims = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}|N|T|None|\?|-1", dim) for dim in dims):
        raise BadShapeValue(f"--input {written:.80} is not a shape. Write it as {name}=1,3,224,224, with N for any.")
    return name, tuple(int(dim) if dim.isdecimal() else None for dim in dims)
