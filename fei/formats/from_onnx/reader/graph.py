"""An ONNX graph as checked, sorted steps, with its local functions inlined."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Body, Step
from fei.formats.from_onnx.reader.low_precision import NARROW, with_narrow_types_stated
from fei.formats.from_onnx.reader.tensors import Tensors
from fei.graph.types import Array

# Functions that each call the next twice describe a graph far larger than their file.
_MAX_INLINED = 500_000
_MAX_DEPTH = 50
_NOT_REAL: dict[int, str] = {
    TensorProto.STRING: "text",
    **dict.fromkeys([TensorProto.COMPLEX64, TensorProto.COMPLEX128], "complex numbers"),
}


@dataclass(frozen=True)
class Scope:
    """Where nodes are read: in the main graph, a subgraph, or one call of a function."""

    opsets: Mapping[str, int]
    rename: Callable[[str], str] = str
    arguments: Mapping[str, Any] = field(default_factory=dict)


def opsets_of(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """The version of each domain."""
    return {_domain(each.domain): each.version for each in imports}


class Reader:
    """Reads a model. `arrays` collects its stored tensors, and `literals` names those from Constant nodes.

    The arrays of subgraphs are moved out, so that they can train too. `unreadable` says why a tensor has no array.
    """

    def __init__(self, tensors: Tensors, functions: Iterable[onnx.FunctionProto] = ()) -> None:
        self.tensors = tensors
        self.arrays: dict[str, Array] = {}
        self.literals: set[str] = set()
        self.unreadable: dict[str, str] = {}
        self._narrow: dict[str, int] = {}
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._sizes: dict[tuple[str, str, str], int | None] = {}
        self._constants: dict[int, tuple[AttributeProto, Any]] = {}

    def main(self, model: onnx.ModelProto, outputs: list[str]) -> Body:
        """The part of the model's graph that `outputs` need. An input that has an initializer is not an input."""
        graph = model.graph
        if self._size(graph.node, 0) > _MAX_INLINED + len(graph.node):
            raise ModelFileError(f"its functions expand to more than {_MAX_INLINED} nodes")
        self.arrays.update(self._initializers(graph))
        self._note_narrow(graph, str)
        inputs = [
            each.name for each in graph.input if each.name not in self.arrays and each.name not in self.unreadable
        ]
        steps = self.steps(graph.node, Scope(opsets_of(model.opset_import)))
        body = sorted_body(inputs, outputs, steps, self.arrays)
        for name in body.captured:
            if name not in self.arrays and name not in self.unreadable:
                user = next((f"{x.op_type} {x.name!r} reads" for x in steps if name in x.reads), "it has the output")
                raise ModelFileError(f"{user} {name!r}, but nothing in the model gives that tensor")
        body = with_narrow_types_stated(body, self._narrow)
        values = {step: value for step in body.steps if (value := _constant_of(step)) is not None}
        self.arrays.update((step.name, value) for step, value in values.items())
        self.literals.update(step.name for step in values)
        return replace(body, steps=[step for step in body.steps if step not in values])

    def steps(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> list[Step]:
        """Some nodes, in the order given."""
        steps = []
        for node in nodes:
            domain = _domain(node.domain)
            op_type = f"{domain}.{node.op_type}" if domain else node.op_type
            inputs, outputs = ([name and scope.rename(name) for name in names] for names in (node.input, node.output))
            if not all(isinstance(text, str) for text in (node.op_type, domain, *node.input, *node.output)):
                raise ModelFileError("it has a name that is not valid text")
            while outputs and not outputs[-1]:
                outputs.pop()
            step = Step(op_type, scope.opsets.get(domain, 0), inputs, outputs, self.attributes(node.attribute, scope))
            self._narrow.update((step.name, x.t.data_type) for x in node.attribute if x.t.data_type in NARROW)
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                steps += self.inline(function, step, scope.opsets)
            elif outputs:
                steps.append(step)
        return steps

    def inline(self, function: onnx.FunctionProto, call: Step, opsets: Mapping[str, int]) -> list[Step]:
        """The steps of one call. The function's own tensors are named under the call's first output."""
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ModelFileError(f"{call.op_type} {call.name!r} has more inputs or outputs than its function")
        given = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False))
        copies = []
        for own, name in zip(function.output, call.outputs, strict=False):
            if name and given.setdefault(own, name) != name:
                copies.append(Step("Identity", opsets.get("", 1), [given[own]], [name], {}))
        scope = Scope({**opsets, **opsets_of(function.opset_import)}, lambda own: given.get(own, f"{call.name}/{own}"))
        arguments = {**self.attributes(function.attribute_proto, scope), **call.attributes}
        return self.steps(function.node, replace(scope, arguments=arguments)) + copies

    def attributes(self, attributes: Iterable[AttributeProto], scope: Scope) -> dict[str, Any]:
        """Numbers, text, arrays, lists of those, and bodies. Types and lists of graphs are left out."""
        values = {}
        for each in attributes:
            value = scope.arguments.get(each.ref_attr_name) if each.ref_attr_name else self._attribute(each, scope)
            if value is not None:
                values[str(each.name)] = value
        return values

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        match attribute.type:
            case AttributeProto.INT | AttributeProto.INTS | AttributeProto.FLOAT | AttributeProto.FLOATS:
                return onnx.helper.get_attribute_value(attribute)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [each.decode(errors="replace") for each in attribute.strings]
            case AttributeProto.TENSOR if attribute.t.data_type not in _NOT_REAL:
                # Every call of a function gets the same array. Holding the attribute keeps its id its own.
                if id(attribute) not in self._constants:
                    self._constants[id(attribute)] = attribute, self.tensors.dense(attribute.t)
                return self._constants[id(attribute)][1]
            case AttributeProto.SPARSE_TENSOR:
                return self.tensors.sparse(attribute.sparse_tensor)
            case AttributeProto.GRAPH:
                return self._subgraph(attribute.g, scope)
            case AttributeProto.UNDEFINED:
                raise ModelFileError(f"the attribute {attribute.name!r:.200} has no type")
        return None

    def _subgraph(self, graph: onnx.GraphProto, outer: Scope) -> Body:
        moved = {}
        literals = {node.output[0]: self.tensors.dense(node.attribute[0].t) for node in graph.node if _is_weighty(node)}
        for name, array in (self._initializers(graph) | literals).items():
            moved[name] = unused_name(outer.rename(name), self.arrays)
            self.arrays[moved[name]] = array
        self.literals.update(moved[name] for name in literals)
        scope = replace(outer, rename=lambda name: moved.get(name) or outer.rename(name))
        self._note_narrow(graph, scope.rename)
        inputs = [scope.rename(each.name) for each in graph.input if each.name not in moved]
        steps = self.steps([node for node in graph.node if not _is_weighty(node)], scope)
        return sorted_body(inputs, [scope.rename(each.name) for each in graph.output], steps)

    def _note_narrow(self, graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
        codes = {each.name: each.type.tensor_type.elem_type for each in graph.input}
        codes |= {each.name: each.data_type for each in graph.initializer}
        self._narrow.update({rename(name): code for name, code in codes.items() if code in NARROW})

    def _initializers(self, graph: onnx.GraphProto) -> dict[str, Array]:
        self.unreadable |= {x.name: _NOT_REAL[x.data_type] for x in graph.initializer if x.data_type in _NOT_REAL}
        dense = [tensor for tensor in graph.initializer if tensor.data_type not in _NOT_REAL]
        names = [tensor.name for tensor in dense] + [tensor.values.name for tensor in graph.sparse_initializer]
        _refuse_duplicates(names)
        arrays = [*map(self.tensors.dense, dense), *map(self.tensors.sparse, graph.sparse_initializer)]
        return dict(zip(names, arrays, strict=True))

    def _size(self, nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        """How many steps some nodes will give, found without making them."""
        if depth > _MAX_DEPTH:
            raise ModelFileError(f"its functions and subgraphs are nested more than {_MAX_DEPTH} deep")
        total = 0
        for node in nodes:
            total += 1 + sum(self._size(each.g.node, depth + 1) for each in node.attribute if each.HasField("g"))
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._sizes:
                    self._sizes[key] = None
                    self._sizes[key] = self._size(self._functions[key].node, depth + 1)
                if (size := self._sizes[key]) is None:
                    raise ModelFileError(f"the function {node.op_type!r:.200} calls itself")
                total += size
        return total


def sorted_body(inputs: list[str], outputs: list[str], steps: Sequence[Step], arrays: Collection[str] = ()) -> Body:
    """The steps that the outputs need, in the file's order as far as that is valid."""
    _refuse_duplicates([*arrays, *inputs, *(name for step in steps for name in step.outputs if name)])
    makers = {name: index for index, step in enumerate(steps) for name in step.outputs if name}
    waits: dict[int, set[int]] = {}
    users = defaultdict(list)
    pending = [makers[name] for name in outputs if name in makers]
    while pending:
        if (index := pending.pop()) not in waits:
            waits[index] = {makers[name] for name in steps[index].reads if name in makers}
            pending += waits[index]
            for maker in waits[index]:
                users[maker].append(index)
    ready, ordered = sorted(index for index in waits if not waits[index]), []
    while ready:
        ordered.append(steps[index := heapq.heappop(ready)])
        for user in users[index]:
            waits[user].remove(index)
            if not waits[user]:
                heapq.heappush(ready, user)
    if stuck := [steps[index].name for index in sorted(waits) if waits[index]]:
        raise ModelFileError(f"its nodes form a cycle, so {stuck[0]!r} can never be computed")
    own = {*inputs, *makers}
    read = [*(name for step in ordered for name in step.reads), *outputs]
    return Body(inputs, outputs, ordered, [name for name in dict.fromkeys(read) if name not in own])


def _is_weighty(node: onnx.NodeProto) -> bool:
    """Whether a node is a Constant that could be a weight: floats, and not a scalar."""
    if node.op_type != "Constant" or len(node.output) != 1 or len(node.attribute) != 1:
        return False
    return node.attribute[0].t.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16) and bool(node.attribute[0].t.dims)


def _constant_of(step: Step) -> Array | None:
    """The value of a Constant node of numbers, in whichever attribute it is."""
    for key, value in step.attributes.items() if step.op_type == "Constant" else ():
        if isinstance(value, np.ndarray):
            return value
        if key.startswith(("value_int", "value_float")):
            return np.array(value, np.int64 if "int" in key else np.float32)
    return None


def unused_name(name: str, taken: Collection[str]) -> str:
    """The name, with a number if it needs one."""
    return name if name not in taken else unused_name(f"{name}#{len(taken)}", taken)


def _refuse_duplicates(names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if not (isinstance(name, str) and name):
            raise ModelFileError("it has a tensor whose name is empty or not valid text")
        if name in seen:
            raise ModelFileError(f"two of its tensors are named {name!r:.200}")
        seen.add(name)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
