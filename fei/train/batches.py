"""Turns whatever the user passes as data into a stream of batches."""

import inspect
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fei.data import ArrayDataset, Dataset
from fei.errors import DataError, ShapeNotAgree
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.runtime.inputs import Inputs
from fei.train.batch_analysis import ROWS_AT_ONCE, Rows

MakeBinding: TypeAlias = Callable[[list[str], Any], Mapping[str, Any]]

_ORDER = ("rows", "batch_size", "shuffle", "seed", "drop_last")


def can_seek(dataset: Any) -> bool:
    """Whether a dataset has the optional method `batches(epoch, start)`, and so can start anywhere."""
    method = getattr(dataset, "batches", None)
    return callable(method) and {"epoch", "start"} <= inspect.signature(method).parameters.keys()


def order_of(dataset: Any) -> dict[str, Any]:
    """The settings that decide which rows a batch's number stands for."""
    return {key: getattr(dataset, key) for key in _ORDER} if isinstance(dataset, Dataset) else {}


def warn_if_replayed(dataset: Any) -> None:
    """Say that resuming cannot promise the same order of batches."""
    if not can_seek(dataset):
        warnings.warn(
            f"resuming on a {type(dataset).__name__}, which fei can only read again from its start. If it shuffles, "
            "the run is exact only where you fix its order.",
            stacklevel=5,
        )


def epoch_batches(dataset: Any, epoch: int, what: str, start: int = 0) -> Generator[Any, None, None]:
    """One pass from batch number `start`, where that and `epoch` count from 0. A pass with no batches is an error."""
    is_iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__") or can_seek(dataset)
    is_columns = isinstance(dataset, tuple) and dataset and all(hasattr(each, "shape") for each in dataset)
    if isinstance(dataset, Mapping | str) or hasattr(dataset, "shape") or is_columns or not is_iterable:
        advice = "Use train, val = dataset.split(share)." if isinstance(dataset, float) else ""
        raise DataError(
            f"{what} must be an iterable of batches, not {type(dataset).__name__}. "
            + (advice or "Wrap arrays in fei.data.ArrayDataset."),
            location=user_line(),
        )
    empty = not start
    batches = dataset.batches(epoch=epoch, start=start) if can_seek(dataset) else itertools.islice(dataset, start, None)
    for batch in batches:
        empty = False
        yield batch
    if empty:
        used_up = " A generator can be read only once: pass a list, or an object with __iter__."
        reason = used_up if isinstance(dataset, Iterator) else ""
        raise DataError(
            f"{what} gave no batches{f' in epoch {epoch + 1}' * (epoch > 0)}.{reason}", location=user_line()
        )


def by_name(inputs: Inputs, item: Any, make_binding: MakeBinding | None) -> Any:
    """An item of a dataset as a batch."""
    return item if make_binding is None else make_binding(list(inputs.names), item)


def prepared(inputs: Inputs, item: Any, make_binding: MakeBinding | None = None) -> dict[str, Array]:
    """An item of a dataset as all the inputs, checked and converted."""
    return inputs.prepare(by_name(inputs, item, make_binding), inputs.names)


def every_row(data: Any, rows: Rows, make_binding: MakeBinding | None) -> Any:
    """Batches that hold each row once, in order, from a dataset, a dict or tuple of arrays, or one array."""
    if isinstance(data, Dataset):
        return data.in_order()
    takes_scalar = [rows.binding.inputs.shapes.get(name) for name in rows.needed] == [()]
    if hasattr(data, "shape") or ((takes_scalar or isinstance(data, list)) and _is_numbers(data)):
        data = (data,)
    is_columns = isinstance(data, tuple) and not any(isinstance(x, Mapping | tuple) for x in data)
    if not is_columns and not isinstance(data, Mapping):
        return data
    return rows.batches(data) if make_binding is None else ArrayDataset(data, batch_size=ROWS_AT_ONCE)


def is_one_batch(data: Any) -> bool:
    """Whether an array, or a dict of them, can go through the network as it is."""
    if type(data) is dict:
        return all(map(_is_few_rows, data.values())) and len(set(map(len, data.values()))) == 1
    return _is_few_rows(data)


def joined(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Each output's rows from all the batches. A scalar gives a vector, with one element for each batch."""
    whole = {}
    for name in results[0]:
        parts = [each[name] for each in results]
        if len(parts) > 1 and len({part.shape[1:] for part in parts}) > 1:
            shapes = list(dict.fromkeys(part.shape for part in parts))[:4]
            message = f"{name} cannot be joined by rows: batches gave {shapes}. Call forward_only on each batch."
            raise ShapeNotAgree(message, location=user_line())
        whole[name] = np.concatenate(np.atleast_1d(*parts)) if len(parts) > 1 else parts[0]
    return whole


def _is_few_rows(x: Any) -> bool:
    return type(x) is np.ndarray and x.ndim > 0 and 0 < len(x) <= ROWS_AT_ONCE


def _is_numbers(items: Any) -> bool:
    """Whether it is a number, or a list of rows of plain numbers as opposed to batches."""
    while isinstance(items, list) and items:
        items = items[0]
    return isinstance(items, int | float)
