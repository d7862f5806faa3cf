"""The tuned CPU path: a program as one ONNX graph of C kernels, which updates its state in place."""

from collections.abc import Sequence

import numpy as np

from fei.backend.cpu import jit
from fei.backend.cpu.codegen.batch_tiling import link_chain
from fei.backend.cpu.codegen.elementwise import generate
from fei.backend.cpu.fusion.batch_tiling import chained
from fei.backend.cpu.fusion.expr import Tensor
from fei.backend.cpu.fusion.fuser import Fuser
from fei.backend.cpu.fusion.inplace_updates import barrier, update_loops
from fei.backend.cpu.fusion.op_table import FORMULAS
from fei.backend.cpu.fusion.schedule import Call, Chain, Loop, Work, pruned
from fei.backend.cpu.kernel import Kernel, describe_call, make_node
from fei.backend.cpu.kernels import attention, gather_scatter, rnn, selection  # noqa: F401 (they register kernels)
from fei.backend.cpu.operand_checks import check_operands, size_to_confirm
from fei.backend.cpu.passes.channels_last import channels_last
from fei.backend.cpu.passes.fold_conv_scale import fold_scales
from fei.backend.cpu.registry import choose, has_elements
from fei.backend.program import Lowered, Program
from fei.errors import BackendError
from fei.graph.core import ConstantOp, Node, Op, Symbol
from fei.graph.tracer import keep_onnx_ops
from fei.graph.types import BOOL, FLOAT32, TensorType, static_shape


class CompilerFailed(BackendError):
    """The kernels cannot be built, though the program itself is sound."""


def lower(program: Program, threads: int, chains: bool = True) -> Lowered:
    """Whatever no kernel covers, such as float64 and integers, stays as standard nodes in the same graph."""
    program = fold_scales(channels_last(program, _keep), _keep)
    fuser = Fuser(program)
    in_place = {state: value for state, value in program.updates.items() if state.dtype == FLOAT32}
    copied = {state: value for state, value in program.updates.items() if state not in in_place}
    loops = update_loops(fuser, in_place)
    results = {x: fuser.tensor_from_kernel(x) for x in (*program.outputs.values(), *copied.values())}
    guard = None if program.guard is None else fuser.tensor(program.guard)
    fuser.schedule.finish_all()
    check_operands([*fuser.schedule.work, *loops])

    graph = _Graph(threads)
    last_reads = [read.tensor for loop in loops for read in loop.reads]
    wanted = [*filter(None, (*results.values(), guard)), *last_reads]
    work, needed = pruned(fuser.schedule.work, wanted)
    graph.add_all(*pruned(chained(work, threads), wanted) if chains else (work, needed))
    lowered = graph.lowered
    lowered.outputs = {key: graph.export(x, results[x]) for key, x in program.outputs.items()}
    lowered.updates = {state: lowered.export(graph.as_symbol(x, results[x]), x.type) for state, x in copied.items()}
    if loops:
        # Every other node leads to one of these, so each has run, and read the old state, before the barrier has.
        guard = graph.add_loop(barrier(guard), None, after=[*lowered.types, *map(graph.name, last_reads)])[0]
        for loop in loops:
            guard = graph.add_loop(loop, None, guard=guard)[0]
    if guard is not None:
        lowered.guard = lowered.export(graph.name(guard), TensorType(guard.shape, FLOAT32))
    graph.link()
    return lowered


def _keep(op: Op, inputs: Sequence[Symbol]) -> bool:
    """In float32, prefer an expansion, whose parts fuse with their neighbours, to the runtime's own operator."""
    if inputs and inputs[-1].dtype == FLOAT32 and type(op) in FORMULAS and all(map(has_elements, inputs)):
        return True
    if choose(op, inputs):
        return True
    return keep_onnx_ops(op, inputs) and not (op.has("expand") and inputs[0].dtype == FLOAT32)


class _Graph:
    """Writes a schedule as ONNX nodes."""

    def __init__(self, threads: int) -> None:
        self.lowered = Lowered(kernels=jit.runtime_path())
        self.onnx = self.lowered.emitter
        self.threads = threads
        self.names: dict[Tensor, str] = {}
        self.unlinked: list[tuple[int, Kernel, list[str], list[str], str, list[int]]] = []

    def add_all(self, work: list[Work], needed: set[Tensor]) -> None:
        for each in work:
            if isinstance(each, Loop):
                self.add_loop(each, needed)
            elif isinstance(each, Chain):
                self.add_kernel(*link_chain(each, needed), origin=None)
            elif isinstance(each, Call):
                self.add_kernel(each.kernel, each.inputs, each.outputs, each.origin)
            else:
                for x, tensor in each.inputs.items():
                    self.as_symbol(x, tensor)
                self.onnx.emit(each.node)

    def add_loop(
        self, loop: Loop, needed: set[Tensor] | None, guard: Tensor | None = None, after: Sequence[str] = ()
    ) -> list[Tensor]:
        kernel, inputs, outputs = generate(loop, loop.assignments if needed is None else needed, self.threads, guard)
        self.add_kernel(kernel, inputs, outputs, loop.origin, after)
        return outputs

    def add_kernel(
        self,
        kernel: Kernel,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        origin: Node | None,
        after: Sequence[str] = (),
    ) -> None:
        names = [*map(self.name, inputs), *dict.fromkeys(after)] or [self.onnx.name(np.zeros((), FLOAT32))]
        self.names.update((tensor, self.onnx.fresh()) for tensor in outputs)
        results = [self.names[tensor] for tensor in outputs]
        sizes = [*map(size_to_confirm, inputs), *[0] * (len(names) - len(inputs))]
        self.unlinked.append((len(self.onnx.nodes), kernel, names, results, name := f"Kernel_{results[0]}", sizes))
        if origin:
            self.onnx.sources[name] = origin
        self.onnx.nodes.append(None)  # type: ignore[arg-type]

    def link(self) -> None:
        """Compile all the kernels together, and fill in their nodes."""
        try:
            addresses = jit.addresses(kernel for _, kernel, *_ in self.unlinked)
        except BackendError as error:
            if jit.required():
                raise
            raise CompilerFailed(error.message) from None
        for position, kernel, inputs, outputs, name, sizes in self.unlinked:
            self.lowered.calls.append(call := describe_call(kernel, addresses, self.threads, sizes))
            self.onnx.nodes[position] = make_node(call, inputs, outputs, name)

    def name(self, tensor: Tensor) -> str:
        """A tensor as kernels take it."""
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

    def export(self, x: Symbol, tensor: Tensor | None) -> str:
        """A kernel's result needs no Reshape, which would copy it, since the caller's array has the right shape."""
        if tensor is None or x.dtype == BOOL or tensor.source is not None:
            return self.lowered.export(self.as_symbol(x, tensor), x.type)
        name = self.lowered.export(self.name(tensor), TensorType(tensor.shape, x.dtype))
        self.lowered.shapes[name] = static_shape(x.shape)
        return name

    def as_symbol(self, x: Symbol, tensor: Tensor | None) -> Symbol:
        """Let standard nodes use a symbol that kernels computed, in its own shape and dtype."""
        if tensor is not None and x not in self.onnx.names:
            name = self.name(tensor)
            if tensor.shape != x.shape:
                name = self.onnx.node("Reshape", name, x.shape)
            self.onnx.names[x] = self.onnx.node("Cast", name, to=BOOL) if x.dtype == BOOL else name
        return x
