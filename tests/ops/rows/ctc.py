import itertools

import numpy as np

from fei import sym
from tests.ops.rows.losses import log_softmax
from tests.ops.table import Row, normal


def collapsed(path, blank):
    return [kind for kind, _ in itertools.groupby(path) if kind != blank]


def by_enumeration(logits, labels, lengths, label_lengths, blank):
    """Each row's loss, by adding up every path that reads as its label."""
    losses = []
    for scores, label, steps, count in zip(log_softmax(logits), labels, lengths, label_lengths, strict=True):
        paths = itertools.product(range(logits.shape[2]), repeat=steps)
        right = [list(path) for path in paths if collapsed(path, blank) == list(label[:count])]
        losses.append(-np.log(sum(np.exp(scores[range(steps), path].sum()) for path in right)))
    return np.array(losses)


def decoded(logits, lengths, blank):
    rows = [collapsed(scores[:steps].argmax(1), blank) for scores, steps in zip(logits, lengths, strict=True)]
    return np.array([row + [-1] * (logits.shape[1] - len(row)) for row in rows])


ROWS = [
    Row(
        "ctc_loss",
        lambda *inputs: sym.ctc_loss(*inputs, blank=1),
        lambda *inputs: by_enumeration(*inputs, 1).mean(),
        # A repeat, a label that fills its row, an empty label, and an empty row.
        [normal(4, 5, 3), [[2, 2, 0], [0, 2, -1], [1, 77, -1], [0, 0, 0]], [5, 2, 4, 0], [3, 2, 0, 0]],
    ),
    Row(
        "ctc_greedy_decode",
        lambda x, lengths: [sym.ctc_greedy_decode(x), sym.ctc_greedy_decode(x, lengths, blank=-1)],
        lambda x, lengths: [decoded(x, [12] * 4, 0), decoded(x, lengths, 2)],
        [normal(4, 12, 3), [12, 0, 7, 1]],
    ),
]
