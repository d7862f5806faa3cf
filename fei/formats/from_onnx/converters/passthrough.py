"""A standard node that has no converter. It runs as it is, and has no gradient."""

from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper, version_converter

from fei.errors import ModelFileError
from fei.formats.from_onnx.converters.registry import Call
from fei.formats.from_onnx.ir import Step
from fei.formats.from_onnx.reader.schemas import as_proto, schema_of, type_of
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.graph.core import Op, Symbol
from fei.graph.onnx.emitter import IR_VERSION, OPSET, Emitter
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.types import Shape, TensorType

# The one other domain that runtimes have, at the version that the emitter declares.
VERSIONS = {"": OPSET, "ai.onnx.ml": 1}


class Opaque(Op):
    """`graph` is a serialized graph at fei's opset, as a rule of one node."""

    graph: bytes
    types: tuple[TensorType, ...]

    @property
    def output_count(self) -> int:
        return len(self.types)

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return self.types

    def emit(self, emitter: Emitter, *inputs: Symbol) -> list[str]:
        graph = onnx.GraphProto.FromString(self.graph)
        names = {"": ""} | {each.name: emitter.name(x) for each, x in zip(graph.input, inputs, strict=True)}
        names |= {each.name: emitter.name(numpy_helper.to_array(each)) for each in graph.initializer}
        for node in graph.node:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            reads = [names[name] for name in node.input]
            outputs = emitter.node_with_outputs(
                len(node.output), node.op_type, *reads, domain=node.domain, **attributes
            )
            names.update(zip(node.output, outputs, strict=True))
        return [names[each.name] for each in graph.output]


def why_not_opaque(step: Step) -> str | None:
    """The reason that a node cannot be copied into fei's graph, if there is one."""
    domain = step.op_type.rpartition(".")[0]
    own, ours = schema_of(step.op_type, step.opset), schema_of(step.op_type, VERSIONS.get(domain, 0))
    if own is None or domain not in VERSIONS:
        return f"it is not a standard operator of opset {step.opset}"
    if ours is None or ours.deprecated or step.bodies or (step.opset > VERSIONS[domain] and _is_newer(step, ours)):
        return "fei does not support it"
    for each in [*own.inputs[:1], *own.outputs]:
        if not any(name.startswith("tensor(") and "string" not in name for name in each.types):
            return "it works on text, maps or optional values"
    return None


def _is_newer(step: Step, schema: onnx.defs.OpSchema) -> bool:
    return len(step.inputs) > schema.max_input or not step.attributes.keys() <= schema.attributes.keys()


def run_call(call: Call, inputs: Sequence[Symbol | None], shapes: Sequence[Shape] = ()) -> tuple[Symbol, ...]:
    """`run_opaque` for a converter."""
    return run_opaque(
        Step(call.op_type, call.opset, [""] * len(inputs), [""] * call.outputs, call.attributes), inputs, shapes
    )


def run_opaque(step: Step, inputs: Sequence[Symbol | None], shapes: Sequence[Shape] = ()) -> tuple[Symbol, ...]:
    """The node's outputs, with the types that onnx infers. `shapes` are for a node that it has no rule for."""
    schema = schema_of(step.op_type, step.opset)
    if (reason := why_not_opaque(step)) or schema is None:
        raise ModelFileError(f"{step.op_type} cannot run with these settings: {reason}")
    node = as_proto(step, schema, inputs)
    present = {name: x for name, x in zip(node.input, inputs, strict=True) if x is not None}
    fed = {name: x for name, x in present.items() if x.value is None or x.value.dtype == object}
    graph = helper.make_graph(
        [node],
        step.op_type,
        [helper.make_value_info(name, type_of(x)) for name, x in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
        [
            numpy_helper.from_array(x.value, name)
            for name, x in present.items()
            if x.value is not None and name not in fed
        ],
    )
    opsets = VERSIONS | {schema.domain: min(step.opset, VERSIONS[schema.domain])}
    imports = [helper.make_opsetid(*each) for each in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        types = _output_types(model.graph, list(present.values()), shapes)
        if (ours := schema_of(step.op_type, OPSET)) and not schema.domain and ours.since_version > schema.since_version:
            model = version_converter.convert_version(model, OPSET)
    except (onnx.shape_inference.InferenceError, version_converter.ConvertError, RuntimeError) as error:
        raise ModelFileError(f"{step.op_type} cannot run on these inputs: {str(error).strip():.300}") from None
    return Opaque(model.graph.SerializeToString(), types).apply(*fed.values())


def _output_types(graph: onnx.GraphProto, inputs: list[Symbol], shapes: Sequence[Shape]) -> tuple[TensorType, ...]:
    """A length that depends on values gets a name that no other tensor has."""
    known: dict[str, Dim] = {str(dim): dim for each in inputs for dim in each.shape if isinstance(dim, SymbolicDim)}
    stem = f"{graph.name}{hash((graph.node[0].SerializeToString(), *inputs)) % (1 << 40)}"
    types = []
    for index, output in enumerate(graph.output):
        tensor = output.type.tensor_type
        if shapes:
            shape = shapes[index]
        elif tensor.HasField("shape"):
            shape = tuple(
                dim.dim_value
                if dim.HasField("dim_value")
                else known.get(dim.dim_param, SymbolicDim(f"{stem}{output.name}_{i}"))
                for i, dim in enumerate(tensor.shape.dim)
            )
        elif graph.name in ("ai.onnx.ml.Normalizer", "ai.onnx.ml.Imputer"):
            shape = inputs[0].shape  # onnx has no rule for these
        else:
            raise ModelFileError(f"the rank of the output of {graph.name} cannot be known before it runs")
        types.append(TensorType(shape, dtype_of(tensor.elem_type or onnx.TensorProto.FLOAT, graph.name)))
    return tuple(types)
