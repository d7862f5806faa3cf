"""A copy of a module on one device, which computes one shard of a batch."""

from collections.abc import Callable, Hashable, Iterable, Mapping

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
from fei.train.batch_analysis import Arrays
from fei.train.distributed.sharding import row_count
from fei.train.step.compiled_steps import CompiledSteps, StepOutputs, parameter_gradients
from fei.train.step.loss_validation import warn_unless_row_mean
from fei.train.step.objective import Objective
from fei.train.step.sparse_gradients import SparseGradient, output_rows, split_gradients, take_rows

LOSS = "\0loss"  # a name that no variable has
_SCALES = "\0scales"


class GradientBucket:
    """Named buffers packed into one flat vector per dtype, so that one all-reduce sums them all."""

    def __init__(self, types: Mapping[str, TensorType]) -> None:
        self.vectors: list[Array] = []
        self.buffers: dict[str, Buffer] = {}
        for dtype in sorted({spec.dtype for spec in types.values()}):
            chosen = {name: spec for name, spec in types.items() if spec.dtype == dtype}
            vector, buffers = HostBuffer.packed(chosen)
            self.vectors.append(vector)
            self.buffers |= buffers


class Replica:
    """A copy of a module on one device, with its own random stream. `fei.parallel.replicate` makes them.

    On the original's device it shares the parameter buffers. On another, it copies them before each step, and
    of a sparse embedding's table only the rows that have changed.

    Args:
        original: The compiled steps of the module to copy.
        device: The device to run on.
        number: The replica's index over all ranks, which selects its random stream.
    """

    def __init__(self, original: CompiledSteps, device: Device, number: int) -> None:
        self.original, self.device, self.number = original, device, number
        source = original.binding
        self._shares_memory = device.gpu == source.device.gpu
        self.binding = Binding(
            original.symbols,
            data={name: source.inputs.shapes.get(name) for name in source.inputs.data},
            labels={name: source.inputs.shapes.get(name) for name in source.inputs.labels},
            params=None if self._shares_memory else {name: x.buffer.stored() for name, x in source.parameters.items()},
            fixed=source.fixed,
            freeze_statistics=source.freeze_statistics,
            share=source if self._shares_memory else None,
            device=device,
        )
        self.binding.lock = forking.lock()
        self._bucket: GradientBucket | None = None
        self.sparse = {name: SparseGradient(source.trained[name].buffer) for name in original.sparse}  # not in `bucket`
        self._versions = {name: source.trained[name].buffer.version for name in self.sparse}  # that its copies have

    @property
    def bucket(self) -> GradientBucket:
        """This replica's contribution to the loss, the gradients and the change in running statistics."""
        if self._bucket is None:
            parameters = [item for item in self.binding.parameters.items() if item[0] not in self.sparse]
            types = {name: param.buffer.type for name, param in parameters if param.kind is not Kind.FIXED}
            self._bucket = GradientBucket(types | {LOSS: TensorType((), self.binding.inputs.float_type)})
        return self._bucket

    def forward(self, arrays: Arrays, mode: str, with_loss: bool = False) -> StepOutputs:
        """Computes the outputs, in the mode "train" or "eval". The running statistics never change."""
        steps = self.original

        def build(step: StepBuilder) -> None:
            steps.build_outputs(step)
            if with_loss and steps.objective:
                steps.objective.build(step, self.binding)

        self._sync_parameters()
        symbols = steps.symbols if with_loss else steps.outputs.values()
        return self._run(("forward", with_loss), symbols, arrays, build, mode)

    def totals(self, arrays: Arrays, objective: Objective) -> Array:
        """Returns each term's count, each term's sum, and the number of samples.

        A sum, and hence a forward pass, is needed only if the count depends on a trained parameter. The others are 0.
        """

        def build(step: StepBuilder) -> None:
            for i, term in enumerate(objective.terms):
                if term.count is not None:
                    step.output(("count", i), step[term.count])
                    if self.binding.is_trained(term.mean.node.inputs[2:]):
                        step.output(("mean", i), step[term.mean])

        self._sync_parameters()
        is_counted = any(term.count is not None for term in objective.terms)
        outputs = self._run("totals", [objective.loss], arrays, build, "train") if is_counted else {}
        counts = np.array([outputs.get(("count", i), row_count(arrays)) for i in range(len(objective.terms))], float)
        means = np.array([outputs.get(("mean", i), 0) for i in range(len(objective.terms))], float)
        return np.array([*counts, *(counts * means), row_count(arrays)])

    def differentiate(self, arrays: Arrays, objective: Objective, totals: Array, with_outputs: bool) -> StepOutputs:
        """Fills `bucket` and `sparse`, given the global `totals`. The replicas' sums are the whole batch's."""
        terms, dtype, binding = objective.terms, self.binding.inputs.float_type, self.binding
        counts, sums, rows = totals[: len(terms)], totals[len(terms) : -1], totals[-1]
        inverse = np.divide(1, counts, out=np.zeros_like(counts), where=counts > 0)
        scales = np.array([*inverse, *(sums * inverse), row_count(arrays), 1 / rows], dtype)

        def build(step: StepBuilder) -> None:
            if with_outputs:
                self.original.build_outputs(step)
            objective.build(step, binding)
            factors = step.tracer.input(_SCALES, TensorType(scales.shape, dtype))
            loss, centered = cast(0, dtype), cast(0, dtype)
            for i, term in enumerate(terms):
                if term.count is None and self.number == 0:
                    warn_unless_row_mean(term.mean, step, binding)
                scale = (factors[-2] if term.count is None else step[term.count]) * factors[i] * term.weight
                loss += scale * step[term.mean].mean()
                # d(S/C) = (dS - mean * dC) / C. Subtracting the global mean gives the dC term.
                centered += scale * (step[term.mean].mean() - factors[len(terms) + i])
            step.store(self.bucket.buffers[LOSS], cast(loss, dtype))
            dense, sparse = split_gradients(parameter_gradients(centered, step, binding), step, binding)
            output_rows(step, sparse)
            for name, gradient in dense.items():
                step.store(self.bucket.buffers[name], gradient)
            for name, param in binding.parameters.items():
                if param.kind is Kind.AUXILIARY:
                    # Reduce the change, not the value, so that a frozen statistic stays bit-identical.
                    old = step.read(param.buffer)
                    change = step.tracer.updates[old] - old if old in step.tracer.updates else filled_like(old, 0)
                    step.store(self.bucket.buffers[name], cast(change * (factors[-2] * factors[-1]), old.dtype))

        inputs = {**arrays, _SCALES: scales}
        symbols = self.original.symbols if with_outputs else self.original.loss_symbols
        outputs = self._run(("gradients", with_outputs), symbols, inputs, build, "train")
        for name, parts in take_rows(outputs, self.sparse).items():
            self.sparse[name].parts = parts
        return outputs

    def cause(self, arrays: Arrays) -> str:
        """Runs `CompiledSteps.cause` on the shard that just failed, with the same random numbers."""
        self.binding.rng_steps = dict(self.original.binding.rng_steps)
        return self.original.cause(arrays, train=True, binding=self.binding)

    def _sync_parameters(self) -> None:
        for name, param in () if self._shares_memory else self.original.binding.parameters.items():
            source, copy, version = param.buffer, self.binding.parameters[name].buffer, self._versions.get(name)
            if version == source.version:
                continue
            if version == source.version - 1 and source.row_change[0] == source.version:
                ids = np.setdiff1d(np.concatenate([[-1], *source.row_change[1]]), [-1])
                copy.write_rows(ids, source.read_rows(ids))
            else:
                copy.write(source.view())
            if version is not None:
                self._versions[name] = source.version

    def _run(
        self, key: Hashable, symbols: Iterable[Symbol], arrays: Arrays, build: Callable[[StepBuilder], None], mode: str
    ) -> StepOutputs:
        source = self.original.binding
        self.binding.seed, self.binding.replica = source.seed, self.number
        return self.binding.run(key, symbols, arrays, build, train=mode == "train", rng_step=source.rng_steps[mode])[0]
