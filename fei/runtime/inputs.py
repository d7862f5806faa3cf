"""The inputs of a bound graph, and the validation and conversion of a batch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fei.errors import BadArgument, BadInput, suggest
from fei.graph.core import Role
from fei.graph.graph import Graph
from fei.graph.integer_inputs import integer_uses
from fei.graph.naming import user_line
from fei.graph.shape_inference import merge_declared
from fei.graph.types import INT64, Array, DType, PartialShape, as_shape
from fei.runtime.name_patterns import as_list

InputShapes: TypeAlias = Mapping[str, Sequence[int | None] | None] | Iterable[str]


class Inputs:
    """The declared data and label inputs of a graph.

    `shapes` are those given at bind. They determine the parameters' shapes, and later batches may differ from them.
    """

    def __init__(self, graph: Graph, data: InputShapes, labels: InputShapes) -> None:
        self.shapes: dict[str, PartialShape] = {}
        self.data, self.labels = self._declare(graph, data, "data"), self._declare(graph, labels, "labels")
        self.names = (*self.data, *self.labels)
        if len(set(self.names)) < len(self.names):
            twice = next(name for name in self.names if self.names.count(name) > 1)
            raise BadArgument(f"{twice!r} is listed twice in data and labels.", location=user_line())
        self.float_type = graph.float_type()
        self._dtypes = {name: graph.declared_dtype(name) for name in self.names}
        self.exact, _ = integer_uses(graph)  # these stay integers if they are given so
        # The likeliest batched inputs come first: a dynamic axis 0 suggests a batch, and a size of 1 a shared mask.
        ranks: dict[PartialShape, int] = {(None,): 0, (1,): 2}
        self.rows_first = sorted(self.names, key=lambda name: ranks.get(self.shapes.get(name, ())[:1], 1))
        self._ids = {name for name in self.names if graph.role(name) is Role.INDEX}

    def _declare(self, graph: Graph, given: InputShapes, argument: str) -> tuple[str, ...]:
        shapes = given if isinstance(given, Mapping) else dict.fromkeys(as_list(given))
        for name, shape in shapes.items():
            if not isinstance(name, str):
                example = '{"x": (None, 784)}' if argument == "data" else '["label"]'
                message = f"{argument} takes the names of variables, as in {argument}={example}, not {given!r:.80}."
                raise BadArgument(message, location=user_line())
            if name not in graph.variables:
                message = f"{name!r} in {argument} is not a variable of the graph. {suggest(name, graph.variables)}"
                raise BadArgument(message, location=user_line())
            if shape is not None:
                self.shapes[name] = merge_declared(graph, name, as_shape(shape, name))
        return tuple(shapes)

    def by_name(self, batch: Any, needed: Collection[str]) -> Mapping[str, Any]:
        """A batch as a mapping. It may be a tuple in the order of data then labels, or one array for one input."""
        if type(batch) is dict or isinstance(batch, Mapping):
            return batch
        if hasattr(batch, "batches"):
            raise BadInput(
                "expected one batch, not a dataset. Use fit_dataset, predict or score.", location=user_line()
            )
        is_several = isinstance(batch, list) and (len(needed) > 1 or _holds_batches(batch))
        items = batch if isinstance(batch, tuple) or is_several else (batch,)
        if len(items) == len(self.names) or (len(items) == len(self.data) and set(needed) <= set(self.data)):
            return dict(zip(self.names, items, strict=False))
        if len(items) == len(needed):
            return dict(zip(needed, items, strict=True))
        message = f"expected the inputs {list(needed)}, in that order or by name, but got {len(items)}."
        raise BadInput(message, location=user_line())

    def prepare(self, batch: Any, needed: Collection[str]) -> dict[str, Array]:
        """The needed inputs, as contiguous arrays of the dtypes that the graph takes."""
        if type(batch) is np.ndarray and len(needed) == 1:  # the usual case in a prediction
            (name,) = needed
            return self._check_not_empty({name: self._convert(name, batch)})
        named = self.by_name(batch, needed)
        extra = [name for name in named if name not in self._dtypes]
        missing = [name for name in needed if name not in named]
        if extra or missing:
            problem = f"{extra[0]!r} is not an input. {suggest(extra[0], self.names)}" if extra else ""
            problem = problem or f"{missing[0]!r} is missing."
            raise BadInput(
                f"expected the inputs {list(needed)}, but got {list(named)}: {problem}", location=user_line()
            )
        return self._check_not_empty({name: self._convert(name, named[name]) for name in needed})

    def _check_not_empty(self, arrays: dict[str, Array]) -> dict[str, Array]:
        """Reject an empty batch. One input may be empty if other data is not, as a key-value cache is at first."""
        for name, array in arrays.items():
            if not array.size and (name in self.labels or not any(x.size for k, x in arrays.items() if k in self.data)):
                raise BadInput(f"{name} is empty: its shape is {array.shape}.", location=user_line())
        return arrays

    def _convert(self, name: str, value: Any) -> Array:
        try:
            array = np.asarray(value)
            if array.dtype.kind == "O" and all(isinstance(element, int | float | np.number) for element in array.flat):
                array = np.array(array.tolist())
        except (ValueError, TypeError) as error:
            raise BadInput(f"{name} is not a rectangular array of numbers: {error}", location=user_line()) from None
        kind = array.dtype.kind
        if kind not in "fiub":
            raise BadInput(f"{name} must hold numbers, not {array.dtype}: {value!r:.80}", location=user_line())
        dtype = self._dtypes[name]
        if dtype is None:
            is_integer = (kind != "f" and name in self._ids) or (kind in "iu" and name in self.exact)
            dtype = INT64 if is_integer else self.float_type
        if dtype.kind != "f" and array.dtype != dtype and not np.can_cast(array.dtype, dtype):
            _check_fits(name, array, dtype)
        return np.asarray(array, dtype, order="C")


def _holds_batches(items: list[Any]) -> bool:
    """Whether a list is one batch for each input, as a DataLoader gives, as opposed to the rows of one input."""
    shapes = {getattr(item, "shape", None) for item in items}
    return None not in shapes and (len(shapes) > 1 or not any(isinstance(x, np.ndarray | np.generic) for x in items))


def _check_fits(name: str, array: Array, dtype: DType) -> None:
    with np.errstate(invalid="ignore"):
        changed = array.astype(dtype) != array
    if changed.any():
        raise BadInput(f"{name} is {dtype}, so it cannot hold {array[changed][0]}.", location=user_line())
