"""`name` or `name: {arguments}`: a call to something in a registry, checked against its Python signature."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

from numpy.typing import ArrayLike
from pydantic import PydanticUserError

from fei.config.syntax.entry import Entry
from fei.errors import suggest
from fei.init import INITIALIZERS, Initializer, as_initializer
from fei.optim.schedules import SCHEDULES, Schedule
from fei.registry import Registry, mentions, parameters_of

T = TypeVar("T")


class Component(Generic[T]):
    """A checked call that is not made yet. `options` are keys that the config allows beside the arguments."""

    def __init__(self, entry: Entry, registry: Registry[T], options: Collection[str] = ()) -> None:
        self.entry, self.registry = entry, registry
        self.name, written = name_and_arguments(entry, registry.kind)
        with entry.blamed():
            self.constructor = registry.find(self.name)
        every = parameters_of(self.constructor)
        self.parameters = {key: x for key, x in every.items() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)}
        takes_any = any(each.kind is each.VAR_KEYWORD for each in every.values())
        self.written = {key: each for key, each in written.items() if key not in options}
        for key, each in self.written.items():
            if key not in self.parameters and not takes_any:
                advice = suggest(key, dict.fromkeys([*self.parameters, *options]))
                raise each.error(f"{self.name} has no argument {key!r:.80}. {advice}")
        self.arguments = {key: self.argument(key, each) for key, each in self.written.items()}
        self.check_complete()

    def build(self, **defaults: object) -> T:
        """Make the call, with those `defaults` that it takes. Its errors point at the config."""
        taken = {key: value for key, value in defaults.items() if key in self.parameters and value is not None}
        with self.entry.blamed():
            return self.constructor(**taken | self.arguments)

    def check_complete(self, supplied: Collection[str] = ()) -> None:
        """Refuse a call that lacks an argument."""
        for key, parameter in self.parameters.items():
            if parameter.default is parameter.empty and key not in self.arguments and key not in supplied:
                raise self.entry.error(f"{self.name} needs the argument {key!r}.")

    def argument(self, key: str, entry: Entry) -> Any:
        """One argument as the constructor takes it."""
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
            with entry.blamed():
                value = self.registry.check_argument(self.name, key, written)
        except PydanticUserError:  # it has no check for NumPy's dtypes, so the function makes its own
            return written
        if _has_flag_as_number(written, value):
            raise entry.wrong_type(f"{key} of {self.name}", "a number")
        if isinstance(written, int) and isinstance(value, float):  # as in Python, where arange(3) is not arange(3.0)
            return written
        # Of the types that NumPy calls arrays, complex is the first to take a number.
        return written if takes_arrays(annotation) else value


def takes_arrays(annotation: object) -> bool:
    """Whether an annotation holds `ArrayLike`: a union with complex in it, or from NumPy 2.5 an alias that hides it."""
    return mentions(annotation, complex) or mentions(annotation, ArrayLike)


def takes_schedule(annotation: object) -> bool:
    """Whether an argument may be a function of the number of updates."""
    return any(each in (Schedule, Callable[[int], float]) for each in (annotation, *get_args(annotation)))


def read_initializer(entry: Entry) -> Initializer:
    """A component, or else a number or a list of them."""
    if isinstance(entry.value, str | dict):
        return Component(entry, INITIALIZERS).build()
    with entry.blamed():
        return as_initializer(entry.plain())  # type: ignore[arg-type]


def name_and_arguments(entry: Entry, kind: str) -> tuple[str, dict[str, Entry]]:
    """The two parts of a component, unchecked."""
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


def _has_flag_as_number(written: object, value: object) -> bool:
    """Whether checking turned `true` into 1, which nobody means by `units: true`."""
    if isinstance(written, list) and isinstance(value, list | tuple):
        return any(map(_has_flag_as_number, written, value))
    return isinstance(written, bool) and not isinstance(value, bool)
