"""A layer or loss: a component some of whose arguments are tensors."""

import re
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Any, get_args, get_origin

from fei.config.component import Component, takes_arrays
from fei.config.syntax.entry import Entry
from fei.graph.core import FUNCTIONS, Symbol
from fei.graph.naming import scope
from fei.registry import mentions, parameters_of

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SLICE = re.compile(r" *(-?\d{1,18})? *: *(-?\d{1,18})? *(?:: *(-?\d{1,18})? *)?")


class Call(Component[Any]):
    """Where an argument may be a tensor, text names one, which `find` looks up."""

    def __init__(self, entry: Entry, options: Collection[str], find: Callable[[Entry], Symbol]) -> None:
        self.find = find
        super().__init__(entry, FUNCTIONS, options)

    def check_complete(self, supplied: Collection[str] = ()) -> None:
        super().check_complete([*(each.name for each in self.open_inputs()), "name"])

    def open_inputs(self) -> list[Parameter]:
        """The parameters that `inputs` fill, in order."""
        return [each for each in input_parameters(self.constructor) if each.name not in self.arguments]

    def inputs_needed(self) -> int:
        """How many inputs it cannot do without."""
        return sum(each.default is each.empty for each in self.open_inputs())

    def argument(self, key: str, entry: Entry) -> Any:
        annotation = self.parameters[key].annotation if key in self.parameters else Any
        if (self.name, key) == ("index", "key"):
            return tuple(map(self._index, entry.as_items()))
        if not mentions(annotation, Symbol) and key not in [each.name for each in input_parameters(self.constructor)]:
            return super().argument(key, entry)
        if bool in get_args(annotation) and (word := str(entry.value).lower()) in _FLAGS:
            return _FLAGS[word]
        has_names = any(isinstance(each.value, str) for each in entry.leaves())
        if entry.value is None or not (has_names or takes_arrays(annotation)):
            return super().argument(key, entry)
        return self._tensors(key, entry)

    def apply(self, inputs: Sequence[object], name: str | None) -> Any:
        """Make the call. A function that takes no name, such as a whole network, gets the name as its scope."""
        values, rest, given = dict(self.arguments), list(inputs), len(inputs)
        every, spread = parameters_of(self.constructor).values(), []
        for each in self.open_inputs():
            if not rest and each.default is each.empty:
                message = f"{self.name} takes {self.inputs_needed()} inputs, but has {given}."
                raise self.entry.error(f"{message} List them in `inputs`, or give the argument {each.name!r}.")
            if each.kind is each.VAR_POSITIONAL:
                spread, rest = rest, []
            elif rest and get_origin(each.annotation) in (Sequence, list):
                values[each.name], rest = rest, []
            elif rest:
                values[each.name] = rest.pop(0)
        if rest:
            taken = len(self.open_inputs())
            raise self.entry.error(f"{self.name} cannot be used here: it is given {given} inputs, and takes {taken}.")
        by_position = [x for x in every if x.kind is x.POSITIONAL_ONLY or (spread and x.kind < x.VAR_POSITIONAL)]
        positional = [*(values.pop(each.name, each.default) for each in by_position), *spread]
        with self.entry.blamed():
            if "name" in self.parameters and (name or self.parameters["name"].default is Parameter.empty):
                return self.constructor(*positional, **values, name=name)
            if name is None:
                return self.constructor(*positional, **values)
            with scope(name):
                return self.constructor(*positional, **values)

    def _tensors(self, key: str, entry: Entry) -> Any:
        if isinstance(entry.value, dict):
            raise entry.wrong_type(f"{key} of {self.name}", "numbers, or the name of a tensor")
        if isinstance(entry.value, list):
            return [self._tensors(key, each) for each in entry.value]
        return self.find(entry) if isinstance(entry.value, str) else entry.value

    def _index(self, entry: Entry) -> Any:
        """One axis of `x[...]`, where text may also be a slice."""
        if entry.value == "...":
            return ...
        if isinstance(entry.value, str) and (found := _SLICE.fullmatch(entry.value)):
            return slice(*(None if part is None else int(part) for part in found.groups()))
        return self._tensors("key", entry)


def input_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """Those that are not keyword-only and hold tensors, not sizes. Without annotations, that is the first."""
    positional = [each for each in parameters_of(function).values() if each.kind < each.KEYWORD_ONLY]
    found = [each for each in positional if mentions(each.annotation, Symbol) and not _is_size(each.annotation)]
    if positional and positional[0].annotation is Any:
        return [each for each in positional if each in (positional[0], *found) or _is_open(each)]
    return found


def _is_size(annotation: object) -> bool:
    return mentions(annotation, int) | mentions(annotation, float) and not takes_arrays(annotation)


def _is_open(parameter: Parameter) -> bool:
    return parameter.annotation is Any and parameter.default is parameter.empty
