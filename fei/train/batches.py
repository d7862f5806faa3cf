"""Converts the data that users pass into a stream of batches."""

import inspect
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fei.data import ArrayDataset, Dataset
from fei.errors import DataError, ShapeError, warn
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.runtime.inputs import Inputs
from fei.train.batch_analysis import INFERENCE_BATCH_SIZE, BatchSplitter

MakeBinding: TypeAlias = Callable[[list[str], Any], Mapping[str, Any]]

_ORDERING = ("rows", "batch_size", "shuffle", "seed", "drop_last")


def can_seek(dataset: Any) -> bool:
    """Whether a dataset has the optional method `batches(epoch, start)`, and so can start at any batch."""
    method = getattr(dataset, "batches", None)
    return callable(method) and {"epoch", "start"} <= inspect.signature(method).parameters.keys()


def ordering_of(dataset: Any) -> dict[str, Any]:
    """The settings of a dataset that determine which samples each batch holds."""
    return {key: getattr(dataset, key) for key in _ORDERING} if isinstance(dataset, Dataset) else {}


def warn_if_replayed(dataset: Any) -> None:
    """Warns that a resumed run may see another order of batches, if the dataset cannot seek."""
    if not can_seek(dataset):
        message = f"resuming on a {type(dataset).__name__}, which fei can only read again from its start."
        warn(f"{message} If it shuffles, the run is exact only where you fix its order.")


def epoch_batches(dataset: Any, epoch: int, description: str, start: int = 0) -> Generator[Any, None, None]:
    """Yields one epoch from batch number `start`. Both count from 0. An epoch with no batches is an error."""
    is_iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__") or can_seek(dataset)
    is_columns = isinstance(dataset, tuple) and dataset and all(hasattr(item, "shape") for item in dataset)
    if isinstance(dataset, Mapping | str) or hasattr(dataset, "shape") or is_columns or not is_iterable:
        advice = "Use train, val = dataset.split(share)." if isinstance(dataset, float) else ""
        message = f"{description} must be an iterable of batches, not {type(dataset).__name__}."
        raise DataError(f"{message} {advice or 'Wrap arrays in fei.data.ArrayDataset.'}", location=user_line())
    empty = not start
    batches = dataset.batches(epoch=epoch, start=start) if can_seek(dataset) else itertools.islice(dataset, start, None)
    for batch in batches:
        empty = False
        yield batch
    if empty:
        used_up = " A generator can be read only once: pass a list, or an object with __iter__."
        message = f"{description} gave no batches{f' in epoch {epoch + 1}' * (epoch > 0)}."
        raise DataError(message + used_up * isinstance(dataset, Iterator), location=user_line())


def by_name(inputs: Inputs, item: Any, make_binding: MakeBinding | None) -> Any:
    """Converts an item of a dataset to a batch, with the user's `make_binding` if there is one."""
    return item if make_binding is None else make_binding(list(inputs.names), item)


def prepare_batch(inputs: Inputs, item: Any, make_binding: MakeBinding | None = None) -> dict[str, Array]:
    """Converts an item of a dataset to validated arrays, one for each input."""
    return inputs.prepare(by_name(inputs, item, make_binding), inputs.names)


def inference_batches(data: Any, splitter: BatchSplitter, make_binding: MakeBinding | None) -> Any:
    """Batches that hold each sample once, in order, from a dataset, a dict or tuple of arrays, or an array."""
    if isinstance(data, Dataset):
        return data.in_order()
    takes_scalar = [splitter.binding.inputs.shapes.get(name) for name in splitter.needed] == [()]
    if hasattr(data, "shape") or ((takes_scalar or isinstance(data, list)) and _is_numbers(data)):
        data = (data,)
    is_columns = isinstance(data, tuple) and not any(isinstance(x, Mapping | tuple) for x in data)
    if not is_columns and not isinstance(data, Mapping):
        return data
    return splitter.batches(data) if make_binding is None else ArrayDataset(data, batch_size=INFERENCE_BATCH_SIZE)


def is_one_batch(data: Any) -> bool:
    """Whether an array, or a dict of arrays, is small enough to run without splitting."""
    if type(data) is dict:
        return all(map(_is_small_array, data.values())) and len(set(map(len, data.values()))) == 1
    return _is_small_array(data)


def concatenate_outputs(results: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """Concatenates each output over the batches. A scalar becomes a vector, with one element per batch."""
    outputs = {}
    for name in results[0]:
        parts = [result[name] for result in results]
        if len(parts) > 1 and len({part.shape[1:] for part in parts}) > 1:
            shapes = list(dict.fromkeys(part.shape for part in parts))[:4]
            message = f"{name} cannot be joined by rows: batches gave {shapes}. Call predict_batch on each batch."
            raise ShapeError(message, location=user_line())
        outputs[name] = np.concatenate(np.atleast_1d(*parts)) if len(parts) > 1 else parts[0]
    return outputs


def _is_small_array(x: Any) -> bool:
    return type(x) is np.ndarray and x.ndim > 0 and 0 < len(x) <= INFERENCE_BATCH_SIZE


def _is_numbers(items: Any) -> bool:
    """Whether `items` is a number or a nested list of numbers, as opposed to a list of batches."""
    while isinstance(items, list) and items:
        items = items[0]
    return isinstance(items, int | float)
