"""`OnnxNode`, the operator that represents any imported ONNX node until it is traced."""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import NodeDef, decode
from fei.formats.from_onnx.parameters.input_roles import SLOTS
from fei.formats.from_onnx.signature import Signature
from fei.graph.core import Node, Op, Slot, Symbol, require

MAX_OUTPUTS = 1 << 16


class OnnxNode(Op, kind="onnx"):
    """An imported ONNX node, with its attributes as JSON. It expands into fei's operators when traced.

    Its inputs are the node's inputs that are `present`, followed by the tensors that its subgraphs capture.

    In a file with a batch of 1, `batch_axes` gives the batch axis of each input that is a model input. Any other input
    has `FOLLOW`, or `OPEN` if it derives from one of `Signature.open_inputs`. If `literal` is set, a leading 1 in the
    node's stored shape is never treated as the batch. Nodes that read a model input or produce a model output hold the
    file's `Signature` in `source`.
    """

    op_type: str
    opset: int
    attributes: str = "{}"
    present: tuple[bool, ...] = ()
    outputs: int = 1
    batch_axes: tuple[int, ...] = ()
    literal: bool = False
    source: str = ""

    def __post_init__(self) -> None:
        require(0 < self.outputs <= MAX_OUTPUTS, f"{self.op_type} cannot have {self.outputs} outputs.")

    @property
    def output_count(self) -> int:
        return self.outputs

    @property
    def title(self) -> str:
        return self.op_type

    @property
    def slots(self) -> Sequence[Slot | None]:
        return [slot for slot, is_present in zip(SLOTS.get(self.op_type, ()), self.present, strict=False) if is_present]

    @functools.cached_property
    def node_def(self) -> NodeDef:
        """The node with its attributes decoded."""
        inputs = [f"x{i}" * is_present for i, is_present in enumerate(self.present)]
        try:
            return NodeDef(self.op_type, self.opset, inputs, [""] * self.outputs, decode(self.attributes))
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ModelFileError(f"the attributes of {self.op_type} are damaged") from None

    @staticmethod
    def showing(node: NodeDef) -> "OnnxNode":
        """A subgraph's node, for a drawing. It keeps `node` itself, whose own subgraphs are keys of `traced_bodies`."""
        op = OnnxNode(node.op_type, node.opset, present=tuple(map(bool, node.inputs)), outputs=len(node.outputs))
        vars(op)["node_def"] = node
        return op

    def text_settings(self) -> dict[str, str]:
        return {key: text for key, value in self.node_def.attributes.items() if 0 < len(text := _text(value)) <= 60}

    def accepts(self, count: int) -> bool:
        return count == sum(self.present) + len(self.node_def.captured) and len(self.batch_axes) in (0, count)

    def expand(self, *inputs: Symbol) -> tuple[Symbol, ...]:
        from fei.formats.from_onnx.batching.trace import expand_with_batch  # loads `onnx`, which is slow

        return expand_with_batch(self.node_def, inputs, self.batch_axes, self.literal, signature_of)


def signature_of(nodes: Iterable[Node]) -> Signature:
    """The merged signature of the ONNX files that a graph came from. On a conflict, the first file wins."""
    merged = asdict(Signature())
    for text in dict.fromkeys(node.op.source for node in nodes if isinstance(node.op, OnnxNode) and node.op.source):
        try:
            for key, value in json.loads(text).items():
                merged[key] = value | merged[key] if isinstance(value, dict) else merged[key] or value
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise ModelFileError("the graph's record of its ONNX file is damaged.") from None
    return Signature(**merged)


def _text(attribute: Any) -> str:
    """An attribute as display text, which is empty for a tensor or a subgraph."""
    if isinstance(attribute, str):
        return attribute
    return json.dumps(attribute) if isinstance(attribute, int | float | list) else ""
