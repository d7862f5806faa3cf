"""Makes the error for a wrong keyword argument name the nearest valid one."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fei.errors import BadArgument, suggest

T = TypeVar("T", bound=Callable[..., Any])


class UnknownKeyword(BadArgument, TypeError):
    """It is also the TypeError that Python itself raises."""


def suggests_keywords(target: T) -> T:
    """Decorates a function, or a class's constructor and public methods."""
    if not isinstance(target, type):
        return cast(T, _wrap(target, target.__name__))
    for name, member in list(vars(target).items()):
        if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
            setattr(target, name, _wrap(member, target.__name__ if name == "__init__" else name))
    return target


def _wrap(function: Callable[..., Any], title: str) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except TypeError:
            parameters = inspect.signature(function).parameters.values()
            names = [x.name for x in parameters if x.kind is not x.VAR_POSITIONAL and x.name not in ("self", "cls")]
            wrong = next((key for key in kwargs if key not in names), None)
            if wrong is None or any(x.kind is x.VAR_KEYWORD for x in parameters):
                raise
            message = f"{title}() got an unexpected keyword argument {wrong!r}. {suggest(wrong, names)}"
            raise UnknownKeyword(message) from None

    return call
