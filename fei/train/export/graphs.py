"""Builds the graphs that a module exports: its predictions, its gradients, or its training step."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fei.backend.buffers import Buffer, PackedBuffer
from fei.errors import BadArgument, NoGradient
from fei.formats.from_onnx.node import signature_of
from fei.formats.from_onnx.signature import Signature
from fei.formats.onnx_writer import ExportGraph
from fei.graph.core import Node, Op, Symbol, walk
from fei.graph.naming import user_line
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import Tracer, keep_onnx_ops, keep_primitives, tracer
from fei.graph.types import FLOAT32, INT64, PartialShape, TensorType
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import filled_like
from fei.ops.nn.random import HashUniform
from fei.optim import Optimizer
from fei.passes.autodiff import gradients
from fei.runtime.export_trace import Shapes, trace_for_export
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.step_builder import StepBuilder
from fei.train.export.dynamic_axes import with_dynamic_axes
from fei.train.state import ModuleState


class RuntimeUniform(HashUniform):
    """Uniform random numbers from the runtime's own RNG, for an export that has no RNG key."""

    def emit(self, onnx: Emitter, key: Symbol, *sizes: Symbol) -> str:
        return onnx.node("RandomUniformLike", onnx.node("Expand", np.zeros((), FLOAT32), sizes))


def _keep_layers(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Like `keep_onnx_ops`, but also decomposes operators with no inputs, which that treats as leaves."""
    return keep_onnx_ops(op, inputs) if inputs else op.can_emit() or not op.has("expand")


def predictions(module: ModuleState, data: Shapes | None) -> ExportGraph:
    """The outputs in inference mode. A layer is not decomposed if ONNX has an operator for it."""
    symbols, source = list(module.outputs.values()), signature_of(module.binding.graph.nodes)
    differentiates = any(node.op.watches(*node.inputs) for node in walk(symbols))

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        keep = keep_primitives if differentiates else _keep_layers
        step = trace_for_export(module.binding, symbols, shapes, keep, batch_axes=source.batch_axes)
        exported = to_exported(module, step, {name: step[symbol] for name, symbol in module.outputs.items()})
        return _with_source_signature(module, exported, source)

    return with_dynamic_axes(module.binding, symbols, data, build)


def _with_source_signature(module: ModuleState, exported: ExportGraph, source: Signature) -> ExportGraph:
    """Makes an export a drop-in replacement for the ONNX file that its model was loaded from."""
    graph = module.binding.graph
    # The loader recognizes running statistics as direct inputs of a batch norm. A cast from 16 bits would hide them.
    if source.weight_type and (statistics := list(filter(graph.is_auxiliary, module.binding.parameters))):
        untrainable = json.loads(exported.metadata.get("fei.untrainable", "[]"))
        exported.metadata["fei.untrainable"] = json.dumps(list(dict.fromkeys(untrainable + statistics)))
    return replace(exported, source=source)


def with_gradients(module: ModuleState, wrt: Patterns | None, train: bool, data: Shapes | None) -> ExportGraph:
    """The outputs, the loss and `grad/<name>`. Without a loss, the cotangents are inputs `head/<name>`."""
    binding, symbols = module.binding, module.steps.symbols
    variables = [name for node in walk(symbols) if (name := binding.graph.names[node]) in binding.graph.variables]
    chosen = binding.trained if wrt is None else select(wrt, variables, binding.graph, "wrt")
    names = [name for name in variables if name in chosen]

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        step = trace_for_export(binding, symbols, shapes, keep_primitives, train)
        outputs, cotangents = {name: step[symbol] for name, symbol in module.outputs.items()}, {}
        xs = [step[binding.graph.variables[name].outputs[0]] for name in names]
        for name, x in zip(names, xs, strict=True):
            if x.dtype.kind != "f":
                raise NoGradient(f"{name} holds whole numbers, so it has no gradient.", location=user_line())
            if name in binding.parameters and isinstance(binding.parameters[name].buffer, PackedBuffer):
                raise NoGradient(f"{name} is frozen in a smaller type, so it has no gradient.", location=user_line())
        with step.tracer.active():
            if module.loss is None:
                floats = {name: y for name, y in outputs.items() if y.dtype.kind == "f"}
                cotangents = {name: step.tracer.input(name, TensorType(y.shape, y.dtype)) for name, y in floats.items()}
                seeds: dict[Symbol, Symbol] = {}
                for name, y in floats.items():
                    seeds[y] = seeds[y] + cotangents[name] if y in seeds else cotangents[name]
            else:
                outputs["loss"] = step[module.loss].mean()
                seeds = {outputs["loss"]: filled_like(outputs["loss"], 1)}
            outputs |= {f"grad/{name}": grad for name, grad in zip(names, gradients(seeds, xs), strict=True)}
        state = {name: binding.parameters[name].buffer for name in names if name in binding.parameters}
        return to_exported(module, step, outputs, state, {f"head/{name}": dy for name, dy in cotangents.items()})

    return with_dynamic_axes(binding, symbols, data, build)


def training_step(module: ModuleState, optimizer: Optimizer, data: Shapes | None) -> ExportGraph:
    """One update. Each state tensor is an input that defaults to its current value, and an output `next/<name>`."""
    binding, loss = module.binding, module.loss
    if loss is None:
        raise NoGradient("this module has no loss, so it has no training step.", location=user_line())
    if name := next(iter(module.steps.sparse), None):
        message = f"{name} is the table of a sparse embedding, and an ONNX graph cannot update some rows in place."
        raise BadArgument(f"{message} Use sparse=False to export a training step.", location=user_line())

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        step = trace_for_export(binding, module.steps.symbols, shapes, keep_primitives, True)
        updater = module.updater.fork(optimizer)
        with step.tracer.active():
            outputs = {name: step[symbol] for name, symbol in module.outputs.items()} | {"loss": step[loss].mean()}
            weights = [step.read(param.buffer) for param in binding.trained.values()]
            grads = gradients({outputs["loss"]: filled_like(outputs["loss"], 1)}, weights)
            step.update_statistics()
            updater.build(step, optimizer, dict(zip(binding.trained, grads, strict=True)), {})
            for count in updater.counts().values():
                step.update(count, step.read(count) + 1)
            state = {name: param.buffer for name, param in binding.parameters.items()} | updater.state()
            if step.tracer.key.node in walk([*outputs.values(), *step.program.roots()]):
                key = state["key"] = step.state[step.tracer.key]
                key.write(binding.rng_key("train", binding.rng_steps["train"]))
                step.update(key, (cast(step.tracer.key, INT64) * 1664525 + 1013904223) % 2**32)  # a full-period LCG
            updates = step.program.updates
            state = {name: buffer for name, buffer in state.items() if step.read(buffer) in updates or name == "lr"}
            outputs |= {f"next/{name}": updates[step.read(x)] for name, x in state.items() if name != "lr"}
        return to_exported(module, step, outputs, state)

    return with_dynamic_axes(binding, module.steps.symbols, data, build)


def to_exported(
    module: ModuleState,
    step: StepBuilder,
    outputs: Mapping[str, Symbol],
    state: Mapping[str, Buffer] | None = None,
    more_inputs: Mapping[str, Symbol] | None = None,
) -> ExportGraph:
    """Decomposes the operators that ONNX lacks, and names the tensors. `state` becomes inputs with defaults."""
    binding, state = module.binding, state or {}
    graph = binding.graph

    def use_runtime_rng(node: Node, inputs: list[Symbol]) -> Sequence[Symbol] | None:
        if "key" in state:
            return None
        if node is step.tracer.key.node:  # a loop would still derive its steps' keys from it
            return [tracer().constant(np.zeros(2, step.tracer.key.dtype))]
        return RuntimeUniform(node.op.salt).apply(*inputs) if type(node.op) is HashUniform else None

    retraced = Tracer(keep_onnx_ops, float_type=step.tracer.float_type).retrace(outputs.values(), use_runtime_rng)
    variables = {name: graph.variables[name].outputs[0] for name in binding.inputs.names}
    inputs = {name: step[x] for name, x in variables.items() if x in step.traced} | dict(more_inputs or {})
    buffers = {name: param.buffer for name, param in binding.parameters.items()} | dict(state)
    untrainable = [name for name in binding.parameters if not graph.variable(name).trainable]
    for name, buffer in list(buffers.items()):
        if isinstance(buffer, PackedBuffer):
            parts = dict(zip((name, f"{name}_scales", f"{name}_zero_points"), buffer.parts, strict=False))
            buffers |= parts
            untrainable += list(parts)[1:]
    metadata = {
        "fei.preprocessing": {key: value for key, value in (module.preprocessing or {}).items() if key != "tokenizer"},
        "fei.untrainable": untrainable,
    }
    inherited = {key: text for key, text in signature_of(graph.nodes).metadata.items() if key != "fei.untrainable"}
    return ExportGraph(
        inputs | {name: step.read(buffer) for name, buffer in state.items()},
        {name: retraced[symbol] for name, symbol in outputs.items()},
        {name: (step.read(buffer), buffer.view()) for name, buffer in buffers.items()},
        {graph.name(x): retraced[y] for x, y in step.traced.items() if x.node.inputs and y in retraced},
        inherited | {key: json.dumps(value) for key, value in metadata.items() if value},
    )
