"""Blocks (reusable lists of layers), `$name` substitution, and the limits on a model's size."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace

from fei.config.syntax.entry import MAX_VALUES, ConfigEntry
from fei.errors import suggest

MAX_LAYERS = 10_000
MAX_NESTING = 20
COUNTS = ("classes", "vocabulary", "numbers")

Count = Callable[[ConfigEntry], int]  # resolves one of COUNTS

# Arguments that multiply a function's nodes, and how many layers each unit counts as.
_COSTS = {"layers": 10, "depth": 1, "indices_or_sections": 1}


class Block:
    """One entry of `model.blocks`: a list of layers with arguments. An argument with no default is required."""

    def __init__(self, name: str, entry: ConfigEntry) -> None:
        what = f"the block {name:.80}"
        if isinstance(entry.value, list):
            entry = replace(entry, value={"layers": entry})
        section = entry.as_section(what, required=["layers"], optional=["arguments", "inputs", "outputs"])
        self.name, self.layers = name, section["layers"].as_list(f"the layers of {what}")
        if not self.layers:
            raise entry.error(f"{what} needs at least one layer.")
        inputs = section["inputs"].as_items() if "inputs" in section else []
        self.inputs = [item.as_str("an input") for item in inputs] or ["input"]
        self.outputs = section["outputs"].as_items() if "outputs" in section else []
        arguments = section.get("arguments", replace(entry, value={}))
        if isinstance(arguments.value, list):
            self.defaults = {item.as_str("an argument"): replace(item, value=None) for item in arguments.value}
        else:
            self.defaults = arguments.as_mapping(f"the arguments of {what}")

    def bind(
        self, written: Mapping[str, ConfigEntry], inputs: int, use: ConfigEntry, count: Count
    ) -> dict[str, ConfigEntry]:
        """Resolve the block's arguments for one use, filling in defaults."""
        for key, value in written.items():
            if key not in self.defaults:
                advice = suggest(key, [*self.defaults, "name", "inputs", "repeat", "tie"])
                raise value.error(f"{self.name} has no argument {key!r:.80}. {advice}")
            if next(itertools.islice(value.leaves(), MAX_VALUES, None), None):
                raise value.error(f"{key} has grown to more than {MAX_VALUES:,} values.")
        for key, value in self.defaults.items():
            if value.value is None and key not in written:
                raise use.error(f"{self.name} needs the argument {key!r}.")
        if inputs != len(self.inputs):
            raise use.error(f"{self.name} takes the inputs {self.inputs}, but has {inputs}. List them in `inputs`.")
        return {key: written.get(key) or substitute(value, written, count) for key, value in self.defaults.items()}


class BlockLibrary:
    """State shared by all scopes of one model: its blocks and its layer budget. `fed` names its inputs and labels."""

    def __init__(self, blocks: Mapping[str, ConfigEntry], count: Count, fed: Collection[str]) -> None:
        self.blocks = {name: Block(name, entry) for name, entry in blocks.items()}
        self.count, self.fed = count, fed
        self._built = 0
        self._stack: list[str] = []

    def charge(
        self, entry: ConfigEntry, kind: str, written: Mapping[str, ConfigEntry], repeat: int, times: int
    ) -> None:
        """Count a layer against `MAX_LAYERS`. `times` multiplies in the enclosing repeats, to fail early."""
        costs = {} if kind in self.blocks else _COSTS | ({"count": 1} if kind == "unstack" else {})
        size = sum(cost * _amount(written[key]) for key, cost in costs.items() if key in written)
        size = max(repeat, 1) * max(size, 1)
        self._built += size
        if max(self._built, size * times) > MAX_LAYERS:
            limits = f"{MAX_LAYERS:,} layers, where each of a network's or an LSTM's own `layers` counts as 10"
            raise entry.error(f"the model would have more than {limits}. Lower `repeat`, `layers` or `depth`.")

    @contextlib.contextmanager
    def inside(self, block: Block, use: ConfigEntry) -> Iterator[None]:
        """Track the stack of blocks being built, to detect cycles and excessive nesting."""
        if block.name in self._stack:
            cycle = " -> ".join([*self._stack[self._stack.index(block.name) :], block.name])
            raise use.error(f"the blocks form a cycle: {cycle}.")
        if len(self._stack) >= MAX_NESTING:
            raise use.error(f"blocks are nested more than {MAX_NESTING} deep.")
        self._stack.append(block.name)
        yield
        self._stack.pop()


def substitute(entry: ConfigEntry, arguments: Mapping[str, ConfigEntry], count: Count) -> ConfigEntry:
    """Return the entry with every `$name` replaced by a block argument or by a count from the data."""
    if isinstance(entry.value, dict):
        return replace(entry, value={key: substitute(child, arguments, count) for key, child in entry.value.items()})
    if isinstance(entry.value, list):
        return replace(entry, value=[substitute(child, arguments, count) for child in entry.value])
    if not isinstance(entry.value, str) or not entry.value.startswith("$"):
        return entry
    name = entry.value[1:]
    if name in arguments:
        return arguments[name]
    if name.partition(".")[0] in COUNTS:
        return replace(entry, value=count(entry))
    advice = suggest(entry.value, [f"${key}" for key in (*arguments, *COUNTS)])
    raise entry.error(f"nothing is called {entry.value!r:.80} here. {advice}")


def _amount(entry: ConfigEntry) -> int:
    """A count in any spelling, or 0. An invalid value is reported later, when the argument is validated."""
    try:
        return int(float(str(entry.value)))
    except (ValueError, OverflowError):
        return 0
