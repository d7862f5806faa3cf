"""Lowering for the JIT C backend: a program becomes one ONNX graph of C kernels that updates its state in place."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from fei.backend.cpu import jit
from fei.backend.cpu.codegen.batch_tiling import generate_group
from fei.backend.cpu.codegen.elementwise import BoundKernel, generate, generate_updates
from fei.backend.cpu.fusion.batch_tiling import tile_batch
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.fuser import Fuser
from fei.backend.cpu.fusion.inplace_updates import update_loops
from fei.backend.cpu.fusion.op_table import template_for
from fei.backend.cpu.fusion.rematerialize import rematerialize
from fei.backend.cpu.fusion.scan import as_group, schedule_body
from fei.backend.cpu.fusion.schedule import FallbackNode, FusedLoop, KernelCall, TiledGroup, Work, eliminate_dead_loops
from fei.backend.cpu.kernel import Kernel, describe_call, link_node, make_node
from fei.backend.cpu.kernels import (  # noqa: F401
    all_finite,
    attention,
    cached_attention,
    concatenate,
    conv,
    gather_scatter,
    linear_loss,
    matmul,
    pool,
    rnn,
    roi_align,
    sparse_rows,
)
from fei.backend.cpu.operand_checks import check_operands, expected_bytes
from fei.backend.cpu.passes.channels_last import channels_last
from fei.backend.cpu.passes.fold_conv_scale import fold_scales
from fei.backend.cpu.registry import has_elements, select_kernel
from fei.backend.program import CallTable, Lowered, Program, Rows
from fei.errors import BackendError
from fei.graph.core import ConstantOp, Node, Op, Symbol
from fei.graph.onnx import protos
from fei.graph.symbolic_dim import Dim, is_known, nominal
from fei.graph.tracer import Tracer, keep_onnx_ops
from fei.graph.types import BOOL, FLOAT32, TensorType
from fei.ops.base.size import dim_of
from fei.ops.control.scan import Scan

_HEAVY_SIZE = 1 << 15  # elements
# Standard operators that only move data, or that the runtime runs on one thread anyway.
_COPIES = frozenset(
    ("Cast", "Concat", "Expand", "Gather", "Identity", "Pad", "Reshape", "Shape", "Slice", "Squeeze", "Unsqueeze")
)


class CompilerFailed(BackendError):
    """The C compiler failed, although the program is valid."""


def lower(program: Program, threads: int, batch_tiling: bool = True) -> Lowered:
    """Runs the passes, fusion, batch tiling and code generation, and compiles the kernels.

    Whatever no kernel covers, such as integers and float64 matmuls, stays as standard ONNX nodes in the same graph.
    """
    program = fold_scales(channels_last(program, _is_primitive), _is_primitive)
    fuser = Fuser(program)
    in_place = {state: value for state, value in program.updates.items() if state.dtype == FLOAT32}
    copied = {state: value for state, value in program.updates.items() if state not in in_place}
    loops = update_loops(fuser, in_place)
    tables = {table: rows for table, rows in program.row_updates.items() if table.dtype == FLOAT32}
    copied_rows = {table: rows for table, rows in program.row_updates.items() if table not in tables}
    returned = (*program.outputs.values(), *copied.values(), *itertools.chain(*copied_rows.values()))
    results = {x: fuser.tensor_from_kernel(x) for x in returned}
    row_inputs = [fuser.operand(x) for table, rows in tables.items() for x in (table, *rows)]
    guard = None if program.guard is None else fuser.tensor(program.guard)
    fuser.scheduler.finish_all()
    check_operands([*fuser.scheduler.work, *loops])

    graph = _GraphBuilder(threads)
    update_inputs = [load.tensor for loop in loops for load in loop.loads]
    wanted = [*filter(None, (*results.values(), guard)), *update_inputs, *row_inputs]
    work, _ = eliminate_dead_loops(fuser.scheduler.work, wanted)
    work = rematerialize(tile_batch(work, threads) if batch_tiling else work, wanted)
    graph.add_all(*eliminate_dead_loops(work, wanted))
    lowered = graph.lowered
    lowered.outputs = {key: graph.export(x, results[x]) for key, x in program.outputs.items()}
    lowered.updates = {state: lowered.export(graph.as_symbol(x, results[x]), x.type) for state, x in copied.items()}
    for table, rows in copied_rows.items():
        lowered.row_updates[table] = Rows(*(lowered.export(graph.as_symbol(x, results[x]), x.type) for x in rows))
    # Every other node is an ancestor of one of these or of a loop's input, so all reads of the old state come first.
    after = [*lowered.types, *map(graph.name, row_inputs)]
    if loops:
        graph.add_kernel(updates := generate_updates(loops, guard), origin=None, after=after)
        (guard,) = updates.outputs
    if tables:
        assert guard is not None
        guard = graph.add_row_writes(tables, row_inputs, guard, after)
    if guard is not None:
        lowered.guard = lowered.export(graph.name(guard), TensorType(guard.shape, FLOAT32))
    graph.link()
    return lowered


def _is_primitive(op: Op, inputs: Sequence[Symbol]) -> bool:
    """Whether to leave an operator undecomposed. In float32, decompose where possible, since the parts can be fused."""
    if inputs and inputs[-1].dtype.kind == "f" and template_for(op, inputs) and all(map(has_elements, inputs)):
        return True
    if select_kernel(op, inputs):
        return True
    return keep_onnx_ops(op, inputs) and not (op.has("expand") and inputs[0].dtype == FLOAT32)


def _is_heavy(node: Node, op_types: Sequence[str]) -> bool:
    """Whether a node that is left to ONNX Runtime, as these operators, does enough arithmetic to need threads."""
    shapes = [x.shape for x in (*node.inputs, *node.outputs) if x.dtype.kind == "f" and all(map(is_known, x.shape))]
    is_large = any(nominal(math.prod(shape)) >= _HEAVY_SIZE for shape in shapes)
    return is_large and not _COPIES.issuperset(op_types)


class _GraphBuilder:
    """Emits a schedule as ONNX nodes."""

    def __init__(self, threads: int) -> None:
        self.lowered = Lowered(kernels=jit.runtime_path(), has_heavy_nodes=False)
        self.onnx = self.lowered.emitter
        self.onnx.emit_body = self.add_body
        self.threads = threads
        self.sizes = Tracer()  # makes the inputs that hold run-time sizes
        self.names: dict[Tensor, str] = {}
        self.unlinked: dict[str, tuple[Kernel, list[Dim]]] = {}  # with its inputs' bytes, by the name of its node

    def add_all(self, work: list[Work], needed: set[Tensor]) -> None:
        for item in work:
            if isinstance(item, FusedLoop):
                self.add_kernel(generate(item, needed), item.origin)
            elif isinstance(item, TiledGroup):
                self.add_kernel(generate_group(item, needed), origin=None)
            elif isinstance(item, KernelCall):
                self.add_kernel(BoundKernel(item.kernel, list(item.inputs), list(item.outputs)), item.origin)
            elif not (isinstance(item.node.op, Scan) and self.add_scan(item.node.op, item)):
                for x, tensor in item.inputs.items():
                    self.as_symbol(x, tensor)
                first = len(self.onnx.nodes)
                self.onnx.emit(item.node)
                self.lowered.has_heavy_nodes |= _is_heavy(item.node, [x.op_type for x in self.onnx.nodes[first:]])

    def add_body(self, results: Sequence[Symbol]) -> None:
        """Emits the body of a loop or a branch, which the runtime then runs as a subgraph."""
        work, tensors = schedule_body(results)
        check_operands(work)
        self.add_all(*eliminate_dead_loops(work, filter(None, tensors)))
        for y, tensor in zip(results, tensors, strict=True):
            self.as_symbol(y, tensor)

    def add_scan(self, op: Scan, item: FallbackNode) -> bool:
        """Emits a scan as one kernel, if its body allows that."""
        count, *arguments = item.node.inputs
        if not all(map(has_elements, arguments)) or not (group := as_group(op, dim_of(count), self.threads)):
            return False
        check_operands(stage.work for stage in group.stages)
        kernel, inputs, outputs = generate_group(group, group.outputs)
        given = [item.inputs.get(x) or Tensor(x.shape, source=x) for x in arguments]
        outer: dict[Symbol | None, Tensor] = dict(zip(op.bodies[0].parameters, given, strict=True))
        self.add_kernel(BoundKernel(kernel, [outer.get(x.source, x) for x in inputs], outputs), item.node)
        for y, tensor in zip(item.node.outputs, outputs, strict=False):
            self.as_symbol(y, tensor)
        return True

    def add_kernel(self, call: BoundKernel, origin: Node | None, after: Sequence[str] = ()) -> None:
        kernel, inputs, outputs = call
        names = [*map(self.name, inputs), *dict.fromkeys(after)] or [self.onnx.name(np.zeros((), FLOAT32))]
        self.names.update((tensor, self.onnx.fresh()) for tensor in outputs)
        results = [self.names[tensor] for tensor in outputs]
        sizes = [*map(expected_bytes, inputs), *[0] * (len(names) - len(inputs))]
        self.unlinked[name := f"Kernel_{results[0]}"] = kernel, sizes
        self.lowered.sizes |= {self.names[tensor]: tensor.dtype.itemsize * tensor.size for tensor in outputs}
        if kernel.scratch:
            self.lowered.sizes[name] = 4 * kernel.scratch
        if origin:
            self.onnx.sources[name] = origin
        self.onnx.nodes.append(make_node(names, results, name, kernel.dtype))

    def add_row_writes(
        self, tables: Mapping[Symbol, Rows[Symbol]], operands: Sequence[Tensor], guard: Tensor, after: Sequence[str]
    ) -> Tensor:
        """Emits the kernel that overwrites some rows of each table if the guard holds. It passes the guard on."""
        kernel = sparse_rows.write_rows([(*table.shape, *rows.ids.shape) for table, rows in tables.items()])
        inputs, result = [guard, *operands], Tensor(())
        check_operands([KernelCall(kernel, inputs, [result], None, lambda: kernel, None)])
        self.add_kernel(BoundKernel(kernel, inputs, [result]), origin=None, after=after)
        return result

    def link(self) -> None:
        """Compile all the kernels together, and fill in their nodes."""
        try:
            addresses = jit.addresses(kernel for kernel, _ in self.unlinked.values())
        except BackendError as error:
            if jit.required():
                raise
            raise CompilerFailed(error.message) from None
        calls = [describe_call(kernel, addresses, self.threads, sizes) for kernel, sizes in self.unlinked.values()]
        self.lowered.calls = table = CallTable([field for call in calls for field in call])
        starts = dict(zip(self.unlinked, itertools.accumulate(map(len, calls), initial=0), strict=False))
        for node in protos.all_nodes(self.onnx.nodes):
            if node.name in starts:
                link_node(node, table.vector[starts[node.name] :])

    def name(self, tensor: Tensor) -> str:
        """The ONNX name of a tensor in the form that kernels take, with booleans as float32."""
        if tensor not in self.names:
            x = tensor.source
            assert x is not None
            if x.dtype != BOOL:
                self.names[tensor] = self.onnx.name(x)
            elif isinstance(x.node.op, ConstantOp):
                self.names[tensor] = self.onnx.name(x.node.op.value.astype(FLOAT32))
            else:
                self.names[tensor] = self.onnx.node("Cast", x, to=FLOAT32)
        return self.names[tensor]

    def _size(self, dim: Dim) -> int | Symbol:
        return dim if isinstance(dim, int) else self.sizes.size(dim)

    def export(self, x: Symbol, tensor: Tensor | None) -> str:
        """Makes a value an output. A kernel's result needs no Reshape, as the caller's array has its shape."""
        if tensor is None or x.dtype == BOOL or tensor.source is not None:
            return self.lowered.export(self.as_symbol(x, tensor), x.type)
        name = self.lowered.export(self.name(tensor), TensorType(tensor.shape, x.dtype))
        self.lowered.shapes[name] = x.shape
        return name

    def as_symbol(self, x: Symbol, tensor: Tensor | None) -> Symbol:
        """Exposes a kernel's result to standard ONNX nodes, in its symbol's shape and dtype."""
        if tensor is not None and x not in self.onnx.names:
            name = self.name(tensor)
            if tensor.shape != x.shape:
                name = self.onnx.node("Reshape", name, [self._size(dim) for dim in x.shape])
            self.onnx.names[x] = self.onnx.node("Cast", name, to=BOOL) if x.dtype == BOOL else name
        return x
