"""The compiled steps of a module. Each takes a batch that has been checked and converted."""

import contextlib
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from fei.errors import NoGradient
from fei.graph.core import Symbol
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.ops.base.reshape import filled_like
from fei.ops.math.finite import all_finite
from fei.optim import Optimizer
from fei.passes.autodiff import gradients
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.batch_analysis import Rows
from fei.train.distributed.communicator import Communicator
from fei.train.step.divergence import diverged, find_cause
from fei.train.step.metric_totals import MetricsLike, Scorer
from fei.train.step.objective import Objective
from fei.train.step.optimizer_state import Updater

Found = dict[Any, Array]  # a step's results: the outputs by name, and the objective's under keys of its own


class Steps:
    """`gradients_are` is "summing" after a fit, "applied" after an update, and "missing" before either."""

    def __init__(
        self, binding: Binding, outputs: Mapping[str, Symbol], objective: Objective | None, updater: Updater
    ) -> None:
        self.binding, self.outputs, self.objective, self.updater = binding, outputs, objective, updater
        self.symbols = [*outputs.values(), *([] if objective is None else [objective.loss])]
        self.rows_to_predict = Rows(binding, [*outputs.values()], None, joins=True)
        self.rows_to_score = Rows(
            binding, [*outputs.values()], None if objective is None else objective.loss, joins=False
        )
        self.gradients_are: Literal["missing", "summing", "applied"] = "missing"
        self.deferred_cause = ""  # why the stored gradients are not finite, if a fit found that
        self.tried_metrics: set[str] = set()  # those that have scored a training batch without an error

    def scorer(self, metrics: MetricsLike) -> Scorer:
        """Empty totals for the loss and some metrics."""
        return Scorer(self.objective, metrics, self.outputs, self.binding.inputs)

    def predict(self, arrays: Mapping[str, Array]) -> Found:
        """The outputs, in inference mode."""
        return self.binding.run("predict", self.outputs.values(), arrays, self.write_outputs)[0]

    def score(self, arrays: Mapping[str, Array]) -> Found:
        """The outputs and the loss, in inference mode."""

        def write(step: StepBuilder) -> None:
            self.write_outputs(step)
            if self.objective:
                self.objective.write(step, self.binding)

        return self.binding.run("score", self.symbols, arrays, write)[0]

    def peek(self, arrays: Mapping[str, Array], symbols: Mapping[str, Symbol]) -> Found:
        """Some inner values as the next training step will see them. It changes no state."""

        def write(step: StepBuilder) -> None:
            for name, symbol in symbols.items():
                step.output(name, step[symbol])

        draw = self.binding.draws["train"]
        return self.binding.run(("peek", *symbols), symbols.values(), arrays, write, train=True, draw=draw)[0]

    def train(
        self, arrays: Mapping[str, Array], optimizer: Optimizer | None, adds: bool, wants_outputs: bool = True
    ) -> Found:
        """Forward, backward, and with an optimizer the update. With `adds`, gradients add to the stored ones."""
        binding, objective = self.binding, self.require_loss()

        def write(step: StepBuilder) -> None:
            if wants_outputs:
                self.write_outputs(step)
            loss = objective.write(step, binding)
            step.update_statistics()
            found = parameter_gradients(loss, step, binding)
            step.require(all_finite([loss, *found.values(), *step.program.updates.values()]))
            for name, gradient in found.items():
                buffer = binding.trained[name].gradient_buffer
                if adds:
                    step.update(buffer, step.read(buffer) + gradient)
                else:
                    step.store(buffer, gradient)
            if optimizer is not None:
                self.updater.write(step, optimizer, found)

        with binding.lock, contextlib.nullcontext() if optimizer is None else self.updater.updating(optimizer) as rule:
            if not adds:
                self.gradients_are, self.deferred_cause = "missing", ""  # until the run passes
            found, passed = binding.run((rule, adds, wants_outputs), self.symbols, arrays, write, train=True)
            if not passed and adds and np.isfinite(found[objective]):
                # The guard held the sum back, but update must not go on as if this batch had never come.
                earlier = {name: x.gradient_buffer.read() for name, x in binding.trained.items()}
                self.train(arrays, None, adds=False)
                self.keep_gradients(earlier, adds=True)
            elif not passed:
                cause = self.cause(arrays, train=True)
                stored = {name: x.gradient_buffer.view() for name, x in binding.trained.items()}
                self.reject(found[objective], stored, cause, Communicator(), defer=optimizer is None)
                self.deferred_cause = cause
            self.gradients_are = "summing" if optimizer is None else "applied"
        return found

    def update(self, optimizer: Optimizer, skipped: frozenset[str]) -> None:
        """Apply the stored gradients."""
        trained = {name: each for name, each in self.binding.trained.items() if name not in skipped}

        def write(step: StepBuilder) -> None:
            stored = {name: step.read(x.gradient_buffer) for name, x in trained.items()}
            step.require(all_finite(stored.values()))
            self.updater.write(step, optimizer, stored)

        with self.updater.updating(optimizer, sorted(skipped)) as rule:
            if trained and not self.binding.run(("update", rule, skipped), (), {}, write)[1]:
                self.gradients_are = "missing"  # or the next fit could add to them
                stored = {name: x.gradient_buffer.view() for name, x in trained.items()}
                self.reject(0, stored, self.deferred_cause, Communicator())
        self.gradients_are = "applied"

    def cause(self, arrays: Mapping[str, Array], *, train: bool, binding: Binding | None = None) -> str:
        """Why a batch gives numbers that are not finite, here or in a replica's binding. Empty if it does not."""
        binding, loss = binding or self.binding, self.require_loss().loss

        def results(step: StepBuilder) -> list[Symbol]:
            mean = step[loss].mean()
            found = parameter_gradients(mean, step, binding) if train else {}
            return [mean, *found.values(), *step.tracer.updates.values()]

        return find_cause(binding, loss, arrays, results, train=train, updates=self.updater.num_updates)

    def reject(
        self,
        loss: Array | float,
        gradients: Mapping[str, Array],
        cause: str,
        world: Communicator,
        *,
        defer: bool = False,
    ) -> None:
        """Raise for a step that is not finite. With `defer`, a bad gradient is left for `update` to report."""
        bad = next((name for name, values in gradients.items() if not np.isfinite(values).all()), None)
        if not np.isfinite(loss):
            symptom = f"the loss is {loss}"
        elif defer and bad:
            return
        else:
            symptom = f"the gradient of {bad} is not finite" if bad else "a running statistic is not finite"
        step = self.updater.num_updates + 1
        raise diverged(f"{symptom} at step {step}, so that step was not applied.", cause, world)

    def keep_gradients(self, gradients: Mapping[str, Array], adds: bool) -> None:
        """Store gradients that were computed elsewhere."""
        with self.binding.lock:
            for name, gradient in gradients.items():
                buffer = self.binding.trained[name].gradient_buffer
                buffer.write(buffer.view() + gradient if adds else gradient)
            self.deferred_cause = self.deferred_cause if adds else ""
            self.gradients_are = "summing"

    def require_loss(self) -> Objective:
        """The objective, for work that needs one."""
        if self.objective is None:
            raise NoGradient("this module has no loss, so it cannot be trained.", location=user_line())
        return self.objective

    def write_outputs(self, step: StepBuilder) -> None:
        """Return the module's outputs from a step."""
        for name, symbol in self.outputs.items():
            step.output(name, step[symbol])


def parameter_gradients(loss: Symbol, step: StepBuilder, binding: Binding) -> dict[str, Symbol]:
    """The gradient of each trained parameter. It is an error if none can get one."""
    weights = [step.read(parameter.buffer) for parameter in binding.trained.values()]
    found = gradients({loss: filled_like(loss, 1)}, weights)
    if weights and all(gradient is filled_like(weight, 0) for weight, gradient in zip(weights, found, strict=True)):
        reason = (
            f"the loss does not depend on the parameters that train, such as {next(iter(binding.trained))}, or only "
            "through stop_gradient or an operator whose gradient is 0, such as round"
        )
    elif not weights and not step.tracer.updates:  # fitting only the running statistics is a use of its own
        reason = "all are fixed or hold integers" if binding.parameters else "the model has none"
    else:
        return dict(zip(binding.trained, found, strict=True))
    message = f"no parameter can get a gradient, so training would change nothing: {reason}."
    raise NoGradient(message, location=user_line())
