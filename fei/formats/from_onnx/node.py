"""The one operator that stands for every ONNX node."""

import functools
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Step, decode
from fei.formats.from_onnx.parameters.input_roles import SLOTS
from fei.graph.core import Op, Slot, Symbol, require

T = TypeVar("T")

MAX_OUTPUTS = 1 << 16
FOLLOW, OPEN = -1, -2


class OnnxNode(Op, kind="onnx"):
    """Its inputs are those of the node that are `present`, and then the tensors that its subgraphs capture.

    In a file with a batch of 1, `batch_axes` has the batch axis of each input that is one of the file's. The others
    have `FOLLOW`, or `OPEN` if they come from one of the source's `open_inputs`. A `literal` node's stored shape is
    never taken for a batch. The nodes at a file's edges hold its `Signature`.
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
    def step(self) -> Step:
        """The node with its attributes decoded."""
        try:
            return Step(self.op_type, self.opset, [], [""] * self.outputs, decode(self.attributes))
        except (ValueError, TypeError, LookupError, RecursionError):
            raise ModelFileError(f"the attributes of {self.op_type} are damaged") from None

    def text_settings(self) -> dict[str, str]:
        return {key: text for key, each in self.step.attributes.items() if 0 < len(text := _text(each)) <= 60}

    def accepts(self, count: int) -> bool:
        return count == sum(self.present) + len(self.step.captured) and len(self.batch_axes) in (0, count)

    def arranged(self, inputs: Sequence[T]) -> list[T | None]:
        """The inputs in their places, with None for those that are left out."""
        remaining = iter(inputs)
        return [*(next(remaining) if is_present else None for is_present in self.present), *remaining]

    def expand(self, *inputs: Symbol) -> tuple[Symbol, ...]:
        from fei.formats.from_onnx.batching.trace import run_node

        return run_node(self, inputs)


def _text(attribute: Any) -> str:
    """Nothing for a tensor or a subgraph."""
    if isinstance(attribute, str):
        return attribute
    return json.dumps(attribute) if isinstance(attribute, int | float | list) else ""
