"""Generates the SIMD C code for a fused loop of elementwise operations and reductions.

The code depends only on the operations, so one kernel serves every size and constant. No text from the user reaches it:
it is built from the templates in `op_table.py` and from counters.
"""

import hashlib
import itertools
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

from fei.backend.cpu.fusion.expr import Expression, Immediate, Load, Pointwise, Tensor
from fei.backend.cpu.fusion.op_table import CLAMPS, FRAME
from fei.backend.cpu.fusion.schedule import MAX_OPERANDS, Assignment, FusedLoop
from fei.backend.cpu.kernel import Kernel, Sizes, contiguous, entry
from fei.errors import BackendError
from fei.graph.symbolic_dim import Dim
from fei.graph.types import FLOAT32, FLOAT64

_KINDS = ("input", "random", "input64", "output64", "output", "update", "sum", "max")  # as in csrc/fused/loops.c
_INPUT_KINDS = ("input", "random", "input64", "update")
_IDENTITIES = {"sum": "0", "max": "-__builtin_inff()"}
_COMBINE = {"sum": "{0} + {1}", "max": "vmax({0}, {1})"}

_TEMPLATE = """#include <fused/loops.h>
{attribute}void NAME(const Tile *tile) {{
  const int64_t rows = tile->rows, columns = tile->columns;
  {setup}
  for (int64_t r = 0; r < rows; r++) {{
    {before}
    for (int64_t i = 0; i < columns; i += LANES) {{
      {body}
    }}
    {after}
  }}
}}
"""


class _Operand(NamedTuple):
    kind: str
    tensor: Tensor
    strides: Sizes
    offset: Dim = 0
    size: Dim = 0  # of a result


class BoundKernel(NamedTuple):
    """A kernel, and the tensors that it takes and produces."""

    kernel: Kernel
    inputs: list[Tensor]
    outputs: list[Tensor]


def generate(loop: FusedLoop, needed: Container[Tensor], slots: dict[Tensor, int] | None = None) -> BoundKernel:
    """The kernel for a fused loop, which stores only the results that are `needed`.

    With `slots`, it is a loop of `generate_updates`, and overwrites its targets. It adds its inputs to those slots.
    """
    in_place, inputs = slots is not None, {} if slots is None else slots
    loaded = [load for load in loop.loads if in_place or load.tensor not in loop.assignments]
    stored = [store for store in loop.assignments.values() if in_place or store.target in needed]
    operands = [_Operand(_typed("input", load.tensor) if load.salt is None else "random", *load[:3]) for load in loaded]
    for target, _, reducer in stored:
        shape = tuple(1 if reducer and axis in loop.axes else size for axis, size in enumerate(loop.shape))
        kind: str = "update" if in_place else reducer or _typed("output", target)
        operands.append(_Operand(kind, target, contiguous(shape), size=math.prod(shape)))
    if len(operands) > MAX_OPERANDS:
        raise BackendError(f"a fused loop has {len(operands)} operands.")
    sizes, reduced, operands = _merge_axes(loop, operands)

    writer = _LoopWriter(loaded, operands)
    for assignment in loop.assignments.values():
        writer.compute(assignment, reusable=not in_place)
    down_columns = any(reduced) and not reduced[-1]
    source = writer.source(stored, down_columns)
    name = "fused_" + hashlib.sha256(source.encode()).hexdigest()[:20]

    outputs = [] if in_place else [store.target for store in stored]
    params: list[Dim] = [len(sizes), len(operands), len(writer.scalars), len(operands) + loop.op_count // 4]
    params += [any(reduced[:-2]), *reduced[-2:], FRAME in source, *sizes]
    params += [scalar.bits for scalar in writer.scalars]
    for kind, tensor, steps, offset, size in operands:
        slot = inputs.setdefault(tensor, len(inputs)) if kind in _INPUT_KINDS else outputs.index(tensor)
        params += [_KINDS.index(kind), slot, offset, size, *steps]
    shapes = tuple(tensor.shape for tensor in outputs)
    dtype = outputs[0].dtype if outputs else FLOAT32
    kernel = Kernel(name, tuple(params), shapes, source.replace("NAME", name), driver="run_fused_loop", dtype=dtype)
    return BoundKernel(kernel, [] if in_place else list(inputs), outputs)


def generate_updates(loops: Sequence[FusedLoop], guard: Tensor | None) -> BoundKernel:
    """One kernel for independent loops that overwrite their targets unless the guard is 0. Its output is the guard."""
    slots = {} if guard is None else {guard: 0}
    calls = [entry(generate(loop, loop.assignments, slots).kernel)[1] for loop in loops]
    starts = itertools.accumulate(map(len, calls[:-1]), initial=2 + len(calls))
    params = (len(calls), guard is not None, *starts, *itertools.chain(*calls))
    return BoundKernel(Kernel("run_updates", params, ((),)), list(slots), [Tensor(())])


def _typed(kind: str, tensor: Tensor) -> str:
    return f"{kind}64" if tensor.dtype == FLOAT64 else kind


def _merge_axes(loop: FusedLoop, operands: list[_Operand]) -> tuple[list[Dim], list[bool], list[_Operand]]:
    """Collapses axes as far as the operands' strides allow, leaving at least two: the rows and the columns."""
    axes: list[tuple[Dim, bool, list[Dim]]] = []
    for axis, size in enumerate(loop.shape):
        strides, is_reduced = [operand.strides[axis] for operand in operands], axis in loop.axes
        merges = axes and axes[-1][1:] == (is_reduced, [size * stride for stride in strides])
        axes.append((size * axes.pop()[0] if merges else size, is_reduced, strides))
    if axes and not axes[-1][1]:
        axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[1])  # a sum down the columns needs reduced rows
    axes[:0] = [(1, False, [0] * len(operands))] * (2 - len(axes))
    moved = [operand._replace(strides=tuple(axis[2][k] for axis in axes)) for k, operand in enumerate(operands)]
    return [axis[0] for axis in axes], [axis[1] for axis in axes], moved


def _template(value: Pointwise) -> str:
    """An operation's C template. A clamp to a constant needs no test for NaN, since `fast_max` passes its second on."""
    limit = value.arguments[-1]
    is_number = isinstance(limit, Immediate) and limit.bits & 0x7FFFFFFF <= 0x7F800000
    return CLAMPS.get(value.text, value.text) if is_number else value.text


class _LoopWriter:
    """Builds the loop body for one SIMD vector. All loads precede all stores, so in-place updates are safe."""

    def __init__(self, loaded: list[Load], operands: list[_Operand]) -> None:
        self.operands = operands
        self.scalars: list[Immediate] = []
        self.lines: list[str] = []
        self.values: dict[Expression, str] = {}
        self.defined: dict[str, str] = {}  # common subexpression elimination
        self.results: dict[Tensor, str] = {}
        self.registers: dict[Tensor, str] = {}
        self.first_store = len(loaded)
        has_rows = any(operand.strides[-2] != 0 for operand in operands)
        for k, load in enumerate(loaded):
            if load.salt is not None:
                self.values[load] = self.define(f"read_random(x{k}, r, i, {self.scalar(Immediate(load.salt))})")
            elif load.tensor.dtype == FLOAT64:
                self.values[load] = self.define(f"read_64({FRAME}, tile, {k}, r, i)")
            else:
                row, stride = operands[k].strides[-2:]
                dense = "repeated" if has_rows and row == 0 else "dense"
                access = "broadcast" if stride == 0 else dense if stride == 1 else "strided"
                self.values[load] = self.define(f"read_{access}(x{k}, r, i)")

    def define(self, text: str) -> str:
        self.lines.append(f"const __auto_type v{len(self.lines)} = {text};")
        return f"v{len(self.lines) - 1}"

    def scalar(self, value: Immediate) -> str:
        self.scalars.append(value)
        return f"c{len(self.scalars) - 1}"

    def value(self, value: Expression) -> str:
        if isinstance(value, Load) and value.tensor in self.registers:
            return self.registers[value.tensor]
        if value not in self.values:
            if isinstance(value, Immediate):
                self.values[value] = self.scalar(value)
            elif isinstance(value, Pointwise):
                text = _template(value).format(*map(self.value, value.arguments))
                self.values[value] = self.defined[text] = self.defined.get(text) or self.define(text)
        return self.values[value]

    def compute(self, assignment: Assignment, reusable: bool) -> None:
        self.results[assignment.target] = self.value(assignment.value)
        if reusable:
            self.registers[assignment.target] = self.results[assignment.target]

    def source(self, stored: list[Assignment], down_columns: bool) -> str:
        narrow = [k for k, operand in enumerate(self.operands) if operand.tensor.dtype != FLOAT64]
        setup = [f"const Operand x{k} = tile->operand[{k}];" for k in narrow]
        for k, scalar in enumerate(self.scalars):
            value = f"scalar_64({FRAME}, tile, {k})" if scalar.is_float64 else f"scalar(tile, {k})"
            setup.append(f"const __auto_type c{k} = {value};")
        before, body, after = [], list(self.lines), []
        for k, (target, _, reducer) in enumerate(stored, self.first_store):
            result = self.results[target]
            if self.operands[k].kind == "update":
                # State that keeps its value, such as the moments of an embedding's unused rows, is not written back.
                body.insert(len(self.lines), f"const int changed{k} = differs(x{k}, r, i, {result});")
                body.append(f"if (changed{k}) write_dense(x{k}, r, i, {result});")
                continue
            if target.dtype == FLOAT64:
                body.append(f"write_64(tile, {k}, r, i, {result});")
                continue
            if reducer is None:
                body.append(f"write_dense(x{k}, r, i, {result});")
                continue
            combine, start = _COMBINE[reducer].format, _IDENTITIES[reducer]
            if down_columns:
                body.append(f"write_dense(x{k}, 0, i, {combine(f'read_repeated(x{k}, 0, i)', result)});")
            else:
                before.append(f"vec total{k} = splat({start});")
                body.append(f"total{k} = {combine(f'total{k}', result)};")
                both = combine(f"splat(*cell(x{k}, r))", f"splat(lane_{reducer}(mask_lanes(tile, total{k}, {start})))")
                after.append(f"*cell(x{k}, r) = ({both})[0];")
        constants, results = (sum(FRAME in line for line in lines) for lines in (setup, body))
        if constants or results:
            setup[:0] = [f"double memory[{constants + results}][LANES];", "Frame frame = {memory, tile->lanes};"]
            body.insert(0, f"frame.next = memory + {constants};")
        parts = {"setup": "\n  ".join(setup), "before": "\n    ".join(before), "after": "\n    ".join(after)}
        return _TEMPLATE.format(attribute="" if narrow else "UNOPTIMIZED ", body="\n      ".join(body), **parts)
