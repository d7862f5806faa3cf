"""`Net`, the result of importing a model."""

from dataclasses import dataclass, field

from fei.formats.base_weights import Base
from fei.graph.core import Group, Symbol
from fei.graph.types import Array, PartialShape


@dataclass(frozen=True, repr=False)
class Net:
    """An imported model, as symbols and arrays. `load_onnx` and `load_mxnet` return one.

    Args:
        outputs: The output symbols by name. `outputs.get_internals()` gives every intermediate tensor.
        inputs: The declared shape of each data input, or None if the file declares none. Labels are not included.
        params: The file's arrays by variable name, to pass as `Module(params=...)`.
        loss: The scalar loss that MXNet's loss heads define, if there are any.
        labels: The names of the label inputs.
        base: The files that it was loaded from, which a checkpoint can name in place of their frozen weights.

    Example:
        >>> fei.Net(sym.group({"y": sym.variable("x") * 2}), {"x": (None, 4)}, {})
        <Net from {'x': (None, 4)} to ['y'], with 0 arrays>
    """

    outputs: Group
    inputs: dict[str, PartialShape | None]
    params: dict[str, Array]
    loss: Symbol | None = None
    labels: tuple[str, ...] = ()
    base: Base | None = field(default=None, kw_only=True, compare=False)

    def __repr__(self) -> str:
        return f"<Net from {self.inputs} to {list(self.outputs)}, with {len(self.params)} arrays>"
