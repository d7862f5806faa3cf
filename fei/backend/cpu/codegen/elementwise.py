"""Writes the C for a loop. The text depends only on the formulas, so one kernel serves every size and constant.

Nothing that a user wrote reaches the text: it is made from the table of formulas and from counters.
"""

import hashlib
import math
from collections.abc import Container
from typing import NamedTuple

from fei.backend.cpu.codegen.loop_tiling import tile
from fei.backend.cpu.fusion.expr import Expression, Formula, Number, Read, Sizes, Tensor, contiguous
from fei.backend.cpu.fusion.schedule import MAX_OPERANDS, Assignment, Loop
from fei.backend.cpu.kernel import Kernel
from fei.errors import BackendError

_PLACES = {"input": 0, "noise": 1, "output": 2, "update": 3, "sum": 4, "max": 5}  # as in csrc/fused/loops.c
_GIVEN = ("input", "noise", "update")
_STARTS = {"sum": "0", "max": "-__builtin_inff()"}
_COMBINE = {"sum": "{0} + {1}", "max": "vmax({0}, {1})"}

_TEMPLATE = """#include "fused/loops.h"
void NAME(const Tile *tile) {{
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
    place: str
    tensor: Tensor
    strides: Sizes
    offset: int = 0
    size: int = 0  # of a result


class Generated(NamedTuple):
    kernel: Kernel
    inputs: list[Tensor]
    outputs: list[Tensor]


def generate(loop: Loop, needed: Container[Tensor], threads: int, guard: Tensor | None = None) -> Generated:
    """A kernel that stores those of a loop's results that are `needed`.

    With a `guard`, the targets are inputs that it overwrites unless the guard is 0, and its one output is the guard.
    """
    in_place = guard is not None
    loaded = [read for read in loop.reads if in_place or read.tensor not in loop.assignments]
    stored = [each for each in loop.assignments.values() if in_place or each.target in needed]
    operands = [_Operand("input" if read.salt is None else "noise", *read[:3]) for read in loaded]
    for each in stored:
        shape = tuple(1 if each.reducer and axis in loop.axes else size for axis, size in enumerate(loop.shape))
        place: str = "update" if in_place else each.reducer or "output"
        operands.append(_Operand(place, each.target, contiguous(shape), size=math.prod(shape)))
    if len(operands) > MAX_OPERANDS:
        raise BackendError(f"a fused loop has {len(operands)} operands.")
    sizes, reduced, operands = _merge_axes(loop, operands)

    writer = _Writer(loaded, operands)
    for each in loop.assignments.values():
        writer.compute(each, reusable=not in_place)
    down_columns = any(reduced) and not reduced[-1]
    source = writer.source(stored, down_columns)
    name = "fused_" + hashlib.sha256(source.encode()).hexdigest()[:20]

    given = [each.tensor for each in operands if each.place in _GIVEN]
    inputs = list(dict.fromkeys(given + ([] if guard is None else [guard])))
    outputs = [Tensor(())] if in_place else [each.target for each in stored]
    # Noise has no memory that a folded row could be copied from.
    strides = [
        (*each.strides, -1) if each.place == "noise" and not each.strides[-2] else each.strides for each in operands
    ]
    tiling = tile(sizes, reduced, strides, len(operands) + loop.formulas // 4, threads)
    is_spare = [
        down_columns if place in _STARTS else place == "input" and tiling.fold > 1 and strides[-2:] == (0, 1)
        for place, _, strides, _, _ in operands
    ]
    totals = sum(each.size for each in operands if each.place in _STARTS)
    settings = [len(sizes), len(operands), len(writer.numbers), *tiling[:4], sum(is_spare)]
    settings += [-(-totals // 16) * 16 * tiling.shares_results, 0 if guard is None else inputs.index(guard) + 1]
    settings += [*sizes, *writer.numbers]
    for (place, tensor, steps, offset, size), spare in zip(operands, is_spare, strict=True):
        slot = (inputs if place in _GIVEN else outputs).index(tensor)
        settings += [_PLACES[place], slot, offset, size, int(spare), *steps]
    shapes = tuple(each.shape for each in outputs)
    return Generated(Kernel(name, tuple(settings), shapes, source.replace("NAME", name), "loops"), inputs, outputs)


def _merge_axes(loop: Loop, operands: list[_Operand]) -> tuple[list[int], list[bool], list[_Operand]]:
    """As few axes as the operands' strides allow, and at least two: the last are the rows and the columns."""
    axes: list[tuple[int, bool, list[int]]] = []
    for axis, size in enumerate(loop.shape):
        strides, is_reduced = [each.strides[axis] for each in operands], axis in loop.axes
        merges = axes and axes[-1][1:] == (is_reduced, [size * stride for stride in strides])
        axes.append((size * axes.pop()[0] if merges else size, is_reduced, strides))
    if axes and not axes[-1][1]:
        axes[:-1] = sorted(axes[:-1], key=lambda axis: axis[1])  # a sum down the columns needs reduced rows
    axes[:0] = [(1, False, [0] * len(operands))] * (2 - len(axes))
    moved = [each._replace(strides=tuple(axis[2][k] for axis in axes)) for k, each in enumerate(operands)]
    return [axis[0] for axis in axes], [axis[1] for axis in axes], moved


class _Writer:
    """The statements for one vector of elements. All reads come before any write, so updates in place are safe."""

    def __init__(self, loaded: list[Read], operands: list[_Operand]) -> None:
        self.operands = operands
        self.numbers: list[int] = []
        self.lines: list[str] = []
        self.values: dict[Expression, str] = {}
        self.defined: dict[str, str] = {}  # equal formulas are computed once
        self.results: dict[Tensor, str] = {}
        self.registers: dict[Tensor, str] = {}
        self.first_store = len(loaded)
        for k, read in enumerate(loaded):
            if read.salt is not None:
                self.values[read] = self.define(f"read_noise(x{k}, r, i, {self.number(read.salt)})")
            else:
                way = {0: "same", 1: "dense"}.get(operands[k].strides[-1], "apart")
                self.values[read] = self.define(f"read_{way}(x{k}, r, i)")

    def define(self, text: str) -> str:
        self.lines.append(f"const __auto_type v{len(self.lines)} = {text};")
        return f"v{len(self.lines) - 1}"

    def number(self, bits: int) -> str:
        self.numbers.append(bits)
        return f"c{len(self.numbers) - 1}"

    def value(self, value: Expression) -> str:
        if isinstance(value, Read) and value.tensor in self.registers:
            return self.registers[value.tensor]
        if value not in self.values:
            if isinstance(value, Number):
                self.values[value] = self.number(value.bits)
            elif isinstance(value, Formula):
                text = value.text.format(*map(self.value, value.arguments))
                self.values[value] = self.defined[text] = self.defined.get(text) or self.define(text)
        return self.values[value]

    def compute(self, assignment: Assignment, reusable: bool) -> None:
        self.results[assignment.target] = self.value(assignment.value)
        if reusable:
            self.registers[assignment.target] = self.results[assignment.target]

    def source(self, stored: list[Assignment], down_columns: bool) -> str:
        setup = [f"const Operand x{k} = tile->operand[{k}];" for k in range(len(self.operands))]
        setup += [f"const vec c{k} = number(tile, {k});" for k in range(len(self.numbers))]
        before, body, after = [], list(self.lines), []
        for k, (target, _, reducer) in enumerate(stored, self.first_store):
            result = self.results[target]
            if reducer is None:
                body.append(f"write_dense(x{k}, r, i, {result});")
                continue
            combine, start = _COMBINE[reducer].format, _STARTS[reducer]
            if down_columns:
                body.append(f"write_dense(x{k}, 0, i, {combine(f'read_dense(x{k}, 0, i)', result)});")
            else:
                before.append(f"vec total{k} = splat({start});")
                body.append(f"total{k} = {combine(f'total{k}', result)};")
                both = combine(f"splat(*cell(x{k}, r))", f"splat(lane_{reducer}(counted(tile, total{k}, {start})))")
                after.append(f"*cell(x{k}, r) = ({both})[0];")
        parts = {"setup": "\n  ".join(setup), "before": "\n    ".join(before), "after": "\n    ".join(after)}
        return _TEMPLATE.format(body="\n      ".join(body), **parts)
