"""Explains a loss or a gradient that is not finite, by running the failed step again with every tensor measured."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from fei.errors import Diverged
from fei.graph.core import ConstantOp, Symbol, walk
from fei.graph.naming import user_line
from fei.graph.types import Array, is_static
from fei.graph.variable import Input
from fei.ops.math.exponential import Exp
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.distributed.communicator import Communicator

RATE_HINT = "Try a lower learning rate or clip_norm."

# Magnitudes that healthy training does not reach.
_LARGE_INPUT = 1e4
_LARGE_WEIGHT = 1e3
_LARGE_VALUE = 1e9

Peaks = Mapping[Symbol, float]  # each tensor's largest magnitude, which is NaN if it holds one


def find_cause(
    binding: Binding,
    loss: Symbol,
    arrays: Mapping[str, Array],
    results: Callable[[StepBuilder], list[Symbol]],
    *,
    train: bool,
    updates: int,
) -> str:
    """What made the first of a step's `results` that is not finite so, with advice. Empty if all are finite."""

    def write(step: StepBuilder) -> None:
        roots = results(step)
        for x in (x for node in walk(roots) for x in node.outputs):
            if x.dtype.kind == "f" and is_static(x.shape) and 0 not in x.shape:
                step.output(x, abs(x).max())
        for position, root in enumerate(roots):
            step.output((position, root), abs(root).max())

    draw = binding.draws["train" if train else "eval"]
    found, _ = binding.run("peaks", [loss], arrays, write, train=train, draw=draw)
    peaks = {x: float(peak) for x, peak in found.items() if isinstance(x, Symbol)}
    failed = {key[0]: key[1] for key, peak in found.items() if isinstance(key, tuple) and not np.isfinite(peak)}
    if not failed:
        return ""
    culprit = _first_bad(failed[min(failed)], peaks)
    return f"{_describe(culprit, peaks, binding)} {_advice(culprit, peaks, binding, arrays, updates)}".rstrip()


def diverged(symptom: str, cause: str, world: Communicator) -> Diverged:
    """The error, on one line. All ranks give the same cause, since only one may have had the bad row."""
    texts = world.collect({"cause": np.frombuffer(cause.encode(errors="replace"), np.uint8)})
    cause = next((text["cause"].tobytes().decode() for text in texts if text["cause"].size), "")
    return Diverged(f"{symptom} {cause}".rstrip(), location=user_line())


def _first_bad(result: Symbol, peaks: Peaks) -> Symbol:
    """The earliest tensor whose NaN or infinity reaches a result. A constant's infinity, as in a mask, is meant."""
    sources: dict[Symbol, Symbol | None] = {}
    for node in walk([result]):
        bad = [x for x in node.inputs if x in sources]
        bad = [x for x in bad if math.isnan(peaks[x])] or bad
        inherited = [source for x in bad if (source := sources[x]) is not None]
        for y in (y for y in node.outputs if not math.isfinite(peaks.get(y, 0))):
            if inherited:
                sources[y] = min(inherited, key=lambda x: x.node.serial)
            else:
                sources[y] = None if math.isinf(peaks[y]) and (bad or isinstance(node.op, ConstantOp)) else y
    return result if (source := sources.get(result)) is None else source


def _describe(culprit: Symbol, peaks: Peaks, binding: Binding) -> str:
    node, graph = culprit.node, binding.graph
    details: list[str | None]
    value = "NaN" if math.isnan(peaks.get(culprit, math.nan)) else "infinity"
    if isinstance(node.op, Input) and node.op.name in graph.variables:
        details = [graph.variables[node.op.name].location]
        text = f"The {'input' if node.op.name in binding.inputs.names else 'parameter'} {node.op.name} holds {value}"
    elif node.origin is None:
        return f"A constant holds {value}."
    else:
        details, part = [node.origin.op.title, node.location], "gradient" if node.phase == "backward" else "output"
        text = f"The first {value} is in the {part} of {graph.names[node.origin]}"
    return f"{text} ({', '.join(filter(None, details))})." if any(details) else f"{text}."


def _advice(culprit: Symbol, peaks: Peaks, binding: Binding, arrays: Mapping[str, Array], updates: int) -> str:
    """The rate is to blame only once updates have made something grow."""
    op = culprit.node.op
    if isinstance(op, Input):
        return RATE_HINT if updates and op.name in binding.trained else ""
    overflowed = isinstance(op, Exp) or any(_LARGE_VALUE < peaks.get(x, 0) < math.inf for x in culprit.node.inputs)
    leaves = {x.node.op.name: peak for x, peak in peaks.items() if isinstance(x.node.op, Input) and peak < math.inf}
    largest = max((name for name in arrays if name in leaves), key=leaves.__getitem__, default=None)
    has_grown = updates and (overflowed or any(leaves.get(name, 0) > _LARGE_WEIGHT for name in binding.trained))
    if overflowed and largest is not None and leaves[largest] > _LARGE_INPUT:
        return f"The input {largest} reaches {leaves[largest]:.3g}, so scale it."
    if has_grown:
        return RATE_HINT
    if overflowed:
        return "It overflows with the starting weights, so scale what it is given."
    return "Keep its input where it and its slope are finite, also in the elements that a sym.where discards."
