"""A placeholder for an imported node that fei cannot run. The file still loads, and can be cut before that node."""

from collections.abc import Mapping
from typing import NoReturn

from fei.errors import ModelFileError
from fei.graph.core import Op, Symbol, walk


class Unsupported(Op):
    """A node that raises when traced. `report` lists all such nodes of the file, so one error names them all."""

    op_type: str
    report: str
    outputs: int = 1

    @property
    def output_count(self) -> int:
        return self.outputs

    @property
    def title(self) -> str:
        return self.op_type

    def text_settings(self) -> dict[str, str]:
        return {}

    def expand(self, *inputs: Symbol) -> NoReturn:
        raise ModelFileError(f"cut the model before these nodes, which fei cannot run:{self.report}")


def runnable_part(outputs: Mapping[str, Symbol]) -> tuple[dict[str, Symbol], str]:
    """The runnable outputs and the last tensors before unsupported nodes, with the report on those nodes."""
    ends: dict[str, Symbol] = {}
    blocked, report = set(), ""
    for node in walk(outputs.values()):
        if isinstance(node.op, Unsupported) or any(x.node in blocked for x in node.inputs):
            blocked.add(node)
            ends |= {x.name: x for x in node.inputs if x.name and x.node.inputs and x.node not in blocked}
            report = node.op.report if isinstance(node.op, Unsupported) else report
    return {name: y for name, y in outputs.items() if y.node not in blocked} | ends, report
