"""Makes an optimizer class from a plain function on symbols."""

import dataclasses
import inspect
import typing
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fei.graph.core import Symbol, require
from fei.graph.validation import check_number
from fei.keywords import suggests_keywords
from fei.optim.optimizer import Optimizer, Update
from fei.optim.schedules import Rate


@suggests_keywords
def from_function(
    function: Callable[..., Any] | None = None, /, *, slots: Mapping[str, float] | Iterable[str] = (), lr: Rate = 1e-3
) -> Any:
    """A decorator that turns an update rule into an optimizer class, compiled like the built-in ones.

    Args:
        function: `rule(update, *, hyperparameters...)`. It takes an `Update`, and returns the next weight and a dict
            of the next slots, or only the weight if it has no slots. The rule must apply weight decay itself,
            for example through `update.decayed_gradient`.
        slots: The names of the state tensors, which start at 0, or a mapping from names to initial values.
        lr: The default learning rate.

    Returns:
        A subclass of `Optimizer` that takes its arguments and the rule's hyperparameters.

    Example:
        >>> @fei.optim.from_function
        ... def sign_sgd(update):
        ...     return update.weight - update.lr * sym.sign(update.decayed_gradient)
        >>> loss = sym.variable("w", shape=(), init=1) * sym.variable("x")  # the gradient of w is x
        >>> module = fei.Module(loss, loss, data={"x": ()})
        >>> for x in (2, 1):
        ...     _ = module.train_step({"x": x}, sign_sgd(0.1))
        >>> print(module.get_params()["w"].round(3))
        0.8
    """
    return _make_class(function, slots, lr) if function is not None else lambda rule: _make_class(rule, slots, lr)


def _make_class(function: Callable[..., Any], slots: Mapping[str, float] | Iterable[str], lr: Rate) -> type:
    require(inspect.isfunction(function), f"from_function needs a function, not {function!r:.80}.")
    named = slots if isinstance(slots, Mapping) else dict.fromkeys([slots] if isinstance(slots, str) else slots, 0.0)
    initial = {name: check_number(start, f"the start of {name}") for name, start in named.items()}
    fields, identity = _hyperparameter_fields(function), _identity(function)

    class Rule(Optimizer):
        @property
        def kind(self) -> str:
            return identity

        def slots(self) -> Mapping[str, float]:
            return initial

        def step(self, update: Update) -> tuple[Symbol, Mapping[str, Symbol]]:
            result = function(update, **{name: getattr(self, name) for name, _, _ in fields})
            result = (result, {}) if isinstance(result, Symbol) else result
            is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
            message = f"must return the next weight and a dict of the slots {list(initial)}, as symbols."
            is_valid = is_pair and all(isinstance(x, Symbol) for x in (result[0], *result[1].values()))
            require(is_valid, f"{function.__name__} {message}")
            return result[0], result[1]

    cls = dataclasses.make_dataclass(function.__name__, [("lr", Rate, _field_with_default(lr)), *fields], bases=(Rule,))
    cls.__module__, cls.__qualname__, cls.__doc__ = function.__module__, function.__qualname__, function.__doc__
    return cls


def _field_with_default(value: object, **options: Any) -> Any:
    if type(value).__hash__ is None:  # An unhashable default, such as a list, needs a factory.
        return dataclasses.field(default_factory=lambda: value, **options)
    return dataclasses.field(default=dataclasses.MISSING if value is inspect.Parameter.empty else value, **options)


def _hyperparameter_fields(function: Callable[..., Any]) -> list[tuple[str, Any, Any]]:
    """Returns the function's arguments after the first, as dataclass fields."""
    args = list(inspect.signature(function).parameters.values())
    has_varargs = any(arg.kind in (arg.VAR_KEYWORD, arg.VAR_POSITIONAL) for arg in args)
    require(args and not has_varargs, f"{function.__name__} must take an Update, and then any settings by name.")
    for arg in args[1:]:
        message = f"{function.__name__} cannot have a setting named {arg.name!r}: every optimizer has that already."
        require(not hasattr(Optimizer, arg.name), f"{message} Read it from the Update, or choose another name.")
    try:
        hints = typing.get_type_hints(function)
    except NameError:  # A name imported only for type checking.
        hints = {}
    return [(arg.name, hints.get(arg.name, Any), _field_with_default(arg.default, kw_only=True)) for arg in args[1:]]


def _identity(function: Callable[..., Any]) -> str:
    """Returns a name that is the same in every process. A lambda's name includes a checksum of its code."""
    module = "__main__" if function.__module__ == "__mp_main__" else function.__module__
    name, code = f"{module}.{function.__qualname__}", function.__code__
    if function.__name__ != "<lambda>":
        return name
    constants = [const for const in code.co_consts if isinstance(const, int | float | str)]
    return f"{name}#{zlib.crc32(code.co_code + repr((code.co_names, constants)).encode()):08x}"
