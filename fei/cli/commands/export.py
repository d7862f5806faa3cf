"""`fei export`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.cli.model_loading import checkpoint_of
from fei.cli.options import Best, Shapes, Trained, destination, named_shape, refuse_overwriting
from fei.cli.terminal import listing, say, say_pairs
from fei.config.model.pretrained import is_foreign, load_start
from fei.errors import ModelFileError, UnknownShape
from fei.train.module import Module


def export(
    trained: Trained,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The file to write.")] = Path("model.onnx"),
    best: Best = False,
    shapes: Shapes = None,
    external_data: Annotated[bool, typer.Option("--external-data", help="Put the weights in FILE.data.")] = False,
) -> None:
    """Write a trained model as standard ONNX."""
    refuse_overwriting(out, [trained, *(trained.glob("*.fei") if trained.is_dir() else ())])
    if is_foreign(trained):
        net = load_start(trained)
        asked = dict(named_shape(text, list(net.inputs), []) for text in shapes or ())
        data = net.inputs | asked
        if not net.params and set(net.outputs.list_arguments()) - {*net.inputs, *net.labels}:
            raise ModelFileError(f"{trained} has no .params file beside it, so there are no weights to export.")
        for name in (name for name, shape in data.items() if shape is None):
            raise UnknownShape(f"{trained} does not give the shape of {name!r}. Add --input {name}=N,3,224,224.")
        module = Module(net.outputs, data=data, params=net.params)
        # Unless it is told, an export opens again each length that the file leaves open.
        given = {name: shape for name, shape in asked.items() if None in (net.inputs.get(name) or ())[1:]}
    else:
        module = Module.load(checkpoint_of(trained, best))
        given = dict(named_shape(each, list(module.binding.inputs.data), []) for each in shapes or ())
    module.export_onnx(destination(out), data=given, external_data=external_data or None)
    say(f"wrote {out}")
    if out.is_file():
        say_pairs(_usage(out, module.preprocessing or {}))


def _usage(file: Path, steps: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What whoever runs the file has to know."""
    import onnx

    def shape(axes: Any) -> str:
        return "×".join(str(each.dim_value or each.dim_param or "?") for each in axes) or "scalar"

    graph = onnx.load(file, "protobuf", load_external_data=False).graph
    pairs = [
        (kind, f"{each.name}: {shape(each.type.tensor_type.shape.dim)}")
        for kind, listed in (("input", graph.input), ("output", graph.output))
        for each in listed
    ]
    if "classes" in steps and "vocabulary" not in steps:
        pairs.append(("classes", listing([str(each) for each in steps["classes"]])))
    if steps.keys() & {"size", "columns", "vocabulary", "transforms"}:
        pairs.append(("note", "Inputs must be prepared as the metadata fei.preprocessing says."))
    return pairs
