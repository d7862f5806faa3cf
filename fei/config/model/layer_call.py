"""The call to a layer or loss function: a component with tensor arguments."""

import re
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Any, get_args, get_origin

from fei.config.component import Component, takes_arrays
from fei.config.syntax.entry import ConfigEntry
from fei.graph.core import FUNCTIONS, Symbol
from fei.graph.naming import scope
from fei.registry import mentions, parameters_of

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SLICE = re.compile(r" *(-?\d{1,18})? *: *(-?\d{1,18})? *(?:: *(-?\d{1,18})? *)?")


class LayerCall(Component[Any]):
    """A call to a graph function. A string given for a tensor argument is a tensor name, which `find` resolves."""

    def __init__(self, entry: ConfigEntry, options: Collection[str], find: Callable[[ConfigEntry], Symbol]) -> None:
        self.find = find
        super().__init__(entry, FUNCTIONS, options)

    def check_complete(self, supplied: Collection[str] = ()) -> None:
        super().check_complete([*(param.name for param in self.open_inputs()), "name"])

    def open_inputs(self) -> list[Parameter]:
        """The tensor parameters not given as arguments, which `inputs` fills in order."""
        return [param for param in input_parameters(self.constructor) if param.name not in self.arguments]

    def inputs_needed(self) -> int:
        """The number of required inputs."""
        return sum(param.default is param.empty for param in self.open_inputs())

    def argument(self, key: str, entry: ConfigEntry) -> Any:
        annotation = self.parameters[key].annotation if key in self.parameters else Any
        if (self.name, key) == ("index", "key"):
            return tuple(map(self._index, entry.as_items()))
        if not mentions(annotation, Symbol) and key not in [param.name for param in input_parameters(self.constructor)]:
            return super().argument(key, entry)
        if bool in get_args(annotation) and (word := str(entry.value).lower()) in _BOOLEANS:
            return _BOOLEANS[word]
        has_names = any(isinstance(leaf.value, str) for leaf in entry.leaves())
        if entry.value is None or not (has_names or takes_arrays(annotation)):
            return super().argument(key, entry)
        return self._tensors(key, entry)

    def apply(self, inputs: Sequence[object], name: str | None) -> Any:
        """Call the function. One with no `name` parameter, such as a zoo network, runs in a scope of that name."""
        values, rest, given = dict(self.arguments), list(inputs), len(inputs)
        params, variadic = parameters_of(self.constructor).values(), []
        for param in self.open_inputs():
            if not rest and param.default is param.empty:
                message = f"{self.name} takes {self.inputs_needed()} inputs, but has {given}."
                raise self.entry.error(f"{message} List them in `inputs`, or give the argument {param.name!r}.")
            if param.kind is param.VAR_POSITIONAL:
                variadic, rest = rest, []
            elif rest and get_origin(param.annotation) in (Sequence, list):
                values[param.name], rest = rest, []
            elif rest:
                values[param.name] = rest.pop(0)
        if rest:
            accepted = len(self.open_inputs())
            raise self.entry.error(
                f"{self.name} cannot be used here: it is given {given} inputs, and takes {accepted}."
            )
        by_position = [p for p in params if p.kind is p.POSITIONAL_ONLY or (variadic and p.kind < p.VAR_POSITIONAL)]
        positional = [*(values.pop(param.name, param.default) for param in by_position), *variadic]
        with self.entry.locate_errors():
            if "name" in self.parameters and (name or self.parameters["name"].default is Parameter.empty):
                return self.constructor(*positional, **values, name=name)
            if name is None:
                return self.constructor(*positional, **values)
            with scope(name):
                return self.constructor(*positional, **values)

    def _tensors(self, key: str, entry: ConfigEntry) -> Any:
        if isinstance(entry.value, dict):
            raise entry.wrong_type(f"{key} of {self.name}", "numbers, or the name of a tensor")
        if isinstance(entry.value, list):
            return [self._tensors(key, item) for item in entry.value]
        return self.find(entry) if isinstance(entry.value, str) else entry.value

    def _index(self, entry: ConfigEntry) -> Any:
        """Parse one axis of `x[...]`: a number, a slice, an ellipsis or a tensor name."""
        if entry.value == "...":
            return ...
        if isinstance(entry.value, str) and (match := _SLICE.fullmatch(entry.value)):
            return slice(*(None if part is None else int(part) for part in match.groups()))
        return self._tensors("key", entry)


def input_parameters(function: Callable[..., Any]) -> list[Parameter]:
    """A function's positional parameters that take tensors, not sizes. If it has no annotations, the first."""
    positional = [param for param in parameters_of(function).values() if param.kind < param.KEYWORD_ONLY]
    tensors = [param for param in positional if mentions(param.annotation, Symbol) and not _is_size(param.annotation)]
    if positional and positional[0].annotation is Any:
        return [param for param in positional if param in (positional[0], *tensors) or _is_untyped_and_required(param)]
    return tensors


def _is_size(annotation: object) -> bool:
    return mentions(annotation, int) | mentions(annotation, float) and not takes_arrays(annotation)


def _is_untyped_and_required(parameter: Parameter) -> bool:
    return parameter.annotation is Any and parameter.default is parameter.empty
