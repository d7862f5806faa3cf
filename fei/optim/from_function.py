"""Makes an optimizer class from a plain function on symbols."""

import dataclasses
import inspect
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fei.graph.core import Symbol, require
from fei.graph.validation import check_number
from fei.optim.optimizer import Optimizer, Update
from fei.optim.schedules import Rate


def from_function(
    function: Callable[..., Any] | None = None, /, *, slots: Mapping[str, float] | Iterable[str] = (), lr: Rate = 1e-3
) -> Any:
    """A decorator that turns `rule(update, *, settings...)` into an optimizer class, fused like the built-in ones.

    The rule returns the next weight and a dict of the next slots, or the weight alone if it keeps none. `slots` names
    them, and as a mapping gives starting values other than 0. The class takes `lr`, the arguments that every optimizer
    has, and the rule's own settings. Weight decay is the rule's to apply, as with `update.decayed_gradient`.
    """
    if function is None:
        return lambda function: _make_class(function, slots, lr)
    return _make_class(function, slots, lr)


def _make_class(function: Callable[..., Any], slots: Mapping[str, float] | Iterable[str], lr: Rate) -> type:
    require(inspect.isfunction(function), f"from_function needs a function, not {function!r:.80}.")
    named = slots if isinstance(slots, Mapping) else dict.fromkeys([slots] if isinstance(slots, str) else slots, 0.0)
    starts = {name: check_number(start, f"the start of {name}") for name, start in named.items()}
    settings, identity = _settings(function), _identity(function)

    class Rule(Optimizer):
        @property
        def kind(self) -> str:
            return identity

        def slots(self) -> Mapping[str, float]:
            return starts

        def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
            result = function(update, **{name: getattr(self, name) for name, _, _ in settings})
            result = (result, {}) if isinstance(result, Symbol) else result
            is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
            require(
                is_pair and all(isinstance(x, Symbol) for x in (result[0], *result[1].values())),
                f"{function.__name__} must return the next weight and a dict of the slots {list(starts)}, as symbols.",
            )
            return result[0], result[1]

    made = dataclasses.make_dataclass(function.__name__, [("lr", Rate, _default(lr)), *settings], bases=(Rule,))
    made.__module__, made.__qualname__, made.__doc__ = function.__module__, function.__qualname__, function.__doc__
    return made


def _default(value: object, **options: Any) -> Any:
    if value is inspect.Parameter.empty:
        return dataclasses.field(**options)
    if type(value).__hash__ is None:  # A dataclass takes a list only from a factory.
        return dataclasses.field(default_factory=lambda: value, **options)
    return dataclasses.field(default=value, **options)


def _settings(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    """The function's arguments after the first, as dataclass fields."""
    parameters = list(inspect.signature(function).parameters.values())
    require(
        parameters and not any(each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL) for each in parameters),
        f"{function.__name__} must take an Update, and then any settings by name.",
    )
    for each in parameters[1:]:
        message = f"{function.__name__} cannot have a setting named {each.name!r}: every optimizer has that already."
        require(not hasattr(Optimizer, each.name), f"{message} Read it from the Update, or choose another name.")
    try:
        hints = typing.get_type_hints(function)
    except NameError:  # A name imported only for type checking.
        hints = {}
    return [(each.name, hints.get(each.name, Any), _default(each.default, kw_only=True)) for each in parameters[1:]]


def _identity(function: Callable[..., Any]) -> str:
    """A name that is the same in every process. Lambdas all have one name, so their code tells them apart."""
    module = "__main__" if function.__module__ == "__mp_main__" else function.__module__
    name, code = f"{module}.{function.__qualname__}", function.__code__
    if function.__name__ != "<lambda>":
        return name
    constants = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return f"{name}#{zlib.crc32(code.co_code + repr((code.co_names, constants)).encode()):08x}"
