"""Converts between a module's state and the contents of a checkpoint."""

import contextlib
import copy
import json
import weakref
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fei import optim
from fei.backend.buffers import Buffer
from fei.backend.program import Rows
from fei.errors import CheckpointError, abbreviate
from fei.filesystem import PathLike
from fei.formats import checkpoint
from fei.formats.base_loading import load_base
from fei.formats.base_weights import BASE, checksum
from fei.formats.checkpoint import Contents
from fei.graph.graph import Graph
from fei.graph.serialize import from_json, to_json
from fei.graph.types import Array
from fei.name_patterns import match
from fei.runtime.name_patterns import Patterns, as_list
from fei.runtime.parameter import Kind
from fei.train.state import ModuleState
from fei.train.step.sparse_gradients import SparseGradient

_CHECKSUMS: weakref.WeakKeyDictionary[Buffer, tuple[int, str]] = weakref.WeakKeyDictionary()  # with the version hashed


def capture(module: ModuleState, whole: bool = False) -> Contents:
    """Returns the graph, parameters, optimizer state and RNG state.

    Frozen weights that are still their base model's are only named, unless `whole`. The arrays are views of the
    module's buffers, so hold its lock until they are written.
    """
    graph = {f"output/{name}": symbol for name, symbol in module.outputs.items()}
    graph |= {} if module.loss is None else {"loss": module.loss}
    bases = [] if whole else _bases_of(module)
    contents = _state(module, without={name for base in bases for name in base["checksums"]})
    contents.document |= {"bases": bases} if bases else {}
    contents.arrays["graph"] = np.frombuffer(to_json(graph).encode(), np.uint8)
    return contents


def write_final(module: ModuleState, folder: Path, epoch: int, *, refit: bool) -> None:
    """Writes a run's final.fei, with the epoch that it stands for and whether it was refitted on all rows."""
    contents = capture(module)
    contents.document["final"] = {"epoch": epoch, "refit": refit}
    checkpoint.write(folder / checkpoint.FINAL, contents)


def _bases_of(module: ModuleState) -> list[dict[str, Any]]:
    """The `source` of each base model, with the `checksums` of the frozen parameters that still have its values."""
    binding, bases = module.binding, dict[str, dict[str, Any]]()
    for name, param in binding.parameters.items():
        if param.kind is Kind.FIXED and (text := binding.graph.variable(name).attrs.get(BASE)):
            source, original = json.loads(text)
            if _checksum_of(param.buffer) == original:
                bases.setdefault(str(source), {"source": source, "checksums": {}})["checksums"][name] = original
    return list(bases.values())


def _checksum_of(buffer: Buffer) -> str:
    if _CHECKSUMS.get(buffer, (None,))[0] != buffer.version:
        _CHECKSUMS[buffer] = buffer.version, checksum(buffer.stored())
    return _CHECKSUMS[buffer][1]


@contextlib.contextmanager
def rollback_on_error(module: ModuleState) -> Iterator[None]:
    """Snapshots what a training step can change, and restores it if the block raises."""
    with module.binding.lock:
        frozen = {name for name, param in module.binding.parameters.items() if param.kind is Kind.FIXED}
        before, optimizer = copy.deepcopy(_state(module, without=frozen)), module.optimizer
        try:
            yield
        except Exception:
            restore(module, before, before.group("param"))
            module.updater.optimizer = optimizer
            raise


def _state(module: ModuleState, without: Container[str]) -> Contents:
    binding, updater, inputs = module.binding, module.updater, module.binding.inputs
    contents = Contents()
    contents.add(
        "param", {name: param.buffer.stored() for name, param in binding.parameters.items() if name not in without}
    )
    contents.add("slot", {f"{slot}/{name}": buffer.view() for (name, slot), buffer in updater.slots.items()})
    contents.add("average", {name: buffer.view() for name, buffer in updater.average.current().items()})
    if module.steps.gradient_state == "summing":
        rows = {name: gradient.rows() for name, gradient in module.steps.sparse.items()}
        dense = {name: param.gradient_buffer.view() for name, param in binding.trained.items() if name not in rows}
        contents.add("gradient", dense | {name: values for name, (_, values) in rows.items()})
        contents.add("gradient_ids", {name: ids for name, (ids, _) in rows.items()})
    contents.document = {
        "data": {name: inputs.shapes.get(name) for name in inputs.data},
        "labels": {name: inputs.shapes.get(name) for name in inputs.labels},
        "fixed": sorted(binding.fixed),
        "freeze_statistics": bool(binding.freeze_statistics),
        "random": {"seed": binding.seed, "draws": binding.rng_steps},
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
            "average_total": updater.average.total,
        },
    }
    return contents


def read(path: PathLike) -> Contents:
    """Reads the checkpoint of a single module."""
    contents = checkpoint.read(path)
    if "graph" not in contents.arrays:
        raise CheckpointError(f"{path} holds several modules. Open it with fei.Session.")
    return contents


def arguments(contents: Contents, moved_to: PathLike | None = None) -> dict[str, Any]:
    """Returns the constructor arguments of the saved module. `moved_to` is where its base model is now."""
    graph, saved = dict(from_json(contents.arrays["graph"].tobytes())), contents.document
    params = contents.group("param")
    for base in saved.get("bases", ()):
        net = load_base(base["source"], base["checksums"], moved_to)
        params = {name: net.params[name] for name in base["checksums"]} | params
        assert net.base is not None
        base["source"], variables = net.base.source, Graph(graph.values())  # later checkpoints name any new place
        for name in base["checksums"]:
            variables.variable(name).attrs[BASE] = json.dumps([net.base.source, net.base.checksum_of(name)])
    return {
        "loss": graph.pop("loss", None),
        "outputs": {name.removeprefix("output/"): symbol for name, symbol in graph.items()},
        "params": params,
        "seed": saved["random"]["seed"],
        **{key: saved[key] for key in ("data", "labels", "fixed", "freeze_statistics")},
    }


def inference_arguments(contents: Contents) -> dict[str, Any]:
    """Like `arguments`, but with the averaged weights if the checkpoint has them."""
    saved = arguments(contents)
    return saved | {"params": saved["params"] | contents.group("average")}


def matching_params(module: ModuleState, contents: Contents, source: object, ignore: Patterns = ()) -> dict[str, Array]:
    """Returns the saved parameters, or raises one error that lists every difference from the module's.

    A base model's weights are left out where the module already has them, so resuming does not read the base again.
    """
    saved, parameters, bases = contents.group("param"), module.binding.parameters, contents.document.get("bases", ())
    names = dict.fromkeys([*parameters, *saved, *(name for base in bases for name in base["checksums"])])
    ignored = {name for pattern in as_list(ignore) for name in match(pattern, names, "ignore")}
    for base in bases:
        checksums = {name: value for name, value in base["checksums"].items() if name not in ignored}
        ignored |= {
            x for x in checksums.keys() & parameters.keys() if _checksum_of(parameters[x].buffer) == checksums[x]
        }
        if needed := {name: value for name, value in checksums.items() if name not in ignored}:
            values = load_base(base["source"], needed).params
            saved |= {name: values[name] for name in needed}
    saved = {name: value for name, value in saved.items() if name not in ignored}
    shapes = {name: param.buffer.type.shape for name, param in parameters.items() if name not in ignored}
    problems = {
        "missing from the checkpoint": [name for name in shapes if name not in saved],
        "extra in the checkpoint": [name for name in saved if name not in shapes],
        "mismatched": [
            f"{name} is {value.shape} there and {shapes[name]} here"
            for name, value in saved.items()
            if shapes.get(name, value.shape) != value.shape
        ],
    }
    if lines := [f"\n  {problem}: {abbreviate(names, 20)}" for problem, names in problems.items() if names]:
        advice = "\nTo take only the values that fit, use load_params with patterns to ignore."
        raise CheckpointError(f"{source} does not fit this model.{''.join(lines)}{advice}")
    return saved


def restore(module: ModuleState, contents: Contents, params: Mapping[str, Array]) -> None:
    """Restores a module from a checkpoint, given the result of `matching_params`."""
    binding, updater, saved = module.binding, module.updater, contents.document
    state, gradients = saved["optimizer"], contents.group("gradient")
    with binding.lock:
        module.set_params(params)
        binding.seed, binding.rng_steps = saved["random"]["seed"], dict(saved["random"]["draws"])
        module.preprocessing, module.scores = saved["preprocessing"], dict(saved["scores"])
        updater.optimizer = state["settings"] and optim.rebuild(state["settings"])
        updater.kind, updater.count, updater.skipped = state["kind"], state["count"], dict(state["skipped"])
        updater.num_updates, updater.last_lr = state["num_updates"], state["last_lr"]
        slots = [(name, slot) for name, slot in state["slots"]]
        if slots != list(updater.slots):
            binding.clear_step_cache()  # compiled steps are bound to the old buffers
            updater.slots = {(name, slot): binding.parameters[name].buffer.new_like() for name, slot in slots}
        for (name, slot), buffer in updater.slots.items():
            buffer.write(contents.arrays[f"slot/{slot}/{name}"])
        updater.average.restore(state.get("average_total", 0.0), contents.group("average"))
        is_summing = bool(gradients) and gradients.keys() == binding.trained.keys()
        module.steps.gradient_state = "summing" if is_summing else "missing"
        for name in gradients if is_summing else ():
            buffer, ids = binding.trained[name].gradient_buffer, contents.arrays.get(f"gradient_ids/{name}")
            if ids is None:
                buffer.write(gradients[name])
                continue
            sparse = module.steps.sparse.get(name) or SparseGradient(buffer)
            sparse.parts = [Rows(ids.copy(), gradients[name].astype(buffer.type.dtype))]
            if sparse is not buffer:  # this module's embedding is dense
                buffer.write(sparse.view())
