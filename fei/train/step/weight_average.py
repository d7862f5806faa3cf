"""The exponential moving average of a module's weights."""

from collections.abc import Mapping

from fei.backend.buffers import Buffer, HostBuffer
from fei.graph.types import Array
from fei.runtime.binding import Binding
from fei.runtime.parameter import Kind
from fei.runtime.step_builder import StepBuilder


class WeightAverage:
    """The averages of the trained parameters and the running statistics, and the part of a step that moves them.

    The values after each update enter with the weight 1 - decay, and fade by `decay` with each later update. `total` is
    the sum of these weights, and 0 if there is no average. The buffers hold the sum divided by it, so the average has
    no bias towards its start. They are never replaced, because compiled steps and `Module.averaged` are bound to them.
    """

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self.total = 0.0
        self.buffers: dict[str, Buffer] = {}
        self._share = HostBuffer((), binding.inputs.float_type)  # of the next values in the next average

    def _restart(self) -> None:
        """Sets each average to its parameter's current value."""
        binding = self.binding
        constant = {binding.graph.names[x.node] for node in binding.frozen for x in node.inputs}
        for name, param in binding.parameters.items():
            if param.kind is Kind.GRADIENT or (param.kind is Kind.AUXILIARY and name not in constant):
                if name not in self.buffers:
                    self.buffers[name] = param.buffer.new_like()
                self.buffers[name].write(param.buffer.view())

    def prepare(self, decay: float) -> None:
        """Sets the share of the next update."""
        if not self.total:
            self._restart()
        self._share.write((1 - decay) / self._next_total(decay))

    def build(self, step: StepBuilder) -> None:
        """Adds the averages' update to a step that already has the parameters' own."""
        for name, buffer in self.buffers.items():
            average, value = step.read(buffer), step.read(self.binding.parameters[name].buffer)
            step.update(buffer, average + (step.program.updates.get(value, value) - average) * step.read(self._share))

    def count(self, decay: float | None) -> None:
        """Records an update. One without a decay ends the average, which would otherwise fall behind unnoticed."""
        self.total = 0.0 if decay is None else self._next_total(decay)
        for buffer in self.buffers.values():
            buffer.version += 1

    def restore(self, total: float, arrays: Mapping[str, Array]) -> None:
        """Sets the saved averages. A parameter that has none, as it was frozen then, starts from its value."""
        self.total = total
        if total:
            self._restart()
            for name in self.buffers.keys() & arrays.keys():
                self.buffers[name].write(arrays[name])

    def current(self) -> dict[str, Buffer]:
        """The averages by their parameters' names. It is empty if there is no average."""
        return self.buffers if self.total else {}

    def _next_total(self, decay: float) -> float:
        return self.total * decay + (1 - decay)
