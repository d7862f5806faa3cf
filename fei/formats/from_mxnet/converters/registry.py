"""The table of MXNet converters. A converter takes the inputs by position, and the attributes by keyword."""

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
RawAttrs: TypeAlias = tuple[tuple[str, str], ...]
Attrs: TypeAlias = SimpleNamespace
Slots: TypeAlias = Sequence[Slot | None]
Shapes: TypeAlias = Sequence[Sequence[Any] | None]

# Attributes that concern only speed, memory, placement or the optimizer.
_HINTS = {"workspace", "ctx", "ctx_group", "force_mirroring", "mirror_stage", "num_args", "sparse_grad", "name"}


@dataclass(frozen=True)
class Converter:
    """The conversion function and the inference rules of one MXNet operator.

    `slots` has a parameter spec or None for every input. `shapes(attrs, x, *others)` gives the shapes of the inputs
    after x.
    """

    function: Callable[..., Any]
    slots: Slots | Callable[[Attrs], Slots] | None = None
    shapes: Callable[..., Shapes] | None = None
    output_count: Callable[[Attrs], int] = lambda attrs: 1
    same_shapes: bool = False  # nothing broadcasts, so any input gives the shape of the others
    rearranges: bool = False
    creates: bool = False  # it has no inputs in the file


CONVERTERS: dict[str, Converter] = {}
_FUNCTIONS: Registry[Any] = Registry("MXNet operator", public=False)


def converts(names: str, **rules: Any) -> Callable[[F], F]:
    """Register a converter for the space-separated operator `names`. `rules` are fields of `Converter`."""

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
def parse_attrs(name: str, attrs: RawAttrs) -> Attrs:
    """Parse and check attributes, and fill in the defaults. An unknown attribute is an error."""
    parameters = parameters_of(_FUNCTIONS.find(name))
    values = {key: param.default for key, param in parameters.items() if param.kind is param.KEYWORD_ONLY}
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


def mxnet_dtype(x: Symbol) -> DType:
    """The dtype that x has in MXNet, where the ids that fei holds as int64 are floats."""
    return tracer().float_type if x.dtype == INT64 else x.dtype


def compute_dtype(dtype: str) -> str:
    """The dtype that fei computes in. float16 becomes float32, and int64 is reserved for indices."""
    return {"float16": "float32", "int64": "int32"}.get(dtype, dtype)
