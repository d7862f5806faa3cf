"""The intermediate representation: ONNX nodes and graphs as plain values that can be saved as JSON."""

from __future__ import annotations

import base64
import heapq
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from fei.errors import ModelFileError
from fei.graph.types import as_dtype

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class NodeDef:
    """An ONNX node. An absent optional input or output has the name "".

    Text attributes are `str`, tensors are arrays, and subgraphs are `Body` objects.
    """

    op_type: str
    opset: int
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The name of the first output, since ONNX nodes are often unnamed."""
        return next(filter(None, self.outputs), self.op_type)

    @property
    def bodies(self) -> list[Body]:
        """The subgraphs."""
        return [value for value in self.attributes.values() if isinstance(value, Body)]

    @property
    def captured(self) -> list[str]:
        """The outer tensors that the subgraphs read."""
        return list(dict.fromkeys(name for body in self.bodies for name in body.captured))

    @property
    def reads(self) -> list[str]:
        """The inputs that are present, and then the captured tensors."""
        return [*filter(None, self.inputs), *self.captured]

    def get(self, key: str, default: Any = None) -> Any:
        """An attribute, or `default` if the node does not set it."""
        return self.attributes.get(key, default)

    def as_op(self, op_type: str, attributes: Mapping[str, Any]) -> NodeDef:
        """A copy with another operator and other attributes."""
        return replace(self, op_type=op_type, attributes=attributes)

    def arrange(self, values: Iterable[T]) -> list[T | None]:
        """Given a value for each of `reads`, insert None for the optional inputs that are absent."""
        remaining = iter(values)
        return [*(next(remaining) if name else None for name in self.inputs), *remaining]

    def with_input(self, position: int, name: str) -> NodeDef:
        """A copy with one input changed."""
        return replace(self, inputs=[*self.inputs[:position], name, *self.inputs[position + 1 :]])


@dataclass(frozen=True, eq=False)
class Body:
    """A graph, subgraph or function body, in topological order. `captured` lists the outer tensors that it reads."""

    inputs: list[str]
    outputs: list[str]
    nodes: list[NodeDef]
    captured: list[str]


def walk_nested(nodes: list[NodeDef]) -> Iterator[NodeDef]:
    """Yield each node after the nodes of its subgraphs."""
    for node in nodes:
        for body in node.bodies:
            yield from walk_nested(body.nodes)
        yield node


def sorted_body(inputs: list[str], outputs: list[str], nodes: Sequence[NodeDef], arrays: Collection[str] = ()) -> Body:
    """Drop dead nodes and sort the rest topologically (Kahn's algorithm), keeping the file's order if valid."""
    check_unique([*arrays, *inputs, *(name for node in nodes for name in node.outputs if name)])
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    waits: dict[int, set[int]] = {}
    users = defaultdict(list)
    pending = [producers[name] for name in outputs if name in producers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {producers[name] for name in nodes[index].reads if name in producers}
            pending += waits[index]
            for producer in waits[index]:
                users[producer].append(index)
    ready, ordered = sorted(index for index in waits if not waits[index]), []
    while ready:
        ordered.append(nodes[index := heapq.heappop(ready)])
        for user in users[index]:
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    if stuck := [nodes[index].name for index in sorted(waits) if waits[index]]:
        raise ModelFileError(f"its nodes form a cycle, so {stuck[0]!r} can never be computed")
    local = {*inputs, *producers}
    read = [*(name for node in ordered for name in node.reads), *outputs]
    return Body(inputs, outputs, ordered, [name for name in dict.fromkeys(read) if name not in local])


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, with a numeric suffix if it is taken."""
    return name if name not in taken else unused_name(f"{name}#{len(taken)}", taken)


def check_unique(names: Iterable[str]) -> None:
    """Check that tensor names are valid and distinct."""
    seen = set()
    for name in names:
        if not (isinstance(name, str) and name):
            raise ModelFileError("it has a tensor whose name is empty or not valid text")
        if name in seen:
            raise ModelFileError(f"two of its tensors are named {name!r:.200}")
        seen.add(name)


def encode(attributes: Mapping[str, Any]) -> str:
    """Serialize attributes as JSON."""
    return json.dumps(attributes, default=_encode)


def decode(text: str) -> dict[str, Any]:
    """The inverse of `encode`."""
    return dict(json.loads(text, object_hook=_decode))


def _encode(value: Any) -> dict[str, Any]:
    # Saved graphs hold the tags "Step" and "Body" and the key "steps", so those cannot change.
    if isinstance(value, NodeDef | Body):
        fields = {"steps" if key == "nodes" else key: field for key, field in vars(value).items()}
        return {"@": "Body" if isinstance(value, Body) else "Step", **fields}
    data = base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()
    return {"@": "array", "dtype": value.dtype.name, "shape": value.shape, "data": data}


def _decode(fields: dict[str, Any]) -> Any:
    kind = fields.pop("@", None)
    if kind == "array":
        dtype = as_dtype(fields["dtype"], "an attribute")
        flat = np.frombuffer(base64.b64decode(fields["data"]), dtype.newbyteorder("<"))
        return flat.astype(dtype).reshape(fields["shape"])
    if kind == "Body":
        return Body(nodes=fields.pop("steps"), **fields)
    return {"Step": NodeDef}[kind](**fields) if kind else fields
