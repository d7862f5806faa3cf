"""`fei summary`: lists a model's layers, shapes and sizes."""

from fei import viz
from fei.cli.model_loading import graph_arguments, open_model
from fei.cli.options import ModelPath, Overrides, Shapes, Weights
from fei.cli.terminal import echo_table
from fei.errors import UnknownShape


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
    echo_table(table)
