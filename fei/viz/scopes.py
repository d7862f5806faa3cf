"""Derives scopes from layer names, and chooses which scopes a drawing collapses."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate, count, takewhile
from typing import Literal, TypeAlias

from fei.errors import BadArgument, suggest
from fei.graph.core import Node
from fei.graph.naming import user_line
from fei.viz.bodies import Port, Region
from fei.viz.imported import Scope
from fei.viz.labels import op_key
from fei.viz.model_info import ModelInfo

Depth: TypeAlias = int | Literal["auto"] | None
ScopeGroup: TypeAlias = tuple[Scope, ...]  # collapsed scopes in one box: one, or consecutive equal ones

MAX_AUTO_BOXES = 24  # about as many as are legible on one page
_MAX_BOXES = 36  # a drawing may grow to this before it gives up a skip connection or is cut into parts
_PARTS = 12


class ScopeTree:
    """The nested scopes of a model. `places` maps each node to its scope and its name within that scope.

    `modules` holds the module of each imported node. With `cuts_long_scopes`, a scope that has too many members for one
    page gets the inner scopes "part1", "part2" and so on. `regions` holds the scopes that are loops or conditionals.
    """

    def __init__(
        self,
        model: ModelInfo,
        layers: list[Node],
        weights: Collection[Node],
        users: Mapping[Node, list[Node]],
        modules: Mapping[Node, Scope],
        cuts_long_scopes: bool,
    ) -> None:
        self._model, self._layers, self._weights, self._users = model, dict.fromkeys(layers), weights, users
        self._modules = modules
        paths = {
            node: (*modules[node], node.op.title) if node in modules else _split_name(model.graph.names[node])
            for node in layers
            if node not in model.kinds
        }
        self._enclose(paths)
        for node, path in paths.items():
            # A node between two layers of an inner scope is drawn in it, or that scope would be part of a cycle.
            before = [paths.get(x.node, ())[:-1] for x in node.inputs if x.node in self._layers]
            after = [paths[user][:-1] for user in users[node] if user in paths]
            scope = _common_scope(before + after)
            is_free = node not in modules and node not in model.bodies.regions and not isinstance(node.op, Port)
            if is_free and before and after and scope[: len(path) - 1] == path[:-1]:
                paths[node] = (*scope, path[-1])
        self._place(paths)
        if cuts_long_scopes and self._box_count(expanded := self._auto_expand(with_example=False)) > _MAX_BOXES:
            self._place(self._with_parts(paths, expanded))

    def _enclose(self, paths: dict[Node, Scope]) -> None:
        """Gives each loop and conditional a scope, which holds its bodies and then its own node."""
        bodies, own = self._model.bodies, dict(paths)
        exits = {region: node for node, region in bodies.regions.items()}
        scopes: dict[Region, Scope] = {}
        taken = {own[node][:end] for node in own if node not in bodies.parts for end in range(1, len(own[node]))}

        def inside(node: Node) -> Scope:
            if node not in bodies.parts:
                return own[node]
            region, name = bodies.parts[node][-1]
            if isinstance(node.op, Port):
                return *scopes[region], self._model.graph.names[node]
            shared = _common_scope([own[node][:-1], own[exits[region]]])
            return *scopes[region], *filter(None, [name]), *own[node][len(shared) :]

        for node, region in reversed(bodies.regions.items()):  # an outer one comes after those within it
            *outer, name = inside(node)
            choices = ((*outer, f"{name}#{number}" if number > 1 else name) for number in count(1))
            scopes[region] = next(scope for scope in choices if scope not in taken)
            taken.add(scopes[region])
        for node in paths:
            paths[node] = (*scopes[bodies.regions[node]], "outputs") if node in bodies.regions else inside(node)

    def _place(self, paths: Mapping[Node, Scope]) -> None:
        model, names, users, weights = self._model, self._model.graph.names, self._users, self._weights
        sizes = Counter(path[:end] for path in paths.values() for end in range(1, len(path)))
        self.regions: dict[Scope, Region] = {}
        self.places: dict[Node, tuple[Scope, str]] = {}
        self._contents: defaultdict[Scope, list[Node]] = defaultdict(list)
        for node, path in paths.items():
            # A scope with a single node is treated as part of that node's name.
            end = max((end for end in range(1, len(path)) if sizes[path[:end]] > 1), default=0)
            if (parts := model.bodies.parts.get(node)) and parts[-1].name in path[end:-1]:
                end = path.index(parts[-1].name, end) + 1
            if node in self._modules:
                name = ".".join(path[end:-1]) or path[-1]
            else:
                name = ("/" if "/" in names[node] else ".").join(path[end:]) if end else names[node]
            self.places[node] = path[:end], name
            if region := model.bodies.regions.get(node):
                self.regions[path[:-1]] = region
            for level in range(1, end + 1):
                self._contents[path[:level]].append(node)
        for node in reversed(model.graph.nodes):
            if node not in self.places:
                # Inputs stay outside. A weight goes in the innermost scope that holds all its users.
                scope = _common_scope([self.places[user][0] for user in users[node] if node in weights])
                name = names[node].removeprefix("".join(f"{part}." for part in scope))
                self.places[node] = scope, name or names[node]
        self._signatures = {scope: tuple(map(self._signature, nodes)) for scope, nodes in self._contents.items()}

    def _with_parts(self, paths: Mapping[Node, Scope], expanded: set[Scope]) -> dict[Node, Scope]:
        """Returns the paths with a part inserted after each expanded scope that has too many boxes."""
        groups, result = self._group(expanded, merge_repeats=True), dict(paths)
        for scope in sorted({(), *expanded}, key=len, reverse=True):
            level = len(scope)
            members: defaultdict[object, list[Node]] = defaultdict(list)
            for node in self._contents[scope] if scope else paths:
                child = self.places[node][0][: level + 1]
                members[node if child == scope else child if child in expanded else groups[node]].append(node)
            for parts, nodes in self._parts(list(members.values())):
                result |= {node: (*scope, *parts, *result[node][level:]) for node in nodes}
        return result

    def _parts(self, members: list[list[Node]], path: Scope = ()) -> Iterator[tuple[Scope, list[Node]]]:
        """Yields each member with the nested parts that hold it."""
        if len(members) <= MAX_AUTO_BOXES:
            yield from ((path, nodes) for nodes in members)
            return
        for number, part in enumerate(self._cut(members), 1):
            yield from self._parts(part, (*path, f"part{number}"))

    def _cut(self, members: list[list[Node]]) -> list[list[list[Node]]]:
        """Cuts a sequence of boxes into runs of similar length, where the fewest tensors cross."""
        position = {node: i for i, nodes in enumerate(members) for node in nodes}
        changes = [0] * (len(members) + 1)
        for node, i in position.items():
            changes[i + 1] += 1
            changes[max([i, *(position.get(user, i) for user in self._users[node])]) + 1] -= 1
        crossing = list(accumulate(changes))
        has_weights = [any(x.node in self._weights for node in nodes for x in node.inputs) for nodes in members]
        length, start, parts = max(8, len(members) // _PARTS), 0, []
        while start < len(members):
            ends = range(start + length // 2, min(start + length * 3 // 2 + 1, len(members) - 1))
            choices = [(crossing[i], not has_weights[i], abs(i - start - length), i) for i in ends]
            end = min(choices)[-1] if len(members) - start > length * 3 // 2 else len(members)
            parts.append(members[start:end])
            start = end
        return parts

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

        contents = self._contents
        # A scope around nearly the whole model is always expanded.
        outer = {scope for scope, nodes in contents.items() if len(nodes) > 0.8 * len(self._layers)}
        # An imported module with no others inside it is one layer, however many operators it was exported as.
        parents = {module[:end] for module in self._modules.values() for end in range(len(module))}
        modules = {scope: self._modules.get(nodes[0], ()) for scope, nodes in contents.items()}
        blocks = [scope for scope in contents if modules[scope][-1:] != scope[-1:] or modules[scope] in parents]
        if with_example and (skip := next(filter(self._is_skip_connection, self._layers), None)):
            block = self.places[skip][0]
            around = outer | {block[:end] for end in range(1, len(block) + 1)}
            whole = around | {scope for scope in blocks if block and scope[: len(block)] == block}
            if self._box_count(whole) <= MAX_AUTO_BOXES:
                outer = whole
            elif self._box_count(around) <= _MAX_BOXES:
                outer = around
        levels = range(max(map(len, contents), default=0), 0, -1)
        choices = (outer | {scope for scope in blocks if len(scope) <= level} for level in levels)
        expanded = next((choice for choice in choices if self._box_count(choice) <= MAX_AUTO_BOXES), outer)
        # If there is room, expand the first repeated block as an example of the others.
        titles = {scope: tuple(node.op.title for node in contents[scope]) for scope in blocks}
        repeats = Counter(titles.values())
        shown = {titles.get(scope) for scope in expanded}
        repeated = [s for s in self._collapsed(expanded) if s in titles and repeats[titles[s]] > 1]
        example = set([scope for scope in repeated if titles[scope] not in shown][:1] if with_example else [])
        return expanded | example if self._box_count(expanded | example) <= MAX_AUTO_BOXES else expanded

    def _box_count(self, expanded: set[Scope]) -> int:
        groups = self._group(expanded, merge_repeats=True)
        return len({groups[node] or node for node in self._layers})

    def _is_skip_connection(self, node: Node) -> bool:
        """Whether a node adds a tensor to something that was computed from it."""
        if op_key(node) not in ("add", "sum", "elemwiseadd") or len({self._model.shape(x) for x in node.inputs}) > 1:
            return False
        sources = sorted({x.node for x in node.inputs if x.node in self._layers}, key=lambda source: source.serial)
        if len(sources) != 2 or not self._model.is_float(node.outputs[0]):
            return False
        reached: set[Node] = set()
        pending = sources[:1]
        while pending:
            users = {user for user in self._users[pending.pop()] if user.serial < node.serial} - reached
            reached |= users
            pending += [user for user in users if user in self._layers]
        return sources[1] in reached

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
        consumers = {user for node in earlier for user in self._users[node] if user in self._layers} - earlier
        return bool(consumers) and consumers <= set(self._contents[scope])

    def _signature(self, node: Node) -> tuple[object, ...]:
        model = self._model
        kinds = [(model.kinds[x.node], model.shape(x)) for x in node.inputs if x.node in model.parameters]
        return node.op.title, model.shape(node.outputs[0]), kinds


def _split_name(name: str) -> Scope:
    """Splits a name at its slashes, or at its dots if it has no slash."""
    return tuple(filter(None, name.split("/" if "/" in name else "."))) or (name,)


def _common_scope(scopes: list[Scope]) -> Scope:
    """Returns the longest common prefix of some scopes."""
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*scopes, strict=False))
    return tuple(parts[0] for parts in shared)
