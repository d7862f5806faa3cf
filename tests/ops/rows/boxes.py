import itertools
import math

import numpy as np

from fei import sym
from tests.ops.table import Row, distinct, integers, normal

# In the image, over each edge, outside it, thinner than a pixel, and inverted.
REGIONS = np.array([[1, 2, 11, 9], [-5, -4, 6, 4], [6, 3, 19, 15], [30, 2, 40, 6], [3, 3, 4, 8], [8, 7, 3, 2]])
PICTURES = np.array([1, 0, 1, 0, 0, 1])


def iou(a, b):
    def area(box):
        return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)

    shared = area([*np.maximum(a, b)[:2], *np.minimum(a, b)[2:]])
    return shared and shared / (area(a) + area(b) - shared)


def greedy(boxes, scores, threshold, max_boxes, classes=None, min_score=None):
    """Non-maximum suppression in one picture."""
    kept = []
    for i in np.argsort(-scores, kind="stable"):
        rivals = [j for j in kept if classes is None or classes[i] == classes[j]]
        is_eligible = not np.isnan(scores[i]) and (min_score is None or scores[i] > min_score)
        if is_eligible and all(iou(boxes[i], boxes[j]) <= threshold for j in rivals):
            kept.append(i)
    return np.array((kept + [-1] * max_boxes)[:max_boxes])


def bilinear(image, y, x):
    _, height, width = image.shape
    if not (-1 <= y <= height and -1 <= x <= width):
        return 0
    y, x = min(max(y, 0), height - 1), min(max(x, 0), width - 1)
    corners = itertools.product({math.floor(y), math.ceil(y)}, {math.floor(x), math.ceil(x)})
    return sum(image[:, i, j] * (1 - abs(y - i)) * (1 - abs(x - j)) for i, j in corners)


def sampled(x, boxes, rows, size, scale=1, sampling_ratio=0, aligned=False):
    """RoIAlign, one sample at a time."""
    y = np.zeros((len(boxes), x.shape[1], *size))
    for n, (box, row) in enumerate(zip(boxes * scale - aligned / 2, rows, strict=True)):
        low, sides = box[[1, 0]], box[[3, 2]] - box[[1, 0]]
        extent = (sides if aligned else np.maximum(sides, 1)) / size
        counts = [sampling_ratio or max(math.ceil(side), 0) for side in extent]
        for cell, sample in itertools.product(np.ndindex(*size), np.ndindex(*counts)):
            place = low + (cell + (np.array(sample) + 0.5) / counts) * extent
            y[n, :, *cell] += bilinear(x[row], *place) / math.prod(counts)
    return y


def aligned(name, **settings):
    return Row(
        name,
        lambda x, boxes, rows: sym.roi_align(x, boxes, rows, (2, 3), **settings),
        lambda x, boxes, rows: sampled(x, boxes, rows, (2, 3), **settings),
        [normal(2, 3, 5, 7), REGIONS, PICTURES],
    )


def crowded(*shape):
    return lambda rng: rng.uniform(0, 3, (*shape, 4)) + np.array([0, 0, 3, 3])


ROWS = [
    Row(
        "nms",
        lambda boxes, scores: sym.nms(boxes, scores, 0.4, max_boxes=9),
        lambda boxes, scores: greedy(boxes, scores, 0.4, 9),
        [crowded(12), distinct(12)],
    ),
    Row(
        "nms by picture and class",
        lambda boxes, scores, classes: sym.nms(boxes, scores, 0.3, max_boxes=5, classes=classes, min_score=-1),
        lambda *arrays: np.stack([greedy(b, s, 0.3, 5, c, -1) for b, s, c in zip(*arrays, strict=True)]),
        [crowded(2, 12), distinct(2, 12), integers(0, 3, 2, 12)],
    ),
    aligned("roi_align", scale=0.5),
    aligned("roi_align with every option", scale=0.5, sampling_ratio=2, aligned=True),
]
