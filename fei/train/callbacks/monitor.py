"""Logs statistics of activations and gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.name_patterns import match
from fei.runtime.name_patterns import as_list
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("monitor")
@dataclass
class Monitor(Callback):
    """Logs the mean, standard deviation and largest magnitude of some tensors, `every` so many steps.

    `activations` chooses among the names of `get_internals`, and `gradients` among the parameters, by name or glob.
    Activations cost one more forward pass, with the same dropout as the step.
    """

    activations: str | Sequence[str] = ()
    gradients: str | Sequence[str] = ()
    every: int = 100

    def __post_init__(self) -> None:
        self.every = check_int(self.every, "every", 1)

    def on_start(self, run: Run) -> None:
        binding = run.module.binding
        nodes = [node for node in binding.graph.nodes if node.inputs]
        layers = {binding.graph.names[node]: node.outputs[0] for node in nodes}
        self._layers = {name: layers[name] for name in _chosen(self.activations, layers, "activations")}
        self._parameters = _chosen(self.gradients, binding.trained, "gradients")
        self._seen: Mapping[str, Array] = {}

    def on_batch_start(self, run: Run) -> None:
        if self._layers and run.rank == 0 and (run.step + 1) % self.every == 0:
            self._seen = run.module.steps.peek(run.inputs, self._layers)

    def on_batch_end(self, run: Run) -> None:
        if run.step % self.every:
            return
        trained = run.module.binding.trained
        gradients = {f"gradient/{name}": trained[name].gradient_buffer.view() for name in self._parameters}
        for key, array in ({f"activation/{name}": x for name, x in self._seen.items()} | gradients).items():
            run.log(f"{key}/mean", array.mean(dtype=np.float64))
            run.log(f"{key}/std", array.std(dtype=np.float64))
            run.log(f"{key}/max", np.abs(array).max())


def _chosen(patterns: str | Sequence[str], names: Mapping[str, object], argument: str) -> list[str]:
    return list(dict.fromkeys(name for pattern in as_list(patterns) for name in match(pattern, names, argument)))
