"""A text file as windows of characters, for language models."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fei.data.batch import Batch, Indices
from fei.data.dataset import SOURCES, Dataset
from fei.data.io.text import read_text
from fei.data.sources.common import Like, absolute_path, preprocessing_of
from fei.errors import BadArgument, DataError
from fei.graph.validation import check_int


@SOURCES.register("text")
def text(
    path: str | Path,
    length: int | None = None,
    *,
    stride: int | None = None,
    vocabulary: str | None = None,
    encoding: str | None = None,
    like: Like = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> Dataset:
    """A dataset of character windows from a text file, for next-character prediction.

    Args:
        path: The file.
        length: Characters per window, 64 by default.
        stride: The distance between window starts, `length` by default.
        vocabulary: The characters in the order of their ids. By default, the file's sorted characters.
            It is saved as `preprocessing["vocabulary"]`.
        encoding: The file's encoding. By default UTF-8, UTF-16, UTF-32 or Windows-1252 is detected.
        like: A dataset or its `preprocessing`, whose length and vocabulary are used.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data" and "label", both int64 (N, length). The labels are the ids one character later.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("book.txt").write_text("abcab")
        >>> batch = next(fei.data.text("book.txt", length=4).batches())
        >>> batch["data"].tolist(), batch["label"].tolist()
        ([[0, 1, 2, 0]], [[1, 2, 0, 1]])
    """
    preprocessing, file = preprocessing_of(like), absolute_path(path)
    length = check_int(preprocessing.get("length", 64) if length is None else length, "length", minimum=1)
    stride = check_int(length if stride is None else stride, "stride", minimum=1)
    content = read_text(file, encoding)
    if len(content) <= length:
        raise DataError(f"{path} has {len(content)} characters, but length={length} needs at least {length + 1}.")
    characters = list(vocabulary or preprocessing.get("vocabulary") or sorted(set(content)))
    if len(set(characters)) < len(characters):
        raise BadArgument("vocabulary must list each character once.")
    starts = np.arange(0, len(content) - length, stride)
    windows = TextDataset(encode(content, characters, file), starts, length, labelled=True)
    windows.preprocessing = {"source": "text", "length": length, "vocabulary": characters, "classes": characters}
    return windows.rebatch(batch_size, shuffle=shuffle, seed=seed)


def prompts(path: Path, vocabulary: list[str], length: int) -> Dataset:
    """Return unlabelled windows that cover a file. The last is aligned with the end, to predict the next character."""
    ids = encode(read_text(path), vocabulary, path)
    if not len(ids):
        raise DataError(f"{path} is empty.")
    length = min(length, len(ids))
    return TextDataset(ids, np.minimum(np.arange(0, len(ids), length), len(ids) - length), length, labelled=False)


def encode(content: str, vocabulary: list[str], path: Path) -> NDArray[np.uint32]:
    """Return each character's index in the vocabulary."""
    if unknown := set(content).difference(vocabulary):
        first = min(map(content.index, unknown))
        line = content.count("\n", 0, first) + 1
        raise DataError(
            f"line {line} of {path} has {content[first]!r}, which is not in the training vocabulary. "
            "Remove it, or train with a `vocabulary` that lists it."
        )
    points = [ord(character) for character in vocabulary]
    table = np.zeros(max(points) + 1, np.uint32)
    table[points] = np.arange(len(points))
    return np.asarray(table[np.frombuffer(content.encode("utf-32-le"), "<u4")])


class TextDataset(Dataset):
    """Fixed-length windows over one array of character ids."""

    def __init__(self, ids: NDArray[np.uint32], starts: Indices, length: int, labelled: bool) -> None:
        super().__init__(len(starts))
        self._ids, self._starts, self._length, self._labelled = ids, starts, length, labelled

    def read(self, indices: Indices) -> Batch:
        positions = self._starts[indices, np.newaxis] + np.arange(self._length)
        batch = {"data": self._ids[positions].astype(np.int64)}
        if self._labelled:
            batch["label"] = self._ids[positions + 1].astype(np.int64)
        return batch
