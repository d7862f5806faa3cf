"""The stages of loading a model: read it, decide which arrays train, and make its symbols."""

import json
from collections.abc import Collection, Iterable
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

import onnx

from fei.errors import BadArgument, ModelFileError, suggest
from fei.formats.from_onnx.reader import Reader, constant_of, opsets_of
from fei.formats.from_onnx.support import refuse_huge_fills, refuse_unsupported
from fei.formats.from_onnx.symbols import make_net
from fei.formats.from_onnx.tensors import Tensors
from fei.formats.from_onnx.weights import Usage, Use, separate_statistics
from fei.formats.net import Net
from fei.graph.labels import user_line


def build(model: onnx.ModelProto, file: Path | None, trainable: Iterable[str], constants: Iterable[str]) -> Net:
    """See `load_onnx`."""
    if not model.graph.output or not opsets_of(model.opset_import):
        raise ModelFileError("it has no outputs or no opset, so it is cut short or not an ONNX model")
    reader = Reader(Tensors(file), model.functions)
    body, arrays = reader.main(model), reader.arrays
    refuse_unsupported(body.steps)
    for each in model.graph.output:
        if each.type.WhichOneof("value") not in (None, "tensor_type"):
            raise ModelFileError(f"its output {each.name!r} is not a tensor")
    literals = {step.name: constant_of(step) for step in body.steps if step.op_type == "Constant"}
    arrays.update(literals)
    refuse_huge_fills(body.steps, arrays)
    body = replace(body, steps=[step for step in body.steps if step.op_type != "Constant"])
    body, statistics = separate_statistics(body, arrays)

    usage = Usage(body, arrays)
    chosen, held = _select(trainable, arrays, "trainable"), _select(constants, arrays, "constants")
    read = {*body.outputs, *(name for step in body.steps for name in step.reads)}
    notes = {each.key: each.value for each in model.metadata_props}
    untrainable, uses = set(json.loads(notes.get("fei.untrainable", "[]"))), {}
    for name in filter(read.__contains__, arrays):
        use = Use.CONSTANT if name in literals else usage.choose(name, all_train=model.producer_name == "fei")
        if name in untrainable and use is not Use.CONSTANT:
            use = Use.FIXED
        if name in statistics:
            use = Use.WEIGHT  # its slot makes it auxiliary
        elif name in held:
            use = Use.CONSTANT
        elif name in chosen and use is not Use.BIAS and name not in usage.settings and arrays[name].dtype.kind == "f":
            use = Use.WEIGHT
        elif chosen.get(name) and use is not Use.BIAS:
            raise BadArgument(f"{name!r} cannot train: it is a shape, a setting or not a float.", location=user_line())
        uses[name] = use

    return make_net(model, body, arrays, uses, str(file or "the ONNX model"))


def _select(patterns: Iterable[str], names: Collection[str], argument: str) -> dict[str, bool]:
    """The names that some patterns match, and whether each was written out in full."""
    chosen: dict[str, bool] = {}
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        if not isinstance(pattern, str):
            raise BadArgument(f"{argument} takes names or globs, not {pattern!r:.80}.", location=user_line())
        found = [x for x in names if x == pattern or fnmatchcase(x, pattern) or x.startswith(f"{pattern}.")]
        if not found:
            message = f"{pattern!r} in {argument} matches no initializer. {suggest(pattern, names)}"
            raise BadArgument(message, location=user_line())
        chosen.update({name: chosen.get(name) or name == pattern for name in found})
    return chosen
