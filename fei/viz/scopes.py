"""Derives scopes from layer names, and chooses which scopes a drawing collapses."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Literal, TypeAlias

from fei.errors import BadArgument, suggest
from fei.graph.core import Node
from fei.graph.naming import user_line
from fei.viz.model_info import ModelInfo

Depth: TypeAlias = int | Literal["auto"] | None
Scope: TypeAlias = tuple[str, ...]
ScopeGroup: TypeAlias = tuple[Scope, ...]  # collapsed scopes in one box: one, or consecutive equal ones

MAX_AUTO_BOXES = 24  # about as many as are legible on one page


class ScopeTree:
    """The nested scopes of a model. `places` maps each node to its scope and its name within that scope."""

    def __init__(
        self, model: ModelInfo, layers: list[Node], weights: Collection[Node], users: Mapping[Node, list[Node]]
    ) -> None:
        self._model, self._layers, self._users = model, layers, users
        names = model.graph.names
        paths = {node: _split_name(names[node]) for node in layers if node not in model.kinds}
        sizes = Counter(path[:end] for path in paths.values() for end in range(1, len(path)))
        self.places: dict[Node, tuple[Scope, str]] = {}
        self._contents: defaultdict[Scope, list[Node]] = defaultdict(list)
        for node, path in paths.items():
            # A scope with a single node is treated as part of that node's name.
            end = max((end for end in range(1, len(path)) if sizes[path[:end]] > 1), default=0)
            self.places[node] = path[:end], _local_name(names[node], path, end)
            for level in range(1, end + 1):
                self._contents[path[:level]].append(node)
        for node in reversed(model.graph.nodes):
            if node not in self.places:
                # Inputs stay outside. A weight goes in the innermost scope that holds all its users.
                scope = _common_scope([self.places[user][0] for user in users[node] if node in weights])
                name = names[node].removeprefix("".join(f"{part}." for part in scope))
                self.places[node] = scope, name or names[node]
        self._signatures = {scope: tuple(map(self._signature, nodes)) for scope, nodes in self._contents.items()}

    def collapse(self, depth: Depth, expand: Collection[str]) -> dict[Node, ScopeGroup]:
        """Returns the group of collapsed scopes that contains each node. It is empty for a visible node."""
        if depth == "auto":
            expanded = self._auto_expand(with_example=not expand)
        else:
            expanded = {scope for scope in self._contents if depth is None or len(scope) < depth}
        by_name = {separator.join(scope): scope for scope in self._contents for separator in "/."}
        for name in expand:
            if (chosen := by_name.get(str(name).strip("/"))) is None:
                known = [".".join(scope) for scope in self._contents]
                message = f"{name!r} in expand is not a scope. {suggest(str(name), known)}"
                raise BadArgument(message, location=user_line())
            expanded |= {scope for scope in self._contents if scope[: len(chosen)] == chosen[: len(scope)]}
        return self._group(expanded, merge_repeats=depth == "auto")

    def _auto_expand(self, with_example: bool) -> set[Scope]:
        """Returns the scopes to expand so that the drawing has at most `MAX_AUTO_BOXES` boxes, if possible."""

        def fits(expanded: set[Scope]) -> bool:
            groups = self._group(expanded, merge_repeats=True)
            return len({groups[node] or node for node in self._layers}) <= MAX_AUTO_BOXES

        contents = self._contents
        # A scope around nearly the whole model is always expanded.
        outer = {scope for scope, nodes in contents.items() if len(nodes) > 0.8 * len(self._layers)}
        levels = range(max(map(len, contents), default=0), 0, -1)
        choices = (outer | {scope for scope in contents if len(scope) <= level} for level in levels)
        expanded = next(filter(fits, choices), outer)
        # If there is room, expand the first repeated block as an example of the others.
        titles = {scope: tuple(node.op.title for node in contents[scope]) for scope in self._collapsed(expanded)}
        repeats = Counter(titles.values())
        example = set([scope for scope in titles if repeats[titles[scope]] > 1][:1] if with_example else [])
        return expanded | example if fits(expanded | example) else expanded

    def _collapsed(self, expanded: set[Scope]) -> list[Scope]:
        """Returns the outermost scopes that are not expanded, in order."""
        children = (scope for scope in self._contents if len(scope) == 1 or scope[:-1] in expanded)
        return [scope for scope in children if scope not in expanded]

    def _group(self, expanded: set[Scope], merge_repeats: bool) -> dict[Node, ScopeGroup]:
        groups: list[ScopeGroup] = []
        for scope in self._collapsed(expanded):
            if merge_repeats and groups and self._repeats(groups[-1][-1], scope):
                groups[-1] += (scope,)
            else:
                groups.append((scope,))
        group_of = {scope: group for group in groups for scope in group}
        return {
            node: next((group_of[scope[:end]] for end in range(1, len(scope) + 1) if scope[:end] in group_of), ())
            for node, (scope, _) in self.places.items()
        }

    def _repeats(self, before: Scope, scope: Scope) -> bool:
        """Whether a scope has the same structure as the one before it, and is that scope's only consumer."""
        if before[:-1] != scope[:-1] or self._signatures[before] != self._signatures[scope]:
            return False
        earlier = set(self._contents[before])
        consumers = {user for node in earlier for user in self._users[node]}.intersection(self._layers) - earlier
        return bool(consumers) and consumers <= set(self._contents[scope])

    def _signature(self, node: Node) -> tuple[object, ...]:
        model = self._model
        kinds = [(model.kinds[x.node], model.shape(x)) for x in node.inputs if x.node in model.parameters]
        return node.op.title, model.shape(node.outputs[0]), kinds


def _split_name(name: str) -> Scope:
    """Splits a name at its slashes, or at its dots if it has no slash."""
    return tuple(filter(None, name.split("/" if "/" in name else "."))) or (name,)


def _local_name(name: str, path: Scope, end: int) -> str:
    """Returns a name relative to its scope, without the `Conv_output_0` suffix of PyTorch's exports."""
    if "/" not in name:
        return ".".join(path[end:]) if end else name
    if not re.search(r".+_output_\d+$", name):
        return "/".join(path[end:]) if end else name
    return "/".join(path[end:-1]) or path[-1].removesuffix("_output_0")


def _common_scope(scopes: list[Scope]) -> Scope:
    """Returns the longest common prefix of some scopes."""
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return tuple(parts[0] for parts in shared)
