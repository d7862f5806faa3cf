"""The stages of loading an ONNX model: read it, decide which arrays train, and build its symbols."""

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import onnx

from fei.errors import BadArgument, ModelFileError, warn
from fei.formats.from_onnx.parameters.classify import ArrayClassifier, ArrayKind, Decision
from fei.formats.from_onnx.parameters.sharing import Groups, find_ties, split_aliases, split_consumers
from fei.formats.from_onnx.parameters.usage import Usage
from fei.formats.from_onnx.reader.graph import GraphReader, opsets_of
from fei.formats.from_onnx.reader.tensors import TensorReader
from fei.formats.from_onnx.symbol_builder import make_net
from fei.formats.from_onnx.validation import check_fill_sizes, numeric_outputs, unsupported_ops
from fei.formats.net import Net
from fei.graph.core import Role
from fei.graph.naming import user_line
from fei.name_patterns import match_all

_SHOWN = 4  # names in a warning


def build_net(model: onnx.ModelProto, file: Path | None, trainable: Iterable[str], constants: Iterable[str]) -> Net:
    """Build the `Net` for a parsed model. See `load_onnx` for the arguments."""
    if not model.graph.output or not opsets_of(model.opset_import):
        raise ModelFileError("it has no outputs or no opset, so it is cut short or not an ONNX model")
    source, is_fei_export = str(file or "the ONNX model"), model.producer_name == "fei"
    reader = GraphReader(TensorReader(file), model.functions)
    outputs = numeric_outputs(model.graph)
    body, arrays = reader.main(model, outputs), reader.arrays
    check_fill_sizes(body.nodes, arrays)
    body, aliased = split_aliases(body, arrays, only_statistics=is_fei_export)
    body, merged = split_consumers(body, arrays, only_statistics=is_fei_export)

    usage = Usage(body)
    chosen, held = _select(trainable, arrays, "trainable"), _select(constants, arrays, "constants")
    finder = ArrayClassifier(usage, arrays, reader.literals, model.producer_name)
    decisions = {name: finder.decide(name) for name in arrays if usage.consumers[name] or name in usage.results}
    notes = {entry.key: entry.value for entry in model.metadata_props}
    for name in decisions.keys() & set(json.loads(notes.get("fei.untrainable", "[]"))):
        if decisions[name].trains:
            decisions[name] = Decision(ArrayKind.FROZEN, "marked as not trainable in the file")
    for name in decisions.keys() & {*chosen, *held}:
        if any(usage.role(use) is Role.STATISTIC and use.node not in usage.nested for use in usage.consumers[name]):
            continue  # a running statistic is always auxiliary state
        if name in held:
            decisions[name] = Decision(ArrayKind.CONSTANT, "listed in constants")
        elif name not in usage.settings and arrays[name].dtype.kind == "f":
            decisions[name] = Decision(ArrayKind.BIAS if decisions[name].kind is ArrayKind.BIAS else ArrayKind.WEIGHT)
        elif chosen[name]:
            raise BadArgument(f"{name!r} cannot train: it is a shape, a setting or not a float.", location=user_line())

    weights = [name for name, decision in decisions.items() if decision.trains and not chosen.get(name)]
    ties, copied = find_ties(usage, arrays, () if is_fei_export else weights)
    doubts = {
        "train, but may be constants": [[name] for name in weights if decisions[name].is_guess],
        "train as one, but may be equal arrays that the exporter merged": aliased,
        "are one array in the file, which an exporter also makes of equal ones; a name with # trains apart": merged,
        "look like one tied weight, so a Module trains them as one": [[tie[0], name] for name, tie in ties.items()],
        "are equal and train apart, but may be one tied weight": copied,
    }
    facts = {
        "outputs hold text, and are left out": [[x.name] for x in model.graph.output if x.name not in outputs],
        "Round nodes pass no gradient to the weights before them": _roundings(
            usage, [name for name, x in decisions.items() if x.trains]
        ),
    }
    _warn(source, {doubt: [x for x in groups if x[0] in weights] for doubt, groups in doubts.items()}, facts)

    return make_net(model, body, arrays, decisions, ties, unsupported_ops(body, reader.unreadable), source)


def _roundings(usage: Usage, weights: list[str]) -> Groups:
    """The Round nodes that block a weight's gradient, as in decomposed quantization. Indices are exempt."""
    rounds = [node.name for node in usage.nodes if node.op_type == "Round"]
    learned = usage.downstream(weights if rounds else (), lambda node: True)
    consumers = {name: {node.op_type for node, _ in usage.uses(name, {"Clip"})} for name in rounds if name in learned}
    return [[name] for name, operators in consumers.items() if operators - {"Cast"}]


def _warn(source: str, doubts: Mapping[str, Groups], facts: Mapping[str, Groups]) -> None:
    """Emit one warning that lists the ambiguous arrays (`doubts`) and the known limitations (`facts`)."""

    def line(text: str, groups: Groups) -> str:
        shown = [" and ".join(f"{name!r:.80}" for name in [*dict.fromkeys(x)][:_SHOWN]) for x in groups[:_SHOWN]]
        return f"\n  These {text}: {', '.join(shown)}" + f", and {len(groups) - _SHOWN} more" * (len(groups) > _SHOWN)

    lines = [line(text, groups) for text, groups in doubts.items() if groups]
    lines += ["\n  Name an array in `trainable` or `constants` to settle it."] * bool(lines)
    lines += [line(text, groups) for text, groups in facts.items() if groups]
    if lines:
        warn(f"in {source}:{''.join(lines)}")


def _select(patterns: Iterable[str], names: Collection[str], argument: str) -> dict[str, bool]:
    """Maps each name that the patterns match to whether it was given exactly."""
    chosen: dict[str, bool] = {}
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        chosen |= {name: chosen.get(name) or name == pattern for name in match_all(pattern, names, argument)}
    return chosen
