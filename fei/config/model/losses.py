"""`model.loss`: one term, or a list of them that are added up."""

import functools
import math
import operator
from typing import Literal

from fei.config.component import name_and_arguments
from fei.config.model.blocks import substituted
from fei.config.model.layer_call import Call
from fei.config.model.layers import Scope
from fei.config.syntax.entry import Entry
from fei.graph.core import Symbol

OPTIONS = ("name", "inputs", "weight")

Task = Literal["classification", "regression"]
_TASKS: dict[str, Task] = {
    "softmax_cross_entropy": "classification",
    "mean_squared_error": "regression",
    "mean_absolute_error": "regression",
    "huber_loss": "regression",
}


def task_of(loss: Entry | None) -> Task | None:
    """What a table's labels must be for this loss, if its terms agree."""
    names = [name_and_arguments(each, "loss")[0] for each in loss.as_items()] if loss else []
    tasks = {_TASKS[name] for name in names if name in _TASKS}
    return tasks.pop() if len(tasks) == 1 else None


def own_layers(loss: Entry | None, layers: Scope) -> list[str]:
    """The terms that just name a layer, as a hand-written loss does."""
    names = [name_and_arguments(each, "loss")[0] for each in loss.as_items()] if loss else []
    return [name for name in names if name in layers.named]


def build_loss(entry: Entry, layers: Scope, outputs: list[Symbol], labels: list[Symbol]) -> Symbol:
    """A term with no `inputs` takes the only output, and one that needs more takes the only label."""
    if not entry.as_items():
        raise entry.error("model.loss needs at least one term.")
    terms = [_term(substituted(each, {}, layers.library.count), layers, outputs, labels) for each in entry.as_items()]
    with entry.blamed():
        return functools.reduce(operator.add, terms)


def _term(entry: Entry, layers: Scope, outputs: list[Symbol], labels: list[Symbol]) -> Symbol:
    kind, written = name_and_arguments(entry, "loss")
    if kind in layers.named:
        Entry(written, entry.location, entry.folder).as_section(f"the loss {kind}", [], ["weight"])
        term = layers.tensor(Entry(kind, entry.location, entry.folder))
    else:
        call = Call(entry, OPTIONS, layers.tensor)
        name = written["name"].as_text("name") if "name" in written else None
        term = call.apply(_inputs(call, written.get("inputs"), layers, outputs, labels), name)
    if not isinstance(term, Symbol):
        raise entry.error(f"{kind} does not give one tensor, so it cannot be a loss.")
    if (weight := written.get("weight")) is None:
        return term
    if isinstance(weight.value, bool) or not isinstance(weight.value, int | float) or not math.isfinite(weight.value):
        raise weight.wrong_type("the weight of a loss", "a number")
    with entry.blamed():
        return weight.value * term


def _inputs(
    call: Call, written: Entry | None, layers: Scope, outputs: list[Symbol], labels: list[Symbol]
) -> list[Symbol]:
    advice = "List the tensors that it compares in `inputs`."
    inputs = [] if written is None else layers.inputs(written)
    wanted = call.open_inputs()
    if not inputs and wanted and wanted[0].name == next(iter(call.parameters), wanted[0].name):
        if len(outputs) > 1:
            names = ", ".join(each.name or each.kind for each in layers.ends())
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
