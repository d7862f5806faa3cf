"""Which arrays of a batch hold its rows, and whether the graph lets those be computed a few at a time."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fei.errors import FeiError
from fei.graph.core import Node, Symbol, walk
from fei.graph.tracer import keep_primitives
from fei.graph.types import Array, is_static
from fei.graph.variable import Input
from fei.ops.base.size import Size
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceSum
from fei.ops.nn.normalization import Standardize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherElements, GatherRows, ScatterElements, ScatterRows
from fei.runtime.binding import Binding
from fei.runtime.export_trace import record

# How many rows of bare arrays go through the network at once.
ROWS_AT_ONCE = 256


class Rows:
    """Cuts large arrays into batches, for the outputs and the loss. `joins` says that the outputs' rows are joined."""

    def __init__(self, binding: Binding, outputs: Sequence[Symbol], loss: Symbol | None, *, joins: bool) -> None:
        self.binding, self.outputs, self.joins = binding, outputs, joins
        self.symbols = [*outputs, *([] if loss is None else [loss])]
        self.needed = binding.needed(self.symbols) if joins else binding.inputs.names
        self._found: dict[Hashable, tuple[bool, bool]] = {}

    def batches(self, data: Any) -> list[Mapping[str, Any]]:
        """Views of a few rows each, with the other inputs whole. One batch if cutting could change the result."""
        batch = self.binding.inputs.by_name(data, self.needed)
        try:
            arrays = {name: np.asarray(batch[name]) for name in self.needed}
        except (KeyError, ValueError, TypeError):
            return [batch]  # whose checks say what is wrong
        declared = self.binding.inputs.shapes
        sizes = {name: len(array) for name, array in arrays.items() if array.ndim and len(array) != 1}
        is_open = any(declared.get(name, ())[:1] == (None,) for name in sizes)
        names = [name for name, size in sizes.items() if not (is_open and declared.get(name, ())[:1] == (size,))]
        rows = sizes[names[0]] if names else 0
        # Lengths that differ are those of nodes and edges. A table as long as the batch may be either.
        is_clear = all((size == rows) == (name in names) for name, size in sizes.items())
        if rows <= ROWS_AT_ONCE or not is_clear or any(self._analyze(arrays, names)):
            return [batch]
        return [
            {**batch, **{name: arrays[name][start : start + ROWS_AT_ONCE] for name in names}}
            for start in range(0, rows, ROWS_AT_ONCE)
        ]

    def are_linked(self, arrays: Mapping[str, Array], names: Sequence[str]) -> bool:
        """Whether some inputs refer to the rows of those in `names` by number, as a graph's edges do."""
        return self._analyze(arrays, names)[0]

    def _analyze(self, arrays: Mapping[str, Array], names: Sequence[str]) -> tuple[bool, bool]:
        """`are_linked`, and whether an output pools the rows. Only the rows' axis is unknown in this trace."""
        shapes = {name: (None, *x.shape[1:]) if name in names else x.shape for name, x in arrays.items()}
        if (key := tuple(shapes.items())) not in self._found:
            self._found[key] = False, False  # a graph that needs the number of rows may still be cut
            with contextlib.suppress(FeiError):
                step = record(self.binding, self.symbols, shapes, keep_primitives)
                outputs = [step.traced[x] for x in self.outputs]
                by_row = [x for x in outputs if not is_static(x.shape[:1])]
                pools = (self.joins and len(by_row) < len(outputs)) or any(map(_reduces_rows, walk(by_row)))
                self._found[key] = _looks_up_rows(walk(step.traced[x] for x in self.symbols)), pools
        return self._found[key]


def _reduces_rows(node: Node) -> bool:
    op = node.op
    if isinstance(op, Gemm):
        axes = [-2 if op.transpose_a else -1, -1 if op.transpose_b else -2]
        return not is_static(tuple(x.shape[axis] for x, axis in zip(node.inputs, axes, strict=True)))
    if isinstance(op, ReduceSum | Standardize):
        x = node.inputs[0]
        return not is_static(tuple(x.shape[axis] for axis in (op.axes(x) if isinstance(op, ReduceSum) else op.axes)))
    return False


def _looks_up_rows(nodes: Sequence[Node]) -> bool:
    """Whether inputs hold row numbers, as edges do. In x[arange(rows), label], each row looks up only itself."""
    given, counted = set[Node](), set[Node]()
    for node in nodes:
        op, sources = node.op, [x.node for x in node.inputs]
        if isinstance(op, Input) or (not isinstance(op, Size) and not given.isdisjoint(sources)):
            given.add(node)
        if (isinstance(op, Iota) and not is_static(node.outputs[0].shape)) or not counted.isdisjoint(sources):
            counted.add(node)
        if isinstance(op, GatherRows | GatherElements | ScatterRows | ScatterElements):
            table = node.inputs[0] if isinstance(op, GatherRows | GatherElements) else node.outputs[0]
            if not isinstance(table.shape[op.axis], int) and sources[1] in given and sources[1] not in counted:
                return True
            # Segment ids: rows are added into a table of fixed length.
            if table is node.outputs[0] and isinstance(table.shape[op.axis], int):
                ids = node.inputs[1].shape
                if not is_static(ids if isinstance(op, ScatterRows) else ids[op.axis : op.axis + 1]):
                    return True
    return False
