"""Builds the symbols of a model: a variable or constant for each array, and an `OnnxNode` for each node."""

import json
from collections.abc import Mapping, Sequence

import onnx

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Body, NodeDef, encode
from fei.formats.from_onnx.module_paths import module_paths, torch_scopes
from fei.formats.from_onnx.node import MAX_OUTPUTS, OnnxNode
from fei.formats.from_onnx.parameters.classify import ArrayKind, Decision
from fei.formats.from_onnx.parameters.sharing import Ties
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.formats.from_onnx.signature import FOLLOW, OPEN, Signature, axis_name, describe
from fei.formats.net import Net
from fei.graph.core import ConstantOp, Group, Node, Op, Symbol
from fei.graph.naming import Label
from fei.graph.types import FLOAT32, FLOAT64, Array, PartialShape
from fei.graph.variable import LAYER, TIED, Variable
from fei.init import Function
from fei.ops.base.elementwise import Cast, Identity

_MAX_RECORDED = 1 << 23  # characters, over all copies of the signature


def make_net(
    model: onnx.ModelProto,
    body: Body,
    arrays: dict[str, Array],
    decisions: Mapping[str, Decision],
    ties: Ties,
    unsupported_ops: Mapping[NodeDef, Op],
    source: str,
) -> Net:
    """Build the `Net` for `body`. `decisions` says what each array becomes."""
    read = {*body.outputs, *(name for node in body.nodes for name in node.reads)}
    builder = _SymbolBuilder(source, describe(model, body), ties, _layer_names(model))
    wide = {*body.outputs, *(name for node in body.nodes if not _casts_to_single(node) for name in node.reads)}
    inputs = {x.name: builder.add_input(x, x.name in wide) for x in model.graph.input if x.name in body.inputs}
    widths = [arrays[name].dtype for name, decision in decisions.items() if decision.kind is not ArrayKind.CONSTANT]
    is_single = FLOAT32 in widths or any(code == onnx.TensorProto.FLOAT for code, _ in builder.declared.inputs.values())
    initializers = {tensor.name for tensor in model.graph.initializer}
    for name, decision in decisions.items():
        builder.add_array(name, arrays[name], decision, is_single, is_default=name not in initializers)
    dtypes = _declared_types(model, body.outputs)
    modules = module_paths(model)
    for node in body.nodes:
        builder.add_node(node, dtypes, unsupported_ops.get(node), modules.get(node.name, ""))
    outputs = Group({name: builder.symbols[name] for name in body.outputs})
    return Net(outputs, {name: shape for name, shape in inputs.items() if name in read}, builder.params)


class _SymbolBuilder:
    """Collects the symbols and parameter arrays of a model, by tensor name."""

    def __init__(self, source: str, declared: Signature, ties: Ties, layers: Mapping[str, str]) -> None:
        self.ties, self.layers = ties, layers
        self.source, self.declared, self.record = source, declared, declared.to_json()
        self.axes = dict.fromkeys(declared.open_inputs, OPEN) | declared.batch_axes
        self.recorded = 0
        self.fed = set(declared.inputs)  # the tensors that depend on an input
        self.symbols: dict[str, Symbol] = {}
        self.params: dict[str, Array] = {}

    def add_input(self, declared: onnx.ValueInfoProto, needs_width: bool) -> PartialShape | None:
        """Add an input variable and return its declared shape.

        The variable has no `__shape__`, since other sizes may be fed. A float64 input becomes float32 unless
        `needs_width` is set.
        """
        name, tensor = declared.name, declared.type.tensor_type
        if not declared.type.HasField("tensor_type"):
            raise ModelFileError(f"its input {name!r} is not a tensor")
        dtype = dtype_of(tensor.elem_type, f"the input {name!r}")
        attrs = {"__dtype__": (FLOAT32 if dtype == FLOAT64 and not needs_width else dtype).name}
        if any(axes := [axis_name(dim) for dim in tensor.shape.dim]):
            attrs["__axes__"] = json.dumps(axes)
        self.symbols[name] = self._add(Variable(attrs), [], name)[0]
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return shape if tensor.HasField("shape") else None

    def add_array(self, name: str, array: Array, decision: Decision, is_single: bool, is_default: bool) -> None:
        """Add a variable or constant. With `is_default`, the array is also the variable's initializer.

        A float32 model (`is_single`) gets no float64 variables, since one would make every new layer float64.
        """
        kind, reason = decision.kind, decision.reason
        is_wide = is_single and array.dtype == FLOAT64
        if kind is ArrayKind.CONSTANT or array.size == 0 or (is_wide and kind is ArrayKind.FROZEN):
            array.flags.writeable = False
            self.symbols[name] = self._add(ConstantOp(array), [], name, note=reason)[0]
            return
        self.params[name] = array.astype(FLOAT32) if is_wide else array
        attrs = {"__shape__": str(array.shape), "__dtype__": self.params[name].dtype.name}
        if kind is ArrayKind.BIAS:
            attrs["__wd_mult__"] = "0"
        if name in self.layers:
            attrs[LAYER] = self.layers[name]
        if name in self.ties:
            attrs[TIED] = json.dumps(self.ties[name])
        initializer = Function(lambda shape, rng: array) if is_default else None
        attrs |= {"__init__": initializer.to_text()} if initializer else {}
        variable = Variable(attrs, trainable=kind is not ArrayKind.FROZEN, initializer=initializer)
        self.symbols[name] = self._add(variable, [], name, note=reason)[0]
        if is_wide:
            self.symbols[name] = self._add(Cast("float64"), [self.symbols[name]], None)[0]

    def add_node(self, node: NodeDef, dtypes: dict[str, str], unsupported: Op | None, module: str) -> None:
        """Add a node. A graph node has only one name, so each further output is named through an Identity."""
        if len(node.outputs) > MAX_OUTPUTS:
            raise ModelFileError(f"{node.op_type} {node.name!r} has too many outputs")
        present = tuple(map(bool, node.inputs))
        declared = self.declared
        axes = tuple(self.axes.get(name, FOLLOW) for name in node.reads if declared.batch_axes)
        is_edge = any(x in declared.inputs for x in node.reads) or any(x in declared.outputs for x in node.outputs)
        is_edge = is_edge and self.recorded < _MAX_RECORDED
        self.recorded += len(self.record) * is_edge
        fields = present, len(node.outputs), axes, self._is_literal(node), self.record if is_edge else ""
        op = unsupported or OnnxNode(node.op_type, node.opset, encode(node.attributes), *fields)
        if not self.fed.isdisjoint(node.reads):
            self.fed.update(node.outputs)
        if OPEN in axes:
            self.axes.update(dict.fromkeys(node.outputs, OPEN))
        where = f"the {node.op_type} node that gives {node.name!r}"
        first = node.outputs[0] if node.outputs[0] not in dtypes else ""
        inputs = [self.symbols[name] for name in node.reads if name in self.symbols]
        outputs = self._add(op, inputs, first or None, where, module=module)
        for name, symbol in zip(node.outputs, outputs, strict=True):
            if name and name != first:
                copy = Cast(dtypes[name]) if name in dtypes else Identity()
                (symbol,) = self._add(copy, [symbol], name, where, module=module)
            self.symbols[name] = symbol

    def _is_literal(self, node: NodeDef) -> bool:
        """Whether a leading 1 in the node's stored shape is certainly not the batch.

        A file that was given a dynamic batch after its export may still store a batch of 1 in its shapes.
        """
        if node.op_type not in ("Reshape", "Resize") or not node.reads:
            return False
        firsts = [shape[0] for _, shape in self.declared.inputs.values() if shape]
        is_fixed = all(isinstance(size, int) for size in firsts) and bool(firsts) and not self.declared.batch_axes
        return is_fixed or node.reads[0] not in self.fed or node.reads[-1] in self.fed

    def _add(
        self, op: Op, inputs: list[Symbol], name: str | None, where: str = "", note: str = "", module: str = ""
    ) -> Sequence[Symbol]:
        label = Label(op.title, name=name, automatic=name is None, note=note, module=module)
        return Node(op, inputs, label=label, location=f"{self.source}, {where}" if where else self.source).outputs


def _layer_names(model: onnx.ModelProto) -> dict[str, str]:
    """The PyTorch module of each MatMul's weight, from the metadata of an exporter that renames such weights."""
    names = {}
    for node in (node for node in model.graph.node if node.op_type == "MatMul"):
        if (scopes := torch_scopes(node)) and scopes[-1]:
            names[node.input[-1]] = scopes[-1]
    return names


def _casts_to_single(node: NodeDef) -> bool:
    return node.op_type == "Cast" and node.get("to") == onnx.TensorProto.FLOAT


def _declared_types(model: onnx.ModelProto, outputs: list[str]) -> dict[str, str]:
    """The outputs that need a cast. fei's arithmetic keeps floats as they are, but widens integers to int64."""
    codes = {value.name: value.type.tensor_type.elem_type for value in model.graph.output if value.name in outputs}
    dtypes = {name: dtype_of(code, f"the output {name!r}") for name, code in codes.items() if code}
    return {name: dtype.name for name, dtype in dtypes.items() if dtype.kind in "iu" and dtype != "int64"}
