"""Reusable lists of layers, the `$names` in them, and the limits on how much they may build."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from fei.config.syntax.entry import MAX_VALUES, Entry
from fei.errors import suggest

MAX_LAYERS = 10_000
MAX_NESTING = 20
COUNTS = ("classes", "vocabulary")

Count = Callable[[Entry], int]  # gives the number that `$classes` or `$vocabulary` stands for

# Arguments that multiply a function's nodes, and how many layers each unit counts as.
_COSTS = {"layers": 10, "depth": 1, "indices_or_sections": 1}


class Block:
    """One entry of `model.blocks`. An argument with no default must be given."""

    def __init__(self, name: str, entry: Entry) -> None:
        what = f"the block {name:.80}"
        if isinstance(entry.value, list):
            entry = replace(entry, value={"layers": entry})
        section = entry.as_section(what, required=["layers"], optional=["arguments", "inputs", "outputs"])
        self.name, self.layers = name, section["layers"].as_list(f"the layers of {what}")
        if not self.layers:
            raise entry.error(f"{what} needs at least one layer.")
        inputs = section["inputs"].as_items() if "inputs" in section else []
        self.inputs = [each.as_text("an input") for each in inputs] or ["input"]
        self.outputs = section["outputs"].as_items() if "outputs" in section else []
        arguments = section.get("arguments", replace(entry, value={}))
        if isinstance(arguments.value, list):
            self.defaults = {each.as_text("an argument"): replace(each, value=None) for each in arguments.value}
        else:
            self.defaults = arguments.as_table(f"the arguments of {what}")

    def bind(self, written: Mapping[str, Entry], inputs: int, use: Entry, count: Count) -> dict[str, Entry]:
        """The value of each argument, for one use."""
        for key, each in written.items():
            if key not in self.defaults:
                advice = suggest(key, [*self.defaults, "name", "inputs", "repeat", "tie"])
                raise each.error(f"{self.name} has no argument {key!r:.80}. {advice}")
            if next(itertools.islice(each.leaves(), MAX_VALUES, None), None):
                raise each.error(f"{key} has grown to more than {MAX_VALUES:,} values.")
        for key, each in self.defaults.items():
            if each.value is None and key not in written:
                raise use.error(f"{self.name} needs the argument {key!r}.")
        if inputs != len(self.inputs):
            raise use.error(f"{self.name} takes the inputs {self.inputs}, but has {inputs}. List them in `inputs`.")
        return {key: written.get(key) or substituted(each, written, count) for key, each in self.defaults.items()}


class Library:
    """What all the lists of one model have in common. `fed` are the names of its inputs and labels."""

    def __init__(self, blocks: Mapping[str, Entry], count: Count, fed: Collection[str]) -> None:
        self.blocks = {name: Block(name, each) for name, each in blocks.items()}
        self.count, self.fed = count, fed
        self._built = 0
        self._open: list[str] = []

    def charge(self, entry: Entry, kind: str, written: Mapping[str, Entry], repeat: int, times: int) -> None:
        """Count a layer before it is built. Knowing the `times` of the repeats around it, the first one can fail."""
        costs = {} if kind in self.blocks else _COSTS | ({"count": 1} if kind == "unstack" else {})
        size = sum(cost * _amount(written[key]) for key, cost in costs.items() if key in written)
        size = max(repeat, 1) * max(size, 1)
        self._built += size
        if max(self._built, size * times) > MAX_LAYERS:
            limits = f"{MAX_LAYERS:,} layers, where each of a network's or an LSTM's own `layers` counts as 10"
            raise entry.error(f"the model would have more than {limits}. Lower `repeat`, `layers` or `depth`.")

    @contextlib.contextmanager
    def inside(self, block: Block, use: Entry) -> Iterator[None]:
        """Keep track of the blocks that are being built."""
        if block.name in self._open:
            cycle = " -> ".join([*self._open[self._open.index(block.name) :], block.name])
            raise use.error(f"the blocks form a cycle: {cycle}.")
        if len(self._open) >= MAX_NESTING:
            raise use.error(f"blocks are nested more than {MAX_NESTING} deep.")
        self._open.append(block.name)
        yield
        self._open.pop()


def substituted(entry: Entry, arguments: Mapping[str, Entry], count: Count) -> Entry:
    """An entry with each value `$name` replaced, by a block's argument or by a count from the data."""
    if isinstance(entry.value, dict):
        return replace(entry, value={key: substituted(each, arguments, count) for key, each in entry.value.items()})
    if isinstance(entry.value, list):
        return replace(entry, value=[substituted(each, arguments, count) for each in entry.value])
    if not isinstance(entry.value, str) or not entry.value.startswith("$"):
        return entry
    name = entry.value[1:]
    if name in arguments:
        return arguments[name]
    if name.partition(".")[0] in COUNTS:
        return replace(entry, value=count(entry))
    advice = suggest(entry.value, [f"${each}" for each in (*arguments, *COUNTS)])
    raise entry.error(f"nothing is called {entry.value!r:.80} here. {advice}")


def _amount(entry: Entry) -> int:
    """A count, however it is written. Anything else is left for the check of the argument."""
    try:
        return int(float(str(entry.value)))
    except (ValueError, OverflowError):
        return 0
