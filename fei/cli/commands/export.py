"""`fei export`: writes a trained model as standard ONNX, or its pretrained part or LoRA adapter as safetensors."""

import enum
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from fei.cli.int8_export import export_int8
from fei.cli.model_loading import find_checkpoint, load_trained
from fei.cli.options import Best, Shapes, Trained, check_output_path, destination, parse_input_shape
from fei.cli.terminal import echo, echo_pairs, format_names
from fei.config.model.model_files import is_foreign, load_model_file
from fei.errors import BadArgument, ModelFileError, UnknownShape
from fei.formats import onnx_writer
from fei.formats.from_pretrained.adapter import save_adapter
from fei.formats.from_pretrained.load import load_pretrained, origin_of
from fei.formats.from_pretrained.save import HEAD, save_pretrained
from fei.formats.lora import adapters_of
from fei.graph.graph import Graph
from fei.graph.types import PartialShape
from fei.passes.kv_cache import find_language_model
from fei.train import checkpointing
from fei.train.export import files, graphs
from fei.train.export.past import predictions_with_past
from fei.train.export.raw import front_end_for
from fei.train.module import Module

_LAYER = re.compile(r"(?:(?<=^past_key_values\.)|(?<=^present\.))\d+")


class Format(enum.StrEnum):
    onnx = "onnx"
    safetensors = "safetensors"
    adapter = "adapter"


def export(
    trained: Trained,
    out: Annotated[
        Path | None,
        typer.Option("--out", "-o", metavar="PATH", help="The file or folder to write: model.onnx, model or adapter."),
    ] = None,
    best: Best = False,
    raw: Annotated[bool, typer.Option("--raw", help="Put the preparation, softmax and class names inside.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Quantize, and compare the size and the scores.")] = False,
    format: Annotated[
        Format, typer.Option(help="safetensors is the tuned model for transformers, and adapter its LoRA for peft.")
    ] = Format.onnx,
    shapes: Shapes = None,
    external_data: Annotated[bool, typer.Option("--external-data", help="Put the weights in FILE.data.")] = False,
) -> None:
    """Write a trained model as standard ONNX, as safetensors, or as a LoRA adapter."""
    if format is not Format.onnx:
        options = {"--raw": raw, "--int8": int8, "--input": shapes, "--external-data": external_data}
        if option := next(filter(options.get, options), None):
            raise BadArgument(f"{option} is for ONNX files, not for --format {format}.")
        _export_pretrained(trained, best, out or Path("adapter" if format is Format.adapter else "model"), format)
        return

    out, checkpoint = out or Path("model.onnx"), None
    check_output_path(out, [trained, *(trained.glob("*.fei") if trained.is_dir() else ())])
    if is_foreign(trained):
        module, given = _convert(trained, shapes or ())
    else:
        checkpoint = find_checkpoint(trained, best)
        module = load_trained(checkpoint)
        given = dict(parse_input_shape(text, list(module.binding.inputs.data), []) for text in shapes or ())
    file, tokenizer = destination(out), None
    if raw:  # what these refuse is refused before any slow work
        front_end_for(module.preprocessing)
        tokenizer = files.tokenizer_for(file, module)
    if past := not (raw or int8 or given) and find_language_model(module.outputs, module.binding.shapes) is not None:
        tokenizer = files.tokenizer_for(file, module, past)
    network = onnx_writer.build(predictions_with_past(module) if past else graphs.predictions(module, given))
    report = []
    if int8:
        report = export_int8(file, network, module, checkpoint, raw, external_data or None)
    else:
        files.write_model(file, network, module, raw, external_data or None, past)
    echo(f"wrote {out}" + (f" and {file.with_name(files.TOKENIZER)}" if tokenizer else ""))
    if past:
        report = [("note", "The metadata fei.preprocessing holds the end tokens and any chat template.")]
    if out.is_file():
        echo_pairs(_usage(out, {} if past else module.preprocessing or {}, raw) + report)


def _convert(trained: Path, shapes: Sequence[str]) -> tuple[Module, dict[str, PartialShape]]:
    """A module of an ONNX or MXNet file, and the input shapes to export it with."""
    net = load_model_file(trained)
    asked = dict(parse_input_shape(text, list(net.inputs), []) for text in shapes)
    data = net.inputs | asked
    if not net.params and set(net.outputs.list_arguments()) - {*net.inputs, *net.labels}:
        raise ModelFileError(f"{trained} has no .params file beside it, so there are no weights to export.")
    if name := next((name for name, shape in data.items() if shape is None), None):
        raise UnknownShape(f"{trained} does not give the shape of {name!r}. Add --input {name}=N,3,224,224.")
    module = Module(net.outputs, data=data, params=net.params)
    # Dimensions that are dynamic in the source stay dynamic unless the export is given a shape.
    given = {name: shape for name, shape in asked.items() if None in (net.inputs.get(name) or ())[1:]}
    return module, given


def _export_pretrained(trained: Path, best: bool, folder: Path, format: Format) -> None:
    """Write the tuned pretrained part in its published form, and say what differs from the base's files."""
    # No module is made, so the base's weights stay in their files until each is written.
    contents = None if is_foreign(trained) else checkpointing.read(find_checkpoint(trained, best))
    model = checkpointing.inference_arguments(contents) if contents else {}
    if contents is None or (origin := origin_of(model["outputs"].values())) is None:
        raise BadArgument(
            f"{trained} was not tuned from a Hugging Face model, so transformers could not load it. "
            "Leave out --format to export it as ONNX."
        )
    if folder.exists() and not folder.is_dir():
        raise BadArgument(f"{folder} is a file. Give -o the name of a folder.")
    if format is Format.safetensors and (models := files.models_using(folder / files.TOKENIZER)):
        raise BadArgument(f"{models[0]} needs the {files.TOKENIZER} in {folder}. Give -o another folder.")
    adapters, bases = adapters_of(Graph(model["outputs"].values())), contents.document.get("bases", ())
    if format is Format.adapter and not adapters:
        raise BadArgument(f"{trained} was trained without LoRA, so it has no adapter. Use --format safetensors.")
    name, revision, weights = *origin, "float32"
    for source in (x["source"] for x in bases if x["source"]["format"] == "pretrained"):  # which follows a move
        name, revision, weights = source["name"], source["options"]["revision"], source["options"]["weights"]
    base, params = load_pretrained(name, revision=revision), model["params"]
    classes = [str(label) for label in (contents.document["preprocessing"] or {}).get("classes") or ()]
    if format is Format.adapter:
        saved = save_adapter(folder, base, params, adapters, classes, {key for x in bases for key in x["checksums"]})
        note = "On the original weights the adapter gives other numbers. --format safetensors gives the trained ones."
    else:
        saved = save_pretrained(folder, base, params, classes, adapters)
        note = (
            "The files hold those dequantized weights in float32" + ", with the adapter merged" * bool(adapters) + "."
        )
    echo(f"wrote {folder}")
    remarks = [
        ("head", saved.head, f"not part of the model, and saved in {HEAD}"),
        ("left out", saved.dropped, "the base's own head, which does not fit the tuned model"),
        ("added", saved.added, "an identity layer, since transformers expects a pooler and the base has none"),
    ]
    pairs = [(title, f"{format_names(names, 4)}: {text}") for title, names, text in remarks if names]
    if adapters:
        pairs.insert(
            0,
            (
                "adapter" if format is Format.adapter else "merged",
                f"LoRA of rank {adapters[0].rank} on {len(adapters)} layers",
            ),
        )
    if weights in ("int8", "int4"):
        pairs.append(("note", f"The base was quantized to {weights} for training. {note}"))
    echo_pairs([("base", name), *pairs])


def _usage(file: Path, preprocessing: Mapping[str, Any], raw: bool) -> list[tuple[str, str]]:
    """Describe the exported file's inputs, outputs, classes and preprocessing."""
    import onnx

    def shape(axes: Any) -> str:
        return "×".join(str(dim.dim_value or dim.dim_param or "?") for dim in axes) or "scalar"

    graph = onnx.load(file, "protobuf", load_external_data=False).graph
    pairs = [
        (kind, f"{value.name if raw else _LAYER.sub('N', value.name)}: {shape(value.type.tensor_type.shape.dim)}")
        for kind, values in (("input", graph.input), ("output", graph.output))
        for value in values
    ]
    pairs = list(dict.fromkeys(pairs))  # one line stands for all layers' keys or values
    if "classes" in preprocessing and "vocabulary" not in preprocessing:
        pairs.append(("classes", format_names([str(name) for name in preprocessing["classes"]])))
    if preprocessing.keys() & {"size", "tokenizer", "columns"} and not raw:
        pairs.append(("note", "Inputs must be prepared as the metadata fei.preprocessing says, or add --raw."))
    elif preprocessing.keys() & {"vocabulary", "transforms"} and not raw:
        pairs.append(("note", "Inputs must be prepared as the metadata fei.preprocessing says."))
    return pairs
