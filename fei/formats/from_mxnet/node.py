"""`MXNetOp`, the operator that represents any imported MXNet node. Conversion needs shapes, so it waits for tracing."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet import converters  # noqa: F401 (registers the converters)
from fei.formats.from_mxnet.converters.registry import (
    CONVERTERS,
    Attrs,
    Converter,
    RawAttrs,
    Shapes,
    Slots,
    parse_attrs,
)
from fei.graph.core import Op, Symbol, require
from fei.graph.types import Shape, agree, one_axis
from fei.ops.base.reshape import Transpose
from fei.ops.base.size import length
from fei.ops.base.variables import check_parameters

_MAX_OUTPUTS = 100_000


class MXNetOp(Op, kind="mxnet"):
    """An imported MXNet node, with its attributes as the file's strings.

    `stretched` lists the inputs that come from a state of unknown batch size. MXNet infers that size backwards. Here it
    is 1 until the state is combined with data, and is then broadcast to the data's.
    """

    op: str
    attrs: RawAttrs = ()
    stretched: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        require(self.op in CONVERTERS, "the operator is not supported.")
        require(0 < self.output_count <= _MAX_OUTPUTS, f"it cannot have {self.output_count} outputs.")

    @property
    def converter(self) -> Converter:
        return CONVERTERS[self.op]

    @property
    def values(self) -> Attrs:
        return parse_attrs(self.op, self.attrs)

    @property
    def title(self) -> str:
        return self.op

    @property
    def output_count(self) -> int:
        return self.converter.output_count(self.values)

    @property
    def slots(self) -> Slots:
        slots = self.converter.slots or ()
        return slots(self.values) if callable(slots) else slots

    @property
    def rearranges(self) -> bool:  # type: ignore[override]
        return self.converter.rearranges

    def text_settings(self) -> dict[str, str]:
        return dict(self.attrs)

    def accepts(self, count: int) -> bool:
        if self.converter.creates:
            return count <= 1
        if self.slots:
            return count == len(self.slots)
        try:
            inspect.signature(self.converter.function).bind(*range(count), **vars(self.values))
        except TypeError:
            return False
        return True

    def infer_inputs(self, *inputs: Symbol | None) -> Shapes:
        if self.converter.same_shapes:
            known = (x.shape for i, x in enumerate(inputs) if x is not None and i not in self.stretched)
            return [next(known, None)] * len(inputs)
        if self.converter.shapes is None or inputs[0] is None:
            return ()
        with _as_shape_errors():
            return [None, *self.converter.shapes(self.values, *inputs)]

    def infer_back(self, output: Shape, *inputs: Symbol | None) -> Shape | None:
        if self.op == "transpose":
            return Transpose(self.values.axes or None).infer_back(output, None)
        return output if self.converter.same_shapes else None

    def expand(self, *inputs: Symbol) -> Any:
        with _as_shape_errors():
            if self.converter.creates:
                return self.converter.function(**vars(self.values))
            given = [self.stretch(x, inputs) if i in self.stretched else x for i, x in enumerate(inputs)]
            if self.converter.same_shapes and not all(agree(x.shape, given[0].shape) for x in given):
                raise ShapeError(f"{self.op} does not broadcast, so the shapes must be equal")
            check_parameters(self, given)
            return self.converter.function(*given, **vars(self.values))

    def stretch(self, state: Symbol, inputs: tuple[Symbol, ...]) -> Symbol:
        data = next(x for i, x in enumerate(inputs) if i not in self.stretched)
        joined = one_axis(self.values.dim, state.ndim) if hasattr(self.values, "dim") else None
        sources = [data if dim == 1 and axis != joined else state for axis, dim in enumerate(state.shape)]
        return sym.broadcast_to(state, [length(x, axis) for axis, x in enumerate(sources)])


@contextlib.contextmanager
def _as_shape_errors() -> Iterator[None]:
    """Report errors from invalid attributes, such as a stride of 0 or a missing axis, as shape errors."""
    try:
        yield
    except (ArithmeticError, LookupError, ValueError) as error:
        raise ShapeError(f"its attributes do not fit its inputs ({error})") from None
