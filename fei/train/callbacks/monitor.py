"""Logs statistics of activations and gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fei.graph.functions import outside_bodies
from fei.graph.types import Array
from fei.graph.validation import check_int
from fei.name_patterns import match
from fei.runtime.name_patterns import as_list
from fei.train.callbacks.base import CALLBACKS, Callback
from fei.train.run.context import Run


@CALLBACKS.register("monitor")
@dataclass
class Monitor(Callback):
    """Logs the mean, standard deviation and largest magnitude of activations and gradients.

    Args:
        activations: Names or globs among those of `get_internals`. They cost one more forward pass, which uses the
            same dropout masks as the step.
        gradients: Names or globs of trained parameters.
        every: The interval in steps.

    Example:
        >>> from pathlib import Path
        >>> y = sym.variable("w", init=np.ones(1)) * sym.variable("x")
        >>> module = fei.Module({"y": y}, sym.mean(y * y), data={"x": (None,)})
        >>> options = {"callbacks": fei.callbacks.Monitor(gradients="w", every=1), "run_dir": "run", "progress": False}
        >>> _ = module.fit_dataset([{"x": [1.0]}], optimizer=fei.optim.SGD(0.25), epochs=1, **options)
        >>> Path("run/log.jsonl").read_text().splitlines()[0]
        '{"step": 1, "epoch": 1, "key": "gradient/w/mean", "value": 2.0}'
    """

    activations: str | Sequence[str] = ()
    gradients: str | Sequence[str] = ()
    every: int = 100

    def __post_init__(self) -> None:
        self.every = check_int(self.every, "every", 1)

    def on_start(self, run: Run) -> None:
        binding = run.module.binding
        nodes = [node for node in outside_bodies(binding.graph.nodes) if node.inputs]
        layers = {binding.graph.names[node]: node.outputs[0] for node in nodes}
        self._layers = {name: layers[name] for name in _match_all(self.activations, layers, "activations")}
        self._parameters = _match_all(self.gradients, binding.trained, "gradients")
        self._activations: Mapping[str, Array] = {}

    def on_batch_start(self, run: Run) -> None:
        if self._layers and run.rank == 0 and run.updates and (run.step + 1) % self.every == 0:
            self._activations = run.module.steps.peek(run.inputs, self._layers)

    def on_batch_end(self, run: Run) -> None:
        if not run.updates or run.step % self.every:
            return
        trained = run.module.binding.trained
        gradients = {f"gradient/{name}": trained[name].gradient_buffer.view() for name in self._parameters}
        for key, array in ({f"activation/{name}": x for name, x in self._activations.items()} | gradients).items():
            run.log(f"{key}/mean", array.mean(dtype=np.float64))
            run.log(f"{key}/std", array.std(dtype=np.float64))
            run.log(f"{key}/max", np.abs(array).max())


def _match_all(patterns: str | Sequence[str], names: Mapping[str, object], argument: str) -> list[str]:
    return list(dict.fromkeys(name for pattern in as_list(patterns) for name in match(pattern, names, argument)))
