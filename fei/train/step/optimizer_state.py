"""A module's optimizer state, and the part of a step that updates the weights."""

import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping

from fei.backend.buffers import Buffer, HostBuffer
from fei.errors import BadArgument, ShapeNotAgree
from fei.graph.core import Role, Symbol
from fei.graph.naming import user_line
from fei.optim import Optimizer, Update
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder


class Updater:
    """Slots carry on under any optimizer of the same class, and start afresh under another.

    `count` is the updates under this class, and `skipped` how many of them a parameter sat out.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.num_updates = 0
        self.last_lr: float | None = None
        self.lr_scale = 1.0  # for callbacks that lower the rate
        self.optimizer: Optimizer | None = None  # that of the last update
        self.kind: str | None = None
        self.slots: dict[tuple[str, str], Buffer] = {}
        self.count = 0
        self.skipped: dict[str, int] = {}
        self._lr = HostBuffer((), binding.inputs.float_type)
        self._counts: dict[str | None, Buffer] = {None: HostBuffer((), binding.inputs.float_type)}
        self._multipliers = {name: self._read_multipliers(name) for name in binding.trained}

    def _read_multipliers(self, name: str) -> tuple[float, float]:
        graph = self.binding.graph
        variable, decay = graph.variable(name), 0 if graph.role(name) is Role.BIAS else 1
        with graph.blaming(name):
            return variable.multiplier(name, "__lr_mult__"), variable.multiplier(name, "__wd_mult__", decay)

    @contextlib.contextmanager
    def updating(self, optimizer: Optimizer, skip: Collection[str] = ()) -> Iterator[Hashable]:
        """Surrounds the run of one update, and gives its step's key. If the run raises, the state stays as it was."""
        before = self.kind, self.slots, self.count, self.skipped
        try:
            yield self._prepare(optimizer)
        except BaseException:
            if self.slots is not before[1]:
                self.binding.forget_steps()
                self.kind, self.slots, self.count, self.skipped = before
            raise
        self.optimizer = optimizer
        self._finish(skip)

    def _prepare(self, optimizer: Optimizer) -> Hashable:
        """Set the inputs of the next update, and give what tells its compiled step from others."""
        if not isinstance(optimizer, Optimizer):
            message = f"expected an optimizer, such as fei.optim.Adam(1e-3), not {optimizer!r:.80}."
            raise BadArgument(message, location=user_line())
        if optimizer.kind != self.kind:
            if self.slots:
                self.binding.forget_steps()
            self.kind, self.slots, self.count, self.skipped = optimizer.kind, {}, 0, {}
        self._rate = optimizer.rate(self.num_updates) * self.lr_scale
        self._lr.write(self._rate)
        self._counts[None].write(self.count + 1)
        for name, missed in self.skipped.items():
            self._counts.setdefault(name, HostBuffer((), self._lr.type.dtype)).write(self.count + 1 - missed)
        return optimizer.signature(), *self.skipped

    def fork(self, optimizer: Optimizer) -> "Updater":
        """An updater that is set for the next update, whose new slots and counts are no part of this one."""
        other = Updater(self.binding)
        other.num_updates = self.num_updates
        if isinstance(optimizer, Optimizer) and optimizer.kind == self.kind:
            other.kind, other.slots, other.count, other.skipped = self.kind, dict(self.slots), self.count, self.skipped
        other._prepare(optimizer)
        return other

    def counts(self) -> dict[str, Buffer]:
        """The numbers of the next update, by name."""
        return {"count" if name is None else f"count/{name}": buffer for name, buffer in self._counts.items()}

    def state(self) -> dict[str, Buffer]:
        """Everything that an update reads besides the weights and their gradients, by name."""
        slots = {f"slot/{slot}/{name}": buffer for (name, slot), buffer in self.slots.items()}
        return {"lr": self._lr} | self.counts() | slots

    def write(self, step: StepBuilder, optimizer: Optimizer, gradients: Mapping[str, Symbol]) -> None:
        """Add the update of some parameters to a step."""
        step.tracer.phase = "update"
        for name, gradient in zip(gradients, optimizer.condition(list(gradients.values())), strict=True):
            weight = self.binding.trained[name].buffer
            slots = {slot: self._slot(name, slot, start) for slot, start in optimizer.slots().items()}
            lr_mult, wd_mult = self._multipliers[name]
            update = Update(
                step.read(weight),
                gradient,
                {slot: step.read(buffer) for slot, buffer in slots.items()},
                step.read(self._lr) * lr_mult,
                optimizer.weight_decay * wd_mult,
                step.read(self._counts[name if name in self.skipped else None]),
            )
            next_weight, next_slots = optimizer.step(update)
            if next_slots.keys() != slots.keys() or any(
                x.shape != gradient.shape for x in (next_weight, *next_slots.values())
            ):
                raise ShapeNotAgree(f"{self.kind}.step must give {name} and the slots {list(slots)} in its shape.")
            step.update(weight, next_weight)
            for slot, buffer in slots.items():
                step.update(buffer, next_slots[slot])

    def _slot(self, name: str, slot: str, start: float) -> Buffer:
        if (name, slot) not in self.slots:
            self.slots[name, slot] = self.binding.trained[name].buffer.new_like(start or None)
        return self.slots[name, slot]

    def _finish(self, skip: Collection[str]) -> None:
        """Count an update that took place."""
        self.num_updates += 1
        self.count += 1
        self.last_lr = self._rate
        for name in skip:
            self.skipped[name] = self.skipped.get(name, 0) + 1
