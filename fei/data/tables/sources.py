"""The `csv` and `data_frame` sources: read a table, then fit its preprocessing or apply a saved one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from fei.data.dataset import SOURCES, Dataset, Preprocessing
from fei.data.tables.dataset import TableDataset
from fei.data.tables.files import read_table
from fei.data.tables.fit import (
    MAX_CATEGORIES,
    FeatureOptions,
    Scaling,
    Task,
    choose_columns,
    fit_classes,
    fit_features,
    fit_layout,
    fit_notation,
)
from fei.data.tables.layout import Layout
from fei.data.tables.missing_values import CellOptions, Missing, Unknown
from fei.data.tables.table import Column, Table, frame_table, name_key
from fei.data.tables.transform import is_number_column, read_values, saved_preprocessing, warn_of_surprises
from fei.errors import BadArgument
from fei.keywords import suggests_keywords

Columns = Column | Sequence[Column]


@SOURCES.register("csv")
def csv(
    path: Path | str,
    label: Columns | None = None,
    *,
    task: Task | None = None,
    columns: Columns | None = None,
    ignore: Columns = (),
    categorical: Columns = (),
    merge_spellings: bool = False,
    standardize: bool = True,
    dates: Columns = (),
    day_first: bool | None = None,
    scaling: Scaling = "standard",
    max_categories: int | None = None,
    keep_na: Columns = (),
    missing: Missing | None = None,
    missing_values: Sequence[str | int] | None = None,
    drop_unlabelled: bool = False,
    unknown: Unknown | None = None,
    like: Dataset | Mapping[str, Any] | None = None,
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
) -> TableDataset:
    """A dataset from a CSV, Excel or Parquet file. Numbers are standardized, and texts are one-hot encoded.

    Columns are given by name, or by position from 0. docs/tables.md has the details.

    Args:
        path: The file.
        label: The label column, or several for regression.
        task: "classification" or "regression". By default, texts and the integers 0 to k-1 are classes,
            and fractions or over 20 other integers are regression targets.
        columns: The feature columns. By default, all but the labels.
        ignore: Columns to leave out.
        categorical: Columns to read as categories exactly as written, even if they are numeric.
        merge_spellings: Whether to merge categories that differ only in case, spacing or a final period.
        standardize: Whether to scale numeric features to zero mean and unit variance.
        dates: Columns of dates or times, which give a trend, the season, the weekday and the time of day.
        day_first: Whether 01/02/2024 is in February. By default, the rest of its column must show that.
        scaling: "robust" scales by the median and the quartiles, bounds the result, and puts 0/1 features last.
        max_categories: A column with more is one-hot for this many, and gives the label's mean for each category.
        keep_na: Columns in which the text NA is a value.
        missing: For missing values: "error" (the default), "drop" the row, impute the "mean" or a number, or
            "indicate", which imputes the centre and adds a 0/1 feature.
        missing_values: The texts that mark a missing value, in place of NA, N/A, NaN, null and ?.
        drop_unlabelled: Whether to drop the rows that have no label.
        unknown: For a category unseen in training: "error" (the default), or "warn" or "ignore" for all zeros.
        like: A dataset or its `preprocessing`, which is applied in place of fitting a new one.
        separator, decimal, encoding: Override what is detected.
        sheet: A workbook's sheet, by name or by position from 0. By default, the first with the named columns.
        header: False or a list of names for a file with no header, and True for a header of numbers.
        skip_lines: The number of lines to skip at the start.
        skip_last: The number of rows to skip at the end.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, features), and "label": int64 class ids (N,), or float32
        (N, label columns) for regression.

    Example:
        >>> from pathlib import Path
        >>> _ = Path("flowers.csv").write_text("length,soil,species\\n1,clay,iris\\n5,sand,rose\\n")
        >>> batch = next(fei.data.csv("flowers.csv", label="species").batches())
        >>> batch["data"].tolist(), batch["label"].tolist()
        ([[-1.0, 1.0, 0.0], [1.0, 0.0, 1.0]], [0, 1])
    """
    if not isinstance(path, str | Path):
        raise BadArgument(f"csv takes a file's path, not {type(path).__name__}. For a table in memory, use data_frame.")
    fitted = None if like is None else saved_preprocessing(like)
    expected = [name for names in (label, columns, ignore, categorical, dates) for name in as_columns(names)]
    known: dict[str, list[str]] = {}
    if fitted is not None:
        known = {column["name"]: column.get("categories", []) for column in fitted["columns"]}
        known |= dict.fromkeys(fitted["label"], fitted.get("classes", []))
        expected += known
        header = False if header is None and "positions" in fitted else header
    layout = Layout(header, skip_lines, skip_last, [name for name in expected if isinstance(name, str)], known)
    table = read_table(Path(path).expanduser(), layout, separator=separator, encoding=encoding, sheet=sheet)
    options = CellOptions(
        missing, missing_markers(missing_values), unknown, decimal, merge_spellings, drop_unlabelled, day_first
    )
    if fitted is None:
        feature_options = FeatureOptions(standardize, scaling, max_categories)
        dataset = _fit(table, label, task, columns, ignore, categorical, dates, keep_na, feature_options, options)
    else:
        dataset = _apply(_with_saved_names(table, fitted) if header is False else table, fitted, label, ignore, options)
    return dataset.rebatch(batch_size, shuffle=shuffle, seed=seed)


@suggests_keywords
def data_frame(
    frame: Any,
    label: Columns | None = None,
    *,
    task: Task | None = None,
    columns: Columns | None = None,
    ignore: Columns = (),
    categorical: Columns = (),
    merge_spellings: bool = False,
    standardize: bool = True,
    dates: Columns = (),
    day_first: bool | None = None,
    scaling: Scaling = "standard",
    max_categories: int | None = None,
    keep_na: Columns = (),
    missing: Missing | None = None,
    missing_values: Sequence[str | int] | None = None,
    drop_unlabelled: bool = False,
    unknown: Unknown | None = None,
    like: Dataset | Mapping[str, Any] | None = None,
    decimal: Literal[".", ","] | None = None,
    batch_size: int = 32,
    shuffle: bool = False,
    seed: int = 0,
) -> TableDataset:
    """A dataset from a table in memory, preprocessed as `csv` does. Either accepts the other as `like`.

    Args:
        frame: A pandas or polars DataFrame, or a dict of columns.
        label, task, columns, ignore, categorical, merge_spellings, standardize: As for `csv`.
        dates, day_first, scaling, max_categories, keep_na: As for `csv`.
        missing, missing_values, drop_unlabelled, unknown, like, decimal: As for `csv`.
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, features), and "label", as for `csv`.

    Example:
        >>> batch = next(fei.data.data_frame({"area": [40, 80], "price": [1.5, 2.5]}, label="price").batches())
        >>> batch["data"].tolist(), batch["label"].tolist()
        ([[-1.0], [1.0]], [[1.5], [2.5]])
    """
    fitted = None if like is None else saved_preprocessing(like)
    reads_dates = bool(as_columns(dates)) if fitted is None else any("date" in column for column in fitted["columns"])
    table = frame_table(frame, reads_dates)
    options = CellOptions(
        missing, missing_markers(missing_values), unknown, decimal, merge_spellings, drop_unlabelled, day_first
    )
    if fitted is None:
        feature_options = FeatureOptions(standardize, scaling, max_categories)
        dataset = _fit(table, label, task, columns, ignore, categorical, dates, keep_na, feature_options, options)
    else:
        dataset = _apply(table, fitted, label, ignore, options)
    return dataset.rebatch(batch_size, shuffle=shuffle, seed=seed)


def _fit(
    table: Table,
    label: Columns | None,
    task: Task | None,
    columns: Columns | None,
    ignore: Columns,
    categorical: Columns,
    dates: Columns,
    keep_na: Columns,
    feature_options: FeatureOptions,
    options: CellOptions,
) -> TableDataset:
    """Fit preprocessing to a training table, and return its dataset."""
    chosen = None if columns is None else as_columns(columns)
    features, labels = choose_columns(table, as_columns(label), chosen, as_columns(ignore))
    forced, dated, with_na = (
        {table.find(name) for name in as_columns(names)} for names in (categorical, dates, keep_na)
    )
    for position in dated & {*forced, *labels}:
        raise BadArgument(
            f"the column {table.header[position]!r} is in dates=, so it cannot be a label or categorical."
        )
    options = replace(options, keep_na=frozenset(with_na))
    table, texts = options.complete_rows(table, features, labels)
    limit = MAX_CATEGORIES if feature_options.max_categories is None else len(table.lines)
    fitted: Preprocessing = {
        "source": "csv",
        "columns": fit_features(table, {col: texts[col] for col in features}, forced, dated, options, limit),
        "label": [table.header[position] for position in labels],
        "standardize": feature_options.standardize,
        "missing": "error" if options.missing is None else options.missing,
        "missing_values": options.missing_values,
        "unknown": options.unknown or "error",
    }
    if with_na:
        fitted["keep_na"] = [table.header[position] for position in sorted(with_na)]
    if classes := fit_classes(table, {position: texts[position] for position in labels}, forced, task, options):
        fitted["classes"] = classes
    numeric = [col for col, column in zip(features, fitted["columns"], strict=True) if is_number_column(column)]
    numeric += [] if classes else labels
    fitted |= fit_notation(table, {position: texts[position] for position in numeric}, options.decimal)
    if table.is_headerless:
        fitted["positions"] = table.header
    values, targets = read_values(fitted, table, features, labels, texts, options)
    fit_layout(fitted, values, targets, feature_options)
    return TableDataset(table, values, targets, fitted, refits=True, is_fitted=False)


def _apply(
    table: Table, fitted: Preprocessing, label: Columns | None, ignore: Columns, options: CellOptions
) -> TableDataset:
    """Apply saved preprocessing to a table, whose labels may be absent."""
    fitted.pop("transforms", None)  # like= does not copy transforms
    fitted |= {
        key: value for key in ("missing", "missing_values", "unknown") if (value := getattr(options, key)) is not None
    }
    asked_to_drop = options.missing == "drop"
    options = replace(
        options,
        missing=fitted["missing"],
        missing_values=fitted["missing_values"],
        unknown=fitted["unknown"],
        keep_na=frozenset(position for name in fitted.get("keep_na", ()) for position in table.matches(name)),
    )
    advice = "The model was trained with it: add it, or name the file's columns with header=[...] and skip_lines=1."
    features = [table.find(column["name"], advice if table.unit == "line" else "") for column in fitted["columns"]]

    ignored = {name_key(str(name)) for name in as_columns(ignore)}
    if label is not None:
        labels = [table.find(column) for column in as_columns(label)]
    elif any(table.matches(name) and name_key(name) not in ignored for name in fitted["label"]):
        labels = [table.find(name) for name in fitted["label"]]
        # A file to predict often has the label's column, left empty.
        labels = labels if any(any(options.texts(table, position)) for position in labels) else []
    else:
        labels = []
    if labels and (len(labels) != len(fitted["label"]) or set(labels) & set(features)):
        raise BadArgument(f"label={label!r} does not fit the saved steps, whose label is {fitted['label']}.")
    # Prediction must give an output for every row, even if training dropped incomplete ones.
    if not labels and options.missing == "drop" and not asked_to_drop:
        options = replace(options, missing="error")
    table, texts = options.complete_rows(table, features, labels)
    values, targets = read_values(fitted, table, features, labels, texts, options)
    warn_of_surprises(fitted, values, table.origin)
    return TableDataset(table, values, targets, fitted, refits=False)


def _with_saved_names(table: Table, fitted: Preprocessing) -> Table:
    """Name a headerless table's columns after the training table's, with or without the labels."""
    features = [column["name"] for column in fitted["columns"]]
    if "positions" not in fitted:
        raise table.header_error(f"the columns have no names. Give them in the file's order, as in header={features}.")
    for names in (fitted["positions"], [name for name in fitted["positions"] if name not in fitted["label"]]):
        if len(names) == len(table.header):
            named = replace(table, header=names)
            repeats_names = list(map(name_key, table.take(slice(1)).rows[0])) == list(map(name_key, names))
            return named.take(slice(1, None)) if repeats_names and not names[0].isdigit() else named
    raise table.header_error(
        f"there are {len(table.header)} columns, but the training file had {len(fitted['positions'])} and no header. "
        f"Name them in the file's order with header=[...], using the names {features}."
    )


def as_columns(columns: Columns | None) -> list[Column]:
    """Return an argument that names no, one or several columns as a list."""
    if columns is None:
        return []
    listed = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]
    if not all(isinstance(column, str | int) and not isinstance(column, bool) for column in listed):
        raise BadArgument(f"columns are given by name or by position, not as {columns!r:.80}.")
    return listed


def missing_markers(missing_values: Sequence[str | int] | None) -> list[str] | None:
    """Return a `missing_values` argument as a list of texts."""
    if missing_values is None:
        return None
    return [str(word).strip() for word in ([missing_values] if isinstance(missing_values, str) else missing_values)]
