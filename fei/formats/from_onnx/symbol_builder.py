"""Makes the symbols for a model: one variable or constant for each array, and one node for each step."""

import json
from collections.abc import Mapping

import onnx

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import Body, Step, encode
from fei.formats.from_onnx.node import FOLLOW, MAX_OUTPUTS, OPEN, OnnxNode
from fei.formats.from_onnx.parameters.classify import Decision, Use
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.formats.from_onnx.signature import Signature, describe
from fei.formats.net import Net
from fei.graph.core import ConstantOp, Group, Node, Op, Symbol
from fei.graph.naming import Label
from fei.graph.types import FLOAT32, FLOAT64, Array, PartialShape
from fei.graph.variable import Variable
from fei.init import Function
from fei.ops.base.elementwise import Cast, Identity

_MOST_RECORDED = 1 << 23  # characters, in all the copies of a file's record


def make_net(
    model: onnx.ModelProto,
    body: Body,
    arrays: dict[str, Array],
    decisions: Mapping[str, Decision],
    stand_ins: Mapping[Step, Op],
    source: str,
) -> Net:
    """The symbols for `body`, in which `decisions` say what each array becomes."""
    read = {*body.outputs, *(name for step in body.steps for name in step.reads)}
    builder = _Builder(source, describe(model, body))
    wide = {*body.outputs, *(name for step in body.steps if not _casts_to_single(step) for name in step.reads)}
    inputs = {x.name: builder.add_input(x, x.name in wide) for x in model.graph.input if x.name in body.inputs}
    widths = [arrays[name].dtype for name, decision in decisions.items() if decision.use is not Use.CONSTANT]
    is_single = FLOAT32 in widths or any(
        x.type.tensor_type.elem_type == 1 for x in model.graph.input if x.name in inputs
    )
    initializers = {tensor.name for tensor in model.graph.initializer}
    for name, decision in decisions.items():
        builder.add_array(name, arrays[name], decision, is_single, is_default=name not in initializers)
    dtypes = _declared_types(model, body.outputs)
    for step in body.steps:
        builder.add_step(step, dtypes, stand_ins.get(step))
    outputs = Group({name: builder.symbols[name] for name in body.outputs})
    return Net(outputs, {name: shape for name, shape in inputs.items() if name in read}, builder.params)


class _Builder:
    def __init__(self, source: str, declared: Signature) -> None:
        self.source, self.declared, self.record = source, declared, declared.to_json()
        self.axes = dict.fromkeys(declared.open_inputs, OPEN) | declared.batch_axes
        self.recorded = 0
        self.fed = set(declared.inputs)  # the tensors that depend on an input
        self.symbols: dict[str, Symbol] = {}
        self.params: dict[str, Array] = {}

    def add_input(self, declared: onnx.ValueInfoProto, needs_width: bool) -> PartialShape | None:
        """It declares no `__shape__`, since other sizes may be fed, and no float64 that the model only casts away."""
        name, tensor = declared.name, declared.type.tensor_type
        if not declared.type.HasField("tensor_type"):
            raise ModelFileError(f"its input {name!r} is not a tensor")
        dtype = dtype_of(tensor.elem_type, f"the input {name!r}")
        attrs = {"__dtype__": (FLOAT32 if dtype == FLOAT64 and not needs_width else dtype).name}
        axes = [dim.dim_param if dim.dim_param not in ("", "?", "None", "-1") else None for dim in tensor.shape.dim]
        if any(axes):
            attrs["__axes__"] = json.dumps(axes)
        self.symbols[name] = self._node(Variable(attrs), [], name)[0]
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        return shape if tensor.HasField("shape") else None

    def add_array(self, name: str, array: Array, decision: Decision, is_single: bool, is_default: bool) -> None:
        """One float64 variable would make every new layer float64, so a float32 model gets none.

        The array is the variable's own initial value if `is_default`, as a Constant node's needs no `params`.
        """
        use, reason = decision.use, decision.reason
        is_wide = is_single and array.dtype == FLOAT64
        if use is Use.CONSTANT or array.size == 0 or (is_wide and use is Use.FIXED):
            array.flags.writeable = False
            self.symbols[name] = self._node(ConstantOp(array), [], name, note=reason)[0]
            return
        self.params[name] = array.astype(FLOAT32) if is_wide else array
        attrs = {"__shape__": str(array.shape), "__dtype__": self.params[name].dtype.name}
        if use is Use.BIAS:
            attrs["__wd_mult__"] = "0"
        initializer = Function(lambda shape, rng: array) if is_default else None
        attrs |= {"__init__": initializer.to_text()} if initializer else {}
        variable = Variable(attrs, trainable=use is not Use.FIXED, initializer=initializer)
        self.symbols[name] = self._node(variable, [], name, note=reason)[0]
        if is_wide:
            self.symbols[name] = self._node(Cast("float64"), [self.symbols[name]], None)[0]

    def add_step(self, step: Step, dtypes: dict[str, str], stand_in: Op | None) -> None:
        """A node has one name, so each later output gets its own from a copy."""
        if len(step.outputs) > MAX_OUTPUTS:
            raise ModelFileError(f"{step.op_type} {step.name!r} has too many outputs")
        present = tuple(map(bool, step.inputs))
        declared = self.declared
        axes = tuple(self.axes.get(name, FOLLOW) for name in step.reads if declared.batch_axes)
        is_edge = any(x in declared.inputs for x in step.reads) or any(x in declared.outputs for x in step.outputs)
        is_edge = is_edge and self.recorded < _MOST_RECORDED
        self.recorded += len(self.record) * is_edge
        notes = axes, self._is_literal(step), self.record if is_edge else ""
        op = stand_in or OnnxNode(step.op_type, step.opset, encode(step.attributes), present, len(step.outputs), *notes)
        if not self.fed.isdisjoint(step.reads):
            self.fed.update(step.outputs)
        if OPEN in axes:
            self.axes.update(dict.fromkeys(step.outputs, OPEN))
        where = f"the {step.op_type} node that gives {step.name!r}"
        first = step.outputs[0] if step.outputs[0] not in dtypes else ""
        outputs = self._node(
            op, [self.symbols[name] for name in step.reads if name in self.symbols], first or None, where
        )
        for name, symbol in zip(step.outputs, outputs, strict=True):
            if name and name != first:
                (symbol,) = self._node(Cast(dtypes[name]) if name in dtypes else Identity(), [symbol], name, where)
            self.symbols[name] = symbol

    def _is_literal(self, step: Step) -> bool:
        """Some files were given a dynamic batch after their export, and still store a batch of 1 in their shapes."""
        if step.op_type not in ("Reshape", "Resize") or not step.reads:
            return False
        firsts = [shape[0] for _, shape in self.declared.inputs.values() if shape]
        is_fixed = all(isinstance(size, int) for size in firsts) and bool(firsts) and not self.declared.batch_axes
        return is_fixed or step.reads[0] not in self.fed or step.reads[-1] in self.fed

    def _node(
        self, op: Op, inputs: list[Symbol], name: str | None, where: str = "", note: str = ""
    ) -> tuple[Symbol, ...]:
        label = Label(op.title, name=name, automatic=name is None, note=note)
        return Node(op, inputs, label=label, location=f"{self.source}, {where}" if where else self.source).outputs


def _casts_to_single(step: Step) -> bool:
    return step.op_type == "Cast" and step.attributes.get("to") == onnx.TensorProto.FLOAT


def _declared_types(model: onnx.ModelProto, outputs: list[str]) -> dict[str, str]:
    """The outputs that need a cast. fei's arithmetic keeps floats as they are, but widens integers to int64."""
    codes = {each.name: each.type.tensor_type.elem_type for each in model.graph.output if each.name in outputs}
    dtypes = {name: dtype_of(code, f"the output {name!r}") for name, code in codes.items() if code}
    return {name: dtype.name for name, dtype in dtypes.items() if dtype.kind in "iu" and dtype != "int64"}
