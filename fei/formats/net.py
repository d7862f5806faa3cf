"""Another framework's model, as symbols and arrays."""

from dataclasses import dataclass

from fei.graph.core import Group, Symbol
from fei.graph.types import Array, PartialShape


@dataclass(frozen=True, repr=False)
class Net:
    """`inputs` holds no labels, and a shape there is None where the file declares none.

    `loss` and `labels` are what MXNet's loss heads stand for.
    """

    outputs: Group
    inputs: dict[str, PartialShape | None]
    params: dict[str, Array]
    loss: Symbol | None = None
    labels: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"<Net from {self.inputs} to {list(self.outputs)}, with {len(self.params)} arrays>"
