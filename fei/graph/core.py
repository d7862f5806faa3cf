"""Nodes, the symbols that stand for their outputs, and the one way to walk them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

from numpy.typing import ArrayLike, DTypeLike

from fei.errors import GraphError
from fei.graph.graph_methods import GraphMethods
from fei.graph.naming import Label, user_line
from fei.graph.types import Array, DType, Shape, TensorType
from fei.registry import Registry

if TYPE_CHECKING:
    from fei.graph.op import Op

# The public functions of `fei.sym`. Python's operators, and configs, find them here by name.
FUNCTIONS: Registry[Any] = Registry("layer or function")

_serials = itertools.count()


class Node:
    """One use of an operator. Nodes have identity, and never change.

    A node that the user made has a `label`. A node that a tracer made has typed outputs instead, and an
    `origin`, which is the user's node that it helps to compute, in the `phase` "forward", "backward" or "update".
    """

    __slots__ = ("inputs", "label", "location", "op", "origin", "outputs", "phase", "serial")

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Symbol],
        *,
        label: Label | None = None,
        location: str | None = None,
        types: Sequence[TensorType] | None = None,
        origin: Node | None = None,
        phase: str = "forward",
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.label = label
        self.location: str | None = origin.location if origin else location
        self.origin, self.phase = origin, phase
        self.serial = next(_serials)
        self.outputs = tuple([Symbol(self, i, each) for i, each in enumerate(types or [None] * op.output_count)])


def walk(symbols: Iterable[Symbol]) -> list[Node]:
    """Every node that some symbols depend on, in creation order, which puts inputs before their users."""
    found = {symbol.node for symbol in symbols}
    stack = list(found)
    while stack:
        for symbol in stack.pop().inputs:
            if symbol.node not in found:
                found.add(symbol.node)
                stack.append(symbol.node)
    return sorted(found, key=lambda node: node.serial)


def _call(function: str, *args: Any, **kwargs: Any) -> Symbol:
    result: Symbol = FUNCTIONS[function](*args, **kwargs)
    return result


def _binary(function: str) -> tuple[Callable[[Symbol, Operand], Symbol], Callable[[Symbol, Operand], Symbol]]:
    return (lambda self, other: _call(function, self, other)), (lambda self, other: _call(function, other, self))


class Symbol(GraphMethods):
    """One immutable tensor expression."""

    __slots__ = ("_type", "index", "node")
    __array_ufunc__ = None  # so that `array * symbol` comes here instead of looping over the array

    def __init__(self, node: Node, index: int, type: TensorType | None) -> None:
        self.node = node
        self.index = index
        self._type = type

    @property
    def name(self) -> str | None:
        """The name that the user gave, with its scope."""
        label = self.node.label
        if label is None or label.name is None or label.automatic:
            return None
        return label.name + self.node.op.suffix + (f":{self.index}" if self.index else "")

    @property
    def type(self) -> TensorType:
        """The shape and dtype. Before binding they are known only if the variables declare their shapes."""
        return self._type or self._infer_type()

    @property
    def shape(self) -> Shape:
        """See `type`. `sym.size` gives a length that is resolved at bind."""
        return (self._type or self._infer_type()).shape

    @property
    def ndim(self) -> int:
        """See `type`."""
        return len((self._type or self._infer_type()).shape)

    @property
    def dtype(self) -> DType:
        """See `type`."""
        return (self._type or self._infer_type()).dtype

    @property
    def value(self) -> Array | None:
        """The value, if it is known without any input."""
        return (self._type or self._infer_type()).value

    def _outputs(self) -> Mapping[str, Symbol]:
        return {self.name or "output": self}

    def _like(self, outputs: Mapping[str, Symbol]) -> Symbol:
        return next(iter(outputs.values()))

    __add__, __radd__ = _binary("add")
    __sub__, __rsub__ = _binary("subtract")
    __mul__, __rmul__ = _binary("multiply")
    __truediv__, __rtruediv__ = _binary("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide")
    __mod__, __rmod__ = _binary("mod")
    __pow__, __rpow__ = _binary("power")
    __matmul__, __rmatmul__ = _binary("matmul")
    __and__, __rand__ = _binary("logical_and")
    __or__, __ror__ = _binary("logical_or")
    __xor__, __rxor__ = _binary("logical_xor")
    __gt__, __ge__ = _binary("greater")[0], _binary("greater_equal")[0]
    __lt__, __le__ = _binary("less")[0], _binary("less_equal")[0]
    __eq__, __ne__ = _binary("equal")[0], _binary("not_equal")[0]  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> Symbol:
        return _call("negative", self)

    def __pos__(self) -> Symbol:
        return self

    def __abs__(self) -> Symbol:
        return _call("abs", self)

    def __invert__(self) -> Symbol:
        return _call("logical_not", self)

    def __getitem__(self, key: Any) -> Symbol:
        return _call("index", self, key)

    @property
    def at(self) -> Any:
        """`x.at[key].set(v)` and `x.at[key].add(v)` give a copy of x with a part changed."""
        return FUNCTIONS["at"](self)

    @property
    def T(self) -> Symbol:
        """The axes in reverse order."""
        return _call("transpose", self)

    def reshape(self, *shape: Any) -> Symbol:
        """`sym.reshape`, with the shape as one argument or several."""
        return _call("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Symbol:
        """`sym.transpose`, with the axes as one argument or several."""
        return _call("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def astype(self, dtype: DTypeLike) -> Symbol:
        """`sym.cast`."""
        return _call("cast", self, dtype)

    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.sum`."""
        return _call("sum", self, axis, keepdims=keepdims)

    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.mean`."""
        return _call("mean", self, axis, keepdims=keepdims)

    def max(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.max`."""
        return _call("max", self, axis, keepdims=keepdims)

    def min(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.min`."""
        return _call("min", self, axis, keepdims=keepdims)

    def __bool__(self) -> NoReturn:
        raise GraphError(
            "a symbol has no value yet, so it is neither true nor false. Use sym.where to choose by value.",
            location=user_line(),
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise GraphError("a symbol never changes. Use x = x.at[key].set(value).", location=user_line())

    def __iter__(self) -> NoReturn:
        raise GraphError("a symbol cannot be looped over or unpacked. Use sym.unstack.", location=user_line())

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            "a symbol has no value yet, so it cannot be part of an array. Use fei.sym's functions, such as sym.stack.",
            location=user_line(),
        )

    def __deepcopy__(self, memo: object) -> Symbol:
        return self

    def __repr__(self) -> str:
        parts = (self.node.op.kind, self.name, self._type and f"{self._type.dtype}{list(self._type.shape)}")
        return f"<Symbol {' '.join(filter(None, parts))}>"


Operand: TypeAlias = Symbol | ArrayLike
