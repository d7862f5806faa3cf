"""Describes one MXNet operator. A converter takes the inputs by position, and the attributes by keyword."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from fei.errors import BadArgument
from fei.formats.from_mxnet.symbol_file import literal
from fei.graph.core import Slot, Symbol
from fei.graph.tracer import tracer
from fei.graph.types import INT64, DType
from fei.registry import Registry, mentions, parameters_of

F = TypeVar("F", bound=Callable[..., Any])
Ints: TypeAlias = tuple[int, ...]
Attributes: TypeAlias = tuple[tuple[str, str], ...]
Settings: TypeAlias = SimpleNamespace
Slots: TypeAlias = Sequence[Slot | None]
Shapes: TypeAlias = Sequence[Sequence[Any] | None]

# Hints about speed, memory and placement, and what is meant for the optimizer.
_HINTS = {"workspace", "ctx", "ctx_group", "force_mirroring", "mirror_stage", "num_args", "sparse_grad", "name"}


@dataclass(frozen=True)
class Converter:
    """`slots` has an item for every input. `shapes(settings, x, *others)` gives those of the inputs after x."""

    function: Callable[..., Any]
    slots: Slots | Callable[[Settings], Slots] | None = None
    shapes: Callable[..., Shapes] | None = None
    output_count: Callable[[Settings], int] = lambda settings: 1
    same_shapes: bool = False  # nothing broadcasts, so any input gives the shape of the others
    rearranges: bool = False
    creates: bool = False  # it has no inputs in the file


CONVERTERS: dict[str, Converter] = {}
_FUNCTIONS: Registry[Any] = Registry("MXNet operator")


def converts(names: str, **rules: Any) -> Callable[[F], F]:
    """Register a function for the operators in `names`, which spaces separate."""

    def register(function: F) -> F:
        for name in names.split():
            CONVERTERS[name] = Converter(function, **rules)
            _FUNCTIONS.register(name)(function)
        return function

    return register


def is_hint(key: str) -> bool:
    """Whether an attribute has no effect on an operator's result."""
    return key in _HINTS or key.startswith(("__", "cudnn_")) or key.endswith(("lr_mult", "wd_mult"))


@functools.lru_cache(maxsize=4096)
def settings_of(name: str, attrs: Attributes) -> Settings:
    """Attributes as checked values, with the defaults. One that the converter does not know is an error."""
    parameters = parameters_of(_FUNCTIONS.find(name))
    values = {key: each.default for key, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
    for key, text in attrs:
        if key not in values:
            if text == "None":  # not set
                continue
            raise BadArgument(f"the attribute {key!r:.80} is not supported.")
        value = literal(text)
        if isinstance(value, int) and mentions(parameters[key].annotation, tuple):
            value = (value,)
        if value is not None and value != parameters[key].default:
            values[key] = _FUNCTIONS.check_argument(name, key, value)
        elif value is None and mentions(parameters[key].annotation, type(None)):
            values[key] = None
    if missing := [key for key, value in values.items() if value is inspect.Parameter.empty]:
        raise BadArgument(f"it needs the attribute {missing[0]!r}.")
    return SimpleNamespace(**values)


def own_dtype(x: Symbol) -> DType:
    """The dtype that x has in MXNet, where the ids that fei holds as int64 are floats."""
    return tracer().float_type if x.dtype == INT64 else x.dtype


def stand_in(dtype: str) -> str:
    """Half precision is computed in single. int64 is kept for ids, as `own_dtype` says."""
    return {"float16": "float32", "int64": "int32"}.get(dtype, dtype)
