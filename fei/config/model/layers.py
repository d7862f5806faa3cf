"""Builds symbols from lists of layers, resolving names, branches, blocks, repeats and ties."""

from __future__ import annotations

import contextvars
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fei.config.component import name_and_arguments
from fei.config.model.blocks import Block, BlockLibrary, substitute
from fei.config.model.layer_call import LayerCall
from fei.config.syntax.entry import ConfigEntry
from fei.errors import suggest
from fei.graph.core import FUNCTIONS, Group, Symbol
from fei.graph.naming import scope, shared

OPTIONS = ("name", "inputs", "repeat", "tie")

_SOURCE_KINDS = ("variable", "constant")  # never the next layer's default input


@dataclass(eq=False)
class LayerSpec:
    """One item of a layer list, and its outputs once built.

    Its parameters are created inside `sharing`, so a tied layer that is built there reuses them.
    """

    entry: ConfigEntry
    kind: str
    written: dict[str, ConfigEntry]
    name: str | None
    previous: LayerSpec | None
    scope: LayerScope
    results: list[Symbol] | None = None
    is_used: bool = False
    sharing: Callable[[Callable[[], list[Symbol]]], list[Symbol]] = field(
        default_factory=lambda: shared(lambda work: work())
    )
    original: LayerSpec | None = None


class LayerScope:
    """The layers of the model or of one use of a block. They are built in order, or earlier on first reference.

    `given` holds the tensors from outside, by name. `first` is the default input of the first layer.
    """

    def __init__(
        self, library: BlockLibrary, given: Mapping[str, Symbol], first: list[Symbol], prefix: str = ""
    ) -> None:
        self.library, self.given, self.first, self.prefix = library, given, first, prefix
        self.top = self.caller = self
        self.passed: set[ConfigEntry] = set()  # block arguments, whose names resolve in the caller's scope
        self.times = 1  # the product of the enclosing repeats
        self.layers: list[LayerSpec] = []
        self.named: dict[str, LayerSpec] = {}
        self._building: list[LayerSpec] = []
        self._context = contextvars.copy_context()  # keeps this name scope for layers built out of order

    def build(self, entries: list[ConfigEntry], arguments: Mapping[str, ConfigEntry]) -> None:
        """Build every layer of a list."""
        previous, counts = None, Counter[str]()
        for item in entries:
            entry = substitute(item, arguments, self.library.count)
            kind, written = name_and_arguments(entry, "layer")
            if kind not in self.library.blocks and kind not in FUNCTIONS:
                advice = suggest(kind, [*self.library.blocks, *sorted(FUNCTIONS)])
                raise entry.error(f"there is no layer or block named {kind!r:.80}. {advice}")
            written = {key: value for key, value in written.items() if key not in OPTIONS or value.value is not None}
            name = written["name"].as_str("name") if "name" in written else None
            if name is None and kind in self.library.blocks:
                name = f"{kind}{counts[kind]}"
                counts[kind] += 1
            if name in self.named:
                first = self.named[name].entry.location
                raise entry.error(f"two layers are named {name!r:.80}; the first is at {first}")
            if name in self.given and (self is not self.top or name in self.library.fed):
                raise entry.error(f"{name!r:.80} is already the name of an input or label.")
            self.layers.append(layer := LayerSpec(entry, kind, written, name, previous, self))
            if name is not None:
                self.named[name] = layer
            previous = previous if kind in _SOURCE_KINDS else layer
        for layer in self.layers:
            self._results(layer)

    def ends(self) -> list[LayerSpec]:
        """The layers whose outputs no other layer consumes."""
        return [layer for layer in self.layers if not layer.is_used and layer.kind not in _SOURCE_KINDS]

    def check_used(self) -> None:
        """Raise for an unused variable or constant, which was meant to be some layer's input."""
        for layer in self.layers:
            if layer.kind in _SOURCE_KINDS and not layer.is_used:
                raise layer.entry.error(f"nothing uses this {layer.kind}. Name it in a layer's `inputs` or arguments.")

    def tensor(self, entry: ConfigEntry) -> Symbol:
        """Resolve a name: a layer, a numbered output (`name:1`), a tensor inside a layer, or one from outside."""
        if entry in self.passed:
            return self.caller.tensor(entry)
        name = entry.as_str("the name of a tensor")
        known: list[str] = []
        for owner_scope in dict.fromkeys([self, self.top]):
            owners = [prefix for prefix in _prefixes(name) if prefix in owner_scope.named]
            if owners:
                tensors = owner_scope._tensors_of(owner_scope.named[owners[0]], name)
                if name in tensors:
                    return tensors[name]
                known += tensors
            if name in owner_scope.given:
                return owner_scope.given[name]
            known += [*owner_scope.named, *owner_scope.given]
        raise entry.error(f"there is no tensor named {name!r:.80}. {suggest(name, known)}")

    def inputs(self, entry: ConfigEntry) -> list[Any]:
        """Resolve a layer's `inputs`. Numbers are passed through."""
        return [item.value if isinstance(item.value, int | float) else self.tensor(item) for item in entry.as_items()]

    def _tensors_of(self, layer: LayerSpec, wanted: str) -> dict[str, Symbol]:
        results = self._results(layer)
        tensors = {f"{layer.name}:{i}": result for i, result in enumerate(results)} | {str(layer.name): results[0]}
        if wanted not in tensors:
            stem = f"{self.prefix}{(layer.original or layer).name}."
            internals = Group({str(i): result for i, result in enumerate(results)}).get_internals()
            tensors |= {
                f"{layer.name}.{key[len(stem) :]}": tensor for key, tensor in internals.items() if key.startswith(stem)
            }
            if layer.original:  # a tied layer reuses the original's inner names, so only parameters are unambiguous
                tensors = {
                    key: tensor for key, tensor in tensors.items() if tensor in set(results) or not tensor.node.inputs
                }
        if wanted in tensors and (
            tensors[wanted] in set(results) or tensors[wanted].node.inputs
        ):  # not merely a parameter
            layer.is_used = True
        return tensors

    def _results(self, layer: LayerSpec) -> list[Symbol]:
        if layer.results is None:
            if layer in self._building:
                cycle = [*self._building[self._building.index(layer) :], layer]
                names = " <- ".join(spec.name or spec.kind for spec in cycle)
                raise self._building[-1].entry.error(f"the layers form a cycle: {names:.300}. Check their `inputs`.")
            self._building.append(layer)
            layer.results = self._build_layer(layer)
            self._building.pop()
        return layer.results

    def _build_layer(self, layer: LayerSpec) -> list[Symbol]:
        owner = self._tied_to(layer)
        written = layer.written
        count = written["repeat"].as_int("repeat", 0) if "repeat" in written else 1
        self.library.charge(layer.entry, layer.kind, written, count, self.times)
        entry = replace(layer.entry, value={layer.kind: replace(layer.entry, value=written)})
        block = self.library.blocks.get(layer.kind)
        call = None if block else LayerCall(entry, OPTIONS, self.tensor)
        if "inputs" in written:
            inputs = self.inputs(written["inputs"])
        else:
            inputs = self._default_inputs(layer) if call is None or call.inputs_needed() else []

        def work() -> list[Symbol]:
            results = inputs[:1]
            for index in range(count):
                name = f"{owner.name}.{index}" if owner.name and "repeat" in written else owner.name
                operands = [*results, *inputs[len(results) :]] if block else [*results[:1], *inputs[1:]]
                if call:
                    results = list(_flatten(call.apply(operands, name), layer))
                elif block:
                    results = self._build_block(
                        block, layer, operands, f"{owner.scope.prefix}{name}.", str(name), count
                    )
            return list(_flatten(results, layer))

        return owner.scope._context.copy().run(owner.sharing, work)

    def _default_inputs(self, layer: LayerSpec) -> list[Symbol]:
        if layer.previous is not None:
            layer.previous.is_used = True
            return self._results(layer.previous)[:1]
        if len(self.first) != 1:
            raise layer.entry.error(f"there are {len(self.first)} inputs, so say which {layer.kind} takes in `inputs`.")
        return self.first

    def _tied_to(self, layer: LayerSpec) -> LayerSpec:
        """The layer whose parameters this one uses. A tied layer also inherits the arguments that it omits."""
        if (tie := layer.written.get("tie")) is None:
            return layer
        tie_scope = self
        while tie in tie_scope.passed:
            tie_scope = tie_scope.caller
        name, named = tie.as_str("tie"), tie_scope.top.named | tie_scope.named
        if name not in named:
            raise tie.error(f"there is no layer named {name!r:.80} to tie to. {suggest(name, named)}")
        other = named[name]
        if other.kind != layer.kind:
            raise tie.error(f"{layer.kind} cannot be tied to {name}, which is a {other.kind}.")
        other.scope._results(other)
        inherited = {key: value for key, value in other.written.items() if key not in ("name", "inputs")}
        layer.written, layer.original = inherited | layer.written, other.original or other
        repeats = [spec.written["repeat"].value if "repeat" in spec.written else None for spec in (layer, other)]
        if repeats[0] != repeats[1]:
            raise tie.error(f"a layer that is tied to {name} must have the same `repeat`.")
        return layer.original

    def _build_block(
        self, block: Block, layer: LayerSpec, inputs: list[Any], prefix: str, name: str, count: int
    ) -> list[Symbol]:
        written = {key: entry for key, entry in layer.written.items() if key not in OPTIONS}
        arguments = block.bind(written, len(inputs), layer.entry, self.library.count)
        with self.library.inside(block, layer.entry), scope(name):
            inner = LayerScope(self.library, dict(zip(block.inputs, inputs, strict=True)), inputs[:1], prefix)
            inner.top, inner.caller, inner.times = self.top, self, self.times * count
            inner.passed = {leaf for entry in written.values() for leaf in entry.leaves()}
            inner.build(block.layers, arguments)
        if block.outputs:
            return [inner.tensor(entry) for entry in block.outputs]
        inner.check_used()
        ends = inner.ends()
        if len(ends) != 1:
            message = f"the block {block.name} ends in {len(ends)} layers that nothing takes."
            raise (ends[0] if ends else layer).entry.error(f"{message} Join them, or give the block `outputs`.")
        return inner._results(ends[0])


def _prefixes(name: str) -> list[str]:
    """`a.b:1`, `a.b` and `a`: the layers that a name may belong to, longest first."""
    return [name, *(name[:i] for i in reversed(range(len(name))) if name[i] in ".:")]


def _flatten(result: object, layer: LayerSpec) -> Iterator[Symbol]:
    if isinstance(result, Symbol):
        yield result
    elif isinstance(result, list | tuple | Mapping) and result:
        parts = result.values() if isinstance(result, Mapping) else result
        yield from itertools.chain.from_iterable(_flatten(part, layer) for part in parts)
    else:
        raise layer.entry.error(f"{layer.kind} gives no tensor, so it cannot be a layer.")
