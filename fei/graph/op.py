"""The operator record, and constants, which every operator's inputs may lift to."""

from __future__ import annotations

import dataclasses
import enum
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from fei.errors import BadArgument, GraphError
from fei.graph.core import FUNCTIONS, Node, Operand, Symbol
from fei.graph.graph_methods import Group
from fei.graph.naming import Label, new_label, user_line
from fei.graph.types import FLOAT64, INT64, Array, Shape, TensorType
from fei.registry import Registry

if TYPE_CHECKING:
    from fei.graph.tracer import Tracer

F = TypeVar("F", bound=Callable[..., Any])

OPS: Registry[Op] = Registry("operator")
ACTIVE_TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


def function(definition: F) -> F:
    """Register a function of symbols under its own name, so that configs can use it."""
    return FUNCTIONS.register(definition.__name__)(definition)


class Role(enum.Enum):
    """What an operator uses an input for."""

    WEIGHT = enum.auto()  # takes the default initializer
    BIAS = enum.auto()  # and a normalization's scale: not decayed
    STATISTIC = enum.auto()  # auxiliary: updated by the forward pass
    INDEX = enum.auto()  # whole numbers from the batch
    TARGET = enum.auto()  # other answers from the batch


class Slot(NamedTuple):
    """An input with a role. `init` is the layer's default initializer, as `__init__` text."""

    name: str
    role: Role
    init: str = '["zero", {}]'


@dataclass_transform(frozen_default=True)
class Op:
    """An operator. `class Scale(Op, kind="scale")` is a frozen dataclass of settings, registered by its kind.

    It needs either `expand`, or else `infer`, `emit` and usually `gradient`. With both, each pass takes the
    form that suits it. Rules run at bind, on symbols whose `shape` and `dtype` are known, and an operator
    with several outputs returns and receives tuples. A rule that raises gives only its reason: the tracer
    adds the layer, the shapes and the user's line.
    """

    kind: ClassVar[str]
    # The `promoted` inputs are first converted to one dtype: "same", "number", "float" or "bool". "any" leaves them.
    operands: ClassVar[str] = "any"
    promoted: ClassVar[slice] = slice(None)
    emits_float64: ClassVar[bool] = True
    evaluates_unknowns: ClassVar[bool] = False  # `evaluate` is also right for arrays of `Unknown` lengths
    rearranges: ClassVar[bool] = False  # the output only holds elements of the first input
    mergeable: ClassVar[bool] = True  # equal uses on the same inputs may become one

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
        symbols = [each if isinstance(each, Symbol) else lift(each) for each in inputs]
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
        """The fields that differ from their defaults, as JSON values."""
        values = dataclasses.asdict(self)  # type: ignore[call-overload]
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {each.name: values[each.name] for each in fields if getattr(self, each.name) != each.default}

    def text_settings(self) -> dict[str, str]:
        """The same as text, as attributes are."""
        return {key: each if isinstance(each, str) else json.dumps(each) for key, each in self.settings().items()}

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
        """The output in terms of other operators."""
        raise NotImplementedError

    def emit(self, *emitter_and_inputs: Any, **_: Any) -> str | Sequence[str]:
        """`emit(onnx, *inputs)` adds standard ONNX nodes, and names the output."""
        raise NotImplementedError

    def gradient(self, *head_output_and_inputs: Any, **_: Any) -> Symbol | Sequence[Symbol | None] | None:
        """`gradient(head, output, *inputs)` gives the gradients of the leading inputs, with None for zero.

        A gradient may keep the output's shape: broadcasting is undone by the caller.
        """
        raise NotImplementedError

    def evaluate(self, *arrays: Any, **_: Any) -> Any:
        """The output computed by NumPy, for folding constants, or None to leave it."""
        return None

    def simplify(self, *inputs: Any, **_: Any) -> Symbol | None:
        """A cheaper symbol with the same value, if there is one."""
        return None

    def watches(self, *inputs: Symbol) -> Sequence[Symbol]:
        """The inputs that `expand` differentiates with respect to."""
        return ()

    def is_primitive(self, *inputs: Symbol) -> bool:
        """Whether to differentiate the operator as a whole instead of through its expansion."""
        return self.has("gradient") or not self.has("expand")

    def can_emit(self, *inputs: Symbol) -> bool:
        """Whether the runtime can compute what `emit` would give for these inputs."""
        return self.has("emit") and (self.emits_float64 or all(each.dtype != FLOAT64 for each in inputs))


class Constant(Op, kind="constant", eq=False):
    """A value that never changes. A `weak` float takes the dtype of whatever it is combined with."""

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


_whole_number = functools.lru_cache(1024)(as_constant_array)


def lift(value: Operand) -> Symbol:
    """A symbol as it is, and anything else as a constant."""
    if isinstance(value, Symbol):
        return value
    if type(value) is int and (active := ACTIVE_TRACER.get()):  # a length, of which rules make thousands
        return active.constant(_whole_number(value))
    if isinstance(value, Group):
        message = f"expected one symbol, not a group. Choose one by name, as in outputs[{next(iter(value), '')!r}]."
        raise BadArgument(message, location=user_line())
    array = as_constant_array(value)
    return Constant(array, weak=array.dtype.kind == "f")()


def tracer() -> Tracer:
    """The tracer that is running a rule."""
    if found := ACTIVE_TRACER.get():
        return found
    raise GraphError("this can only be used inside an operator's rules.", location=user_line())


def require(condition: object, message: str) -> None:
    """Refuse a bad setting, at the line that gave it."""
    if not condition:
        raise BadArgument(message, location=None if ACTIVE_TRACER.get() else user_line())
