"""Restores parameter sharing. Exporters deduplicate equal arrays, and store a tied weight twice.

Each function also returns the ambiguous groups of names. Those that rewrite the graph update `arrays` in place.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import replace

import numpy as np

from fei.formats.from_onnx.ir import Body, NodeDef, sorted_body, unused_name
from fei.formats.from_onnx.parameters import names
from fei.formats.from_onnx.parameters.classify import is_uniform
from fei.formats.from_onnx.parameters.usage import Usage, Use
from fei.graph.core import Role
from fei.graph.types import Array

Groups = list[list[str]]
Ties = dict[str, tuple[str, bool]]  # for each copy, its original and whether it is transposed


def split_aliases(body: Body, arrays: dict[str, Array], only_statistics: bool) -> tuple[Body, Groups]:
    """Undo PyTorch's deduplication, which replaces an array with an Identity of an equal one.

    An alias becomes a separate array if it is a running statistic, is named like a parameter, or holds one repeated
    value such as all zeros. A norm's name proves nothing: it starts with one repeated value, so other values were
    trained, and two norms that trained apart would differ.
    """
    usage = Usage(body)
    statistics = {use.name for use in _all_uses(body) if usage.role(use) is Role.STATISTIC}
    sources = {name: name for name, array in arrays.items() if array.dtype.kind == "f"}
    still_shared: dict[str, list[str]] = defaultdict(list)
    nodes = []
    for node in body.nodes:
        source = sources.get(node.inputs[0], "") if node.inputs else ""
        is_cast = node.op_type == "Cast" and node.get("to") in (1, 10, 16)  # all float32 here
        if source and (node.op_type == "Identity" or (is_cast and arrays[source].dtype == np.float32)):
            is_merged = not (is_cast or only_statistics) and len(usage.consumers[node.inputs[0]]) > 1
            is_norm = any(use.node.op_type.endswith("Normalization") for use in usage.consumers[node.name])
            is_named = _is_named_parameter(node.name) and not is_norm
            was_separate = is_merged and (is_uniform(arrays[source]) or is_named)
            if was_separate or not statistics.isdisjoint([source, node.name]):
                arrays[node.name], sources[node.name] = arrays[source].copy(), node.name
                continue
            sources[node.name] = source
            still_shared[source] += [node.name] * is_merged
        nodes.append(node)
    groups = [[source, *aliases] for source, aliases in still_shared.items() if aliases]
    return sorted_body(body.inputs, body.outputs, nodes, arrays), groups


def split_consumers(body: Body, arrays: dict[str, Array], only_statistics: bool) -> tuple[Body, Groups]:
    """Give each layer its own copy of a shared running statistic or constant-filled parameter.

    If the model applies any trained weight twice, the sharing may be intended, so constant-filled parameters stay
    shared.
    """
    usage = Usage(body)
    shared = [use for use in _all_uses(body) if use.name in arrays]
    shared = [use for use in shared if len(usage.consumers[use.name]) > 1]
    fresh = {name for name in {use.name for use in shared} if is_uniform(arrays[name])}
    layers = Counter(
        (name, use.node.op_type) for name in arrays for use in usage.uses(name) if usage.role(use) is Role.WEIGHT
    )
    shares_weights = any(count > 1 and _is_trained(arrays[name]) for (name, _), count in layers.items())

    left = {name: len(consumers) + (name in usage.results) for name, consumers in usage.consumers.items()}
    taken = {*arrays, *body.inputs, *usage.producers}
    changed: dict[NodeDef, NodeDef] = {}
    groups: dict[str, list[str]] = defaultdict(list)
    for use in reversed(shared):  # so that the first consumer keeps the name
        (node, position), name, role = use, use.name, usage.role(use)
        if left[name] == 1 or arrays[name].dtype.kind != "f":
            continue
        if role is Role.STATISTIC:
            copy = unused_name(f"{node.name}.running_{'mean' if position == 3 else 'var'}", taken)
        elif name in fresh and not only_statistics and _is_parameter_use(usage, use, arrays[name]):
            copy = name if shares_weights else unused_name(f"{name}#{left[name]}", taken)
            groups[name].insert(0, copy)
        else:
            continue
        left[name] -= 1
        if copy != name:
            taken.add(copy)
            arrays[copy], changed[node] = arrays[name].copy(), changed.get(node, node).with_input(position, copy)
    nodes = [changed.get(node, node) for node in body.nodes]
    return replace(body, nodes=nodes), [[name, *copies] for name, copies in groups.items()]


def find_ties(usage: Usage, arrays: Mapping[str, Array], weights: Collection[str]) -> tuple[Ties, Groups]:
    """Find each weight that is another one transposed, or is an output layer that equals an embedding."""
    tables = {name for name in weights if any(node.op_type == "Gather" for node, _ in usage.uses(name))}
    firsts: dict[Hashable, str] = {}
    still_apart: dict[str, list[str]] = defaultdict(list)
    ties: Ties = {}
    for name in sorted(weights, key=lambda name: name not in tables):
        array = arrays[name]
        if array.ndim < 2 or min(array.shape[:2]) < 2 or is_uniform(array):
            continue
        # The key is invariant under transposition.
        first = firsts.setdefault((*sorted(array.shape), array.flat[0], array.flat[-1], array.max()), name)
        is_equal = first != name and np.array_equal(array, arrays[first])
        if is_equal and (first not in tables or name in tables):
            still_apart[first] += [name] * (name in tables or not _is_named_parameter(name))
        elif is_equal or (first != name and array.ndim == 2 and np.array_equal(array, arrays[first].T)):
            ties[name] = first, not is_equal
    return ties, [[name, *copies] for name, copies in still_apart.items() if copies]


def _all_uses(body: Body) -> list[Use]:
    return [Use(node, position) for node in body.nodes for position in range(len(node.inputs))]


def _is_trained(array: Array) -> bool:
    return array.dtype.kind == "f" and array.ndim > 1 and not is_uniform(array)


def _is_named_parameter(name: str) -> bool:
    return bool(names.PARAMETER.search(name)) and "." in name


def _is_parameter_use(usage: Usage, use: Use, array: Array) -> bool:
    """Whether a node uses an array as a layer's parameter, or as the scale or shift of a decomposed layer."""
    if array.ndim == 0 or usage.fills_group_norm(use):
        return False
    is_affine = use.node.op_type in ("Add", "Mul") and 1 < array.size == max(array.shape)
    return is_affine or usage.role(use) in (Role.WEIGHT, Role.BIAS)
