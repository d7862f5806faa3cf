"""Reads from the graph what each output holds, and what the loss compares it with."""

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
    """What is known about one output. None means that the graph does not say."""

    from_logits: bool | None = None
    multilabel: bool | None = None  # whether each element is a yes or no of its own
    class_axis: int = -1
    label: str | None = None
    ignore_label: int | None = None
    target: Symbol | None = None  # what the loss compares it with, where that is not simply the label
    row_weights: Symbol | None = None
    # What happens to the output on its way to the loss.
    transposed: tuple[int, ...] | None = None
    reshaped: bool = False

    @property
    def is_scored(self) -> bool:
        """Whether a loss compares this output with something."""
        return self.label is not None or self.target is not None


def analyze_outputs(
    outputs: Mapping[str, Symbol], loss: Symbol | None, labels: Mapping[str, Symbol]
) -> dict[str, OutputInfo]:
    """A head for every output."""
    infos = {name: _read_output(output) for name, output in outputs.items()}
    losses = [node for node in walk([] if loss is None else [loss]) if isinstance(node.op, Loss)]
    found = {node: _labels_behind(node.inputs[1:2], labels) for node in losses}
    # A label that no built-in loss reads belongs to a hand-written one, and may be any output's true answer.
    all_claimed = len(_labels_behind([x for node in losses for x in node.inputs[1:]], labels)) == len(labels)
    # Of several losses on one output, as in distillation, the one with a real label comes first.
    for node in sorted(losses, key=lambda node: (not found[node], isinstance(node.op, KLDivergence))):
        label = found[node][0] if len(found[node]) == 1 else None
        target = None if label and labels[label] is node.inputs[1] else node.inputs[1]
        for name, output in outputs.items():
            if not infos[name].is_scored and (found[node] or all_claimed):
                infos[name] = _read_loss(infos[name], output, node, label, target)
    return infos


def _labels_behind(symbols: Iterable[Symbol], labels: Mapping[str, Symbol]) -> list[str]:
    nodes = set(walk(symbols))
    return [name for name, label in labels.items() if label.node in nodes]


def _unshaped(x: Symbol) -> Symbol:
    while isinstance(x.node.op, Reshape | Flatten | Identity):
        x = x.node.inputs[0]
    return x


def _read_output(output: Symbol) -> OutputInfo:
    source = _unshaped(output)
    op = source.node.op
    if isinstance(op, Softmax | LogSoftmax):
        return OutputInfo(isinstance(op, LogSoftmax), False, op.axis if source is output else -1)
    return OutputInfo(False, True) if isinstance(op, Sigmoid) else OutputInfo()


def _read_loss(info: OutputInfo, output: Symbol, loss: Node, label: str | None, target: Symbol | None) -> OutputInfo:
    op, prediction = loss.op, loss.inputs[0]
    on_logits = isinstance(op, SoftmaxCrossEntropy | SigmoidCrossEntropy | KLDivergence)
    same = [_unshaped(output)]
    if on_logits and isinstance(same[0].node.op, Softmax | LogSoftmax | Sigmoid):
        same.append(_unshaped(same[0].node.inputs[0]))
    source, ignored = _unshaped(prediction), getattr(op, "ignore_label", None)

    if any(x is source for x in same):
        transposed = None
    elif isinstance(source.node.op, Transpose) and any(x is source.node.inputs[0] for x in (output, *same[1:])):
        transposed = tuple(source.node.op.axes or ())
    elif any(x is prediction for x in output.node.inputs[:1]) and not isinstance(output.node.op, Loss):
        # One step on from the prediction, as an argmax or a change of units is. Only the label carries over.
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
        reshaped=output is not prediction and (source is not prediction or same[0] is not output),
    )
