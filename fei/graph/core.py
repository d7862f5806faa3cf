"""The core of the graph: nodes, the symbols for their outputs, and the operators that they apply."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import itertools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar, dataclass_transform

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fei.errors import BadArgument, GraphError, suggest
from fei.graph.graph_methods import GRAPH_FUNCTIONS, GraphMethods
from fei.graph.naming import Label, new_label, user_line
from fei.graph.symbolic_dim import SymbolicDim
from fei.graph.types import FLOAT64, INT64, Array, DType, Shape, TensorType
from fei.keywords import suggests_keywords
from fei.registry import Registry

# The public functions of `fei.sym`. Python's operators, and configs, find them here by name.
FUNCTIONS: Registry[Any] = Registry("layer or function")

_serials = itertools.count()


class Node:
    """One application of an operator to some symbols. Nodes are immutable, and compare by identity.

    A node that the user made has a `label`. A traced node has typed outputs instead, and an `origin`: the user's node
    that it was derived from, in the `phase` "forward", "backward" or "update".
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
        self.outputs = tuple([Symbol(self, i, typed) for i, typed in enumerate(types or [None] * op.output_count)])

    def copy(self, inputs: Sequence[Symbol], op: Op | None = None) -> Node:
        """A user's node on other inputs, or with another operator. It keeps its name and the user's line."""
        return Node(op or self.op, inputs, label=self.label, location=self.location)


def walk(symbols: Iterable[Symbol], leaves: Container[Node] = ()) -> list[Node]:
    """Every node that some symbols depend on, up to any `leaves`, in creation order, which is a topological order."""
    found = {symbol.node for symbol in symbols}
    stack = list(found)
    while stack:
        node = stack.pop()
        for symbol in () if node in leaves else node.inputs:
            if symbol.node not in found:
                found.add(symbol.node)
                stack.append(symbol.node)
    return sorted(found, key=lambda node: node.serial)


def _call(function: str, *args: Any, **kwargs: Any) -> Symbol:
    result: Symbol = FUNCTIONS[function](*args, **kwargs)
    return result


def _binary(function: str) -> tuple[Callable[[Symbol, Operand], Symbol], Callable[[Symbol, Operand], Symbol]]:
    return (lambda self, other: _call(function, self, other)), (lambda self, other: _call(function, other, self))


class Symbol(GraphMethods["Group"]):
    """An immutable tensor expression: one output of a node. It supports NumPy's operators and indexing.

    Example:
        >>> y = sym.fully_connected(sym.variable("x"), 3, name="fc") * 2
        >>> y.list_arguments()
        ['x', 'fc.weight', 'fc.bias']
    """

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
        """See `type`. For a dimension that is only known at bind, use `sym.size`."""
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

    def _infer_type(self) -> TensorType:
        type: TensorType = GRAPH_FUNCTIONS["infer_type"](self)
        return type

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

    @suggests_keywords
    def sum(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.sum`."""
        return _call("sum", self, axis, keepdims=keepdims)

    @suggests_keywords
    def mean(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.mean`."""
        return _call("mean", self, axis, keepdims=keepdims)

    @suggests_keywords
    def max(self, axis: int | Sequence[int] | None = None, keepdims: bool = False) -> Symbol:
        """`sym.max`."""
        return _call("max", self, axis, keepdims=keepdims)

    @suggests_keywords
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


class _NoSuchOutput(BadArgument, KeyError):
    """A missing name in a `Group`. It is also a KeyError, as a mapping requires."""


class Group(GraphMethods["Group"], Mapping[str, Symbol]):
    """Several symbols by name, such as a model's outputs.

    Example:
        >>> x = sym.variable("x", shape=(2, 3))
        >>> sym.Group({"total": x.sum(axis=1), "largest": x.max()})["total"].shape
        (2,)
    """

    def __init__(self, outputs: Mapping[str, Symbol]) -> None:
        self._symbols = dict(outputs)

    def __getitem__(self, name: str) -> Symbol:
        if name not in self._symbols:
            # An imported model's names are long, so a substring is the likeliest near miss.
            alike = [key for key in self._symbols if str(name).lower() in key.lower()]
            message = f"nothing is named {name!r}. {suggest(name, alike or self._symbols)}"
            raise _NoSuchOutput(message, location=user_line())
        return self._symbols[name]

    def __contains__(self, name: object) -> bool:
        return name in self._symbols

    def __iter__(self) -> Iterator[str]:
        return iter(self._symbols)

    def __len__(self) -> int:
        return len(self._symbols)

    def __repr__(self) -> str:
        return f"<Group {', '.join(self._symbols)}>"

    def _outputs(self) -> Mapping[str, Symbol]:
        return self._symbols

    def _like(self, outputs: Mapping[str, Symbol]) -> Group:
        return Group(outputs)


F = TypeVar("F", bound=Callable[..., Any])

OPS: Registry[Op] = Registry("operator", public=False)


class TracerProtocol(Protocol):
    """What applying an operator needs from the `Tracer`."""

    def apply(self, op: Op, inputs: Sequence[Symbol]) -> tuple[Symbol, ...]: ...

    def constant(self, value: Array) -> Symbol: ...

    def size(self, dim: SymbolicDim) -> Symbol: ...


ACTIVE_TRACER: ContextVar[TracerProtocol | None] = ContextVar("tracer", default=None)


def function(definition: F) -> F:
    """Register a function of symbols under its own name, so that configs can use it."""
    return FUNCTIONS.register(definition.__name__)(definition)


class Role(enum.Enum):
    """What an operator uses an input for."""

    WEIGHT = enum.auto()  # takes the default initializer
    BIAS = enum.auto()  # and a normalization's scale: not decayed
    STATISTIC = enum.auto()  # auxiliary: updated by the forward pass
    INDEX = enum.auto()  # integer indices from the batch
    TARGET = enum.auto()  # other labels from the batch


class Slot(NamedTuple):
    """The specification of a layer's input: its name, its role, and its default initializer as `__init__` text."""

    name: str
    role: Role
    init: str = '["zero", {}]'


@dataclass_transform(frozen_default=True)
class Op:
    """The base class of operators. `class Scale(Op, kind="scale")` is a frozen dataclass of attributes.

    `kind` registers it for serialization. An operator defines either `expand`, a decomposition into other operators, or
    `infer`, `emit` and usually `gradient`. With both, each pass uses the form that suits it. Rules run at bind, on
    symbols whose `shape` and `dtype` are known. An operator with several outputs returns and receives tuples. A rule
    that raises gives only its reason: the tracer adds the layer, the shapes and the user's line.
    """

    kind: ClassVar[str]
    # The `promoted` inputs are first converted to one dtype: "same", "number", "float" or "bool". "any" leaves them.
    operands: ClassVar[str] = "any"
    promoted: ClassVar[slice] = slice(None)
    emits_float64: ClassVar[bool] = True
    evaluates_unknowns: ClassVar[bool] = False  # `evaluate` is also right for arrays of `SymbolicDim` lengths
    rearranges: ClassVar[bool] = False  # the output only holds elements of the first input
    is_elementwise: ClassVar[bool] = False  # each output element depends only on the operands' elements there
    mergeable: ClassVar[bool] = True  # allows common subexpression elimination

    def __init_subclass__(cls, kind: str | None = None, eq: bool = True) -> None:
        # Making a dataclass takes a millisecond, and most operators add no field to the one that they extend.
        if inspect.get_annotations(cls) or not dataclasses.is_dataclass(cls) or len(cls.__bases__) > 1:
            dataclasses.dataclass(frozen=True, eq=eq)(cls)
        if not eq:
            cls.__eq__, cls.__hash__ = object.__eq__, object.__hash__  # type: ignore[method-assign]
        cls.kind = kind or cls.__name__
        if kind:
            OPS.register(kind)(cls)

    def __call__(self, *inputs: Operand, name: str | None = None) -> Symbol:
        """Apply the operator, and give its first output."""
        return self.apply(*inputs, name=name)[0]

    def apply(self, *inputs: Operand, name: str | None = None, label: Label | None = None) -> tuple[Symbol, ...]:
        """Apply the operator, and give all its outputs."""
        symbols = [x if isinstance(x, Symbol) else lift(x) for x in inputs]
        if tracer := ACTIVE_TRACER.get():
            return tracer.apply(self, symbols)
        return Node(self, symbols, label=label or new_label(self.kind, name), location=user_line()).outputs

    @property
    def output_count(self) -> int:
        """How many outputs each use has."""
        return 1

    @property
    def slots(self) -> Sequence[Slot | None]:
        """The role of each leading input, where it has one."""
        return ()

    @property
    def suffix(self) -> str:
        """What follows the label in a node's name."""
        return ""

    @property
    def title(self) -> str:
        """What drawings, summaries and errors call the operator."""
        return self.kind

    def settings(self) -> dict[str, Any]:
        """The attributes that differ from their defaults, as JSON values."""
        values = dataclasses.asdict(self)  # type: ignore[call-overload]
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: values[field.name] for field in fields if getattr(self, field.name) != field.default}

    def text_settings(self) -> dict[str, str]:
        """The same attributes as text."""
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in self.settings().items()}

    def accepts(self, count: int) -> bool:
        """Whether the rules take this many inputs."""
        try:
            inspect.signature(self.expand if self.has("expand") else self.infer).bind(*range(count))
        except TypeError:
            return False
        return True

    def has(self, rule: str) -> bool:
        """Whether the operator defines a rule."""
        return getattr(type(self), rule) is not getattr(Op, rule)

    def infer(self, *inputs: Any, **_: Any) -> TensorType | tuple[TensorType, ...]:
        """The output's type. Without this rule it is read from the expansion."""
        raise NotImplementedError

    def infer_inputs(self, *inputs: Any, **_: Any) -> Sequence[Sequence[Any] | None]:
        """The shapes that inputs must have, given the others. Each is a symbol, or None if not known yet."""
        return ()

    def infer_back(self, output: Shape, *inputs: Any, **_: Any) -> Shape | None:
        """The shape of the one input that is still None, if the output's shape settles it."""
        return None

    def expand(self, *inputs: Any, **_: Any) -> Symbol | tuple[Symbol, ...]:
        """The decomposition: the output in terms of other operators."""
        raise NotImplementedError

    def emit(self, *emitter_and_inputs: Any, **_: Any) -> str | Sequence[str]:
        """`emit(onnx, *inputs)` adds standard ONNX nodes, and names the output."""
        raise NotImplementedError

    def gradient(self, *head_output_and_inputs: Any, **_: Any) -> Symbol | Sequence[Symbol | None] | None:
        """The vector-Jacobian product (VJP): `gradient(cotangent, output, *inputs)`.

        It returns the cotangents of the leading inputs, with None for zero. One may keep the output's shape, since the
        caller undoes broadcasting.
        """
        raise NotImplementedError

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The output computed by NumPy, for constant folding, or None if it cannot be folded."""
        return None

    def simplify(self, *inputs: Any, **_: Any) -> Symbol | None:
        """An algebraic simplification: a cheaper symbol with the same value, if there is one."""
        return None

    def watches(self, *inputs: Symbol) -> Sequence[Symbol]:
        """The inputs that `expand` differentiates with respect to."""
        return ()

    def is_primitive(self, *inputs: Symbol) -> bool:
        """Whether to differentiate the operator as a whole instead of through its expansion."""
        return self.has("gradient") or not self.has("expand")

    def can_emit(self, *inputs: Symbol) -> bool:
        """Whether the runtime can compute what `emit` would give for these inputs."""
        return self.has("emit") and (self.emits_float64 or all(x.dtype != FLOAT64 for x in inputs))


class ConstantOp(Op, kind="constant", eq=False):
    """A constant tensor. A `weak` float takes the dtype of whatever it is combined with, as in JAX."""

    value: Array
    weak: bool = False

    def infer(self) -> TensorType:
        return TensorType(self.value.shape, self.value.dtype, self.value)

    def text_settings(self) -> dict[str, str]:
        return {}


def as_constant_array(value: object) -> Array:
    """A private, read-only copy of some numbers."""
    try:
        array = np.array(value, order="C")
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "fiub":
        raise BadArgument(f"expected a symbol, a number or an array, not {value!r:.80}.", location=user_line())
    array = array.astype({"f": FLOAT64 if array.itemsize != 4 else "float32", "b": bool}.get(array.dtype.kind, INT64))
    array.flags.writeable = False
    return array


_cached_int_array = functools.lru_cache(1024)(as_constant_array)


def lift(value: Operand | SymbolicDim) -> Symbol:
    """Convert a number or an array to a constant symbol. A symbol is returned as it is."""
    if isinstance(value, Symbol):
        return value
    if type(value) is int and (active := ACTIVE_TRACER.get()):  # a dimension size, of which rules make thousands
        return active.constant(_cached_int_array(value))
    if type(value) is SymbolicDim and (active := ACTIVE_TRACER.get()):
        return active.size(value)
    if isinstance(value, Group):
        message = f"expected one symbol, not a group. Choose one by name, as in outputs[{next(iter(value), '')!r}]."
        raise BadArgument(message, location=user_line())
    array = as_constant_array(value)
    return ConstantOp(array, weak=array.dtype.kind == "f")()


def require(condition: object, message: str) -> None:
    """Raise `BadArgument` at the user's line unless a condition holds."""
    if not condition:
        raise BadArgument(message, location=None if ACTIVE_TRACER.get() else user_line())
