"""Lowering to standard ONNX operators: the GPU path, and the fallback and reference for the JIT C backend."""

from fei.backend.program import Lowered, Program
from fei.graph.core import walk
from fei.graph.tracer import Tracer, keep_onnx_ops


def lower(program: Program) -> Lowered:
    """Lowers a program to standard ONNX nodes.

    Updates become outputs. Only data dependencies order nodes, so an update in place would be a race.
    """
    program = program.translated(Tracer(keep_onnx_ops).retrace(program.roots()))
    result = Lowered()
    for node in walk(program.roots()):
        result.emitter.emit(node)
    result.outputs = {key: result.export(value, value.type) for key, value in program.outputs.items()}
    result.updates = {state: result.export(value, value.type) for state, value in program.updates.items()}
    if program.guard is not None:
        result.guard = result.export(program.guard, program.guard.type)
    return result
