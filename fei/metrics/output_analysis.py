"""Infers from the graph what each output holds, and what the loss compares it with."""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fei.graph.core import Node, Symbol, walk
from fei.ops.base.elementwise import Identity
from fei.ops.base.reshape import Flatten, Reshape, Transpose
from fei.ops.nn.activation import LogSoftmax, Sigmoid, Softmax
from fei.ops.nn.losses import KLDivergence, Loss, SigmoidCrossEntropy, SoftmaxCrossEntropy


@dataclass(frozen=True, eq=False)
class OutputInfo:
    """What the graph shows about one output. None means unknown.

    Attributes:
        from_logits: Whether it holds logits or probabilities.
        multilabel: Whether each element is a separate binary prediction. None for a regression, too.
        class_axis: The axis of the classes.
        label: The name of the label that the loss compares it with.
        ignore_label: The label value that the loss skips.
        target: What the loss compares it with, if that is not the label itself.
        row_weights: The loss's per-sample weights.
        transposed: The axes of a transpose between the output and the loss; () reverses them.
        reshaped: Whether there is a reshape between the output and the loss.
    """

    from_logits: bool | None = None
    multilabel: bool | None = None
    class_axis: int = -1
    label: str | None = None
    ignore_label: int | None = None
    target: Symbol | None = None
    row_weights: Symbol | None = None
    transposed: tuple[int, ...] | None = None
    reshaped: bool = False

    @property
    def is_scored(self) -> bool:
        """Whether a loss compares this output with something."""
        return self.label is not None or self.target is not None


def analyze_outputs(
    outputs: Mapping[str, Symbol], loss: Symbol | None, labels: Mapping[str, Symbol]
) -> dict[str, OutputInfo]:
    """Returns an `OutputInfo` for each output, by name."""
    infos = {name: _analyze_activation(output) for name, output in outputs.items()}
    losses = [node for node in walk([] if loss is None else [loss]) if isinstance(node.op, Loss)]
    loss_labels = {node: _upstream_labels(node.inputs[1:2], labels) for node in losses}
    # A label that no built-in loss reads belongs to a hand-written loss, and may be the target of any output.
    all_labels_used = len(_upstream_labels([x for node in losses for x in node.inputs[1:]], labels)) == len(labels)
    # Of several losses on one output, as in distillation, the one with a real label comes first.
    for node in sorted(losses, key=lambda node: (not loss_labels[node], isinstance(node.op, KLDivergence))):
        label = loss_labels[node][0] if len(loss_labels[node]) == 1 else None
        target = None if label and labels[label] is node.inputs[1] else node.inputs[1]
        for name, output in outputs.items():
            if not infos[name].is_scored and (loss_labels[node] or all_labels_used):
                infos[name] = _analyze_loss(infos[name], output, node, label, target)
    return infos


def _upstream_labels(symbols: Iterable[Symbol], labels: Mapping[str, Symbol]) -> list[str]:
    nodes = set(walk(symbols))
    return [name for name, label in labels.items() if label.node in nodes]


def _skip_reshapes(x: Symbol) -> Symbol:
    while isinstance(x.node.op, Reshape | Flatten | Identity):
        x = x.node.inputs[0]
    return x


def _analyze_activation(output: Symbol) -> OutputInfo:
    """Returns what a final softmax, log-softmax or sigmoid shows about an output."""
    source = _skip_reshapes(output)
    op = source.node.op
    if isinstance(op, Softmax | LogSoftmax):
        return OutputInfo(isinstance(op, LogSoftmax), False, op.axis if source is output else -1)
    return OutputInfo(False, True) if isinstance(op, Sigmoid) else OutputInfo()


def _analyze_loss(info: OutputInfo, output: Symbol, loss: Node, label: str | None, target: Symbol | None) -> OutputInfo:
    """Returns `info`, extended with what one loss node shows about an output."""
    op, prediction = loss.op, loss.inputs[0]
    on_logits = isinstance(op, SoftmaxCrossEntropy | SigmoidCrossEntropy | KLDivergence)
    aliases = [_skip_reshapes(output)]
    if on_logits and isinstance(aliases[0].node.op, Softmax | LogSoftmax | Sigmoid):
        aliases.append(_skip_reshapes(aliases[0].node.inputs[0]))
    source, ignored = _skip_reshapes(prediction), getattr(op, "ignore_label", None)

    if any(x is source for x in aliases):
        transposed = None
    elif isinstance(source.node.op, Transpose) and any(x is source.node.inputs[0] for x in (output, *aliases[1:])):
        transposed = tuple(source.node.op.axes or ())
    elif any(x is prediction for x in output.node.inputs[:1]) and not isinstance(output.node.op, Loss):
        # The output is one operator after the prediction, such as an argmax or a scaling. Only the label applies.
        return dataclasses.replace(info, label=label, ignore_label=ignored)
    else:
        return info

    weights = dict(zip(getattr(op, "weights", ()), loss.inputs[2:], strict=False))
    return OutputInfo(
        from_logits=True if on_logits and info.from_logits is None else info.from_logits,
        multilabel=isinstance(op, SigmoidCrossEntropy) if on_logits else None,
        label=label,
        ignore_label=ignored,
        target=target,
        row_weights=weights.get("row_weights"),
        transposed=transposed,
        reshaped=output is not prediction and (source is not prediction or aliases[0] is not output),
    )
