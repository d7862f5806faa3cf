"""Registries: constructors by name, for configs and saved files, with validation of their arguments."""

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from fei.errors import BadArgument, suggest
from fei.keywords import suggests_keywords

T = TypeVar("T")
Constructor = TypeVar("Constructor", bound=Callable[..., Any])


class Registry(Mapping[str, Callable[..., T]], Generic[T]):
    """The constructors of one kind of thing, by name. A constructor's signature is its only schema.

    `homes` are modules that register built-in ones, and that the user may not have imported. Users call the
    constructors of a `public` registry directly, so those suggest the nearest name for a wrong keyword argument.
    """

    def __init__(self, kind: str, homes: tuple[str, ...] = (), *, public: bool = True) -> None:
        self.kind, self._homes, self._public = kind, homes, public
        self._constructors: dict[str, Callable[..., T]] = {}

    def __getitem__(self, name: str) -> Callable[..., T]:
        return self._constructors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._constructors)

    def __len__(self) -> int:
        return len(self._constructors)

    def register(self, name: str) -> Callable[[Constructor], Constructor]:
        """A decorator for a function or class."""

        def add(constructor: Constructor) -> Constructor:
            known = self._constructors.get(name, constructor)
            # Running a notebook cell again redefines the same thing, which is no clash.
            if (known.__module__, known.__qualname__) != (constructor.__module__, constructor.__qualname__):
                raise BadArgument(f"the {self.kind} name {name!r} is already taken by {known.__module__}.")
            if self._public and constructor.__module__.startswith("fei."):  # a user's own function keeps its identity
                constructor = suggests_keywords(constructor)
            self._constructors[name] = constructor
            return constructor

        return add

    def find(self, name: str) -> Callable[..., T]:
        """The constructor, or an error that gives the nearest name."""
        for home in self._homes:
            importlib.import_module(home)
        if name not in self._constructors:
            raise BadArgument(f"there is no {self.kind} named {name!r}. {suggest(name, sorted(self))}")
        return self._constructors[name]

    def name_of(self, constructor: Callable[..., T]) -> str | None:
        """The first name that a constructor was registered under."""
        return next((name for name, known in self._constructors.items() if known is constructor), None)

    def build(self, name: str, arguments: Mapping[str, Any]) -> T:
        """Call a constructor with arguments read from a file, after checking their names and types."""
        constructor = self.find(name)
        parameters = inspect.signature(constructor).parameters
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in arguments and set(arguments) <= set(parameters):
                raise BadArgument(f"{name} needs the argument {key!r}.")
        return constructor(**{key: self.check_argument(name, key, value) for key, value in arguments.items()})

    def check_argument(self, name: str, key: str, value: object) -> Any:
        """One argument, converted to its annotated type, as a list is to a tuple."""
        from pydantic import ValidationError

        constructor = self.find(name)
        parameters = inspect.signature(constructor).parameters
        if key not in parameters:
            raise BadArgument(f"{name} has no argument {key!r}. {suggest(key, parameters)}")
        try:
            return _validator(constructor, key)(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise BadArgument(f"{key} of {name} cannot be {value!r:.80}: {reason[0].lower()}{reason[1:]}.") from None


@functools.cache
def parameters_of(constructor: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """A constructor's parameters, with their annotations resolved. One that is missing or out of reach is `Any`."""
    try:
        hints = typing.get_type_hints(constructor.__init__ if isinstance(constructor, type) else constructor)  # type: ignore[misc]
    except (NameError, TypeError):
        hints = {}
    parameters = inspect.signature(constructor).parameters
    return {key: param.replace(annotation=hints.get(key, Any)) for key, param in parameters.items()}


def mentions(annotation: object, kind: object) -> bool:
    """Whether a type occurs anywhere in an annotation, as `int` does in `list[int] | None`."""
    return kind in (annotation, typing.get_origin(annotation)) or any(
        mentions(argument, kind) for argument in typing.get_args(annotation)
    )


@functools.cache
def _validator(constructor: Callable[..., Any], key: str) -> Callable[[object], Any]:
    from pydantic import ConfigDict, TypeAdapter

    annotation = parameters_of(constructor)[key].annotation
    return TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True)).validate_python
