"""`fei export`: writes a trained model as standard ONNX."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.cli.model_loading import find_checkpoint
from fei.cli.options import Best, Shapes, Trained, check_output_path, destination, parse_input_shape
from fei.cli.terminal import echo, echo_pairs, format_names
from fei.config.model.model_files import is_foreign, load_model_file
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
    check_output_path(out, [trained, *(trained.glob("*.fei") if trained.is_dir() else ())])
    if is_foreign(trained):
        net = load_model_file(trained)
        asked = dict(parse_input_shape(text, list(net.inputs), []) for text in shapes or ())
        data = net.inputs | asked
        if not net.params and set(net.outputs.list_arguments()) - {*net.inputs, *net.labels}:
            raise ModelFileError(f"{trained} has no .params file beside it, so there are no weights to export.")
        for name in (name for name, shape in data.items() if shape is None):
            raise UnknownShape(f"{trained} does not give the shape of {name!r}. Add --input {name}=N,3,224,224.")
        module = Module(net.outputs, data=data, params=net.params)
        # Dimensions that are dynamic in the source stay dynamic unless the export is given a shape.
        given = {name: shape for name, shape in asked.items() if None in (net.inputs.get(name) or ())[1:]}
    else:
        module = Module.load(find_checkpoint(trained, best))
        given = dict(parse_input_shape(text, list(module.binding.inputs.data), []) for text in shapes or ())
    module.export_onnx(destination(out), data=given, external_data=external_data or None)
    echo(f"wrote {out}")
    if out.is_file():
        echo_pairs(_usage(out, module.preprocessing or {}))


def _usage(file: Path, preprocessing: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Describe the exported file's inputs, outputs, classes and preprocessing."""
    import onnx

    def shape(axes: Any) -> str:
        return "×".join(str(dim.dim_value or dim.dim_param or "?") for dim in axes) or "scalar"

    graph = onnx.load(file, "protobuf", load_external_data=False).graph
    pairs = [
        (kind, f"{value.name}: {shape(value.type.tensor_type.shape.dim)}")
        for kind, values in (("input", graph.input), ("output", graph.output))
        for value in values
    ]
    if "classes" in preprocessing and "vocabulary" not in preprocessing:
        pairs.append(("classes", format_names([str(name) for name in preprocessing["classes"]])))
    if preprocessing.keys() & {"size", "columns", "vocabulary", "transforms"}:
        pairs.append(("note", "Inputs must be prepared as the metadata fei.preprocessing says."))
    return pairs
