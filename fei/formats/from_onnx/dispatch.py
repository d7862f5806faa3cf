"""Expands an ONNX node with its converter, else with its function body from the standard, else as a pass-through."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fei.errors import FeiError, ModelFileError
from fei.formats.from_onnx.converters.control_flow import CONTROL
from fei.formats.from_onnx.converters.passthrough import pass_through, why_no_passthrough
from fei.formats.from_onnx.converters.registry import CONVERTERS, Unconverted
from fei.formats.from_onnx.ir import Body, NodeDef
from fei.formats.from_onnx.reader.schemas import body_of
from fei.formats.from_onnx.traced_bodies import traced_bodies
from fei.graph.core import Symbol, lift
from fei.graph.host_values import specialize_on
from fei.graph.tracer import as_tuple, tracer
from fei.graph.types import FLOAT32

# With symbolic sizes, their converters check less, or choose a slower form.
_STATIC = {"ConvTranspose", "CumProd", "DFT", "Resize", "STFT", "TopK", "Upsample"}


def expand_node(node: NodeDef, inputs: Sequence[Symbol | None]) -> tuple[Symbol, ...]:
    """Expand one node. `inputs` are its own inputs, followed by the tensors that its subgraphs capture."""
    count = len(inputs) - len(node.captured)
    outer = {name: x for name, x in zip(node.captured, inputs[count:], strict=True) if x is not None}
    # A float64 tensor elsewhere in the graph must not widen this node.
    precision = next((x.dtype for x in inputs[:count] if x is not None and x.dtype.kind == "f"), FLOAT32)
    with _tracing_with("float_type", precision):
        with report_invalid(node):
            results = as_tuple(_expand(node, inputs[:count], outer))[: len(node.outputs)]
        if len(results) < len(node.outputs):
            raise ModelFileError(f"{node.op_type} cannot give {len(node.outputs)} outputs")
        return tuple(tracer().resolve_weak(lift(result)) for result in results)


@contextlib.contextmanager
def report_invalid(node: NodeDef) -> Iterator[None]:
    """Turn a built-in exception from a converter or batching rule into a `ModelFileError` about the node."""
    try:
        yield
    except FeiError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelFileError(f"its inputs or attributes are not valid for {node.op_type} ({error})") from error


def _expand(node: NodeDef, inputs: Sequence[Symbol | None], outer: Mapping[str, Symbol]) -> Any:
    if node.op_type in _STATIC:
        specialize_on(inputs)
    if node.op_type in CONTROL:
        return CONTROL[node.op_type](node, _run_body, outer, *inputs)
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if convert := CONVERTERS.get(node.op_type):
        try:
            return convert(node, *inputs)
        except Unconverted:
            if why_no_passthrough(node) is None:
                return pass_through(node, inputs)
    if body := body_of(node, inputs):
        return _run_body(body, [x for x in inputs if x is not None], {})
    return pass_through(node, inputs)


def _run_body(body: Body, inputs: Sequence[Symbol], outer: Mapping[str, Symbol]) -> list[Symbol]:
    values = {**outer, **dict(zip(body.inputs, inputs, strict=True))}
    for node in body.nodes:
        # The running statistics inside a subgraph are frozen.
        with _tracing_with("train", tracer().train and node.op_type != "BatchNormalization"):
            try:
                outputs = expand_node(node, [values[name] if name else None for name in (*node.inputs, *node.captured)])
            except FeiError as error:
                raise type(error)(f"in its {node.op_type} node {node.name!r}, {error.message}") from None
        values.update(zip(node.outputs, outputs, strict=True))
    traced_bodies(tracer())[body] = values
    return [values[name] for name in body.outputs]


@contextlib.contextmanager
def _tracing_with(setting: str, value: object) -> Iterator[None]:
    context = tracer()
    before = getattr(context, setting)
    setattr(context, setting, value)
    try:
        yield
    finally:
        setattr(context, setting, before)
