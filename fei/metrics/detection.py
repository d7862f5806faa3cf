"""Mean average precision, for object detection."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fei.errors import BadInput, ShapeError
from fei.graph.naming import user_line
from fei.graph.types import Array
from fei.graph.validation import check_number
from fei.metrics.base import METRICS, Metric


@METRICS.register("mean_average_precision")
@dataclass(frozen=True)
class MeanAveragePrecision(Metric):
    """The mean over classes of the area under the precision-recall curve of detections. It is logged as `map`.

    The prediction is (batch, n, 6): x1, y1, x2, y2, class and score. The label is (batch, m, 5): x1, y1, x2, y2 and
    class. In both, a negative class marks padding. The arguments of `Metric` also apply, except `ignore_label`.

    It follows Pascal VOC from 2010 on. A detection belongs to the object of its class that it overlaps most, and only
    an object's highest-scoring detection is right. The interpolation uses all points: the precision at each recall is
    the highest at that recall or above. Equal scores make one point. The mean is over the classes that have an
    object, and is NaN if there are none.

    Args:
        iou: The least intersection over union of a right detection with its object.

    Example:
        >>> metric = fei.metrics.MeanAveragePrecision(0.5)
        >>> detections = np.array([[[5, 5, 9, 9, 0, 0.9], [0, 0, 4, 3, 0, 0.8]]])
        >>> metric.result(metric.measure(detections, np.array([[[0, 0, 4, 4, 0]]])))
        0.5
    """

    default_name = "map"
    iou: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self.iou, "iou", 0, 1)

    @property
    def keeps_rows(self) -> bool:
        return True

    def measure(self, prediction: Array, label: Array) -> Any:
        if prediction.shape[2:] != (6,) or label.shape[2:] != (5,) or len(prediction) != len(label):
            message = "needs detections of the shape (batch, n, 6) and objects of the shape (batch, m, 5)"
            raise ShapeError(f"{self.title} {message}, not {prediction.shape} and {label.shape}.", location=user_line())
        for classes in (prediction[..., 4], label[..., 4]):
            if len(odd := classes[(classes != np.floor(classes)) & ~(classes < 0)]):
                message = f"{self.title} needs a class id after each box, not {odd[0]}. A score comes after the class."
                raise BadInput(message, location=user_line())
        hits = np.zeros(prediction.shape[:2], bool)
        for is_hit, detections, objects in zip(hits, prediction, label, strict=True):
            if len(objects := objects[objects[:, 4] >= 0]):
                order = np.argsort(-detections[:, 5].astype(np.float64), kind="stable")
                ious = np.where(detections[order, 4:5] == objects[:, 4], _iou(detections[order], objects), 0)
                close = np.flatnonzero((ious.max(1) >= self.iou) & (ious.max(1) > 0))
                _, first = np.unique(ious.argmax(1)[close], return_index=True)
                is_hit[order[close[first]]] = True
        is_real = prediction[..., 4] >= 0
        return prediction[is_real][:, 4:], hits[is_real], label[..., 4][label[..., 4] >= 0]

    def result(self, totals: Any) -> float:
        (classes, scores), hits, objects = totals[0].T, totals[1], totals[2]
        areas = [
            _average_precision(scores[classes == kind], hits[classes == kind], count)
            for kind, count in zip(*np.unique(objects, return_counts=True), strict=True)
        ]
        return float(np.mean(areas)) if areas and not np.isnan(scores).any() else float("nan")


def _iou(a: Array, b: Array) -> Array:
    """The intersection over union of each box in a with each in b."""

    def area(low: Array, high: Array) -> Any:
        return np.maximum(high - low, 0).prod(-1)

    a, b = a[:, None, :4].astype(np.float64), b[:, :4].astype(np.float64)
    shared = area(np.maximum(a[..., :2], b[:, :2]), np.minimum(a[..., 2:], b[:, 2:]))
    union = area(a[..., :2], a[..., 2:]) + area(b[:, :2], b[:, 2:]) - shared
    ious: Array = shared / np.where(union == 0, 1, union)
    return ious


def _average_precision(scores: Array, hits: Array, objects: int) -> float:
    """The interpolated area for one class. It does not depend on the order of the detections."""
    _, level, detections = np.unique(-scores.astype(np.float64), return_inverse=True, return_counts=True)
    found = np.bincount(level, hits)
    precision = found.cumsum() / detections.cumsum()
    return float(found @ np.maximum.accumulate(precision[::-1])[::-1] / objects)
