"""Expands an ONNX node: by its converter, else by the standard's own definition, else as it is."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fei.errors import FeiError, ModelFileError
from fei.formats.from_onnx import converters  # noqa: F401  (they fill CONVERTERS)
from fei.formats.from_onnx.converters.control_flow import CONTROL
from fei.formats.from_onnx.converters.passthrough import run_opaque, why_not_opaque
from fei.formats.from_onnx.converters.registry import CONVERTERS, Call, Unconverted
from fei.formats.from_onnx.ir import Body, Step
from fei.formats.from_onnx.reader.schemas import body_of
from fei.graph.core import Symbol, lift
from fei.graph.tracer import as_tuple, tracer
from fei.graph.types import FLOAT32


def run_step(step: Step, inputs: Sequence[Symbol | None]) -> tuple[Symbol, ...]:
    """The outputs of one step. Its own inputs are followed by the tensors that its subgraphs capture."""
    count = len(inputs) - len(step.captured)
    outer = {name: x for name, x in zip(step.captured, inputs[count:], strict=True) if x is not None}
    # A float64 tensor elsewhere in the graph must not widen this node.
    precision = next((x.dtype for x in inputs[:count] if x is not None and x.dtype.kind == "f"), FLOAT32)
    with _tracing_with("float_type", precision):
        with blaming_step(step):
            results = as_tuple(_expand(step, inputs[:count], outer))[: len(step.outputs)]
        if len(results) < len(step.outputs):
            raise ModelFileError(f"{step.op_type} cannot give {len(step.outputs)} outputs")
        return tuple(tracer().resolve_weak(lift(result)) for result in results)


@contextlib.contextmanager
def blaming_step(step: Step) -> Iterator[None]:
    """Report Python's own errors in a rule as a node that is not valid."""
    try:
        yield
    except FeiError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise ModelFileError(f"its inputs or attributes are not valid for {step.op_type} ({error})") from error


def _expand(step: Step, inputs: Sequence[Symbol | None], outer: Mapping[str, Symbol]) -> Any:
    if step.op_type in CONTROL:
        return CONTROL[step.op_type](step, _run_body, outer, *inputs)
    inputs = list(inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if convert := CONVERTERS.get(step.op_type):
        try:
            return convert(Call(step.op_type, step.opset, step.attributes, len(step.outputs)), *inputs)
        except Unconverted:
            if why_not_opaque(step) is None:
                return run_opaque(step, inputs)
    if body := body_of(step, inputs):
        return _run_body(body, [each for each in inputs if each is not None], {})
    return run_opaque(step, inputs)


def _run_body(body: Body, inputs: Sequence[Symbol], outer: Mapping[str, Symbol]) -> list[Symbol]:
    values = {**outer, **dict(zip(body.inputs, inputs, strict=True))}
    for step in body.steps:
        # Running statistics cannot follow a branch that may not be taken, so in here they stay as they are.
        with _tracing_with("train", tracer().train and step.op_type != "BatchNormalization"):
            try:
                outputs = run_step(step, [values[name] if name else None for name in (*step.inputs, *step.captured)])
            except FeiError as error:
                raise type(error)(f"in its {step.op_type} node {step.name!r}, {error.message}") from None
        values.update(zip(step.outputs, outputs, strict=True))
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
