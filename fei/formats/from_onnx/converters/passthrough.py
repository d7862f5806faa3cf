"""Pass-through nodes: standard operators with no converter, which ONNX Runtime runs unchanged, with no gradient."""

from collections.abc import Sequence

import onnx
from onnx import helper, numpy_helper, version_converter

from fei.errors import ModelFileError
from fei.formats.from_onnx.ir import NodeDef
from fei.formats.from_onnx.reader.schemas import as_proto, schema_of, type_of
from fei.formats.from_onnx.reader.tensors import dtype_of
from fei.graph.core import Op, Symbol
from fei.graph.host_values import constant_value, specialize_on
from fei.graph.onnx.emitter import IR_VERSION, OPSET, Emitter
from fei.graph.symbolic_dim import Dim, SymbolicDim
from fei.graph.types import Shape, TensorType

# The domains that runtimes implement, at the versions that the emitter declares.
VERSIONS = {"": OPSET, "ai.onnx.ml": 1}


class PassThrough(Op):
    """Emits `graph`, a serialized ONNX graph at fei's opset that usually has one node."""

    graph: bytes
    types: tuple[TensorType, ...]

    @property
    def output_count(self) -> int:
        return len(self.types)

    def infer(self, *inputs: Symbol) -> tuple[TensorType, ...]:
        return self.types

    def emit(self, emitter: Emitter, *inputs: Symbol) -> list[str]:
        graph = onnx.GraphProto.FromString(self.graph)
        names = {"": ""} | {value.name: emitter.name(x) for value, x in zip(graph.input, inputs, strict=True)}
        names |= {tensor.name: emitter.name(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        for proto in graph.node:
            attributes = {attr.name: helper.get_attribute_value(attr) for attr in proto.attribute}
            reads, count = [names[name] for name in proto.input], len(proto.output)
            outputs = emitter.node_with_outputs(count, proto.op_type, *reads, domain=proto.domain, **attributes)
            names.update(zip(proto.output, outputs, strict=True))
        return [names[value.name] for value in graph.output]


def why_no_passthrough(node: NodeDef) -> str | None:
    """The reason that a node cannot be copied into fei's graph, if there is one."""
    domain = node.op_type.rpartition(".")[0]
    schema, target = schema_of(node.op_type, node.opset), schema_of(node.op_type, VERSIONS.get(domain, 0))
    if schema is None or domain not in VERSIONS:
        return f"it is not a standard operator of opset {node.opset}"
    is_ahead = node.opset > VERSIONS[domain]
    if target is None or target.deprecated or node.bodies or (is_ahead and _is_newer(node, target)):
        return "fei does not support it"
    for formal in [*schema.inputs[:1], *schema.outputs]:
        if not any(name.startswith("tensor(") and "string" not in name for name in formal.types):
            return "it works on text, maps or optional values"
    return None


def _is_newer(node: NodeDef, schema: onnx.defs.OpSchema) -> bool:
    return len(node.inputs) > schema.max_input or not node.attributes.keys() <= schema.attributes.keys()


def pass_through(node: NodeDef, inputs: Sequence[Symbol | None], shapes: Sequence[Shape] = ()) -> tuple[Symbol, ...]:
    """Apply a node as a `PassThrough`, with inferred types. `shapes` overrides the inferred output shapes."""
    specialize_on(inputs)
    schema = schema_of(node.op_type, node.opset)
    if (reason := why_no_passthrough(node)) or schema is None:
        raise ModelFileError(f"{node.op_type} cannot run with these settings: {reason}")
    proto = as_proto(node, schema, inputs)
    present = {name: x for name, x in zip(proto.input, inputs, strict=True) if x is not None}
    fed = {name: x for name, x in present.items() if constant_value(x) is None}
    graph = helper.make_graph(
        [proto],
        node.op_type,
        [helper.make_value_info(name, type_of(x)) for name, x in fed.items()],
        [onnx.ValueInfoProto(name=name) for name in proto.output],
        [numpy_helper.from_array(x.value, key) for key, x in present.items() if x.value is not None and key not in fed],
    )
    opsets = VERSIONS | {schema.domain: min(node.opset, VERSIONS[schema.domain])}
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    model = helper.make_model(graph, opset_imports=imports, ir_version=IR_VERSION)
    try:
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        types = _output_types(model.graph, list(present.values()), shapes)
        target = schema_of(node.op_type, OPSET)
        if target and not schema.domain and target.since_version > schema.since_version:
            model = version_converter.convert_version(model, OPSET)
    except (onnx.shape_inference.InferenceError, version_converter.ConvertError, RuntimeError) as error:
        raise ModelFileError(f"{node.op_type} cannot run on these inputs: {str(error).strip():.300}") from None
    return PassThrough(model.graph.SerializeToString(), types).apply(*fed.values())


def _output_types(graph: onnx.GraphProto, inputs: list[Symbol], shapes: Sequence[Shape]) -> tuple[TensorType, ...]:
    """The inferred output types. Each data-dependent size becomes a new symbolic dimension."""
    known: dict[str, Dim] = {str(dim): dim for x in inputs for dim in x.shape if isinstance(dim, SymbolicDim)}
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
