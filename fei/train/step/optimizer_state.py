"""A module's optimizer state, and the part of a step that updates the parameters."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from fei.backend.buffers import Buffer, HostBuffer
from fei.errors import BadArgument, ShapeError
from fei.graph.core import Role, Symbol, walk
from fei.graph.naming import user_line
from fei.ops.tensor.gather_scatter import GatherRows
from fei.optim import Optimizer, Update
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.step.sparse_gradients import sparse_tables
from fei.train.step.weight_average import WeightAverage

T = TypeVar("T")


class Updater:
    """Holds a module's optimizer state, and builds the parameter update.

    The state (`slots`, such as Adam's moments) is kept across optimizers of one class, and reset for another class.
    `count` is the number of updates since that reset, and `skipped` how many of them each parameter was left out of.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.num_updates = 0
        self.last_lr: float | None = None
        self.lr_scale = 1.0  # set by ReduceOnPlateau
        self.optimizer: Optimizer | None = None  # of the last update
        self.kind: str | None = None
        self.slots: dict[tuple[str, str], Buffer] = {}
        self.count = 0
        self.skipped: dict[str, int] = {}
        self._sparse_tables = sparse_tables(binding)
        self.average = WeightAverage(binding)
        self._lr = HostBuffer((), binding.inputs.float_type)
        self._counts: dict[str | None, Buffer] = {None: HostBuffer((), binding.inputs.float_type)}
        self._multipliers = {name: self._read_multipliers(name) for name in binding.trained}

    def _read_multipliers(self, name: str) -> tuple[float, float]:
        graph = self.binding.graph
        variable, decay = graph.variable(name), 0 if graph.role(name) is Role.BIAS else 1
        with graph.blaming(name):
            return variable.multiplier(name, "__lr_mult__"), variable.multiplier(name, "__wd_mult__", decay)

    def apply(self, optimizer: Optimizer, run: Callable[[Hashable], T], skip: Collection[str] = ()) -> T:
        """Prepares an update, calls `run` with its cache key, and counts it. If `run` raises, nothing changes."""
        before = self.kind, self.slots, self.count, self.skipped
        try:
            result = run(self._prepare(optimizer))
        except BaseException:
            if self.slots is not before[1]:
                self.binding.clear_step_cache()
                self.kind, self.slots, self.count, self.skipped = before
            raise
        self.optimizer, self.last_lr = optimizer, self._rate
        self.num_updates += 1
        self.count += 1
        self.average.count(optimizer.ema_decay)
        for param in self.binding.trained.values():
            param.buffer.version += 1
        for name in skip:
            self.skipped[name] = self.skipped.get(name, 0) + 1
        return result

    def _prepare(self, optimizer: Optimizer) -> Hashable:
        """Writes the next update's learning rate and step counts, and returns its cache key."""
        if not isinstance(optimizer, Optimizer):
            message = f"expected an optimizer, such as fei.optim.Adam(1e-3), not {optimizer!r:.80}."
            raise BadArgument(message, location=user_line())
        if optimizer.kind != self.kind:
            if self.slots:
                self.binding.clear_step_cache()
            self.kind, self.slots, self.count, self.skipped = optimizer.kind, {}, 0, {}
        self._rate = optimizer.rate(self.num_updates) * self.lr_scale
        self._lr.write(self._rate)
        self._counts[None].write(self.count + 1)
        for name, missed in self.skipped.items():
            self._counts.setdefault(name, HostBuffer((), self._lr.type.dtype)).write(self.count + 1 - missed)
        if optimizer.ema_decay is not None:
            if self._sparse_tables:
                raise BadArgument(
                    f"{self._sparse_tables[0]} is the table of a sparse embedding, but ema_decay would move the "
                    "average of each row at each step. Remove ema_decay, or use sparse=False.",
                    location=user_line(),
                )
            self.average.prepare(optimizer.ema_decay)
        return optimizer.signature(), *self.skipped

    def fork(self, optimizer: Optimizer) -> "Updater":
        """Returns a copy prepared for the next update. State that the copy creates does not affect this updater."""
        other = Updater(self.binding)
        other.num_updates = self.num_updates
        if isinstance(optimizer, Optimizer) and optimizer.kind == self.kind:
            other.kind, other.slots, other.count, other.skipped = self.kind, dict(self.slots), self.count, self.skipped
        other._prepare(optimizer)
        return other

    def counts(self) -> dict[str, Buffer]:
        """Returns the step counts of the next update, by name."""
        return {"count" if name is None else f"count/{name}": buffer for name, buffer in self._counts.items()}

    def state(self) -> dict[str, Buffer]:
        """Returns every buffer that an update reads besides the parameters and their gradients, by name."""
        slots = {f"slot/{slot}/{name}": buffer for (name, slot), buffer in self.slots.items()}
        return {"lr": self._lr} | self.counts() | slots

    def rules(self, optimizer: Optimizer) -> Mapping[str, Optimizer]:
        """Returns the update rule of each trained parameter."""
        shapes = self.binding.shapes
        return optimizer.assign_rules(self.binding.graph, {name: shapes[name] for name in self.binding.trained})

    def build(
        self, step: StepBuilder, optimizer: Optimizer, gradients: Mapping[str, Symbol], row_ids: Mapping[str, Symbol]
    ) -> None:
        """Adds the update of the parameters in `gradients` to a step.

        The gradient of a table in `row_ids` holds only the rows with those ids, and the rule is applied to them alone.
        """
        step.tracer.phase = "update"
        rules = self.rules(optimizer)
        for name, gradient in zip(gradients, optimizer.condition(list(gradients.values())), strict=True):
            weight, ids = self.binding.trained[name].buffer, row_ids.get(name)
            slots = {slot: self._slot(name, slot, initial) for slot, initial in rules[name].slots().items()}
            lr_mult, wd_mult = self._multipliers[name]
            update = Update(
                _read(step, weight, ids),
                gradient,
                {slot: _read(step, buffer, ids) for slot, buffer in slots.items()},
                step.read(self._lr) * lr_mult,
                optimizer.weight_decay * wd_mult,
                step.read(self._counts[name if name in self.skipped else None]),
                sparse=ids is not None,
            )
            next_weight, next_slots = rules[name].step(update)
            self._check_rule(rules[name], name, update, next_weight, next_slots)
            for buffer, value in ((weight, next_weight), *((slots[slot], next_slots[slot]) for slot in slots)):
                if ids is None:
                    step.update(buffer, value)
                else:
                    step.update_rows(buffer, ids, value)
        if optimizer.ema_decay is not None:
            self.average.build(step)

    def _check_rule(
        self, rule: Optimizer, name: str, update: Update, weight: Symbol, slots: Mapping[str, Symbol]
    ) -> None:
        """Raises unless a rule's next weight and slots can be stored."""
        results = [weight, *slots.values()]
        if slots.keys() != update.slots.keys() or any(x.shape != update.gradient.shape for x in results):
            raise ShapeError(f"{self.kind}.step must give {name} and the slots {list(update.slots)} in its shape.")
        if update.sparse and not _is_elementwise(update, results):
            raise BadArgument(
                f"{name} is the table of a sparse embedding, but {type(rule).__name__} has no lazy form: "
                "its rule is not elementwise. Use an optimizer such as SGD, Adagrad or Adam, or sparse=False.",
                location=user_line(),
            )

    def _slot(self, name: str, slot: str, initial: float) -> Buffer:
        if (name, slot) not in self.slots:
            self.slots[name, slot] = self.binding.trained[name].buffer.new_like(initial or None)
        return self.slots[name, slot]


def _read(step: StepBuilder, buffer: Buffer, ids: Symbol | None) -> Symbol:
    return step.read(buffer) if ids is None else GatherRows(0)(step.read(buffer), ids)


def _is_elementwise(update: Update, results: Iterable[Symbol]) -> bool:
    """Whether a rule computes each element of its results from that element of its inputs, and from scalars."""
    inputs = {x.node for x in (update.weight, update.gradient, *update.slots.values())}
    derived = set(inputs)
    for node in walk(results, inputs):
        if node not in inputs and any(x.node in derived for x in node.inputs):
            if not node.op.is_elementwise:
                return False
            derived.add(node)
    return True
