"""Detection: the overlap of boxes, non-maximum suppression and RoIAlign."""

from typing import Literal

from fei import sym
from fei.errors import ShapeError
from fei.formats.from_mxnet.converters.layers import integer_ids
from fei.formats.from_mxnet.converters.registry import Ints, converts
from fei.graph.core import Symbol
from fei.graph.validation import check_number
from fei.ops.base.size import length, lengths, product
from fei.ops.nn.boxes import suppress

Format = Literal["corner", "center"]


def _converted(boxes: Symbol, source: Format, target: Format = "corner") -> Symbol:
    """Convert between x1, y1, x2, y2 and the centre followed by the width and the height."""
    if source == target:
        return boxes
    a, b = boxes[..., :2], boxes[..., 2:]
    return sym.concatenate([a - b / 2, a + b / 2] if target == "corner" else [(a + b) / 2, b - a], -1)


@converts("_contrib_box_iou")
def box_iou(a: Symbol, b: Symbol, *, format: Format = "corner") -> Symbol:
    """Pairs every box in a with every box in b, whatever their leading axes. MXNet gives it no gradient."""
    if any(boxes.ndim < 2 or boxes.shape[-1] != 4 for boxes in (a, b)):
        raise ShapeError("boxes need the shape (..., count, 4)")
    flat = [_converted(sym.reshape(boxes, [product(lengths(boxes)[:-1]), 4]), format) for boxes in (a, b)]
    return sym.reshape(sym.stop_gradient(sym.box_iou(*flat)), [*lengths(a)[:-1], *lengths(b)[:-1]])


@converts("_contrib_box_nms _contrib_box_non_maximum_suppression")
def box_nms(
    records: Symbol,
    *,
    overlap_thresh: float = 0.5,
    valid_thresh: float = 0,
    topk: int = -1,
    coord_start: int = 2,
    score_index: int = 1,
    id_index: int = -1,
    background_id: int = -1,
    force_suppress: bool = False,
    in_format: Format = "corner",
    out_format: Format = "corner",
) -> Symbol:
    """Moves the surviving records, (..., n, fields), to the front in order of score, and fills the rest with -1."""
    end = coord_start + 4
    if records.ndim < 2 or min(coord_start, score_index) < 0 or records[..., coord_start:end].shape[-1] != 4:
        raise ShapeError("it needs records of the shape (..., count, fields), with a score and four coordinates")
    if topk == 0:
        return records
    scores, classes = records[..., score_index], None
    if id_index >= 0:
        scores = sym.where(records[..., id_index] == background_id, float("-inf"), scores)
        classes = None if force_suppress else records[..., id_index]
    boxes, top = _converted(records[..., coord_start:end], in_format), topk if topk > 0 else None
    threshold = min(check_number(overlap_thresh, "overlap_thresh", 0), 1)
    kept = suppress(boxes, scores, threshold, length(records, -2), classes, top, valid_thresh)[..., None]
    records = sym.where(kept >= 0, sym.take_along_axis(records, kept, -2), -1)
    if in_format == out_format:
        return records
    # MXNet takes any box that starts with a negative number for a filler, and leaves it unconverted.
    boxes = records[..., coord_start:end]
    converted = sym.where(boxes[..., :1] < 0, boxes, _converted(boxes, in_format, out_format))
    return sym.concatenate([records[..., :coord_start], converted, records[..., end:]], -1)


@converts("_contrib_ROIAlign")
def roi_align(
    x: Symbol,
    rois: Symbol,
    *,
    pooled_size: Ints,
    spatial_scale: float,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Symbol:
    """Each of `rois` is its picture's index and a box. A negative index gives zeros."""
    if rois.ndim != 2 or rois.shape[1] != 5:
        raise ShapeError("the regions need the shape (count, 5)")
    rows, boxes, (height, width) = integer_ids(rois[:, 0]), rois[:, 1:], pooled_size
    y = sym.roi_align(
        x, boxes, sym.maximum(rows, 0), pooled_size, scale=spatial_scale, sampling_ratio=sample_ratio, aligned=aligned
    )
    if position_sensitive:  # each bin has its own channels
        bins = height * width
        outer = [length(y, 0), length(y, 1) // bins]
        y = sym.reshape(sym.reshape(y, [*outer, bins * bins])[..., :: bins + 1], [*outer, height, width])
    return sym.where((rows >= 0)[:, None, None, None], y, 0)
