"""Lowering to standard ONNX operators: the GPU path, and the fallback and reference for the JIT C backend."""

from fei.backend.program import Lowered, Program, Rows
from fei.graph.core import Node, Symbol, walk
from fei.graph.symbolic_dim import is_known
from fei.graph.tracer import Rewrite, Tracer, keep_onnx_ops
from fei.ops.base.size import dim_of
from fei.ops.control.cond import Cond
from fei.ops.control.scan import Scan


def lower(program: Program, unroll: bool = False, rewrite: Rewrite | None = None) -> Lowered:
    """Lowers a program to standard ONNX nodes.

    Updates become outputs. Only data dependencies order nodes, so an update in place would be a race.
    With `unroll`, each scan is repeated in full and both branches of each conditional run, since a CUDA graph cannot
    hold control flow. A device's own `rewrite` comes last.
    """
    program = program.translated(Tracer(keep_onnx_ops).retrace(program.roots()))
    while unroll and any(map(_can_unroll, walk(program.roots()))):
        program = program.translated(Tracer(keep_onnx_ops).retrace(program.roots(), _unrolled))
    if rewrite:
        program = program.translated(Tracer(keep_onnx_ops).retrace(program.roots(), rewrite))
    result = Lowered()
    for node in walk(program.roots()):
        result.emitter.emit(node)
    result.outputs = {key: result.export(value, value.type) for key, value in program.outputs.items()}
    result.updates = {state: result.export(value, value.type) for state, value in program.updates.items()}
    for table, rows in program.row_updates.items():
        result.row_updates[table] = Rows(*(result.export(x, x.type) for x in rows))
    if program.guard is not None:
        result.guard = result.export(program.guard, program.guard.type)
    return result


def _can_unroll(node: Node) -> bool:
    """A while loop cannot be unrolled, nor can its gradient, a scan whose number of steps depends on values."""
    return isinstance(node.op, Cond) or (isinstance(node.op, Scan) and is_known(dim_of(node.inputs[0])))


def _unrolled(node: Node, inputs: list[Symbol]) -> list[Symbol] | None:
    return node.op.unrolled(*inputs) if isinstance(node.op, Scan | Cond) and _can_unroll(node) else None
