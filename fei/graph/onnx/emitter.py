"""The builder with which `emit` rules write ONNX nodes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fei.graph.core import ConstantOp, Node, Symbol, walk
from fei.graph.onnx import protos
from fei.graph.subgraph import Parameter
from fei.graph.tracer import as_tuple
from fei.graph.types import Array, TensorType, is_static, static_shape
from fei.graph.variable import Input

if TYPE_CHECKING:
    import onnx

# Newer opsets lose kernels: from 22, MaxPool has none for CUDA.
OPSET = 21
IR_VERSION = 10


class Emitter:
    """Builds an ONNX graph node by node.

    An input to a node is a symbol, a tensor's name, or an array. A list of sizes becomes one int64 vector. A `portable`
    graph is for export, so it leaves out the workarounds for ONNX Runtime's rounding.
    """

    def __init__(self, reserved: Iterable[str] = (), portable: bool = False) -> None:
        self.portable = portable
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Array] = {}
        self.inputs: dict[str, Symbol] = {}
        self.names: dict[Symbol, str] = {}
        self.sources: dict[str, Node] = {}  # the traced node behind each ONNX node, by the latter's name
        self._constants: dict[Hashable, str] = {}
        self.emit_body: Callable[[Sequence[Symbol]], None] = self._emit_all  # a backend may lower bodies its own way
        taken = set(reserved)
        self._fresh = (name for number in itertools.count() if (name := f"t{number}") not in taken)

    def fresh(self) -> str:
        """An unused name."""
        return next(self._fresh)

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and name its output. An attribute may be a dtype."""
        return self.node_with_outputs(1, op_type, *inputs, **attributes)[0]

    def node_with_outputs(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node that has several outputs."""
        names, outputs = [self.name(x) for x in inputs], [self.fresh() for _ in range(count)]
        self.nodes.append(protos.make_node(op_type, names, outputs, f"{op_type}_{outputs[0]}", attributes))
        return outputs

    def emit(self, node: Node) -> None:
        """Add a traced node whose inputs are already there. Leaves are added when first used."""
        if not isinstance(node.op, Input | ConstantOp | Parameter):
            first = len(self.nodes)
            self.names.update(zip(node.outputs, as_tuple(node.op.emit(self, *node.inputs)), strict=True))
            self.sources.update((proto.name, node) for proto in self.nodes[first:])

    def subgraph(
        self, formal: Sequence[Symbol], results: Sequence[Symbol], captured: Iterable[tuple[Symbol, Symbol]]
    ) -> onnx.GraphProto:
        """A body as a node's attribute. Its parameters are its `formal` inputs, or `captured` tensors of this graph."""
        from onnx import helper

        names = {x: self.name(outer) for x, outer in captured} | {x: self.fresh() for x in formal}
        enclosing, self.nodes, self.names = (self.nodes, self.names), [], names
        self.emit_body(results)
        outputs: dict[str, TensorType] = {}
        for y in results:  # an output must be a node's, and must not be another output
            is_own = y.node.inputs and self.name(y) not in outputs and any(self.name(y) in x.output for x in self.nodes)
            outputs[self.name(y) if is_own else self.node("Identity", y)] = y.type
        inputs = [protos.declare(names[x], x.type) for x in formal]
        nodes, (self.nodes, self.names) = self.nodes, enclosing
        return helper.make_graph(nodes, self.fresh(), inputs, [protos.declare(*pair) for pair in outputs.items()])

    def _emit_all(self, results: Sequence[Symbol]) -> None:
        for node in walk(results):
            self.emit(node)

    def lengths(self, x: Symbol) -> list[int | str]:
        """A shape, with constants for static sizes, because ONNX Runtime runs shape arithmetic on the CPU."""
        return [
            dim if isinstance(dim, int) else self.node("Gather", self.node("Shape", x), np.array(axis))
            for axis, dim in enumerate(x.shape)
        ]

    def count(self, x: Symbol) -> int | str:
        """The number of elements, as a constant if the shape is static."""
        return math.prod(static_shape(x.shape)) if is_static(x.shape) else self.node("Size", x)

    def name(self, value: Symbol | str | Array | Sequence[Symbol | str | int]) -> str:
        """The name of the ONNX tensor that holds a value."""
        if isinstance(value, str):
            return value
        if isinstance(value, list | tuple):
            return self._vector(value)
        if not isinstance(value, Symbol):
            return self._constant(np.asarray(value))
        if isinstance(value.node.op, ConstantOp):
            return self._constant(value.node.op.value)
        if isinstance(value.node.op, Input):
            if value not in self.names:
                self.names[value] = self.fresh()
            self.inputs[self.names[value]] = value
        return self.names[value]

    def _constant(self, array: Array) -> str:
        key = (array.dtype, array.shape, array.tobytes() if array.size < 1024 else id(array))
        if key not in self._constants:
            self._constants[key] = self.fresh()
            self.initializers[self._constants[key]] = array
        return self._constants[key]

    def _vector(self, sizes: Sequence[Symbol | str | int]) -> str:
        known = [
            size.node.op.value.item() if isinstance(size, Symbol) and isinstance(size.node.op, ConstantOp) else size
            for size in sizes
        ]
        if not any(isinstance(size, Symbol | str) for size in known):
            return self._constant(np.array(known, np.int64))
        parts = [self.node("Unsqueeze", size, [0]) if isinstance(size, Symbol | str) else [size] for size in known]
        return self.node("Concat", *parts, axis=0)

    def model(self, outputs: Mapping[str, TensorType]) -> onnx.ModelProto:
        """The finished model."""
        from onnx import ModelProto, numpy_helper

        model = ModelProto(ir_version=IR_VERSION, producer_name="fei")
        domains = {node.domain: 1 for node in protos.all_nodes(self.nodes) if node.domain}
        for domain, version in ({"": OPSET} | domains).items():
            model.opset_import.add(domain=domain, version=version)
        graph = model.graph
        graph.name = "fei"
        graph.node.extend(self.nodes)
        graph.input.extend(protos.declare(name, symbol.type) for name, symbol in self.inputs.items())
        graph.output.extend(protos.declare(name, type) for name, type in outputs.items())
        graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in self.initializers.items())
        return model
