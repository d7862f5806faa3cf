"""The stages of loading a model: read it, decide which arrays train, and make its symbols."""

import json
import warnings
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import onnx

from fei.errors import BadArgument, ModelFileError
from fei.formats.from_onnx.parameters.classify import Decision, Use, WeightFinder
from fei.formats.from_onnx.parameters.sharing import Groups, split_aliases, split_reads, tie_copies
from fei.formats.from_onnx.parameters.usage import Usage
from fei.formats.from_onnx.reader.graph import Reader, opsets_of
from fei.formats.from_onnx.reader.tensors import Tensors
from fei.formats.from_onnx.symbol_builder import make_net
from fei.formats.from_onnx.validation import numeric_outputs, refuse_huge_fills, stand_ins
from fei.formats.net import Net
from fei.graph.core import Role
from fei.graph.naming import user_line
from fei.name_patterns import match_all

_SHOWN = 4  # names in a warning


def build(model: onnx.ModelProto, file: Path | None, trainable: Iterable[str], constants: Iterable[str]) -> Net:
    """See `load_onnx`."""
    if not model.graph.output or not opsets_of(model.opset_import):
        raise ModelFileError("it has no outputs or no opset, so it is cut short or not an ONNX model")
    source, is_own = str(file or "the ONNX model"), model.producer_name == "fei"
    reader = Reader(Tensors(file), model.functions)
    outputs = numeric_outputs(model.graph)
    body, arrays = reader.main(model, outputs), reader.arrays
    refuse_huge_fills(body.steps, arrays)
    body, aliased = split_aliases(body, arrays, only_statistics=is_own)
    body, merged = split_reads(body, arrays, only_statistics=is_own)

    usage = Usage(body)
    chosen, held = _select(trainable, arrays, "trainable"), _select(constants, arrays, "constants")
    finder = WeightFinder(usage, arrays, reader.literals, model.producer_name)
    decisions = {name: finder.decide(name) for name in arrays if usage.readers[name] or name in usage.results}
    notes = {entry.key: entry.value for entry in model.metadata_props}
    for name in decisions.keys() & set(json.loads(notes.get("fei.untrainable", "[]"))):
        if decisions[name].trains:
            decisions[name] = Decision(Use.FIXED, "marked as not trainable in the file")
    for name in decisions.keys() & {*chosen, *held}:
        if any(usage.role(read) is Role.STATISTIC and read.step not in usage.nested for read in usage.readers[name]):
            continue  # its slot makes it auxiliary
        if name in held:
            decisions[name] = Decision(Use.CONSTANT, "listed in constants")
        elif name not in usage.settings and arrays[name].dtype.kind == "f":
            decisions[name] = Decision(Use.BIAS if decisions[name].use is Use.BIAS else Use.WEIGHT)
        elif chosen[name]:
            raise BadArgument(f"{name!r} cannot train: it is a shape, a setting or not a float.", location=user_line())

    weights = [name for name, decision in decisions.items() if decision.trains and not chosen.get(name)]
    body, copied = tie_copies(body, arrays, () if is_own else weights)
    doubts = {
        "train, but may be constants": [[name] for name in weights if decisions[name].is_guess],
        "train as one, but may be equal arrays that the exporter merged": aliased,
        "are one array in the file, which an exporter also makes of equal ones; a name with # trains apart": merged,
        "are equal and train apart, but may be one tied weight": copied,
    }
    facts = {
        "outputs hold text, and are left out": [[x.name] for x in model.graph.output if x.name not in outputs],
        "Round nodes pass no gradient to the weights before them": _roundings(
            usage, [name for name, x in decisions.items() if x.trains]
        ),
    }
    _warn(source, {doubt: [x for x in groups if x[0] in weights] for doubt, groups in doubts.items()}, facts)

    decisions = {name: decision for name, decision in decisions.items() if name in arrays}
    return make_net(model, body, arrays, decisions, stand_ins(body, reader.unreadable), source)


def _roundings(usage: Usage, weights: list[str]) -> Groups:
    """Quantization that is written out as arithmetic. Rounding that makes an index loses nothing."""
    rounds = [step.name for step in usage.steps if step.op_type == "Round"]
    learned = usage.downstream(weights if rounds else (), lambda step: True)
    readers = {name: {step.op_type for step, _ in usage.uses(name, {"Clip"})} for name in rounds if name in learned}
    return [[name] for name, operators in readers.items() if operators - {"Cast"}]


def _warn(source: str, doubts: Mapping[str, Groups], facts: Mapping[str, Groups]) -> None:
    """One warning for all that the file leaves open, and for what will not work as its user may expect."""

    def line(text: str, groups: Groups) -> str:
        shown = [" and ".join(f"{name!r:.80}" for name in [*dict.fromkeys(x)][:_SHOWN]) for x in groups[:_SHOWN]]
        return f"\n  These {text}: {', '.join(shown)}" + f", and {len(groups) - _SHOWN} more" * (len(groups) > _SHOWN)

    lines = [line(text, groups) for text, groups in doubts.items() if groups]
    lines += ["\n  Name an array in `trainable` or `constants` to settle it."] * bool(lines)
    lines += [line(text, groups) for text, groups in facts.items() if groups]
    if lines:
        warnings.warn(f"in {source}:{''.join(lines)}", stacklevel=4)


def _select(patterns: Iterable[str], names: Collection[str], argument: str) -> dict[str, bool]:
    """The names that some patterns match, and whether each was written out in full."""
    chosen: dict[str, bool] = {}
    for pattern in [patterns] if isinstance(patterns, str) or not isinstance(patterns, Iterable) else patterns:
        chosen |= {name: chosen.get(name) or name == pattern for name in match_all(pattern, names, argument)}
    return chosen
