"""The cache of compiled steps. One step serves many shapes, with the sizes that vary known only at run time.

Which step runs a batch depends on its shapes alone, never on earlier batches, so a resumed run rounds the same way.
"""

import contextlib
import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeAlias

from fei.backend.memory import release_garbage
from fei.errors import warn
from fei.graph.symbolic_dim import (
    Assumptions,
    Dim,
    NeedsStaticSizes,
    SizeValues,
    SymbolicDim,
    input_sizes,
    run_time_size,
    simpler,
)
from fei.graph.types import Array, PartialShape, Shape
from fei.runtime.step_builder import CompiledStep, StepBuilder

MAX_STEPS = 64
EXTRA = "\0"  # starts the name of an array that `build` itself declares, and whose shape follows from the others
_NOMINAL_BATCH, _NOMINAL_LENGTH = 16, 64  # for sequences, where one step serves every size
_MAX_TRACES = 4
_LARGE_STEP = 2000  # traced nodes, from which compiling leaves megabytes behind

Shapes: TypeAlias = dict[str, Shape]
Trace: TypeAlias = Callable[[Shapes], StepBuilder]
Finish: TypeAlias = Callable[[StepBuilder], CompiledStep]


class StepCache:
    """Compiled steps by purpose and by shapes. `declared` holds the inputs' shapes, where None may vary."""

    def __init__(self, declared: Mapping[str, PartialShape | None]) -> None:
        self.declared = declared
        # In place of a step, the sizes that it needs as numbers.
        self._steps: OrderedDict[Hashable, CompiledStep | frozenset[str]] = OrderedDict()
        self._latest: dict[Hashable, CompiledStep] = {}
        self._has_evicted = False

    def repeated(self, purpose: Hashable, arrays: Mapping[str, Array]) -> CompiledStep | None:
        """The step that ran last for this purpose, if the batch has the same types."""
        step = self._latest.get(purpose)
        return step if step and step.types == [(array.shape, array.dtype) for array in arrays.values()] else None

    def get(
        self, purpose: Hashable, arrays: Mapping[str, Array], trace: Trace, finish: Finish, static: bool
    ) -> CompiledStep:
        """The step for a batch, set to its sizes. A missing one is built by `trace` and then `finish`."""
        shapes, sizes = self._symbolic_shapes(arrays)
        while True:
            shapes = {name: array.shape for name, array in arrays.items()} if static else shapes
            key = (purpose, static, *shapes.values(), *(array.dtype for array in arrays.values()))
            if (found := self._steps.get(key)) is None:
                with _gc_paused():
                    found = finish(trace(shapes)) if static else _build_symbolic(shapes, trace, finish)
                self._add(key, found)
                if isinstance(found, CompiledStep) and found.node_count > _LARGE_STEP:
                    release_garbage()  # before the step's tensors add to it
            self._steps.move_to_end(key)
            if isinstance(found, frozenset):
                before = shapes
                shapes = {
                    name: tuple(sizes[dim] if input_sizes([dim]) & found else dim for dim in shape)
                    for name, shape in shapes.items()
                }
                static = shapes == before
            elif found.resize(sizes):
                found.types = None if found.reads_values else [(x.shape, x.dtype) for x in arrays.values()]
                self._latest[purpose] = found
                return found
            else:
                static = True

    @property
    def latest(self) -> CompiledStep:
        """The step that was looked up last among those for new shapes."""
        return next(step for step in reversed(self._steps.values()) if isinstance(step, CompiledStep))

    def forget_latest(self) -> None:
        """Make the next batch of every purpose choose its step anew."""
        self._latest.clear()

    def clear(self) -> None:
        """Forget every step, which releases their buffers."""
        self._steps.clear()
        self._latest.clear()

    def _add(self, key: Hashable, step: CompiledStep | frozenset[str]) -> None:
        self._steps[key] = step
        if len(self._steps) > MAX_STEPS:
            self._steps.popitem(last=False)
            self._latest.clear()
            if not self._has_evicted:
                warn(
                    f"this model needs a compiled step for each shape, and only {MAX_STEPS} are kept, so shapes may be "
                    "compiled again. Declare the sizes that vary as None, or pad the batches to fewer shapes."
                )
            self._has_evicted = True

    def _symbolic_shapes(self, arrays: Mapping[str, Array]) -> tuple[Shapes, SizeValues]:
        """The inputs' shapes with a name for each size that may vary, and the names' values.

        Equal sizes on the same axis share a name. 0 and 1 stay numbers, because they change what broadcasting means.
        """
        free: dict[str, list[tuple[int, int]]] = {}
        for name in (name for name in arrays if not name.startswith(EXTRA)):
            shape = arrays[name].shape
            declared = self.declared.get(name, (None, *shape[1:])) or ()  # a layer's output may be fed too
            fixed = [axis for axis, dim in enumerate(declared) if dim is not None]
            free[name] = [(axis, size) for axis, size in enumerate(shape) if size > 1 and axis not in fixed]
        inner = [
            sum(axis > 0 for axis, _ in pairs) for name, pairs in free.items() if self.declared.get(name) is not None
        ]
        are_sequences = max(inner, default=0) == 1
        dims: dict[tuple[int, int], Dim] = {}
        sizes = SizeValues(arrays)
        for axis, size in dict.fromkeys(pair for pairs in free.values() for pair in pairs):
            # Other models are tuned for each range of sizes: up to 4, 16, 64 and so on.
            typical = 4 ** -(-(size - 1).bit_length() // 2)
            typical = (_NOMINAL_LENGTH if axis else _NOMINAL_BATCH) if are_sequences else typical
            sizes[name := f"size{len(dims)}[~{typical}]"] = size
            dims[axis, size] = run_time_size(name, typical)
        return {
            name: tuple(dims[pair] if pair in pairs else pair[1] for pair in enumerate(arrays[name].shape))
            for name, pairs in free.items()
        }, sizes


def _build_symbolic(shapes: Shapes, trace: Trace, finish: Finish) -> CompiledStep | frozenset[str]:
    """A step with run-time sizes, or else the sizes that must be numbers. With none named, all must.

    Where the trace shows that two sizes are equal, as a label's is to an output's, it is repeated with one name.
    """
    replacements: dict[str, Dim] = {}
    try:
        for attempt in range(1, _MAX_TRACES + 1):
            assumed = Assumptions(replacements)
            with assumed.active():
                builder = trace({name: tuple(map(_replaced, shape)) for name, shape in shapes.items()})
                if attempt == _MAX_TRACES or not (solved := _solve(assumed)):
                    return finish(builder)
            replacements = replacements | solved
    except NeedsStaticSizes as request:
        return request.names
    except (MemoryError, Warning):
        raise
    except Exception:  # a rule that needs numbers, or a mistake, which the static trace reports with the real shapes
        pass
    return frozenset()


def _replaced(dim: Dim) -> Dim:
    return run_time_size(repr(dim), dim.nominal or 0) if isinstance(dim, SymbolicDim) else dim


def _solve(assumed: Assumptions) -> dict[str, Dim]:
    """The named sizes that are assumed to equal a simpler dimension, which is not itself being replaced."""
    solved: dict[str, Dim] = {}
    for a, b in assumed.equal:
        kept, dropped = (a, b) if simpler(a, b) is a else (b, a)
        for kept, dropped in ((kept, dropped), (dropped, kept)):  # noqa: B020
            name, sources = repr(dropped), input_sizes([kept])
            is_name = isinstance(dropped, SymbolicDim) and dropped.terms == {(name,): 1}
            is_free = name not in assumed.replacements and name not in solved and name not in sources
            is_needed = any(name in repr(dim) for dim in (kept, *solved.values(), *assumed.replacements.values()))
            if is_name and is_free and not is_needed and not any(other in repr(kept) for other in solved):
                solved[name] = kept
                break
    return solved


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, which would repeatedly scan the many live objects that tracing makes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
