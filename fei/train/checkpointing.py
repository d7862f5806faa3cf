"""A module as the contents of a checkpoint, and back."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from fei import optim
from fei.errors import CheckpointError
from fei.filesystem import PathLike
from fei.formats import checkpoint
from fei.formats.checkpoint import Contents
from fei.graph.serialize import from_json, to_json
from fei.graph.types import Array
from fei.name_patterns import match
from fei.runtime.name_patterns import Patterns, as_list

if TYPE_CHECKING:
    from fei.train.module import Module


def capture(module: Module) -> Contents:
    """Everything that a module is. The arrays are its own memory: hold its lock until they are written."""
    graph = {f"output/{name}": each for name, each in module.outputs.items()}
    graph |= {} if module.loss is None else {"loss": module.loss}
    contents = _state(module)
    contents.arrays["graph"] = np.frombuffer(to_json(graph).encode(), np.uint8)
    return contents


@contextlib.contextmanager
def undone_on_error(module: Module) -> Iterator[None]:
    """Holds a copy of a module's state, and puts it back if the block fails."""
    with module.binding.lock:
        before, optimizer = copy.deepcopy(_state(module)), module.optimizer
        try:
            yield
        except Exception:
            restore(module, before, before.group("param"))
            module.updater.optimizer = optimizer
            raise


def _state(module: Module) -> Contents:
    binding, updater, inputs = module.binding, module.updater, module.binding.inputs
    contents = Contents()
    contents.add("param", {name: each.buffer.view() for name, each in binding.parameters.items()})
    contents.add("slot", {f"{slot}/{name}": buffer.view() for (name, slot), buffer in updater.slots.items()})
    if module.steps.gradients_are == "summing":
        contents.add("gradient", {name: each.gradient_buffer.view() for name, each in binding.trained.items()})
    contents.document = {
        "data": {name: inputs.shapes.get(name) for name in inputs.data},
        "labels": {name: inputs.shapes.get(name) for name in inputs.labels},
        "fixed": sorted(binding.fixed),
        "freeze_statistics": bool(binding.freeze_statistics),
        "random": {"seed": binding.seed, "draws": binding.draws},
        "preprocessing": module.preprocessing,
        "scores": module.scores,
        "optimizer": {
            "settings": None if updater.optimizer is None else optim.describe(updater.optimizer),
            "kind": updater.kind,
            "slots": list(updater.slots),
            "num_updates": updater.num_updates,
            "last_lr": updater.last_lr,
            "count": updater.count,
            "skipped": updater.skipped,
        },
    }
    return contents


def read(path: PathLike) -> Contents:
    """The checkpoint of one module."""
    contents = checkpoint.read(path)
    if "graph" not in contents.arrays:
        raise CheckpointError(f"{path} holds several modules. Open it with fei.Session.")
    return contents


def arguments(contents: Contents) -> dict[str, Any]:
    """The arguments of the module that was saved."""
    graph, saved = dict(from_json(contents.arrays["graph"].tobytes())), contents.document
    return {
        "loss": graph.pop("loss", None),
        "outputs": {name.removeprefix("output/"): each for name, each in graph.items()},
        "params": contents.group("param"),
        "seed": saved["random"]["seed"],
        **{key: saved[key] for key in ("data", "labels", "fixed", "freeze_statistics")},
    }


def matching_params(module: Module, contents: Contents, source: object, ignore: Patterns = ()) -> dict[str, Array]:
    """The saved values that fit a module, or one error that lists every difference."""
    saved, own = contents.group("param"), module.binding.parameters
    ignored = {name for pattern in as_list(ignore) for name in match(pattern, {**own, **saved}, "ignore")}
    saved = {name: value for name, value in saved.items() if name not in ignored}
    shapes = {name: each.buffer.type.shape for name, each in own.items() if name not in ignored}
    problems = {
        "missing from the checkpoint": [name for name in shapes if name not in saved],
        "extra in the checkpoint": [name for name in saved if name not in shapes],
        "mismatched": [
            f"{name} is {value.shape} there and {shapes[name]} here"
            for name, value in saved.items()
            if shapes.get(name, value.shape) != value.shape
        ],
    }
    if lines := [f"\n  {what}: {_listed(names)}" for what, names in problems.items() if names]:
        advice = "\nTo take only the values that fit, use load_params with patterns to ignore."
        raise CheckpointError(f"{source} does not fit this model.{''.join(lines)}{advice}")
    return saved


def _listed(names: list[str], limit: int = 20) -> str:
    return ", ".join(names[:limit]) + f" and {len(names) - limit} more" * (len(names) > limit)


def restore(module: Module, contents: Contents, params: Mapping[str, Array]) -> None:
    """Put a module back in the state that was saved, given its `matching_params`."""
    binding, updater, saved = module.binding, module.updater, contents.document
    state, gradients = saved["optimizer"], contents.group("gradient")
    with binding.lock:
        module.set_params(params)
        binding.seed, binding.draws = saved["random"]["seed"], dict(saved["random"]["draws"])
        module.preprocessing, module.scores = saved["preprocessing"], dict(saved["scores"])
        updater.optimizer = state["settings"] and optim.rebuild(state["settings"])
        updater.kind, updater.count, updater.skipped = state["kind"], state["count"], dict(state["skipped"])
        updater.num_updates, updater.last_lr = state["num_updates"], state["last_lr"]
        slots = [(name, slot) for name, slot in state["slots"]]
        if slots != list(updater.slots):
            binding.forget_steps()  # they are bound to the slots that are replaced here
            updater.slots = {(name, slot): binding.parameters[name].buffer.new_like() for name, slot in slots}
        for (name, slot), buffer in updater.slots.items():
            buffer.write(contents.arrays[f"slot/{slot}/{name}"])
        is_summing = bool(gradients) and gradients.keys() == binding.trained.keys()
        module.steps.gradients_are = "summing" if is_summing else "missing"
        for name in gradients if is_summing else ():
            binding.trained[name].gradient_buffer.write(gradients[name])
