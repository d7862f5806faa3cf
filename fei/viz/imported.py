"""Assigns the nodes of an imported model to modules, since the names of its tensors need not say where they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count
from typing import TypeAlias

from fei.graph.core import Node
from fei.viz.labels import op_key
from fei.viz.model_info import ModelInfo

Scope: TypeAlias = tuple[str, ...]


def imported_modules(model: ModelInfo, layers: Sequence[Node]) -> dict[Node, Scope]:
    """Returns the module of each imported node among `layers`, which are in topological order."""
    layers = [node for node in layers if node not in model.kinds]
    users: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in layers:
        for x in node.inputs:
            users[x.node].append(node)
    nodes = _imported(layers, users)
    modules = {node: module for node in nodes if (module := _declared(model, node)) is not None}
    if any(modules.values()):
        # A node with no path was added by an optimizer, or is a step of the layer that reads it.
        for node in reversed(nodes):
            if node not in modules:
                modules[node] = next((modules[user] for user in users[node] if user in modules), ())
    else:
        modules = _from_parameters(model, nodes, users)
    return _separate_calls(_with_masks(model, {node: modules[node] for node in nodes}))


def _imported(layers: Sequence[Node], users: dict[Node, list[Node]]) -> list[Node]:
    """Returns the nodes from an ONNX file, and those inserted between them, such as LoRA's."""
    read = {node for node in layers if node.op.kind == "onnx" or (node.label and node.label.module)}
    after, before = set(read), set(read)
    for node in layers:
        if any(x.node in after for x in node.inputs):
            after.add(node)
    for node in reversed(layers):
        if not before.isdisjoint(users[node]):
            before.add(node)
    return [node for node in layers if node in after and node in before]


def _declared(model: ModelInfo, node: Node) -> Scope | None:
    """Returns the module that the file gave. A graph saved without it may still have TorchScript's tensor names."""
    name = model.graph.names[node]
    if node.label and node.label.module:
        return tuple(filter(None, node.label.module.split("/")))
    return tuple(filter(None, name.split("/")[:-1])) if name.startswith("/") else None


def _from_parameters(model: ModelInfo, nodes: list[Node], users: dict[Node, list[Node]]) -> dict[Node, Scope]:
    """Infers modules from parameter names such as "layer1.0.conv1.weight"."""
    owners: dict[Node, Scope] = {}
    for node in reversed(nodes):
        names = [model.graph.names[x.node] for x in node.inputs if x.node in model.parameters]
        paths = (tuple(filter(None, re.split("[./]", name)[:-1])) for name in names)
        if path := next(filter(None, paths), ()):
            owners[node] = path
        elif names and len(users[node]) == 1 and users[node][0].op.title == "Add" and users[node][0] in owners:
            owners[node] = owners[users[node][0]]  # a renamed weight, followed by a bias that kept its name
    # A node with no parameters stays in the block of the input that ends the longest path to it.
    blocks: dict[Node, tuple[int, Scope]] = {}
    for node in nodes:
        distance, block = max((blocks[x.node] for x in node.inputs if x.node in blocks), default=(0, ()))
        blocks[node] = distance + 1, owners[node][:-1] if node in owners else block
    return {node: owners.get(node, blocks[node][1]) for node in nodes}


def _with_masks(model: ModelInfo, modules: dict[Node, Scope]) -> dict[Node, Scope]:
    """Gives a module of their own to the many small steps that turn a mask input into an attention mask."""
    inputs = (node for node in model.kinds if node not in model.parameters)
    masks = {node for node in inputs if "mask" in model.graph.names[node].lower()}
    others = set(model.kinds) - masks
    for node in model.graph.nodes:
        if op_key(node) not in ("shape", "size"):
            sources = {x.node for x in node.inputs}
            if sources & others:
                others.add(node)
            elif sources & masks:
                masks.add(node)
    counts = Counter(module for node, module in modules.items() if node in masks)
    return {node: (*path, "mask") if node in masks and counts[path] > 2 else path for node, path in modules.items()}


def _separate_calls(modules: dict[Node, Scope]) -> dict[Node, Scope]:
    """Numbers the calls of a module that data leaves and enters again. As one box, it would be part of a cycle."""
    bits: defaultdict[Scope, int] = defaultdict(lambda: 1 << len(bits))
    inside: dict[Node, int] = {}  # the calls that contain a node, as a bit set
    ended: dict[Node, int] = {}  # the calls that some path to the node has left
    calls: dict[Node, Scope] = {}
    for node, module in modules.items():
        before = around = own = 0
        for x in node.inputs:
            before, around = before | ended.get(x.node, 0), around | inside.get(x.node, 0)
        path: Scope = ()
        for part in module:
            choices = ((*path, f"{part}#{number}" if number > 1 else part) for number in count(1))
            path = next(choice for choice in choices if not bits[choice] & before)
            own |= bits[path]
        calls[node], inside[node], ended[node] = path, own, before | (around & ~own)
    return calls
