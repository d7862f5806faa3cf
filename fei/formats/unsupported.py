"""The stand-in for a node of a file that fei cannot run. The file still loads, so that it can be cut before it."""

from collections.abc import Mapping
from typing import NoReturn

from fei.errors import ModelFileError
from fei.graph.core import Op, Symbol, walk


class Unsupported(Op):
    """`report` lists every such node of the file, so that the user need not find them one by one."""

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
    """The outputs that can run and the last tensors before those that cannot, with the report of why not."""
    ends: dict[str, Symbol] = {}
    blocked, report = set(), ""
    for node in walk(outputs.values()):
        if isinstance(node.op, Unsupported) or any(x.node in blocked for x in node.inputs):
            blocked.add(node)
            ends |= {x.name: x for x in node.inputs if x.name and x.node.inputs and x.node not in blocked}
            report = node.op.report if isinstance(node.op, Unsupported) else report
    return {name: y for name, y in outputs.items() if y.node not in blocked} | ends, report
