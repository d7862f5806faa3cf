"""Components, `name` or `name: {arguments}`: registry calls that are validated against the Python signature."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from numpy.typing import ArrayLike
from pydantic import PydanticUserError

from fei.config.syntax.entry import ConfigEntry
from fei.errors import suggest
from fei.init import INITIALIZERS, Initializer, as_initializer
from fei.optim.schedules import SCHEDULES, Schedule
from fei.registry import Registry, mentions, parameters_of

T = TypeVar("T")


class Component(Generic[T]):
    """A validated call that `build` makes later. `options` are extra keys allowed beside the arguments."""

    def __init__(self, entry: ConfigEntry, registry: Registry[T], options: Collection[str] = ()) -> None:
        self.entry, self.registry = entry, registry
        self.name, written = name_and_arguments(entry, registry.kind)
        with entry.locate_errors():
            self.constructor = registry.find(self.name)
        parameters = parameters_of(self.constructor)
        self.parameters = {
            key: param
            for key, param in parameters.items()
            if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
        }
        takes_any = any(param.kind is param.VAR_KEYWORD for param in parameters.values())
        self.written = {key: value for key, value in written.items() if key not in options}
        for key, value in self.written.items():
            if key not in self.parameters and not takes_any:
                advice = suggest(key, dict.fromkeys([*self.parameters, *options]))
                raise value.error(f"{self.name} has no argument {key!r:.80}. {advice}")
        self.arguments = {key: self.argument(key, value) for key, value in self.written.items()}
        self.check_complete()

    def build(self, **defaults: object) -> T:
        """Call the constructor, adding those `defaults` that it accepts. Errors point at the config."""
        accepted = {key: value for key, value in defaults.items() if key in self.parameters and value is not None}
        with self.entry.locate_errors():
            return self.constructor(**accepted | self.arguments)

    def check_complete(self, supplied: Collection[str] = ()) -> None:
        """Raise if a required argument is missing."""
        for key, parameter in self.parameters.items():
            if parameter.default is parameter.empty and key not in self.arguments and key not in supplied:
                raise self.entry.error(f"{self.name} needs the argument {key!r}.")

    def argument(self, key: str, entry: ConfigEntry) -> Any:
        """Convert one argument to the type that the constructor expects."""
        if key not in self.parameters:
            return entry.plain()
        annotation = self.parameters[key].annotation
        if mentions(annotation, Initializer) and entry.value is not None:
            return read_initializer(entry)
        if takes_schedule(annotation) and isinstance(entry.value, dict):
            return Component(entry, SCHEDULES).build()
        if Path in (annotation, *get_args(annotation)) and isinstance(entry.value, str) and "://" not in entry.value:
            return entry.as_path(key)
        written = entry.plain()
        try:
            with entry.locate_errors():
                value = self.registry.check_argument(self.name, key, written)
        except PydanticUserError:  # pydantic cannot validate NumPy dtypes, so the constructor does
            return written
        if _coerced_bool(written, value):
            raise entry.wrong_type(f"{key} of {self.name}", "a number")
        if isinstance(written, int) and isinstance(value, float):  # as in Python, where arange(3) is not arange(3.0)
            return written
        # For ArrayLike, pydantic would coerce a number to complex.
        return written if takes_arrays(annotation) else value


def takes_arrays(annotation: object) -> bool:
    """Whether an annotation holds `ArrayLike`: a union with complex in it, or from NumPy 2.5 an alias that hides it."""
    return mentions(annotation, complex) or mentions(annotation, ArrayLike)


def takes_schedule(annotation: object) -> bool:
    """Whether an annotation accepts a schedule, a function of the update count."""
    return any(member in (Schedule, Callable[[int], float]) for member in (annotation, *get_args(annotation)))


def read_initializer(entry: ConfigEntry) -> Initializer:
    """Read an initializer: a component, a number or a list of numbers."""
    if isinstance(entry.value, str | dict):
        return Component(entry, INITIALIZERS).build()
    with entry.locate_errors():
        return as_initializer(entry.plain())  # type: ignore[arg-type]


def name_and_arguments(entry: ConfigEntry, kind: str) -> tuple[str, dict[str, ConfigEntry]]:
    """Split a component into its name and its unvalidated arguments."""
    if isinstance(entry.value, str):
        return entry.value, {}
    if not isinstance(entry.value, dict) or not entry.value:
        raise entry.wrong_type(f"the {kind}", "written `name` or `name: {arguments}`")
    (name, arguments), *others = entry.value.items()
    if others:
        other, extra = others[0]
        advice = f"Give only one, and put its arguments under its name, as in {name:.80}: {{{other:.80}: ...}}."
        advice = f"Indent the arguments of {name:.80} under it." if arguments.value is None else advice
        raise extra.error(f"expected one {kind}, but found both {name!r:.80} and {other!r:.80}. {advice}")
    if arguments.value is not None and not isinstance(arguments.value, dict):
        raise arguments.wrong_type(f"what follows {name:.80}", "its arguments by name, as in {key: value}")
    return name, arguments.value or {}


def _coerced_bool(written: object, value: object) -> bool:
    """Whether validation coerced a boolean to a number, as it would for `units: true`."""
    if isinstance(written, list) and isinstance(value, list | tuple):
        return any(map(_coerced_bool, written, value))
    return isinstance(written, bool) and not isinstance(value, bool)
