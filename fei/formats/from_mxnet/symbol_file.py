"""Parses all versions of the `-symbol.json` format into validated nodes."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fei.errors import ModelFileError

Reference: TypeAlias = tuple["MXNetNode", int]

_CONTROL_FLOW = ("_foreach", "_while_loop", "_cond")
_MAX_DEPTH = 50


class Subgraph(NamedTuple):
    """A graph as the file has it: the nodes in topological order, and references to the outputs."""

    nodes: list["MXNetNode"]
    heads: list[Reference]


@dataclass(eq=False, repr=False)
class Body:
    """A subgraph whose nodes have joined the main graph. See `control_flow.py`."""

    arguments: list["MXNetNode"]
    results: list[Reference]


@dataclass(eq=False, repr=False)
class MXNetNode:
    """One node of a symbol file. A variable's `op` is "null". `body` is the innermost one that the node is in."""

    op: str
    name: str
    attrs: dict[str, str]
    inputs: list[Reference]
    subgraphs: list[Subgraph] = field(default_factory=list)
    bodies: list[Body] = field(default_factory=list)
    body: Body | None = None


def parse_symbol(data: bytes) -> Subgraph:
    """Returns the file's main graph."""
    try:
        saved = json.loads(data)  # which also detects a BOM and UTF-16
    except RecursionError:
        raise ModelFileError("its JSON is nested too deeply to be a symbol file") from None
    except ValueError as error:
        raise ModelFileError(f"it is not whole JSON, as a -symbol.json file is ({error})") from None
    return _parse_graph(saved, 0)


def _parse_graph(saved: Any, depth: int) -> Subgraph:
    if depth > _MAX_DEPTH:
        raise ModelFileError(f"its subgraphs are nested more than {_MAX_DEPTH} deep")
    if not (isinstance(saved, dict) and all(isinstance(saved.get(key), list) for key in ("nodes", "heads"))):
        raise ModelFileError("it is not an MXNet symbol file, which has lists of `nodes` and `heads`")
    nodes: list[MXNetNode] = []
    for raw in saved["nodes"]:
        nodes.append(_parse_node(raw, nodes, depth))
    if not saved["heads"]:
        raise ModelFileError("it has no outputs")
    return Subgraph(nodes, [_reference(ref, nodes, "an output") for ref in saved["heads"]])


def _parse_node(raw: Any, earlier: list[MXNetNode], depth: int) -> MXNetNode:
    fields = {"op": str, "name": str, "inputs": list}
    if not (isinstance(raw, dict) and all(isinstance(raw.get(key), kind) for key, kind in fields.items())):
        raise ModelFileError(f"node {len(earlier)} needs an `op`, a `name` and a list of `inputs`")
    name = raw["name"] or f"node{len(earlier)}"
    attrs: dict[str, str] = {}
    for key in ("param", "attr", "attrs"):
        block = raw.get(key) or {}
        if not isinstance(block, dict) or not all(isinstance(value, str | int | float) for value in block.values()):
            raise ModelFileError(f"the `{key}` of {name!r:.80} must map names to text")
        attrs |= {key: str(value) for key, value in block.items()}
    if raw["op"] == "null" and raw["inputs"]:
        raise ModelFileError(f"the variable {name!r:.80} cannot have inputs")
    inputs = [_reference(ref, earlier, f"{name!r:.80}") for ref in raw["inputs"]]
    graphs = raw["subgraphs"] if raw["op"] in _CONTROL_FLOW and isinstance(raw.get("subgraphs"), list) else []
    return MXNetNode(raw["op"], name, attrs, inputs, [_parse_graph(graph, depth + 1) for graph in graphs])


def _reference(item: Any, earlier: list[MXNetNode], user: str) -> Reference:
    if not (isinstance(item, list) and len(item) in (2, 3) and all(type(n) is int and n >= 0 for n in item)):
        raise ModelFileError(f"{user} has a reference that is not [node, output]")
    if item[0] >= len(earlier):
        raise ModelFileError(f"{user} refers to node {item[0]}, which is missing, out of order or part of a cycle")
    return earlier[item[0]], item[1]


def upstream(references: list[Reference]) -> set[MXNetNode]:
    """All the nodes that `references` depend on."""
    reached = {node for node, _ in references}
    stack = list(reached)
    while stack:
        for node, _ in stack.pop().inputs:
            if node not in reached:
                reached.add(node)
                stack.append(node)
    return reached


def literal(text: str) -> Any:
    """Parse an attribute as a number, tuple, bool or None. Any other text is returned unchanged."""
    if len(text) > 1000:
        return text
    if text in ("true", "false"):
        return text == "true"
    if not re.fullmatch(r"([-+.,()\[\]\s\deEL]|None|True|False)+", text):
        return text
    try:
        value = ast.literal_eval(re.sub(r"(?<=\d)L", "", text.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    return tuple(value) if isinstance(value, list) else value
