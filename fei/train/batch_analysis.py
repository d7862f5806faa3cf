"""Finds which inputs hold the samples of a batch, and whether the graph allows splitting along them."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from fei.errors import FeiError
from fei.graph.core import Node, Symbol, walk
from fei.graph.graph import with_loss
from fei.graph.subgraph import ControlFlow, Parameter
from fei.graph.tracer import keep_primitives
from fei.graph.types import Array, is_static
from fei.graph.variable import Input
from fei.ops.base.numpy_op import NumpyOp
from fei.ops.base.size import Size, dim_of
from fei.ops.control.scan import Scan
from fei.ops.math.matmul import Gemm
from fei.ops.math.reduction import ReduceSum
from fei.ops.nn.normalization import Standardize
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.gather_scatter import GatherElements, GatherRows, ScatterElements, ScatterRows
from fei.runtime.binding import Binding
from fei.runtime.export_trace import trace_for_export

Arrays = Mapping[str, Array]  # a validated batch, by input name

# The batch size of `predict` and `score` on plain arrays.
INFERENCE_BATCH_SIZE = 256


class BatchSplitter:
    """Splits large arrays into batches for inference, unless that would change the outputs or the loss.

    With `concatenates`, the outputs are to be concatenated, so each must have the samples on axis 0.
    """

    def __init__(self, binding: Binding, outputs: Sequence[Symbol], loss: Symbol | None, *, concatenates: bool) -> None:
        self.binding, self.outputs, self.concatenates = binding, outputs, concatenates
        self.symbols = with_loss(outputs, loss)
        self.needed = binding.needed(self.symbols) if concatenates else binding.inputs.names
        self._cache: dict[Hashable, tuple[bool, bool]] = {}

    def batches(self, data: Any) -> list[Mapping[str, Any]]:
        """Returns views of consecutive samples, each with all unbatched inputs, or else `data` as one batch."""
        batch = self.binding.inputs.by_name(data, self.needed)
        try:
            arrays = {name: np.asarray(batch[name]) for name in self.needed}
        except (KeyError, ValueError, TypeError):
            return [batch]  # validating the batch will report the error
        declared = self.binding.inputs.shapes
        sizes = {name: len(array) for name, array in arrays.items() if array.ndim and len(array) != 1}
        is_open = any(declared.get(name, ())[:1] == (None,) for name in sizes)
        names = [name for name, size in sizes.items() if not (is_open and declared.get(name, ())[:1] == (size,))]
        rows = sizes[names[0]] if names else 0
        # Unequal sizes suggest a graph's nodes and edges. A fixed table as long as the batch is ambiguous.
        is_clear = all((size == rows) == (name in names) for name, size in sizes.items())
        if rows <= INFERENCE_BATCH_SIZE or not is_clear or any(self._analyze(arrays, names)):
            return [batch]
        slices = (slice(start, start + INFERENCE_BATCH_SIZE) for start in range(0, rows, INFERENCE_BATCH_SIZE))
        return [{**batch, **{name: arrays[name][part] for name in names}} for part in slices]

    def has_row_references(self, arrays: Arrays, names: Sequence[str]) -> bool:
        """Whether some input holds indices into the rows of `names`, as a graph's edges do."""
        return self._analyze(arrays, names)[0]

    def _analyze(self, arrays: Arrays, names: Sequence[str]) -> tuple[bool, bool]:
        """Returns `has_row_references`, and whether an output reduces over the batch axis.

        The graph is traced with only the batch dimension symbolic, so a symbolic dimension marks the batch axis.
        """
        shapes = {name: (None, *x.shape[1:]) if name in names else x.shape for name, x in arrays.items()}
        if (key := tuple(shapes.items())) not in self._cache:
            self._cache[key] = False, False  # a graph that needs a static batch size can still be split
            with contextlib.suppress(FeiError):
                step = trace_for_export(self.binding, self.symbols, shapes, keep_primitives)
                outputs = [step.traced[x] for x in self.outputs]
                by_row = [x for x in outputs if not is_static(x.shape[:1])]
                pools = (self.concatenates and len(by_row) < len(outputs)) or any(map(reduces_rows, walk(by_row)))
                self._cache[key] = _indexes_rows(walk(step.traced[x] for x in self.symbols)), pools
        return self._cache[key]


def reduces_rows(node: Node) -> bool:
    """Whether a primitive sums over a symbolic dimension, which marks the batch axis."""
    op = node.op
    if isinstance(op, Scan):
        return any(map(reduces_rows, walk(op.bodies[0].results)))
    if isinstance(op, ControlFlow):  # one condition decides for all rows
        return True
    if isinstance(op, NumpyOp):  # any row may depend on the others
        return not all(is_static(x.shape) for x in node.inputs)
    if isinstance(op, Gemm):
        axes = [-2 if op.transpose_a else -1, -1 if op.transpose_b else -2]
        return not is_static(tuple(x.shape[axis] for x, axis in zip(node.inputs, axes, strict=True)))
    if isinstance(op, ReduceSum | Standardize):
        x = node.inputs[0]
        return not is_static(tuple(x.shape[axis] for axis in (op.axes(x) if isinstance(op, ReduceSum) else op.axes)))
    return False


def _indexes_rows(nodes: Sequence[Node]) -> bool:
    """Whether an input indexes the batch axis, or a scan carries a value along it.

    x[arange(N), label] does not count: each sample reads only itself.
    """
    from_inputs, from_iota = set[Node](), set[Node]()
    for node in nodes:
        op, sources = node.op, [x.node for x in node.inputs]
        if isinstance(op, ControlFlow):
            is_over_rows = isinstance(op, Scan) and op.carried and not isinstance(dim_of(node.inputs[0]), int)
            if is_over_rows or any(_indexes_rows(walk(body.results)) for body in op.bodies):
                return True
        if isinstance(op, Input | Parameter) or (not isinstance(op, Size) and not from_inputs.isdisjoint(sources)):
            from_inputs.add(node)
        if (isinstance(op, Iota) and not is_static(node.outputs[0].shape)) or not from_iota.isdisjoint(sources):
            from_iota.add(node)
        if isinstance(op, GatherRows | GatherElements | ScatterRows | ScatterElements):
            table = node.inputs[0] if isinstance(op, GatherRows | GatherElements) else node.outputs[0]
            if not isinstance(table.shape[op.axis], int) and sources[1] in from_inputs and sources[1] not in from_iota:
                return True
            # Segment ids: rows are added into a table of fixed length.
            if table is node.outputs[0] and isinstance(table.shape[op.axis], int):
                ids = node.inputs[1].shape
                if not is_static(ids if isinstance(op, ScatterRows) else ids[op.axis : op.axis + 1]):
                    return True
    return False
