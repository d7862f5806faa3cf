"""The state of a module, which checkpointing, export and the training loop operate on."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from numpy.typing import ArrayLike

from fei.backend.device import Device
from fei.errors import BadArgument, suggest
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.optim import Optimizer
from fei.runtime.binding import Binding
from fei.train.distributed.communicator import Communicator
from fei.train.distributed.data_parallel import DataParallel
from fei.train.step.compiled_steps import CompiledSteps
from fei.train.step.objective import Objective
from fei.train.step.optimizer_state import Updater

ModuleT = TypeVar("ModuleT", bound="ModuleState")


class ModuleState:
    """The base of `Module`: a bound graph with its parameters, optimizer state and compiled steps.

    Batches go to `step_runner`. That is `steps` on one device, and its wrapper `data_parallel` on several devices or
    MPI ranks.
    """

    def __init__(
        self, binding: Binding, outputs: dict[str, Symbol], loss: Symbol | None, devices: Sequence[Device]
    ) -> None:
        self.binding, self.outputs, self.loss = binding, outputs, loss
        labels = {name: binding.graph.variables[name].outputs[0] for name in binding.inputs.labels}
        self.objective = None if loss is None else Objective(loss, outputs, labels)
        self.updater = Updater(binding)
        self.steps = CompiledSteps(binding, outputs, self.objective, self.updater)
        self.data_parallel = DataParallel(self.steps, devices)
        self.step_runner: CompiledSteps | DataParallel = self.data_parallel if len(devices) > 1 else self.steps
        self.scores: dict[str, float] = {}  # loss and metrics of the latest step or epoch
        self.preprocessing: dict[str, Any] | None = None  # fitted on the training data, and saved in checkpoints
        self._averaged: Self | None = None

    @property
    def contexts(self) -> list[str]:
        """The devices in use, such as ["cuda:0"]."""
        return [str(device) for device in self.data_parallel.devices]

    @property
    def num_updates(self) -> int:
        """The number of optimizer updates so far."""
        return self.updater.num_updates

    @property
    def last_lr(self) -> float | None:
        """The learning rate of the last update."""
        return self.updater.last_lr

    @property
    def optimizer(self) -> Optimizer | None:
        """The optimizer of the last update. After `load` it is None if it held a user-defined function."""
        return self.updater.optimizer

    def averaged(self) -> Self:
        """Returns this module with the averaged weights that an optimizer's `ema_decay` keeps.

        It is a view, not a copy: it follows further training, and shares the frozen parameters.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y), data={"x": (None,)})
            >>> for _ in range(2):
            ...     _ = module.train_step({"x": [1.0]}, fei.optim.SGD(3, ema_decay=0.5))
            >>> module.predict([1.0]), module.averaged().predict([1.0])  # (0.5 * -2 + -5) / 1.5
            (array([-5.], dtype=float32), array([-4.], dtype=float32))
        """
        if not (buffers := self.updater.average.current()):
            message = "this module has no average of its weights. Train it with an optimizer that has ema_decay=."
            raise BadArgument(message, location=user_line())
        if (other := self._averaged) is None:
            other = self._averaged = copy.copy(self)
            binding = self.binding.with_buffers(buffers)
            ModuleState.__init__(other, binding, self.outputs, self.loss, self.data_parallel.devices)
        other.binding.seed, other.binding.rng_steps = self.binding.seed, self.binding.rng_steps
        other.preprocessing, other.scores = self.preprocessing, self.scores
        return other

    def update_rules(self, optimizer: Optimizer) -> dict[str, list[str]]:
        """Returns the names of the trained parameters under each update rule that an optimizer would give them.

        Args:
            optimizer: An optimizer. `Muon` has two rules, and the others one.

        Example:
            >>> y = sym.fully_connected(sym.variable("x"), 3, name="fc")
            >>> fei.Module(y, sym.mean(y), data={"x": (None, 4)}).update_rules(fei.optim.Muon())
            {'Muon': ['fc.weight'], 'AdamW': ['fc.bias']}
        """
        groups: dict[str, list[str]] = {}
        for name, rule in self.updater.rules(optimizer).items():
            groups.setdefault(type(rule).__name__ if rule is optimizer else rule.kind, []).append(name)
        return groups

    def get_params(self) -> dict[str, Array]:
        """Returns copies of all parameters by name, including frozen ones and running statistics.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.get_params()
            {'w': array([1.], dtype=float32)}
        """
        with self.binding.lock:
            return {name: param.buffer.read() for name, param in self.binding.parameters.items()}

    def set_params(self, arrays: Mapping[str, ArrayLike]) -> None:
        """Overwrites some parameters. If any name or shape is wrong, none changes.

        Args:
            arrays: New values by name, each in its parameter's shape.

        Example:
            >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
            >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
            >>> module.set_params({"w": [3.0]})
            >>> module.predict([2.0])
            array([6.], dtype=float32)
        """
        parameters = self.binding.parameters
        for name in arrays:
            if name not in parameters:
                message = f"there is no parameter named {name!r}. {suggest(name, parameters)}"
                raise BadArgument(message, location=user_line())
        checked = {name: parameters[name].checked(values) for name, values in arrays.items()}
        with self.binding.lock:
            for name, values in checked.items():
                parameters[name].buffer.write(values)


def for_inference(module: ModuleT) -> ModuleT:
    """The module that validation and the commands use: the one with the averaged weights, if there are any."""
    return module.averaged() if module.updater.average.total else module


@contextlib.contextmanager
def across_ranks(module: ModuleState, world: Communicator) -> Iterator[None]:
    """Within the block, each training step is a collective operation of all ranks in `world`."""
    before = module.step_runner, module.data_parallel.world
    if world.size > 1:
        module.step_runner, module.data_parallel.world = module.data_parallel, world
    try:
        yield
    finally:
        module.step_runner, module.data_parallel.world = before
