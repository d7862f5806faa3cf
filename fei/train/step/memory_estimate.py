"""Estimates the peak memory of training from the compiled step, before that step first runs."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fei.backend.cpu.step import CpuStep
from fei.backend.memory import available_bytes, resident_bytes
from fei.errors import BackendError, FeiError, warn
from fei.graph.naming import user_line
from fei.graph.types import static_shape
from fei.optim import Optimizer
from fei.passes.recompute import RegionOutput
from fei.runtime.binding import StepFinder, before_training_steps
from fei.train.batch_analysis import Arrays
from fei.train.step.compiled_steps import CompiledSteps

_FRAGMENTATION = 1.2  # the allocator's share of the process, relative to the live tensors
_MARGIN = 1.25  # the estimate's error, within which training is tried


class MemoryEstimate(NamedTuple):
    """In bytes: what the process holds already, a step's tensors with the gradients, and new optimizer state."""

    resident: int
    step: int
    optimizer: int

    def __str__(self) -> str:
        parts = f"{_shown(self.resident)} for the program and the weights, {_shown(self.step)} for a step"
        return f"about {_shown(sum(self))} at its peak: {parts}, {_shown(self.optimizer)} for the optimizer"


class _Estimated(BaseException):
    """Leaves a step that was compiled only to be measured."""


def estimate_training(
    steps: CompiledSteps, arrays: Arrays, optimizer: Optimizer, with_outputs: bool
) -> MemoryEstimate | None:
    """The memory for training on a batch, or None if it is not known. The step is compiled, but does not run."""
    found = []

    def stop(arrays: Arrays, find: StepFinder) -> None:
        found.append(_estimate(steps, arrays, find, optimizer))
        raise _Estimated

    with contextlib.suppress(_Estimated), before_training_steps(stop):
        steps.train(arrays, optimizer, accumulate=False, with_outputs=with_outputs)
    return found[0]


@contextlib.contextmanager
def checking_memory(steps: CompiledSteps, optimizer: Optimizer, longest: int | None) -> Iterator[None]:
    """Make the training step inside fail before it runs, if it cannot fit with sequences of the `longest` length."""

    def check(arrays: Arrays, find: StepFinder) -> None:
        estimate = None
        if longest and find(arrays).has_run_time_sizes:  # or else another length would need another compilation
            with contextlib.suppress(FeiError):
                estimate = _estimate(steps, _lengthened(steps, arrays, longest), find, optimizer)
        estimate = estimate or _estimate(steps, arrays, find, optimizer)
        if estimate and (problem := shortage(steps, estimate, margin=_MARGIN)):
            raise BackendError(problem, location=user_line())
        if estimate and (problem := shortage(steps, estimate)):
            warn(problem)

    # After a step, the process holds that step's memory, which would be counted twice.
    with before_training_steps(check) if steps.gradient_state == "missing" else contextlib.nullcontext():
        yield


def shortage(steps: CompiledSteps, estimate: MemoryEstimate, margin: float = 1) -> str:
    """Says that training needs over `margin` times the available memory, and what would help. Otherwise ""."""
    available = available_bytes()
    if available is None or estimate.step + estimate.optimizer <= margin * available:
        return ""
    binding = steps.binding
    remedies = ["a smaller batch_size, with accumulate to keep the same updates"]
    if any(shape and None in shape[1:2] for shape in binding.inputs.shapes.values()):
        remedies.append("a smaller max_length")
    if not any(isinstance(node.op, RegionOutput) for node in binding.graph.nodes):
        remedies.append("recompute: true (sym.recompute for your own blocks)")
    if 2 * len(binding.trained) > len(binding.parameters):
        remedies.append("lora, or more fixed layers")
    remedies.append("weights: int4, if a frozen pretrained model is stored in floats")
    limit = _shown(estimate.resident + available)
    return f"training needs {estimate}. Only {limit} is available. Try {'; '.join(remedies)}."


def _estimate(steps: CompiledSteps, arrays: Arrays, find: StepFinder, optimizer: Optimizer) -> MemoryEstimate | None:
    step, resident = find(arrays).step, resident_bytes()
    if resident is None or not isinstance(step, CpuStep):
        return None
    # Zeroed pages take no memory until they are written.
    state = 0 if steps.updater.count else _slot_bytes(steps, optimizer)
    return MemoryEstimate(resident, int(step.peak_bytes() * _FRAGMENTATION), state)


def _slot_bytes(steps: CompiledSteps, optimizer: Optimizer) -> int:
    slots = [
        (steps.binding.trained[name].buffer.type, rule.slots()) for name, rule in steps.updater.rules(optimizer).items()
    ]
    return sum(math.prod(static_shape(type.shape)) * type.dtype.itemsize * len(names) for type, names in slots)


def _lengthened(steps: CompiledSteps, arrays: Arrays, length: int) -> Arrays:
    """Stand-ins for a batch's arrays, with longer sequences and no padding."""
    declared = steps.binding.inputs.shapes
    lengths = {x.shape[1] for name, x in arrays.items() if x.ndim > 1 and None in (declared.get(name) or ())[1:2]}
    return {
        name: np.ones((len(x), length, *x.shape[2:]), x.dtype) if lengths.intersection(x.shape[1:2]) else x
        for name, x in arrays.items()
    }


def _shown(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
