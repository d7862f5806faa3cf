"""The `texts` source: a table's texts or pairs of texts, tokenized for a pretrained model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from numpy.typing import NDArray

from fei.data.batch import Visit
from fei.data.chat_format import ChatFormat, describe_language_model, is_language_model, predicts_tokens
from fei.data.dataset import SOURCES, Batch, Dataset, Indices, Preprocessing
from fei.data.next_tokens import NextTokenDataset
from fei.data.sources.common import Like, preprocessing_of
from fei.data.tables import json_lines
from fei.data.tables.files import read_table
from fei.data.tables.labels import LabelTask, fit_labels, read_labels
from fei.data.tables.layout import Layout
from fei.data.tables.missing_values import CellOptions
from fei.data.tables.sources import Columns, as_columns, missing_markers
from fei.data.tables.table import Column, Table, name_key
from fei.data.tokenizer import describe_tokenizer, tokenize, with_max_length
from fei.errors import BadArgument, warn

_PREDICTION_TOKENS = 8192  # in one batch


@SOURCES.register("texts")
def texts(
    path: Path | str,
    text: Columns | None = None,
    label: Columns | None = None,
    *,
    tokenizer: Any = None,
    max_length: int | None = None,
    task: LabelTask | None = None,
    like: Like = None,
    ignore: Columns = (),
    categorical: Columns = (),
    merge_spellings: bool = False,
    missing: Literal["error", "drop"] = "error",
    missing_values: Sequence[str | int] | None = None,
    drop_unlabelled: bool = False,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    header: bool | Sequence[str] | None = None,
    skip_lines: int = 0,
    skip_last: int | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> "TextDataset | NextTokenDataset":
    """A dataset of tokenized texts from a CSV, JSON Lines, Excel or Parquet file. docs/text-data.md has the details.

    Args:
        path: The file. It is read as JSON Lines if its name ends in .jsonl, .ndjson or .json.
        text: The column of texts, or two columns for pairs.
        label: The label column, or several that hold numbers or flags of 0 and 1. With none, a language model
            learns the text itself.
        tokenizer: A net from `load_pretrained`, a Hugging Face name, a folder or a tokenizer.json.
        max_length: The most tokens in a row, with the special ones. By default, the model's own limit.
        task: "classification", "regression" or "multilabel". By default, the labels decide.
        like: A dataset from `texts` or its `preprocessing`. Its tokenizer and classes are used, and its
            columns and `max_length` are the defaults.
        ignore: With `like`, label columns to leave unread.
        categorical, merge_spellings, missing, missing_values, drop_unlabelled, decimal: As for `csv`, for the labels.
        separator, header, skip_lines, skip_last, encoding, sheet: As for `csv`.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "input_ids", "attention_mask" and, if the model takes them, "token_type_ids": int64
        (N, the batch's longest row). "label" is int64 class ids (N,), float32 (N, label columns) for
        regression, or float32 (N, classes) of 0 and 1 for several labels. For a language model with no label,
        it is the next token's id, and -1 after the end token.

    Example:
        >>> import pathlib, tokenizers
        >>> words = tokenizers.models.WordLevel({"[PAD]": 0, "good": 1, "bad": 2})
        >>> tokenizers.Tokenizer(words).save("tokenizer.json")
        >>> _ = pathlib.Path("reviews.csv").write_text("review,mood\\ngood,up\\nbad,down\\n")
        >>> batch = next(fei.data.texts("reviews.csv", "review", "mood", tokenizer="tokenizer.json").batches())
        >>> batch["input_ids"].tolist(), batch["label"].tolist()
        ([[1], [2]], [1, 0])
    """
    if not isinstance(path, str | Path):
        raise BadArgument(f"texts takes a file's path, not {type(path).__name__}.")
    saved = {key: value for key, value in preprocessing_of(like).items() if key != "transforms"}
    if like is not None and saved.get("source") != "texts":
        raise BadArgument(f"like takes a dataset from texts, or its preprocessing, not {like!r:.80}.")
    if tokenizer is None and not saved:
        raise BadArgument("texts needs tokenizer=: a pretrained net, its name or folder, or a tokenizer.json.")
    if missing not in ("error", "drop"):
        raise BadArgument(f"missing must be 'error' or 'drop', not {missing!r:.80}.")
    text_columns = as_columns(saved.get("text") if text is None else text)
    if len(text_columns) not in ([len(saved["text"])] if saved else [1, 2]):
        wanted = f"columns like the training data's {saved['text']}" if saved else "one column, or two for pairs"
        raise BadArgument(f"text must name {wanted}, not {text!r:.80}.")

    path, label_columns = Path(path).expanduser(), as_columns(saved.get("label") if label is None else label)
    expected = [name for name in text_columns + label_columns if isinstance(name, str)]
    classes = dict.fromkeys(saved.get("label", ()), saved.get("classes", ()))
    table = _read(path, Layout(header, skip_lines, skip_last, expected, classes), separator, encoding, sheet)
    if saved and label is None and not _has_labels(table, label_columns, as_columns(ignore)):
        label_columns = []
    positions, labels = ([table.find(column) for column in columns] for columns in (text_columns, label_columns))
    if len({*positions, *labels}) < len(positions + labels):
        raise BadArgument(f"a column is named twice in text={text_columns} and label={label_columns}.")

    if not labels and (predicts_tokens(saved) if saved else is_language_model(tokenizer)):
        fitted = with_max_length(saved, max_length) if saved else describe_language_model(tokenizer, max_length)
        return _plain_text(table, positions, fitted).rebatch(batch_size, shuffle=shuffle, seed=seed)

    markers = saved.get("missing_values") if missing_values is None else missing_markers(missing_values)
    options = CellOptions(missing, markers, None, decimal, merge_spellings, drop_unlabelled)
    if not saved:
        for position in positions:
            if not any(table.texts(position)):
                raise table.error(0, position, "the whole column is empty.")
        fitted = {"source": "texts", "text": [table.header[position] for position in positions]}
        fitted |= fit_labels(table, labels, task, {table.find(name) for name in as_columns(categorical)}, options)
        fitted |= describe_tokenizer(tokenizer, max_length)
    elif labels and len(labels) != len(saved["label"]):
        raise BadArgument(f"label={label!r} does not fit the training data, whose label is {saved['label']}.")
    else:
        fitted = with_max_length(saved, max_length)
    table, targets = read_labels(fitted, table, labels, options) if labels else (table, None)
    return TextDataset(table, positions, targets, fitted).rebatch(batch_size, shuffle=shuffle, seed=seed)


def _read(path: Path, layout: Layout, separator: str | None, encoding: str | None, sheet: str | int | None) -> Table:
    if path.suffix.lower() not in json_lines.SUFFIXES:
        return read_table(path, layout, separator=separator, encoding=encoding, sheet=sheet, has_prose=True)
    if sheet is not None:
        raise BadArgument(f"{path} is not a workbook, so sheet does not apply.")
    if separator or layout.header is not None or layout.skip_lines or layout.skip_last:
        raise BadArgument(f"{path} is JSON Lines, so separator, header, skip_lines and skip_last do not apply.")
    return json_lines.parse_json_lines(path, encoding)


def _plain_text(table: Table, columns: list[int], fitted: Preprocessing) -> NextTokenDataset:
    """Each text with the end token, all of which a language model learns."""
    if len(columns) > 1:
        raise BadArgument("a language model learns one column of text. For prompts and completions, use chats.")
    _check_texts(table, columns)
    fitted = fitted | {"source": "texts", "text": [table.header[columns[0]]], "label": []}
    chat_format = ChatFormat(fitted)
    rows = (chat_format.completion("", cell) for cell in table.column(columns[0]))
    return NextTokenDataset(table.origin, zip(table.lines, rows, strict=True), fitted)


def _has_labels(table: Table, labels: Sequence[Column], ignore: Sequence[Column]) -> bool:
    """Whether a table has labels to read. A file to predict often has their column, left empty."""
    ignored = {name_key(str(name)) for name in ignore}
    found = [col for name in map(str, labels) if name_key(name) not in ignored for col in table.matches(name)]
    return any(any(table.texts(position)) for position in found)


class TextDataset(Dataset):
    """A table's texts as token ids, with each batch padded to its longest row. `table` holds the same rows as text."""

    preprocessing: Preprocessing
    widths: Indices
    _bucketed = False

    def __init__(self, table: Table, columns: list[int], labels: NDArray[Any] | None, fitted: Preprocessing) -> None:
        super().__init__(len(table))
        self.table, self.preprocessing, self._labels = table, fitted, labels
        _check_texts(table, columns)
        self._tokens = tokenize(fitted, table.cells_of(columns))
        self.widths = self._tokens.lengths
        if not self.widths.all():
            raise table.error(int(self.widths.argmin()), columns[0], "the text gives no tokens. Remove the row.")
        if cut := self._tokens.cut:
            rows = f"{cut:,} of {self.rows:,} rows {'was' if cut == 1 else 'were'}"
            warn(f"{table.origin}: {rows} cut to max_length, {fitted['max_length']} tokens.")

    def read(self, indices: Indices) -> Batch:
        return self.serve(indices, Visit())

    def serve(self, indices: Indices, visit: Visit) -> Batch:
        width = visit.width or self.width_of(indices) or 0
        arrays = self._tokens.padded(indices, width, self.preprocessing["pad_id"])
        batch = {name: arrays[name] for name in self.preprocessing["inputs"]}
        return batch if self._labels is None else batch | {"label": self._labels[indices]}

    def in_small_batches(self) -> Self:
        """Return a dataset with fewer rows in a batch if they are long, to bound the memory of attention."""
        return self.rebatch(min(self.batch_size, max(1, _PREDICTION_TOKENS // int(self.widths.max()))))


def _check_texts(table: Table, columns: Sequence[int]) -> None:
    for position in columns:
        cells = table.column(position)
        for row, cell in enumerate(cells):
            if isinstance(cell, json_lines.Nested):
                raise table.error(row, position, f"{cell:.60} is a list or an object, not a text.")
        if empty := [row for row, cell in enumerate(cells) if not cell.strip()]:
            problem = f"the text is empty, as in {len(empty):,} of {len(cells):,} rows in all. Such rows are kept."
            warn(table.error(empty[0], position, problem).message)
