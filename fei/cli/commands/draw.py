"""`fei summary` and `fei draw`."""

import enum
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import viz
from fei.cli.model_loading import open_model
from fei.cli.options import Overrides, refuse_overwriting
from fei.cli.terminal import note, say
from fei.config import Model
from fei.errors import BadShapeValue, UnknownShape, suggest
from fei.sym import group

ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A config, run, checkpoint, ONNX or MXNet file, or a name: resnet18."),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="NAME=SHAPE", help="An input's shape, as in data=1,3,224,224. N is any length."),
]
Weights = Annotated[bool, typer.Option("--weights", help="Show each parameter too.")]


class Direction(enum.StrEnum):
    TB = "TB"
    LR = "LR"


def summary(model: ModelPath, overrides: Overrides = None, shapes: Shapes = None, weights: Weights = False) -> None:
    """List a model's layers, shapes and sizes."""
    graph = graph_arguments(open_model(model, overrides or ()), shapes or ())
    try:
        table = viz.summary(**graph, weights=weights)
    except UnknownShape:
        if not (open_inputs := [name for name, shape in graph["data"].items() if shape is None]):
            raise
        advice = f"Give it as in --input {open_inputs[0]}=1,3,224,224."
        raise UnknownShape(f"nothing in {model} gives the shape of {open_inputs[0]!r}. {advice}") from None
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(table)
    else:
        say(str(table))


def draw(
    model: ModelPath,
    overrides: Overrides = None,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="FILE", help="An .svg, .png, .pdf or .dot file. By default NAME.svg."),
    ] = None,
    shapes: Shapes = None,
    depth: Annotated[
        str, typer.Option("--depth", metavar="DEPTH", help="How many levels of scopes to show: a number, all or auto.")
    ] = "auto",
    direction: Annotated[
        Direction, typer.Option(case_sensitive=False, metavar="TB|LR", help="Top to bottom, or left to right.")
    ] = Direction.TB,
    weights: Weights = False,
    backward: Annotated[bool, typer.Option("--backward", help="Add the loss, and the gradients' way back.")] = False,
) -> None:
    """Draw a model's graph as a picture."""
    if depth not in ("all", "auto") and not re.fullmatch("[1-9][0-9]{0,5}", depth):
        raise typer.BadParameter(f"{depth!r:.80} is not all, auto or a number from 1.", param_hint="--depth")
    levels: Any = None if depth == "all" else depth if depth == "auto" else int(depth)
    out = out or Path(f"{model.resolve().name if model.is_dir() else model.stem}.svg")
    refuse_overwriting(out, [model])
    graph = graph_arguments(open_model(model, overrides or ()), shapes or (), with_loss=backward)
    viz.draw(**graph, path=out, depth=levels, direction=direction.value, weights=weights, backward=backward)
    say(f"wrote {out}")
    for name in [name for name, shape in graph["data"].items() if shape is None][:1]:
        note(f"To see shapes and sizes, add for example --input {name}=N,3,224,224.")


def graph_arguments(model: Model, shapes: Sequence[str] = (), with_loss: bool = False) -> dict[str, Any]:
    """What `fei.draw` and `fei.summary` take, with the shapes from `--input` in place of the model's own."""
    outputs = dict(model.outputs)
    if with_loss and model.loss is not None and not any(each is model.loss for each in outputs.values()):
        outputs["loss"] = model.loss
    data, labels = dict(model.data), dict(model.settings["labels"])
    for written in shapes:
        name, shape = named_shape(written, list(data), list(labels))
        (labels if name in labels else data)[name] = shape
        if len(shape) == 3 and shape[0] in (1, 3) and shape[1] is not None and shape[1] == shape[2]:
            note(f"The first axis is the batch. For images, write {name}=N,{','.join(map(str, shape))}.")
    # Without the loss, its labels and any parameters of its own are not in the graph.
    known = {*(graph := group(outputs)).list_arguments(), *graph.list_auxiliary_states()}
    return {
        "model": outputs,
        "data": {name: shape for name, shape in data.items() if name in known},
        "labels": {name: shape for name, shape in labels.items() if name in known},
        "params": {name: values for name, values in (model.params or {}).items() if name in known},
        "fixed": model.fixed if with_loss else _without_loss_only(model, known),
    }


def _without_loss_only(model: Model, known: set[str]) -> list[str]:
    gone = set() if model.loss is None else set(model.loss.list_arguments()) - known
    return [each for each in model.fixed if each not in gone]


def named_shape(written: str, data: list[str], labels: list[str]) -> tuple[str, tuple[int | None, ...]]:
    name, _, text = written.rpartition("=")
    name = name or (data[0] if len(data) == 1 else "")
    if name not in data + labels:
        raise BadShapeValue(f"--input {written:.80} names no input of the model. {suggest(name, data + labels)}")
    lengths = re.split(r"\s*[,x×]\s*", text.strip("()[], "))
    if not all(re.fullmatch(r"[1-9][0-9]{0,9}|N|T|None|\?|-1", each) for each in lengths):
        raise BadShapeValue(f"--input {written:.80} is not a shape. Write it as {name}=1,3,224,224, with N for any.")
    return name, tuple(int(each) if each.isdecimal() else None for each in lengths)
