"""A copy of a module on one device, which computes its share of a batch."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from fei import forking
from fei.backend.buffers import Buffer, HostBuffer
from fei.backend.device import Device
from fei.graph.core import Symbol
from fei.graph.types import Array, TensorType
from fei.ops.base.elementwise import cast
from fei.ops.base.reshape import filled_like
from fei.runtime.binding import Binding
from fei.runtime.parameter import Kind
from fei.runtime.step_builder import StepBuilder
from fei.train.distributed.sharding import Arrays, row_count
from fei.train.step.compiled_steps import Found, Steps, parameter_gradients
from fei.train.step.loss_validation import warn_unless_row_mean
from fei.train.step.objective import Objective

LOSS = "\0loss"  # a name that no variable has
_SHARES = "\0shares"


class Packed:
    """Named buffers that lie in one vector for each dtype, so that they are summed and sent together."""

    def __init__(self, types: Mapping[str, TensorType]) -> None:
        self.vectors: list[Array] = []
        self.buffers: dict[str, Buffer] = {}
        for dtype in sorted({each.dtype for each in types.values()}):
            chosen = {name: each for name, each in types.items() if each.dtype == dtype}
            vector, buffers = HostBuffer.packed(chosen)
            self.vectors.append(vector)
            self.buffers |= buffers


class Replica:
    """It has the original's parameters, themselves on the same device and otherwise copies, but noise of its own."""

    def __init__(self, original: Steps, device: Device, number: int) -> None:
        self.original, self.device, self.number = original, device, number
        source = original.binding
        self._shares_memory = device.gpu == source.device.gpu
        self.binding = Binding(
            original.symbols,
            data={name: source.inputs.shapes.get(name) for name in source.inputs.data},
            labels={name: source.inputs.shapes.get(name) for name in source.inputs.labels},
            params=None if self._shares_memory else {name: x.buffer.view() for name, x in source.parameters.items()},
            fixed=source.fixed,
            freeze_statistics=source.freeze_statistics,
            share=source if self._shares_memory else None,
            device=device,
        )
        self.binding.lock = forking.lock()
        self._packed: Packed | None = None

    @property
    def packed(self) -> Packed:
        """This replica's part of the loss, of the gradients, and of the next running statistics."""
        if self._packed is None:
            parameters = self.binding.parameters.items()
            types = {name: each.buffer.type for name, each in parameters if each.kind is not Kind.FIXED}
            self._packed = Packed(types | {LOSS: TensorType((), self.binding.inputs.float_type)})
        return self._packed

    def forward(self, arrays: Arrays, *, train: bool, with_loss: bool = False) -> Found:
        """The outputs. Even with `train`, no running statistic changes."""
        steps = self.original

        def write(step: StepBuilder) -> None:
            steps.write_outputs(step)
            if with_loss and steps.objective:
                steps.objective.write(step, self.binding)

        self._catch_up()
        return self._run(
            ("forward", with_loss), steps.symbols if with_loss else steps.outputs.values(), arrays, write, train
        )

    def totals(self, objective: Objective, arrays: Arrays) -> Array:
        """Each term's count and sum, then the rows. Only a trained count needs the sum, and so a forward pass."""

        def write(step: StepBuilder) -> None:
            for i, term in enumerate(objective.terms):
                if term.count is not None:
                    step.output(("count", i), step[term.count])
                    if self.binding.is_trained(term.mean.node.inputs[2:]):
                        step.output(("mean", i), step[term.mean])

        self._catch_up()
        is_counted = any(term.count is not None for term in objective.terms)
        found = self._run("totals", [objective.loss], arrays, write, True) if is_counted else {}
        counts = np.array([found.get(("count", i), row_count(arrays)) for i in range(len(objective.terms))], float)
        means = np.array([found.get(("mean", i), 0) for i in range(len(objective.terms))], float)
        return np.array([*counts, *(counts * means), row_count(arrays)])

    def differentiate(self, objective: Objective, arrays: Arrays, totals: Array, wants_outputs: bool) -> Found:
        """Fill `packed`, given everyone's `totals`. Summed over all replicas, it is what the whole batch would give."""
        terms, dtype, binding = objective.terms, self.binding.inputs.float_type, self.binding
        counts, sums, rows = totals[: len(terms)], totals[len(terms) : -1], totals[-1]
        inverse = np.divide(1, counts, out=np.zeros_like(counts), where=counts > 0)
        shares = np.array([*inverse, *(sums * inverse), row_count(arrays), 1 / rows], dtype)

        def write(step: StepBuilder) -> None:
            if wants_outputs:
                self.original.write_outputs(step)
            objective.write(step, binding)
            given = step.tracer.input(_SHARES, TensorType(shares.shape, dtype))
            loss, centred = cast(0, dtype), cast(0, dtype)
            for i, term in enumerate(terms):
                if term.count is None and self.number == 0:
                    warn_unless_row_mean(term.mean, step, binding)
                share = (given[-2] if term.count is None else step[term.count]) * given[i] * term.weight
                loss += share * step[term.mean].mean()
                # Less the whole batch's mean: the quotient rule's second part, for a count that has a gradient.
                centred += share * (step[term.mean].mean() - given[len(terms) + i])
            step.store(self.packed.buffers[LOSS], cast(loss, dtype))
            for name, gradient in parameter_gradients(centred, step, binding).items():
                step.store(self.packed.buffers[name], gradient)
            for name, each in binding.parameters.items():
                if each.kind is Kind.AUXILIARY:
                    # The change and not the value, so that a frozen statistic stays exactly as it is.
                    old = step.read(each.buffer)
                    change = step.tracer.updates[old] - old if old in step.tracer.updates else filled_like(old, 0)
                    step.store(self.packed.buffers[name], cast(change * (given[-2] * given[-1]), old.dtype))

        return self._run(("gradients", wants_outputs), self.original.symbols, {**arrays, _SHARES: shares}, write, True)

    def cause(self, arrays: Arrays) -> str:
        """`Steps.cause` for the share that it has just trained on, with the same noise."""
        self.binding.draws = dict(self.original.binding.draws)
        return self.original.cause(arrays, train=True, binding=self.binding)

    def _catch_up(self) -> None:
        if not self._shares_memory:
            for name, each in self.original.binding.parameters.items():
                self.binding.parameters[name].buffer.write(each.buffer.view())

    def _run(
        self,
        purpose: Hashable,
        symbols: Iterable[Symbol],
        arrays: Arrays,
        write: Callable[[StepBuilder], None],
        train: bool,
    ) -> dict[Any, Array]:
        source = self.original.binding
        self.binding.seed, self.binding.replica = source.seed, self.number
        draw = source.draws["train" if train else "eval"]
        return self.binding.run(purpose, symbols, arrays, write, train=train, draw=draw)[0]
