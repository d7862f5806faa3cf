"""A module as an ONNX file: its predictions, its gradients, or its whole training step."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fei.backend.buffers import Buffer
from fei.errors import NoGradient
from fei.formats.from_onnx.node import signature_of
from fei.formats.from_onnx.signature import Signature
from fei.formats.onnx_writer import ExportGraph
from fei.graph.core import Node, Op, Symbol, walk
from fei.graph.naming import user_line
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import Tracer, keep_onnx_ops, keep_primitives
from fei.graph.types import FLOAT32, INT64, PartialShape, TensorType
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import filled_like
from fei.ops.nn.random import HashUniform
from fei.optim import Optimizer
from fei.passes.autodiff import gradients
from fei.runtime.export_trace import Shapes, record
from fei.runtime.name_patterns import Patterns, select
from fei.runtime.step_builder import StepBuilder
from fei.train.export.dynamic_axes import with_dynamic_axes

if TYPE_CHECKING:
    from fei.train.module import Module


class RuntimeUniform(HashUniform):
    """The runtime's own noise, for a file that has no key to hash."""

    def emit(self, onnx: Emitter, key: Symbol, *sizes: Symbol) -> str:
        return onnx.node("RandomUniformLike", onnx.node("Expand", np.zeros((), FLOAT32), sizes))


def _keep_layers(op: Op, inputs: Sequence[Symbol]) -> bool:
    """`keep_onnx_ops` takes any operator with no inputs for a leaf, but one in the user's graph may have to expand."""
    return keep_onnx_ops(op, inputs) if inputs else op.can_emit() or not op.has("expand")


def predictions(module: Module, data: Shapes | None) -> ExportGraph:
    """The outputs in inference mode. Layers stay whole where ONNX has an operator for them."""
    symbols, source = list(module.outputs.values()), signature_of(module.binding.graph.nodes)
    differentiates = any(node.op.watches(*node.inputs) for node in walk(symbols))

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        keep = keep_primitives if differentiates else _keep_layers
        step = record(module.binding, symbols, shapes, keep, batch_axes=source.batch_axes)
        exported = _finish(module, step, {name: step[symbol] for name, symbol in module.outputs.items()})
        return _like_source(module, exported, source)

    return with_dynamic_axes(module.binding, symbols, data, build)


def _like_source(module: Module, exported: ExportGraph, source: Signature) -> ExportGraph:
    """Have an export take the place of the file that its model came from."""
    graph = module.binding.graph
    # A reader finds a batch norm's statistics by their place, which a cast from 16 bits would hide.
    if source.weight_type and (statistics := list(filter(graph.is_auxiliary, module.binding.parameters))):
        untrainable = json.loads(exported.metadata.get("fei.untrainable", "[]"))
        exported.metadata["fei.untrainable"] = json.dumps(list(dict.fromkeys(untrainable + statistics)))
    return replace(exported, source=source)


def with_gradients(module: Module, wrt: Patterns | None, train: bool, data: Shapes | None) -> ExportGraph:
    """The outputs, the loss and `grad/<name>`. Without a loss, each output's head is the input `head/<name>`."""
    binding, symbols = module.binding, module.steps.symbols
    variables = [
        binding.graph.names[node] for node in walk(symbols) if binding.graph.names[node] in binding.graph.variables
    ]
    chosen = binding.trained if wrt is None else select(wrt, variables, binding.graph, "wrt")
    names = [name for name in variables if name in chosen]

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        step = record(binding, symbols, shapes, keep_primitives, train)
        outputs, heads = {name: step[each] for name, each in module.outputs.items()}, {}
        xs = [step[binding.graph.variables[name].outputs[0]] for name in names]
        for name in (name for name, x in zip(names, xs, strict=True) if x.dtype.kind != "f"):
            raise NoGradient(f"{name} holds whole numbers, so it has no gradient.", location=user_line())
        with step.tracer.active():
            if module.loss is None:
                floats = {name: y for name, y in outputs.items() if y.dtype.kind == "f"}
                heads = {name: step.tracer.input(name, TensorType(y.shape, y.dtype)) for name, y in floats.items()}
                seeds: dict[Symbol, Symbol] = {}
                for name, y in floats.items():
                    seeds[y] = seeds[y] + heads[name] if y in seeds else heads[name]
            else:
                outputs["loss"] = step[module.loss].mean()
                seeds = {outputs["loss"]: filled_like(outputs["loss"], 1)}
            outputs |= {f"grad/{name}": each for name, each in zip(names, gradients(seeds, xs), strict=True)}
        state = {name: binding.parameters[name].buffer for name in names if name in binding.parameters}
        return _finish(module, step, outputs, state, {f"head/{name}": each for name, each in heads.items()})

    return with_dynamic_axes(binding, symbols, data, build)


def training_step(module: Module, optimizer: Optimizer, data: Shapes | None) -> ExportGraph:
    """One update. Each piece of state is an input whose default is its value now, and an output `next/<name>`."""
    binding, loss = module.binding, module.loss
    if loss is None:
        raise NoGradient("this module has no loss, so it has no training step.", location=user_line())

    def build(shapes: Mapping[str, PartialShape]) -> ExportGraph:
        step, updater = (
            record(binding, module.steps.symbols, shapes, keep_primitives, True),
            module.updater.fork(optimizer),
        )
        with step.tracer.active():
            outputs = {name: step[each] for name, each in module.outputs.items()} | {"loss": step[loss].mean()}
            weights = [step.read(each.buffer) for each in binding.trained.values()]
            found = gradients({outputs["loss"]: filled_like(outputs["loss"], 1)}, weights)
            step.update_statistics()
            updater.write(step, optimizer, dict(zip(binding.trained, found, strict=True)))
            for count in updater.counts().values():
                step.update(count, step.read(count) + 1)
            state = {name: each.buffer for name, each in binding.parameters.items()} | updater.state()
            if step.tracer.key.node in walk([*outputs.values(), *step.program.roots()]):
                key = state["key"] = step.state[step.tracer.key]
                key.write(binding.key_for("train", binding.draws["train"]))
                step.update(key, (cast(step.tracer.key, INT64) * 1664525 + 1013904223) % 2**32)  # a full-period LCG
            updates = step.program.updates
            state = {name: buffer for name, buffer in state.items() if step.read(buffer) in updates or name == "lr"}
            outputs |= {f"next/{name}": updates[step.read(x)] for name, x in state.items() if name != "lr"}
        return _finish(module, step, outputs, state)

    return with_dynamic_axes(binding, module.steps.symbols, data, build)


def _finish(
    module: Module,
    step: StepBuilder,
    outputs: Mapping[str, Symbol],
    state: Mapping[str, Buffer] | None = None,
    more_inputs: Mapping[str, Symbol] | None = None,
) -> ExportGraph:
    """Expand what the runtime lacks, and name everything. The `state` becomes inputs that have defaults."""
    binding, state = module.binding, state or {}
    graph = binding.graph

    def unkeyed(node: Node, inputs: list[Symbol]) -> Sequence[Symbol] | None:
        return (
            RuntimeUniform(node.op.salt).apply(*inputs) if type(node.op) is HashUniform and "key" not in state else None
        )

    new = Tracer(keep_onnx_ops, float_type=step.tracer.float_type).retrace(outputs.values(), unkeyed)
    variables = {name: graph.variables[name].outputs[0] for name in binding.inputs.names}
    inputs = {name: step[each] for name, each in variables.items() if each in step.traced} | dict(more_inputs or {})
    buffers = {name: each.buffer for name, each in binding.parameters.items()} | dict(state)
    notes = {
        "fei.preprocessing": module.preprocessing,
        "fei.untrainable": [name for name in binding.parameters if not graph.variable(name).trainable],
    }
    inherited = {key: text for key, text in signature_of(graph.nodes).metadata.items() if key != "fei.untrainable"}
    return ExportGraph(
        inputs | {name: step.read(buffer) for name, buffer in state.items()},
        {name: new[each] for name, each in outputs.items()},
        {name: (step.read(buffer), buffer.view()) for name, buffer in buffers.items()},
        {graph.name(own): new[typed] for own, typed in step.traced.items() if own.node.inputs and typed in new},
        inherited | {key: json.dumps(note) for key, note in notes.items() if note},
    )
