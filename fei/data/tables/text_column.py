"""`TextColumn`: a column of texts in little more memory than their characters."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import countOf
from typing import overload

BLOCK_ROWS = 256
JOINT = "\0"  # between the cells of a block
_ESCAPED_JOINT = "\udfff"  # half a surrogate pair, which no valid text holds


def pack(cells: Sequence[str]) -> str:
    """Join up to `BLOCK_ROWS` cells into a block."""
    block = JOINT.join(cells)
    if block.count(JOINT) < len(cells):
        return block
    return JOINT.join(cell.replace(JOINT, _ESCAPED_JOINT) for cell in cells)


def _unpack(block: str) -> list[str]:
    cells = block.split(JOINT)
    return [cell.replace(_ESCAPED_JOINT, JOINT) for cell in cells] if _ESCAPED_JOINT in block else cells


class TextColumn(Sequence[str]):
    """An immutable sequence of texts, stored as one joined string for each `BLOCK_ROWS` of them.

    A Python string takes about 60 bytes besides its characters, and a loop over millions of them takes seconds.
    Blocks avoid the first cost, and methods that work on whole blocks avoid the second.
    """

    def __init__(self, blocks: list[str]) -> None:
        self.blocks = blocks
        self._length = (len(blocks) - 1) * BLOCK_ROWS + blocks[-1].count(JOINT) + 1 if blocks else 0

    @classmethod
    def of(cls, texts: Iterable[str]) -> "TextColumn":
        """Return these texts as a column."""
        if isinstance(texts, TextColumn):
            return texts
        cells = iter(texts)
        return cls(list(map(pack, iter(lambda: list(islice(cells, BLOCK_ROWS)), []))))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(map(_unpack, self.blocks))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        rows = range(self._length)[index]
        if isinstance(rows, range):
            return list(self)[index] if abs(rows.step) < BLOCK_ROWS < len(rows) else [self[row] for row in rows]
        block, offset = divmod(rows, BLOCK_ROWS)
        return self.blocks[block].split(JOINT, offset + 1)[offset].replace(_ESCAPED_JOINT, JOINT)

    def __contains__(self, text: object) -> bool:
        if not isinstance(text, str) or not self._may_hold(text):
            return False
        cell = f"{JOINT}{pack([text])}{JOINT}"
        return any(cell in f"{JOINT}{block}{JOINT}" for block in self.blocks)

    def index(self, value: str, start: int = 0, stop: int | None = None) -> int:
        return [*self].index(value, start, len(self) if stop is None else stop)

    def count(self, value: object) -> int:
        return countOf(self, value) if value in self else 0

    @functools.cached_property
    def symbols(self) -> frozenset[str]:
        """The characters in the column, other than the digits 0 to 9."""
        found: set[str] = set()
        known = b"0123456789" + JOINT.encode()
        for block in self.blocks:
            if new := block.encode(errors="surrogatepass").translate(None, known):
                found.update(new.decode(errors="surrogatepass"))
                known = bytes({*known, *(byte for byte in set(new) if byte < 128)})
        return frozenset(found)

    @functools.cached_property
    def has_trailing_minus(self) -> bool:
        """Whether a text ends with a minus, as an accountant's negative number does."""
        return "-" in self.symbols and any(f"-{JOINT}" in block or block.endswith("-") for block in self.blocks)

    def _may_hold(self, text: str) -> bool:
        return not text or self.symbols.issuperset(set(pack([text])) - set("0123456789"))

    def blanked(self, words: Collection[str]) -> "TextColumn":
        """Return the column with an empty text in place of each of these words."""
        if not (possible := {word for word in words if word and self._may_hold(word)}):
            return self

        def blank(block: str) -> str:
            cells = _unpack(block)
            return block if possible.isdisjoint(cells) else pack(["" if cell in possible else cell for cell in cells])

        return TextColumn(list(map(blank, self.blocks)))
