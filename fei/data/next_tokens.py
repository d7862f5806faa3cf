"""Rows of token ids whose label is the next token: the data of a language model."""

import array
from collections.abc import Iterable

import numpy as np

from fei.data.batch import Visit
from fei.data.chat_format import IGNORE_LABEL, Row
from fei.data.dataset import Batch, Dataset, Indices, Preprocessing
from fei.errors import DataError, warn


class NextTokenDataset(Dataset):
    """Tokenized rows, with each batch padded on the right to its longest row.

    `needed` is each row's length up to its last counted token, before it was cut to `max_length`. `cut` counts the
    rows that lost such tokens, and `emptied` those of them that lost all.
    """

    preprocessing: Preprocessing
    widths: Indices
    _bucketed = False

    def __init__(self, origin: object, rows: Iterable[tuple[int, Row]], fitted: Preprocessing) -> None:
        limit, all_ids, all_counts, sizes = fitted["max_length"], array.array("i"), bytearray(), []
        for line, (ids, counts) in rows:
            counted = np.flatnonzero(counts[1:]) + 1  # nothing predicts the first token
            sizes.append((line, min(len(ids), limit), counted.max(initial=0) + 1, (counted < limit).sum()))
            all_ids.extend(ids[:limit])
            all_counts.extend(counts[:limit].tobytes())
        if not sizes:
            raise DataError(f"{origin} is empty.")
        super().__init__(len(sizes))
        lines, self.widths, self.needed, kept = np.array(sizes, np.intp).T
        self.preprocessing, self._starts = fitted, np.cumsum(self.widths) - self.widths
        self._ids, self._counts = np.frombuffer(all_ids, np.intc), np.frombuffer(all_counts, bool)
        is_cut = self.needed > limit
        self.cut, self.emptied = int(is_cut.sum()), int((is_cut & (kept == 0)).sum())
        advice = f"The longest row needs {self.needed.max():,}."
        if not kept.any():
            cause = f"max_length, {limit} tokens, cut off every answer. {advice}" if self.cut else "its rows are empty."
            raise DataError(f"{origin} has no token to learn: {cause}")
        if self.cut:
            what = "had their answer cut off by" if fitted["source"] == "chats" else "were cut to"
            wholly = f" {self.emptied:,} of them lost all of it, and teach nothing." * bool(self.emptied)
            rows_cut = f"{self.cut:,} of {self.rows:,} rows {what} max_length, {limit} tokens"
            warn(f"{origin}: {rows_cut}, first on line {lines[is_cut.argmax()]}.{wholly} {advice}")

    def read(self, indices: Indices) -> Batch:
        return self.serve(indices, Visit())

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        columns = np.arange(visit.width or self.width_of(indices) or 0)
        mask = columns < self.widths[indices, np.newaxis]
        positions = np.where(mask, self._starts[indices, np.newaxis] + columns, 0)
        ids = np.where(mask, self._ids[positions], self.preprocessing["pad_id"]).astype(np.int64)
        label = np.full_like(ids, IGNORE_LABEL)
        label[:, :-1] = np.where(mask & self._counts[positions], ids, IGNORE_LABEL)[:, 1:]
        return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "label": label}
