"""Reads scopes from the names of layers, and chooses those that a drawing keeps closed."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Literal, TypeAlias

from fei.errors import BadArgument, suggest
from fei.graph.core import Node
from fei.graph.naming import user_line
from fei.viz.model_info import Model

Depth: TypeAlias = int | Literal["auto"] | None
Scope: TypeAlias = tuple[str, ...]
Run: TypeAlias = tuple[Scope, ...]  # closed scopes that share a box: one, or several alike in a row

# About as many boxes as can be read on one page.
PAGE = 24


class Scopes:
    """`places` holds each node's scope, and its name there."""

    def __init__(
        self, model: Model, layers: list[Node], weights: Collection[Node], users: Mapping[Node, list[Node]]
    ) -> None:
        self._model, self._layers, self._users = model, layers, users
        names = model.graph.names
        paths = {node: _split(names[node]) for node in layers if node not in model.kinds}
        sizes = Counter(path[:end] for path in paths.values() for end in range(1, len(path)))
        self.places: dict[Node, tuple[Scope, str]] = {}
        self._contents: defaultdict[Scope, list[Node]] = defaultdict(list)
        for node, path in paths.items():
            # A scope around one node is only part of its name.
            end = max((end for end in range(1, len(path)) if sizes[path[:end]] > 1), default=0)
            self.places[node] = path[:end], _short(names[node], path, end)
            for each in range(1, end + 1):
                self._contents[path[:each]].append(node)
        for node in reversed(model.graph.nodes):
            if node not in self.places:
                # Inputs stay outside. A weight goes in the innermost scope that holds all its users.
                scope = _common([self.places[user][0] for user in users[node] if node in weights])
                name = names[node].removeprefix("".join(f"{part}." for part in scope))
                self.places[node] = scope, name or names[node]
        self._looks = {scope: tuple(map(self._look, nodes)) for scope, nodes in self._contents.items()}

    def close(self, depth: Depth, expand: Collection[str]) -> dict[Node, Run]:
        """The closed scopes whose box holds each node, which are none for a node that is in view."""
        if depth == "auto":
            opened = self._fitting(shows_example=not expand)
        else:
            opened = {scope for scope in self._contents if depth is None or len(scope) < depth}
        by_name = {separator.join(scope): scope for scope in self._contents for separator in "/."}
        for name in expand:
            if (chosen := by_name.get(str(name).strip("/"))) is None:
                known = [".".join(scope) for scope in self._contents]
                message = f"{name!r} in expand is not a scope. {suggest(str(name), known)}"
                raise BadArgument(message, location=user_line())
            opened |= {scope for scope in self._contents if scope[: len(chosen)] == chosen[: len(scope)]}
        return self._runs(opened, joins=depth == "auto")

    def _fitting(self, shows_example: bool) -> set[Scope]:
        def fits(opened: set[Scope]) -> bool:
            runs = self._runs(opened, joins=True)
            return len({runs[node] or node for node in self._layers}) <= PAGE

        contents = self._contents
        # A scope around nearly the whole model is always opened.
        outer = {scope for scope, nodes in contents.items() if len(nodes) > 0.8 * len(self._layers)}
        levels = range(max(map(len, contents), default=0), 0, -1)
        choices = (outer | {scope for scope in contents if len(scope) <= level} for level in levels)
        opened = next(filter(fits, choices), outer)
        # With room to spare, the first block that has a twin shows what is inside the others.
        titles = {scope: tuple(node.op.title for node in contents[scope]) for scope in self._closed(opened)}
        twins = Counter(titles.values())
        example = {scope for scope in [each for each in titles if twins[titles[each]] > 1][:1] if shows_example}
        return opened | example if fits(opened | example) else opened

    def _closed(self, opened: set[Scope]) -> list[Scope]:
        """The outermost scopes that are not open, in order."""
        return [scope for scope in self._contents if scope not in opened and (len(scope) == 1 or scope[:-1] in opened)]

    def _runs(self, opened: set[Scope], joins: bool) -> dict[Node, Run]:
        runs: list[Run] = []
        for scope in self._closed(opened):
            if joins and runs and self._repeats(runs[-1][-1], scope):
                runs[-1] += (scope,)
            else:
                runs.append((scope,))
        run_of = {scope: run for run in runs for scope in run}
        return {
            node: next((run_of[scope[:end]] for end in range(1, len(scope) + 1) if scope[:end] in run_of), ())
            for node, (scope, _) in self.places.items()
        }

    def _repeats(self, before: Scope, scope: Scope) -> bool:
        """Whether a scope is just like the one before, and the only user of what that computes."""
        if before[:-1] != scope[:-1] or self._looks[before] != self._looks[scope]:
            return False
        earlier = set(self._contents[before])
        onward = {user for node in earlier for user in self._users[node]}.intersection(self._layers) - earlier
        return bool(onward) and onward <= set(self._contents[scope])

    def _look(self, node: Node) -> tuple[object, ...]:
        model = self._model
        kinds = [(model.kinds[x.node], model.shape(x)) for x in node.inputs if x.node in model.parameters]
        return node.op.title, model.shape(node.outputs[0]), kinds


def _split(name: str) -> Scope:
    """Scopes end in dots, or in slashes in a name that has any."""
    return tuple(filter(None, name.split("/" if "/" in name else "."))) or (name,)


def _short(name: str, path: Scope, end: int) -> str:
    """What is left of a name inside its scope. PyTorch's exports end in a part that only repeats the operator."""
    if "/" not in name:
        return ".".join(path[end:]) if end else name
    if not re.search(r".+_output_\d+$", name):
        return "/".join(path[end:]) if end else name
    return "/".join(path[end:-1]) or path[-1].removesuffix("_output_0")


def _common(scopes: list[Scope]) -> Scope:
    shared = scopes[0] if scopes else ()
    while any(scope[: len(shared)] != shared for scope in scopes):
        shared = shared[:-1]
    return shared
