"""Lists of layers as symbols: names and branches, blocks, repeats and ties."""

from __future__ import annotations

import contextvars
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fei.config.component import name_and_arguments
from fei.config.model.blocks import Block, Library, substituted
from fei.config.model.layer_call import Call
from fei.config.syntax.entry import Entry
from fei.errors import suggest
from fei.graph.core import FUNCTIONS, Group, Symbol
from fei.graph.naming import scope, shared

OPTIONS = ("name", "inputs", "repeat", "tie")

_ASIDE = ("variable", "constant")  # these stand beside the chain, so the next layer does not take them


@dataclass(eq=False)
class Layer:
    """One item of a list. Its parameters belong to `sharing`, so whatever runs in there again is tied to it."""

    entry: Entry
    kind: str
    written: dict[str, Entry]
    name: str | None
    before: Layer | None
    home: Scope
    results: list[Symbol] | None = None
    is_used: bool = False
    sharing: Callable[[Callable[[], list[Symbol]]], list[Symbol]] = field(
        default_factory=lambda: shared(lambda work: work())
    )
    original: Layer | None = None


class Scope:
    """The model's layers, or those of one use of a block. A layer is built when its turn comes or another needs it.

    `given` are the tensors from outside, by name, and `first` is what the first layer takes if it names no input.
    """

    def __init__(self, library: Library, given: Mapping[str, Symbol], first: list[Symbol], prefix: str = "") -> None:
        self.library, self.given, self.first, self.prefix = library, given, first, prefix
        self.top = self.caller = self
        self.passed: set[Entry] = set()  # arguments of the block, in which names are the caller's
        self.times = 1  # how often the repeats around this list will build it
        self.layers: list[Layer] = []
        self.named: dict[str, Layer] = {}
        self._building: list[Layer] = []
        self._context = contextvars.copy_context()  # a layer gets its own list's scope, whoever asks for it

    def build(self, entries: list[Entry], arguments: Mapping[str, Entry]) -> None:
        """Build every layer of a list."""
        before, counts = None, Counter[str]()
        for each in entries:
            entry = substituted(each, arguments, self.library.count)
            kind, written = name_and_arguments(entry, "layer")
            if kind not in self.library.blocks and kind not in FUNCTIONS:
                advice = suggest(kind, [*self.library.blocks, *sorted(FUNCTIONS)])
                raise entry.error(f"there is no layer or block named {kind!r:.80}. {advice}")
            written = {key: x for key, x in written.items() if key not in OPTIONS or x.value is not None}
            name = written["name"].as_text("name") if "name" in written else None
            if name is None and kind in self.library.blocks:
                name = f"{kind}{counts[kind]}"
                counts[kind] += 1
            if name in self.named:
                first = self.named[name].entry.location
                raise entry.error(f"two layers are named {name!r:.80}; the first is at {first}")
            if name in self.given and (self is not self.top or name in self.library.fed):
                raise entry.error(f"{name!r:.80} is already the name of an input or label.")
            self.layers.append(layer := Layer(entry, kind, written, name, before, self))
            if name is not None:
                self.named[name] = layer
            before = before if kind in _ASIDE else layer
        for layer in self.layers:
            self._results(layer)

    def ends(self) -> list[Layer]:
        """The layers that nothing takes."""
        return [each for each in self.layers if not each.is_used and each.kind not in _ASIDE]

    def check_used(self) -> None:
        """A variable that nothing names was meant to be an input of something."""
        for each in self.layers:
            if each.kind in _ASIDE and not each.is_used:
                raise each.entry.error(f"nothing uses this {each.kind}. Name it in a layer's `inputs` or arguments.")

    def tensor(self, entry: Entry) -> Symbol:
        """What a name stands for: a layer, its result `name:1`, something inside it, or a tensor from outside."""
        if entry in self.passed:
            return self.caller.tensor(entry)
        name = entry.as_text("the name of a tensor")
        known: list[str] = []
        for home in dict.fromkeys([self, self.top]):
            owners = [each for each in _prefixes(name) if each in home.named]
            if owners:
                inside = home._inside(home.named[owners[0]], name)
                if name in inside:
                    return inside[name]
                known += inside
            if name in home.given:
                return home.given[name]
            known += [*home.named, *home.given]
        raise entry.error(f"there is no tensor named {name!r:.80}. {suggest(name, known)}")

    def inputs(self, entry: Entry) -> list[Any]:
        """The tensors that `inputs` lists. A number stands for itself."""
        return [x.value if isinstance(x.value, int | float) else self.tensor(x) for x in entry.as_items()]

    def _inside(self, layer: Layer, wanted: str) -> dict[str, Symbol]:
        results = self._results(layer)
        found = {f"{layer.name}:{i}": each for i, each in enumerate(results)} | {str(layer.name): results[0]}
        if wanted not in found:
            stem = f"{self.prefix}{(layer.original or layer).name}."
            internals = Group({str(i): each for i, each in enumerate(results)}).get_internals()
            found |= {f"{layer.name}.{key[len(stem) :]}": x for key, x in internals.items() if key.startswith(stem)}
            if layer.original:  # the names inside a tied layer are its original's, so only parameters can be told
                found = {key: x for key, x in found.items() if x in set(results) or not x.node.inputs}
        if wanted in found and (found[wanted] in set(results) or found[wanted].node.inputs):  # not just its parameter
            layer.is_used = True
        return found

    def _results(self, layer: Layer) -> list[Symbol]:
        if layer.results is None:
            if layer in self._building:
                cycle = [*self._building[self._building.index(layer) :], layer]
                names = " <- ".join(each.name or each.kind for each in cycle)
                raise self._building[-1].entry.error(f"the layers form a cycle: {names:.300}. Check their `inputs`.")
            self._building.append(layer)
            layer.results = self._make(layer)
            self._building.pop()
        return layer.results

    def _make(self, layer: Layer) -> list[Symbol]:
        owner = self._tied_to(layer)
        written = layer.written
        count = written["repeat"].as_whole("repeat", 0) if "repeat" in written else 1
        self.library.charge(layer.entry, layer.kind, written, count, self.times)
        entry = replace(layer.entry, value={layer.kind: replace(layer.entry, value=written)})
        block = self.library.blocks.get(layer.kind)
        call = None if block else Call(entry, OPTIONS, self.tensor)
        if "inputs" in written:
            inputs = self.inputs(written["inputs"])
        else:
            inputs = self._previous(layer) if call is None or call.inputs_needed() else []

        def work() -> list[Symbol]:
            results = inputs[:1]
            for number in range(count):
                name = f"{owner.name}.{number}" if owner.name and "repeat" in written else owner.name
                taken = [*results, *inputs[len(results) :]] if block else [*results[:1], *inputs[1:]]
                if call:
                    results = list(_flat(call.apply(taken, name), layer))
                elif block:
                    results = self._use(block, layer, taken, f"{owner.home.prefix}{name}.", str(name), count)
            return list(_flat(results, layer))

        return owner.home._context.copy().run(owner.sharing, work)

    def _previous(self, layer: Layer) -> list[Symbol]:
        if layer.before is not None:
            layer.before.is_used = True
            return self._results(layer.before)[:1]
        if len(self.first) != 1:
            raise layer.entry.error(f"there are {len(self.first)} inputs, so say which {layer.kind} takes in `inputs`.")
        return self.first

    def _tied_to(self, layer: Layer) -> Layer:
        """The layer whose parameters this one uses. It also lends the arguments that are not given again."""
        if (tie := layer.written.get("tie")) is None:
            return layer
        home = self
        while tie in home.passed:
            home = home.caller
        name, named = tie.as_text("tie"), home.top.named | home.named
        if name not in named:
            raise tie.error(f"there is no layer named {name!r:.80} to tie to. {suggest(name, named)}")
        other = named[name]
        if other.kind != layer.kind:
            raise tie.error(f"{layer.kind} cannot be tied to {name}, which is a {other.kind}.")
        other.home._results(other)
        lent = {key: each for key, each in other.written.items() if key not in ("name", "inputs")}
        layer.written, layer.original = lent | layer.written, other.original or other
        repeats = [each.written["repeat"].value if "repeat" in each.written else None for each in (layer, other)]
        if repeats[0] != repeats[1]:
            raise tie.error(f"a layer that is tied to {name} must have the same `repeat`.")
        return layer.original

    def _use(self, block: Block, layer: Layer, inputs: list[Any], prefix: str, name: str, count: int) -> list[Symbol]:
        written = {key: each for key, each in layer.written.items() if key not in OPTIONS}
        arguments = block.bind(written, len(inputs), layer.entry, self.library.count)
        with self.library.inside(block, layer.entry), scope(name):
            inner = Scope(self.library, dict(zip(block.inputs, inputs, strict=True)), inputs[:1], prefix)
            inner.top, inner.caller, inner.times = self.top, self, self.times * count
            inner.passed = {leaf for each in written.values() for leaf in each.leaves()}
            inner.build(block.layers, arguments)
        if block.outputs:
            return [inner.tensor(each) for each in block.outputs]
        inner.check_used()
        ends = inner.ends()
        if len(ends) != 1:
            message = f"the block {block.name} ends in {len(ends)} layers that nothing takes."
            raise (ends[0] if ends else layer).entry.error(f"{message} Join them, or give the block `outputs`.")
        return inner._results(ends[0])


def _prefixes(name: str) -> list[str]:
    """`a.b:1`, `a.b` and `a`: the layers that a name may belong to, longest first."""
    return [name, *(name[:i] for i in reversed(range(len(name))) if name[i] in ".:")]


def _flat(result: object, layer: Layer) -> Iterator[Symbol]:
    if isinstance(result, Symbol):
        yield result
    elif isinstance(result, list | tuple | Mapping) and result:
        parts = result.values() if isinstance(result, Mapping) else result
        yield from itertools.chain.from_iterable(_flat(each, layer) for each in parts)
    else:
        raise layer.entry.error(f"{layer.kind} gives no tensor, so it cannot be a layer.")
