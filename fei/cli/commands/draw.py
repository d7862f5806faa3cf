"""`fei draw`: renders a model's graph."""

import enum
import re
from pathlib import Path
from typing import Annotated, Any

import typer

from fei import viz
from fei.cli.model_loading import graph_arguments, is_pretrained, open_model
from fei.cli.options import ModelPath, Overrides, Shapes, Weights, check_output_path
from fei.cli.terminal import echo, note


class Direction(enum.StrEnum):
    TB = "TB"
    LR = "LR"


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
    backward: Annotated[bool, typer.Option("--backward", help="Add the loss and the backward pass.")] = False,
) -> None:
    """Draw a model's graph as a picture."""
    if depth not in ("all", "auto") and not re.fullmatch("[1-9][0-9]{0,5}", depth):
        raise typer.BadParameter(f"{depth!r:.80} is not all, auto or a number from 1.", param_hint="--depth")
    levels: Any = None if depth == "all" else depth if depth == "auto" else int(depth)
    out = out or Path(f"{model.resolve().name if model.is_dir() or is_pretrained(model) else model.stem}.svg")
    check_output_path(out, [model])
    graph = graph_arguments(open_model(model, overrides or ()), shapes or (), with_loss=backward)
    viz.draw(**graph, path=out, depth=levels, direction=direction.value, weights=weights, backward=backward)
    echo(f"wrote {out}")
    for name in [name for name, shape in graph["data"].items() if shape is None][:1]:
        note(f"To see shapes and sizes, add for example --input {name}=N,3,224,224.")
