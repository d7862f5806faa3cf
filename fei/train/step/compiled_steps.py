"""The compiled steps of a module on one device: predict, score, train and update."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar

import numpy as np

from fei.backend.program import Rows
from fei.errors import NoGradient
from fei.graph.core import Node, Symbol, walk
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.ops.base.reshape import filled_like
from fei.ops.math.finite import all_finite
from fei.optim import Optimizer
from fei.passes.autodiff import gradients
from fei.runtime.binding import Binding
from fei.runtime.step_builder import StepBuilder
from fei.train.batch_analysis import Arrays, BatchSplitter
from fei.train.step.divergence import diverged, find_cause
from fei.train.step.metric_totals import MetricsLike, Scorer
from fei.train.step.objective import Objective
from fei.train.step.optimizer_state import Updater
from fei.train.step.sparse_gradients import (
    SparseGradient,
    merged,
    output_rows,
    sparse_tables,
    split_gradients,
    take_rows,
)

T = TypeVar("T")
StepOutputs = dict[Any, Array]  # the module's outputs by name, and the objective's under non-string keys


class CompiledSteps:
    """Builds and runs a module's steps on one device. Batches must already be validated and converted.

    Each method passes the binding a cache key and a `build` function, which is called only on a cache miss.
    """

    def __init__(
        self, binding: Binding, outputs: Mapping[str, Symbol], objective: Objective | None, updater: Updater
    ) -> None:
        self.binding, self.outputs, self.objective, self.updater = binding, outputs, objective, updater
        loss = None if objective is None else objective.loss
        self.predict_splitter = BatchSplitter(binding, [*outputs.values()], None, concatenates=True)
        self.score_splitter = BatchSplitter(binding, [*outputs.values()], loss, concatenates=False)
        self.symbols = self.score_splitter.symbols  # the outputs and the loss
        # What a step that returns no outputs traces. It leaves out logits, which can then be computed in blocks.
        inside = set[Node]() if loss is None else set(walk(loss.node.inputs))
        self.loss_symbols = [x for x in self.symbols if x.node not in inside]
        # "summing" after forward_backward, "applied" after an update, and "missing" before either.
        self.gradient_state: Literal["missing", "summing", "applied"] = "missing"
        self.deferred_cause = ""  # why the stored gradients are not finite, for `update` to report
        self.validated_metrics: set[str] = set()  # metrics that have been computed on a training batch
        self.sparse = {name: SparseGradient(binding.trained[name].buffer) for name in sparse_tables(binding)}
        for name, gradient in self.sparse.items():
            binding.trained[name].gradient_buffer = gradient

    def scorer(self, metrics: MetricsLike) -> Scorer:
        """Returns empty running totals for the loss and `metrics`."""
        return Scorer(self.objective, metrics, self.outputs, self.binding.inputs)

    def predict(self, arrays: Arrays) -> StepOutputs:
        """Computes the outputs in inference mode."""
        return self.binding.run("predict", self.outputs.values(), arrays, self.build_outputs)[0]

    def score(self, arrays: Arrays, with_outputs: bool = True) -> StepOutputs:
        """Computes the loss, and optionally the outputs, in inference mode."""

        def build(step: StepBuilder) -> None:
            if with_outputs:
                self.build_outputs(step)
            if self.objective:
                self.objective.build(step, self.binding)

        return self.binding.run(
            ("score", with_outputs), self.symbols if with_outputs else self.loss_symbols, arrays, build
        )[0]

    def peek(self, arrays: Arrays, symbols: Mapping[str, Symbol]) -> StepOutputs:
        """Computes intermediate values with the next training step's random numbers. No state changes."""

        def build(step: StepBuilder) -> None:
            step.output_symbols(symbols)

        rng_step = self.binding.rng_steps["train"]
        return self.binding.run(("peek", *symbols), symbols.values(), arrays, build, train=True, rng_step=rng_step)[0]

    def train(self, arrays: Arrays, optimizer: Optimizer | None, accumulate: bool, with_outputs: bool) -> StepOutputs:
        """Runs the forward and backward passes and, given an optimizer, the update.

        With `accumulate`, the gradients are added to the stored ones. A non-finite result raises `Diverged`.
        """
        binding, objective = self.binding, self.objective or self.require_loss()
        symbols = self.symbols if with_outputs else self.loss_symbols

        def build(step: StepBuilder) -> None:
            if with_outputs:
                self.build_outputs(step)
            loss = objective.build(step, binding)
            step.update_statistics()
            dense, rows = split_gradients(parameter_gradients(loss, step, binding), step, binding)
            rows = {name: merged(gradient) for name, gradient in rows.items()}
            grads = dense | {name: gradient.values for name, gradient in rows.items()}
            step.require(all_finite([loss, *grads.values(), *step.program.updates.values()]))
            output_rows(step, rows)
            for name, gradient in dense.items():
                buffer = binding.trained[name].gradient_buffer
                if accumulate:
                    step.update(buffer, step.read(buffer) + gradient)
                else:
                    step.store(buffer, gradient)
            if optimizer is not None:
                self.updater.build(step, optimizer, grads, {name: ids for name, (ids, _) in rows.items()})

        def run(rule: Hashable) -> StepOutputs:
            if not accumulate:
                self.gradient_state, self.deferred_cause = "missing", ""  # until the step succeeds
            outputs, passed = binding.run((rule, accumulate, with_outputs), symbols, arrays, build, train=True)
            if self.sparse and (passed or not accumulate):
                self._store_rows(take_rows(outputs, self.sparse), accumulate)
            if not passed and accumulate and np.isfinite(outputs[objective]):
                # The step skipped the accumulation. Add the bad gradients anyway, so that `update` raises.
                earlier = {name: param.gradient_buffer.read() for name, param in binding.trained.items()}
                self.train(arrays, None, accumulate=False, with_outputs=True)
                self.store_gradients(earlier, {}, accumulate=True)
            elif not passed:
                cause = self.cause(arrays, train=True)
                stored = {name: param.gradient_buffer.view() for name, param in binding.trained.items()}
                self.reject(outputs[objective], stored, cause, defer=optimizer is None)
                self.deferred_cause = cause
            self.gradient_state = "summing" if optimizer is None else "applied"
            return outputs

        with binding.lock:
            return run(None) if optimizer is None else self._apply(optimizer, run)

    def update(self, optimizer: Optimizer, skipped: frozenset[str]) -> None:
        """Applies the stored gradients, except those of the parameters in `skipped`."""
        buffers = {name: param.gradient_buffer for name, param in self.binding.trained.items() if name not in skipped}
        # The number of rows varies, so sparse gradients are fed like a batch.
        fed: dict[str, Rows[str]] = {}
        arrays: dict[str, Array] = {}
        for name in (name for name in self.sparse if name in buffers):
            if (rows := self.sparse[name].rows(padded=self.binding.needs_static_shapes())).ids.size:
                fed[name] = Rows(f"{name}\0ids", f"{name}\0values")
                arrays.update(zip(fed[name], rows, strict=True))

        def build(step: StepBuilder) -> None:
            grads, row_ids = {name: step.read(x) for name, x in buffers.items() if name not in self.sparse}, {}
            for name, feeds in fed.items():
                row_ids[name], grads[name] = merged(Rows(*(step.tracer.input(x, step.feeds[x]) for x in feeds)))
            step.require(all_finite(grads.values()))
            self.updater.build(step, optimizer, grads, row_ids)

        def run(rule: Hashable) -> None:
            has_work = fed or buffers.keys() - self.sparse.keys()
            if has_work and not self.binding.run(("update", rule, skipped), (), arrays, build)[1]:
                self.gradient_state = "missing"  # so that nothing accumulates onto the bad gradients
                self.reject(0, {name: buffer.view() for name, buffer in buffers.items()}, self.deferred_cause)

        self._apply(optimizer, run, sorted(skipped))
        self.gradient_state = "applied"

    def _apply(self, optimizer: Optimizer, run: Callable[[Hashable], T], skip: Sequence[str] = ()) -> T:
        """Makes an update, and notes which rows of each sparse table it changed, for replicas on other devices."""
        result = self.updater.apply(optimizer, run, skip)
        for name, gradient in self.sparse.items():
            table = self.binding.trained[name].buffer
            table.row_change = table.version, [part.ids for part in gradient.parts]
        return result

    def cause(self, arrays: Arrays, *, train: bool, binding: Binding | None = None) -> str:
        """Explains why a batch gives non-finite values, or returns "". `binding` may be a replica's."""
        binding, loss = binding or self.binding, self.require_loss().loss

        def results(step: StepBuilder) -> list[Symbol]:
            mean = step[loss].mean()
            grads = parameter_gradients(mean, step, binding) if train else {}
            return [mean, *grads.values(), *step.tracer.updates.values()]

        return find_cause(binding, loss, arrays, results, train, self.updater.num_updates)

    def reject(self, loss: Array | float, gradients: Arrays, cause: str, *, defer: bool = False) -> None:
        """Raises `Diverged` for a non-finite step. With `defer`, a bad gradient is left for `update` to report."""
        bad = next((name for name, values in gradients.items() if not np.isfinite(values).all()), None)
        if not np.isfinite(loss):
            symptom = f"the loss is {loss}"
        elif defer and bad:
            return
        else:
            symptom = f"the gradient of {bad} is not finite" if bad else "a running statistic is not finite"
        step = self.updater.num_updates + 1
        raise diverged(f"{symptom} at step {step}, so that step was not applied.", cause)

    def store_gradients(self, gradients: Arrays, rows: Mapping[str, list[Rows[Array]]], accumulate: bool) -> None:
        """Stores dense and sparse gradients that were computed elsewhere, or adds them to the stored ones."""
        with self.binding.lock:
            self._store_rows(rows, accumulate)
            for name, gradient in gradients.items():
                buffer = self.binding.trained[name].gradient_buffer
                buffer.write(buffer.view() + gradient if accumulate else gradient)
            self.deferred_cause = self.deferred_cause if accumulate else ""
            self.gradient_state = "summing"

    def _store_rows(self, rows: Mapping[str, list[Rows[Array]]], accumulate: bool) -> None:
        for name, parts in rows.items():
            self.sparse[name].parts = self.sparse[name].parts + parts if accumulate else parts

    def require_loss(self) -> Objective:
        """Returns the objective, or raises if the module has no loss."""
        if self.objective is None:
            raise NoGradient("this module has no loss, so it cannot be trained.", location=user_line())
        return self.objective

    def build_outputs(self, step: StepBuilder) -> None:
        """Adds the module's outputs to a step's outputs."""
        step.output_symbols(self.outputs)


def parameter_gradients(loss: Symbol, step: StepBuilder, binding: Binding) -> dict[str, Symbol]:
    """Differentiates the loss with respect to each trained parameter. Raises if none gets a gradient."""
    weights = [step.read(parameter.buffer) for parameter in binding.trained.values()]
    grads = gradients({loss: filled_like(loss, 1)}, weights)
    if weights and all(gradient is filled_like(weight, 0) for weight, gradient in zip(weights, grads, strict=True)):
        reason = (
            f"the loss does not depend on the parameters that train, such as {next(iter(binding.trained))}, or only "
            "through stop_gradient or an operator whose gradient is 0, such as round"
        )
    elif not weights and not step.tracer.updates:  # updating only the running statistics is valid
        reason = "all are fixed or hold integers" if binding.parameters else "the model has none"
    else:
        return dict(zip(binding.trained, grads, strict=True))
    message = f"no parameter can get a gradient, so training would change nothing: {reason}."
    raise NoGradient(message, location=user_line())
