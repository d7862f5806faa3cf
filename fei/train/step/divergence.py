"""Finds the origin of a NaN or infinity, by rerunning the failed step and recording each tensor's largest magnitude."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from fei.errors import Diverged
from fei.graph.core import ConstantOp, Symbol, walk
from fei.graph.naming import user_line
from fei.graph.types import is_static
from fei.graph.variable import Input
from fei.ops.math.exponential import Exp
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.batch_analysis import Arrays

RATE_HINT = "Try a lower learning rate or clip_norm."

# Magnitudes that healthy training does not reach.
_LARGE_INPUT = 1e4
_LARGE_WEIGHT = 1e3
_LARGE_VALUE = 1e9

Results = Callable[[StepBuilder], list[Symbol]]  # builds the tensors of a step that must be finite
Magnitudes = Mapping[Symbol, float]  # each tensor's largest magnitude, or NaN if it holds a NaN


def find_cause(binding: Binding, loss: Symbol, arrays: Arrays, results: Results, train: bool, updates: int) -> str:
    """Describes the origin of the first non-finite value among a step's `results`, with advice, or returns ""."""

    def build(step: StepBuilder) -> None:
        step.require_static_sizes()
        roots = results(step)
        for x in (x for node in walk(roots) for x in node.outputs):
            if x.dtype.kind == "f" and is_static(x.shape) and 0 not in x.shape:
                step.output(x, abs(x).max())
        for position, root in enumerate(roots):
            step.output((position, root), abs(root).max())

    rng_step = binding.rng_steps["train" if train else "eval"]
    outputs, _ = binding.run("magnitudes", [loss], arrays, build, train=train, rng_step=rng_step)
    magnitudes = {x: float(value) for x, value in outputs.items() if isinstance(x, Symbol)}
    failed = {key[0]: key[1] for key, value in outputs.items() if isinstance(key, tuple) and not np.isfinite(value)}
    if not failed:
        return ""
    origin = _first_non_finite(failed[min(failed)], magnitudes)
    return f"{_describe(origin, magnitudes, binding)} {_advice(origin, magnitudes, binding, arrays, updates)}".rstrip()


def diverged(symptom: str, cause: str) -> Diverged:
    """Builds the error, with a one-line message."""
    return Diverged(f"{symptom} {cause}".rstrip(), location=user_line())


def _first_non_finite(result: Symbol, magnitudes: Magnitudes) -> Symbol:
    """The earliest tensor whose NaN or infinity reaches `result`. Infinite constants (masks) are exempt."""
    sources: dict[Symbol, Symbol | None] = {}
    for node in walk([result]):
        bad = [x for x in node.inputs if x in sources]
        bad = [x for x in bad if math.isnan(magnitudes[x])] or bad
        inherited = [source for x in bad if (source := sources[x]) is not None]
        for y in (y for y in node.outputs if not math.isfinite(magnitudes.get(y, 0))):
            if inherited:
                sources[y] = min(inherited, key=lambda x: x.node.serial)
            else:
                sources[y] = None if math.isinf(magnitudes[y]) and (bad or isinstance(node.op, ConstantOp)) else y
    return result if (source := sources.get(result)) is None else source


def _describe(origin: Symbol, magnitudes: Magnitudes, binding: Binding) -> str:
    node, graph = origin.node, binding.graph
    details: list[str | None]
    value = "NaN" if math.isnan(magnitudes.get(origin, math.nan)) else "infinity"
    if isinstance(node.op, Input) and node.op.name in graph.variables:
        details = [graph.variables[node.op.name].location]
        text = f"The {'input' if node.op.name in binding.inputs.names else 'parameter'} {node.op.name} holds {value}"
    elif node.origin is None:
        return f"A constant holds {value}."
    else:
        details, part = [node.origin.op.title, node.location], "gradient" if node.phase == "backward" else "output"
        text = f"The first {value} is in the {part} of {graph.names[node.origin]}"
    return f"{text} ({', '.join(filter(None, details))})." if any(details) else f"{text}."


def _advice(origin: Symbol, magnitudes: Magnitudes, binding: Binding, arrays: Arrays, updates: int) -> str:
    """Suggests a remedy. That is a lower learning rate only if updates have made some value grow."""
    op = origin.node.op
    if isinstance(op, Input):
        return RATE_HINT if updates and op.name in binding.trained else ""
    overflowed = isinstance(op, Exp) or any(_LARGE_VALUE < magnitudes.get(x, 0) < math.inf for x in origin.node.inputs)
    finite = ((x.node.op, magnitude) for x, magnitude in magnitudes.items() if magnitude < math.inf)
    leaves = {leaf.name: magnitude for leaf, magnitude in finite if isinstance(leaf, Input)}
    largest = max((name for name in arrays if name in leaves), key=leaves.__getitem__, default=None)
    has_grown = updates and (overflowed or any(leaves.get(name, 0) > _LARGE_WEIGHT for name in binding.trained))
    if overflowed and largest is not None and leaves[largest] > _LARGE_INPUT:
        return f"The input {largest} reaches {leaves[largest]:.3g}, so scale it."
    if has_grown:
        return RATE_HINT
    if overflowed:
        return "It overflows with the starting weights, so scale what it is given."
    return "Keep its input where it and its slope are finite, also in the elements that a sym.where discards."
