"""Parses all versions of the `-symbol.json` format into validated nodes."""

import ast
import json
import re
from dataclasses import dataclass
from typing import Any, TypeAlias

from fei.errors import ModelFileError

Reference: TypeAlias = tuple["MXNetNode", int]


@dataclass(eq=False, repr=False)
class MXNetNode:
    """One node of a symbol file. A variable's `op` is "null"."""

    op: str
    name: str
    attrs: dict[str, str]
    inputs: list[Reference]


def parse_symbol(data: bytes) -> tuple[list[MXNetNode], list[Reference]]:
    """Returns the nodes in topological order, and references to the outputs."""
    try:
        saved = json.loads(data)  # which also detects a BOM and UTF-16
    except RecursionError:
        raise ModelFileError("its JSON is nested too deeply to be a symbol file") from None
    except ValueError as error:
        raise ModelFileError(f"it is not whole JSON, as a -symbol.json file is ({error})") from None
    if not (isinstance(saved, dict) and all(isinstance(saved.get(key), list) for key in ("nodes", "heads"))):
        raise ModelFileError("it is not an MXNet symbol file, which has lists of `nodes` and `heads`")
    nodes: list[MXNetNode] = []
    for raw in saved["nodes"]:
        nodes.append(_parse_node(raw, nodes))
    if not saved["heads"]:
        raise ModelFileError("it has no outputs")
    return nodes, [_reference(ref, nodes, "an output") for ref in saved["heads"]]


def _parse_node(raw: Any, earlier: list[MXNetNode]) -> MXNetNode:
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
    return MXNetNode(raw["op"], name, attrs, [_reference(ref, earlier, f"{name!r:.80}") for ref in raw["inputs"]])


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
