"""Builds `model.loss`: one term, or the weighted sum of several."""

import functools
import math
import operator
from typing import Literal

from fei.config.component import name_and_arguments
from fei.config.model.blocks import substitute
from fei.config.model.layer_call import LayerCall
from fei.config.model.layers import LayerScope
from fei.config.syntax.entry import ConfigEntry
from fei.graph.core import Symbol

OPTIONS = ("name", "inputs", "weight")

Task = Literal["classification", "regression"]
_TASKS: dict[str, Task] = {
    "softmax_cross_entropy": "classification",
    "mean_squared_error": "regression",
    "mean_absolute_error": "regression",
    "huber_loss": "regression",
}


def infer_task(loss: ConfigEntry | None) -> Task | None:
    """The task that the loss implies for a table's labels, or None if its terms disagree."""
    names = [name_and_arguments(term, "loss")[0] for term in loss.as_items()] if loss else []
    tasks = {_TASKS[name] for name in names if name in _TASKS}
    return tasks.pop() if len(tasks) == 1 else None


def loss_layer_names(loss: ConfigEntry | None, layers: LayerScope) -> list[str]:
    """The loss terms that name a layer of the model, as a custom loss does."""
    names = [name_and_arguments(term, "loss")[0] for term in loss.as_items()] if loss else []
    return [name for name in names if name in layers.named]


def build_loss(
    entry: ConfigEntry, layers: LayerScope, outputs: list[Symbol], labels: list[Symbol], ignore_label: int | None
) -> Symbol:
    """Sum the terms. A term's `inputs` default to the only output and label, and its `ignore_label` to the data's."""
    if not entry.as_items():
        raise entry.error("model.loss needs at least one term.")
    terms = [
        _term(substitute(term, {}, layers.library.count), layers, outputs, labels, ignore_label)
        for term in entry.as_items()
    ]
    with entry.locate_errors():
        return functools.reduce(operator.add, terms)


def _term(
    entry: ConfigEntry, layers: LayerScope, outputs: list[Symbol], labels: list[Symbol], ignore_label: int | None
) -> Symbol:
    kind, written = name_and_arguments(entry, "loss")
    if kind in layers.named:
        ConfigEntry(written, entry.location, entry.folder).as_section(f"the loss {kind}", [], ["weight"])
        term = layers.tensor(ConfigEntry(kind, entry.location, entry.folder))
    else:
        call = LayerCall(entry, OPTIONS, layers.tensor)
        if ignore_label is not None and "ignore_label" in call.parameters:
            call.arguments.setdefault("ignore_label", ignore_label)
        name = written["name"].as_str("name") if "name" in written else None
        term = call.apply(_inputs(call, written.get("inputs"), layers, outputs, labels), name)
    if not isinstance(term, Symbol):
        raise entry.error(f"{kind} does not give one tensor, so it cannot be a loss.")
    if (weight := written.get("weight")) is None:
        return term
    if isinstance(weight.value, bool) or not isinstance(weight.value, int | float) or not math.isfinite(weight.value):
        raise weight.wrong_type("the weight of a loss", "a number")
    with entry.locate_errors():
        return weight.value * term


def _inputs(
    call: LayerCall, written: ConfigEntry | None, layers: LayerScope, outputs: list[Symbol], labels: list[Symbol]
) -> list[Symbol]:
    advice = "List the tensors that it compares in `inputs`."
    inputs = [] if written is None else layers.inputs(written)
    wanted = call.open_inputs()
    if not inputs and wanted and wanted[0].name == next(iter(call.parameters), wanted[0].name):
        if len(outputs) > 1:
            names = ", ".join(layer.name or layer.kind for layer in layers.ends())
            ends = f" (nothing takes {names:.200})" if names else ""
            raise call.entry.error(f"the model has {len(outputs)} outputs{ends}, and {call.name} takes one. {advice}")
        inputs = list(outputs)
        if call.inputs_needed() < 2 and not call.written:  # it would train with no label at all
            raise call.entry.error(f"{call.name} cannot be used here: it compares nothing with a label. {advice}")
    if len(inputs) < call.inputs_needed():
        if len(labels) != 1:
            raise call.entry.error(f"the model has {len(labels)} labels, and {call.name} takes one. {advice}")
        inputs += labels
    return inputs
