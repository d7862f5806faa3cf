"""ONNX nodes and graphs as plain values, which can be saved as JSON."""

from __future__ import annotations

import base64
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fei.graph.types import as_dtype


@dataclass(frozen=True, eq=False)
class Step:
    """One node. An input or output that is left out has the name ""."""

    op_type: str
    opset: int
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, Any]

    @property
    def name(self) -> str:
        """Nodes often have no name of their own, so a step goes by its first output."""
        return next(filter(None, self.outputs), self.op_type)

    @property
    def bodies(self) -> list[Body]:
        """The subgraphs."""
        return [each for each in self.attributes.values() if isinstance(each, Body)]

    @property
    def captured(self) -> list[str]:
        """The tensors that the subgraphs take from outside."""
        return list(dict.fromkeys(name for body in self.bodies for name in body.captured))

    @property
    def reads(self) -> list[str]:
        """The inputs that are present, and then the captured tensors."""
        return [*filter(None, self.inputs), *self.captured]

    def reading(self, position: int, name: str) -> Step:
        """A copy with one input changed."""
        return replace(self, inputs=[*self.inputs[:position], name, *self.inputs[position + 1 :]])


@dataclass(frozen=True, eq=False)
class Body:
    """A subgraph or a function's body. Each step comes after those that it reads."""

    inputs: list[str]
    outputs: list[str]
    steps: list[Step]
    captured: list[str]


def with_nested(steps: list[Step]) -> Iterator[Step]:
    """Some steps, each after those of its subgraphs."""
    for step in steps:
        for body in step.bodies:
            yield from with_nested(body.steps)
        yield step


def encode(attributes: Mapping[str, Any]) -> str:
    """Attributes as JSON text."""
    return json.dumps(attributes, default=_encode)


def decode(text: str) -> dict[str, Any]:
    """What `encode` was given."""
    return dict(json.loads(text, object_hook=_decode))


def _encode(value: Any) -> dict[str, Any]:
    if isinstance(value, Step | Body):
        return {"@": type(value).__name__, **vars(value)}
    data = base64.b64encode(value.astype(value.dtype.newbyteorder("<")).tobytes()).decode()
    return {"@": "array", "dtype": value.dtype.name, "shape": value.shape, "data": data}


def _decode(fields: dict[str, Any]) -> Any:
    kind = fields.pop("@", None)
    if kind == "array":
        dtype = as_dtype(fields["dtype"], "an attribute")
        flat = np.frombuffer(base64.b64decode(fields["data"]), dtype.newbyteorder("<"))
        return flat.astype(dtype).reshape(fields["shape"])
    return {"Step": Step, "Body": Body}[kind](**fields) if kind else fields
