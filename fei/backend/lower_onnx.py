"""The lowering to standard ONNX operators: the fallback, the GPU path, and the reference for the tuned path."""

from fei.backend.program import Lowered, Program
from fei.graph.core import walk
from fei.graph.tracer import Tracer, keep_onnx_ops


def lower(program: Program) -> Lowered:
    """Updates become outputs. Only data dependencies order nodes, so writing them in place would be a race."""
    program = program.translated(Tracer(keep_onnx_ops).retrace(program.roots()))
    result = Lowered()
    for node in walk(program.roots()):
        result.emitter.emit(node)
    result.outputs = {key: result.export(each, each.type) for key, each in program.outputs.items()}
    result.updates = {state: result.export(each, each.type) for state, each in program.updates.items()}
    if program.guard is not None:
        result.guard = result.export(program.guard, program.guard.type)
    return result
