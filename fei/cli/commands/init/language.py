"""`fei init --from` a language model: writes the config that tunes it with LoRA on chats or on plain text."""

import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fei import data
from fei.cli.commands.init.backbone import LANGUAGE_MODEL, Backbone
from fei.cli.commands.init.column_inference import InferredArguments
from fei.cli.commands.init.recipe import one_digit
from fei.cli.commands.init.templates import HEADING, VAL_FRACTION, comment, indented, source_lines, split_lines, value
from fei.cli.commands.init.user_data import Findings, check_sample_count, relative
from fei.cli.terminal import pluralize
from fei.data.chat_format import is_language_model
from fei.data.next_tokens import NextTokenDataset
from fei.data.tables import json_lines
from fei.errors import BadArgument
from fei.formats.lora import adapters_of, lora
from fei.graph.graph import Graph
from fei.hub import Repository

_BYTES = {"float32": 4, "int8": 1, "int4": 0.7}  # for one weight, with the scales and the 8-bit embeddings
_WEIGHT_BYTES = 100 << 20  # the most precise form that fits in this is chosen
_RECOMPUTE_FROM = 10_000_000  # parameters. A smaller model's activations take little.
_BATCH_TOKENS, _UPDATE_ROWS = 1024, 4
_WHOLE_ROWS = 0.95  # the share of long rows that `max_length` should leave uncut
_UPDATES, _MOST_EPOCHS = 200, 5
_HELD_OUT_ROWS = 200  # are enough to compare epochs
_ROWS_FOR_RANK_16 = 5000


class Choice(NamedTuple):
    """A setting's value, and why."""

    value: Any
    reason: str


def holds_chats(path: Path, encoding: str | None) -> bool:
    """Whether a file's first row is one that `chats` reads."""
    if path.is_dir() or path.suffix.lower() not in json_lines.SUFFIXES:
        return False
    _, row = next(json_lines.read_objects(path, encoding), (0, {}))
    return isinstance(row.get("messages"), list) or row.keys() >= {"prompt", "completion"}


def names_language_model(name: str) -> bool:
    """Whether `--from` names a pretrained language model. No weights are read."""
    return not name.lower().endswith(".onnx") and is_language_model(Repository(name).json("config.json") or {})


def for_language_model(path: Path, out: Path, name: str, inferred: InferredArguments) -> tuple[str, Findings]:
    """The config, and the choices to print. The source is `texts` if `inferred` names a text column."""
    backbone, source = Backbone(name, out), "texts" if "text" in inferred.arguments else "chats"
    if "logits" not in backbone.net.outputs or not (backbone.file or is_language_model(backbone.net)):
        raise BadArgument(f"{path} holds chats, but {name} is not a language model. Try --from {LANGUAGE_MODEL}")
    tokenizer, arguments, reason = backbone.tokenizer()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*max_length")  # which is not chosen yet
        dataset = data.SOURCES.find(source)(path, **inferred.arguments, tokenizer=tokenizer)
    assert isinstance(dataset, NextTokenDataset)
    check_sample_count(path, dataset.rows)
    findings = [("data", f"{pluralize(dataset.rows, 'row')} of up to {dataset.needed.max():,} tokens")]
    if source == "texts":
        findings.append(("text", "\n".join([str(inferred.arguments["text"]), *inferred.reasons.get("text", [])])))
    for key, given in arguments.items():
        inferred.choose(key, given, reason)

    share = min(VAL_FRACTION, one_digit(_HELD_OUT_ROWS / dataset.rows))
    rows = dataset.rows - round(dataset.rows * share)
    length = _max_length(dataset)
    inferred.choose("max_length", *length)
    batch_size = max(1, min(_UPDATE_ROWS, _BATCH_TOKENS // length.value))
    accumulate = _UPDATE_ROWS // batch_size
    per_epoch = math.ceil(math.ceil(rows / batch_size) / accumulate)
    epochs = min(_MOST_EPOCHS, math.ceil(_UPDATES / per_epoch))
    updates = epochs * per_epoch

    shapes = {key: array.shape for key, array in backbone.net.params.items()}
    parameters = sum(map(math.prod, shapes.values()))
    adapters = adapters_of(Graph(lora(backbone.net).outputs.values()))
    endings = (f"*.{x.layer.rpartition('.')[2]}" if "." in x.layer else x.layer for x in adapters)
    targets = list(dict.fromkeys(endings))
    if backbone.file or len(adapters_of(Graph(lora(backbone.net, targets=targets).outputs.values()))) > len(adapters):
        targets = []  # no short list names just these layers
    rank = 8 if rows < _ROWS_FOR_RANK_16 else 16
    width = shapes[adapters[0].weight][0 if adapters[0].is_transposed else 1]
    lr = one_digit(min(2e-3, 0.5 / width))  # Adam's steps add up over a layer's inputs
    stored = {} if backbone.file else {"weights": _weights(parameters), "recompute": _recompute(parameters)}

    lora_reason = f"Only small adapters on the attention projections train. Rank {rank} suits {pluralize(rows, 'row')}."
    batch_reason = f"Memory grows with a batch's tokens, so it has at most {max(_BATCH_TOKENS, length.value):,}."
    rate_reason = f"A wider model needs a lower one, and this is {width} wide. It warms up, then falls along a cosine."
    epochs_reason = f"That is {pluralize(updates, 'update')}. Many passes over the same rows are learnt by heart."
    cosine = f"cosine: {{lr: {lr:g}, steps: {updates}, floor: {lr / 10:.1g}}}"
    data_lines = ["train:", f"  {source}:", *indented(source_lines(relative(path, out), inferred), 4)]
    data_lines += split_lines(share, has_classes=False)
    data_lines += [*comment(batch_reason), f"batch_size: {batch_size}"]
    model = ["from:", f"  {backbone.origin}"]
    for key, choice in stored.items():
        model += indented([*comment(choice.reason), f"{key}: {value(choice.value)}"], 2)
    listed = f", targets: {value(targets)}" if targets else ""
    model += [*comment(lora_reason), f"lora: {{rank: {rank}, alpha: {2 * rank}{listed}}}"]
    model += ["loss: softmax_cross_entropy  # of the next token, where it counts"]
    train = [
        *comment(f"The rate. {rate_reason} Its `steps` count the updates of all epochs: change both together."),
        "optimizer:",
        f"  adam: {{lr: {{warmup: {{steps: {max(1, updates // 20)}, lr: {{{cosine}}}}}}}, clip_norm: 1}}",
        *([f"accumulate: {accumulate}  # batches in one update"] if accumulate > 1 else []),
        *comment(f"Passes over the training data. {epochs_reason}"),
        f"epochs: {epochs}",
        "seed: 0  # decides the split, the order and the adapters' start",
    ]
    lines = [HEADING]
    lines += ["data:", *indented(data_lines, 2), "", "model:", *indented(model, 2), "", "train:", *indented(train, 2)]
    return "\n".join(lines) + "\n", [
        *findings,
        ("max_length", f"{length.value}\n{length.reason}"),
        ("model", f"{name}, {parameters:,} parameters"),
        *((key, f"{value(choice.value)}\n{choice.reason}") for key, choice in stored.items()),
        ("lora", f"rank {rank}, alpha {2 * rank}, on {pluralize(len(adapters), 'layer')}\n{lora_reason}"),
        ("batch", f"{pluralize(batch_size, 'row')}{f', {accumulate} to an update' * (accumulate > 1)}\n{batch_reason}"),
        ("rate", f"{lr:g}\n{rate_reason}"),
        ("epochs", f"{epochs}\n{epochs_reason}"),
    ]


def _max_length(dataset: NextTokenDataset) -> Choice:
    """Room for every row if that leaves the batch its size, and else for most rows."""
    usual = np.quantile(dataset.needed, _WHOLE_ROWS, method="higher")
    wanted = max(usual, min(dataset.needed.max(), _BATCH_TOKENS // _UPDATE_ROWS))
    length = min(32 * math.ceil(wanted / 32), _BATCH_TOKENS, dataset.preprocessing["max_length"])
    if not (cut := int((dataset.needed > length).sum())):
        return Choice(length, "Every row fits.")
    return Choice(length, f"It cuts off the end of {cut:,} of {dataset.rows:,} rows. A longer limit takes more memory.")


def _weights(parameters: int) -> Choice:
    form = next((form for form, size in _BYTES.items() if parameters * size <= _WEIGHT_BYTES), "int4")
    sizes = ", ".join(f"{parameters * size / 2**20:,.0f} MiB in {name}" for name, size in _BYTES.items())
    if form == "float32":
        return Choice(form, "The model is small enough to stay exact.")
    return Choice(form, f"The frozen weights take about {sizes}. Fewer bits lose some accuracy.")


def _recompute(parameters: int) -> Choice:
    if parameters < _RECOMPUTE_FROM:
        return Choice(False, "The model is small, so its activations are kept.")
    return Choice(True, "Each block runs again in the backward pass, which is slower but keeps few activations.")
