"""Restores which layers share an array. Exporters merge arrays that are equal, and store a tied one twice.

Each function returns the changed graph, changes `arrays` to match, and lists what the file leaves open.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from dataclasses import replace

import numpy as np

from fei.formats.from_onnx.ir import Body, Step
from fei.formats.from_onnx.parameters import names
from fei.formats.from_onnx.parameters.classify import is_uniform
from fei.formats.from_onnx.parameters.usage import Read, Usage
from fei.formats.from_onnx.reader.graph import sorted_body, unused_name
from fei.graph.core import Role
from fei.graph.types import Array

Groups = list[list[str]]


def split_aliases(body: Body, arrays: dict[str, Array], only_statistics: bool) -> tuple[Body, Groups]:
    """Make an array of each Identity of an array that stood for another one, as in PyTorch's exports.

    That is so for a running statistic, for a name like a parameter's, and for a fresh value such as all zeros.
    """
    usage = Usage(body)
    statistics = {read.step.inputs[read.position] for read in _reads(body) if usage.role(read) is Role.STATISTIC}
    sources = {name: name for name, array in arrays.items() if array.dtype.kind == "f"}
    still_shared: dict[str, list[str]] = defaultdict(list)
    steps = []
    for step in body.steps:
        source = sources.get(step.inputs[0], "") if step.inputs else ""
        is_cast = step.op_type == "Cast" and step.attributes.get("to") in (1, 10, 16)  # all float32 here
        if source and (step.op_type == "Identity" or (is_cast and arrays[source].dtype == np.float32)):
            is_merged = not (is_cast or only_statistics) and len(usage.readers[step.inputs[0]]) > 1
            was_its_own = is_merged and (is_uniform(arrays[source]) or _is_named_parameter(step.name))
            if was_its_own or not statistics.isdisjoint([source, step.name]):
                arrays[step.name], sources[step.name] = arrays[source].copy(), step.name
                continue
            sources[step.name] = source
            still_shared[source] += [step.name] * is_merged
        steps.append(step)
    groups = [[source, *aliases] for source, aliases in still_shared.items() if aliases]
    return sorted_body(body.inputs, body.outputs, steps, arrays), groups


def split_reads(body: Body, arrays: dict[str, Array], only_statistics: bool) -> tuple[Body, Groups]:
    """Give each layer a copy of a running statistic or a fresh value that it reads together with other nodes.

    A model that applies any trained weight twice may mean to share its fresh values too, so there they stay shared.
    """
    usage = Usage(body)
    reads = [read for read in _reads(body) if (name := read.step.inputs[read.position]) in arrays]
    reads = [read for read in reads if len(usage.readers[read.step.inputs[read.position]]) > 1]
    fresh = {name for name in {step.inputs[position] for step, position in reads} if is_uniform(arrays[name])}
    layers = Counter(
        (name, read.step.op_type) for name in arrays for read in usage.uses(name) if usage.role(read) is Role.WEIGHT
    )
    shares_weights = any(count > 1 and _is_trained(arrays[name]) for (name, _), count in layers.items())

    left = {name: len(readers) + (name in usage.results) for name, readers in usage.readers.items()}
    taken = {*arrays, *body.inputs, *usage.makers}
    changed: dict[Step, Step] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    for read in reversed(reads):  # so that the first reader keeps the name
        (step, position), name, role = read, read.step.inputs[read.position], usage.role(read)
        if left[name] == 1 or arrays[name].dtype.kind != "f":
            continue
        if role is Role.STATISTIC:
            copy = unused_name(f"{step.name}.running_{'mean' if position == 3 else 'var'}", taken)
        elif name in fresh and not only_statistics and _is_parameter_read(usage, read, arrays[name]):
            copy = name if shares_weights else unused_name(f"{name}#{left[name]}", taken)
            groups[name].insert(0, copy)
        else:
            continue
        left[name] -= 1
        if copy != name:
            taken.add(copy)
            arrays[copy], changed[step] = arrays[name].copy(), changed.get(step, step).reading(position, copy)
    steps = [changed.get(step, step) for step in body.steps]
    return replace(body, steps=steps), [[name, *copies] for name, copies in groups.items()]


def tie_copies(body: Body, arrays: dict[str, Array], weights: Collection[str]) -> tuple[Body, Groups]:
    """Compute a weight from another, if it is that one transposed, or an output layer that equals an embedding."""
    usage = Usage(body)
    tables = {name for name in weights if any(step.op_type == "Gather" for step, _ in usage.uses(name))}
    firsts: dict[Hashable, str] = {}
    still_apart: dict[str, list[str]] = defaultdict(list)
    steps = []
    for name in sorted(weights, key=lambda name: name not in tables):
        array = arrays[name]
        if array.ndim < 2 or min(array.shape[:2]) < 2 or is_uniform(array):
            continue
        # What a transposition leaves as it is.
        first = firsts.setdefault((*sorted(array.shape), array.flat[0], array.flat[-1], array.max()), name)
        is_equal = first != name and np.array_equal(array, arrays[first])
        if is_equal and (first not in tables or name in tables):
            still_apart[first] += [name] * (name in tables or not _is_named_parameter(name))
        elif is_equal or (first != name and array.ndim == 2 and np.array_equal(array, arrays[first].T)):
            steps.append(Step("Identity" if is_equal else "Transpose", 13, [first], [name], {}))
            del arrays[name]
    return replace(body, steps=steps + body.steps), [[name, *copies] for name, copies in still_apart.items() if copies]


def _reads(body: Body) -> list[Read]:
    return [Read(step, position) for step in body.steps for position in range(len(step.inputs))]


def _is_trained(array: Array) -> bool:
    return array.dtype.kind == "f" and array.ndim > 1 and not is_uniform(array)


def _is_named_parameter(name: str) -> bool:
    return bool(names.PARAMETER.search(name)) and "." in name


def _is_parameter_read(usage: Usage, read: Read, array: Array) -> bool:
    """Whether a node takes an array as a layer would: in a slot, or as the scale or shift of one written out."""
    if array.ndim == 0 or usage.fills_group_norm(read):
        return False
    is_affine = read.step.op_type in ("Add", "Mul") and 1 < array.size == max(array.shape)
    return is_affine or usage.role(read) in (Role.WEIGHT, Role.BIAS)
