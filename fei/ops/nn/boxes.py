"""Operators on boxes, which are x1, y1, x2, y2: their overlap, non-maximum suppression and RoIAlign."""

from collections.abc import Sequence

import numpy as np

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Role, Slot, Symbol, function, require
from fei.graph.onnx.emitter import Emitter
from fei.graph.tracer import tracer
from fei.graph.types import BOOL, FLOAT32, INT64, TensorType, agree
from fei.graph.validation import check_int, check_ints, check_number
from fei.ops.base.elementwise import cast, stop_gradient
from fei.ops.base.reshape import broadcast_to, reshape, transpose
from fei.ops.base.size import DimSize, dim_of, length, lengths, product
from fei.ops.math.arithmetic import ceil, floor, maximum, minimum
from fei.ops.math.logic import isfinite, where
from fei.ops.math.matmul import Gemm
from fei.ops.nn.window import per_axis
from fei.ops.tensor.creation import Iota
from fei.ops.tensor.dims import min_dim
from fei.ops.tensor.gather_scatter import checked_ids, take_along_axis
from fei.ops.tensor.slicing import concatenate, slice_axis
from fei.ops.tensor.sorting import argsort, compact

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _area(low: Symbol, high: Symbol) -> Symbol:
    sides = maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]


def _uninverted(boxes: Symbol) -> Symbol:
    """The boxes with each negative width or height made 0."""
    return concatenate([boxes[..., :2], maximum(boxes[..., 2:], boxes[..., :2])], -1)


class BoxIoU(Op, kind="box_iou"):
    operands = "float"

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        if any(boxes.ndim < 2 or boxes.shape[-1] != 4 for boxes in (a, b)):
            raise ShapeError("boxes need the shape (..., count, 4)")
        a_low, a_high, b_low, b_high = a[..., None, :2], a[..., None, 2:], b[..., None, :, :2], b[..., None, :, 2:]
        shared = _area(maximum(a_low, b_low), minimum(a_high, b_high))
        union = _area(a_low, a_high) + _area(b_low, b_high) - shared
        return shared / where(union == 0, 1, union)


class Survivors(Op):
    """Which boxes ONNX's NonMaxSuppression keeps, among (batch, n, 4) that are in descending order of score.

    Only the `eligible` boxes take part, and a box suppresses only those of its own class. It stops after `limit`
    survivors of each class.
    """

    threshold: float

    def infer(self, boxes: Symbol, eligible: Symbol, limit: Symbol, classes: Symbol | None = None) -> TensorType:
        return TensorType(eligible.shape, BOOL)

    def emit(self, onnx: Emitter, boxes: Symbol, eligible: Symbol, limit: Symbol, classes: Symbol | None = None) -> str:
        batch, count = onnx.lengths(eligible)
        takes_part = onnx.node("Unsqueeze", eligible, [1])  # ONNX wants scores of the shape (batch, classes, n)
        if classes is not None:
            distinct = onnx.node("Reshape", onnx.node("Unique", classes), [-1, 1])
            is_member = onnx.node("Equal", onnx.node("Unsqueeze", classes, [1]), distinct)
            takes_part = onnx.node("And", takes_part, is_member)
        # Ranks stand in for the scores, since ONNX leaves the order of equal scores open.
        end = count if isinstance(count, str) else np.array(count)
        ranks = onnx.node("Cast", onnx.node("Range", end, np.array(0), np.array(-1)), to=FLOAT32)
        zero, threshold = np.zeros(1, FLOAT32), np.full(1, self.threshold, FLOAT32)
        scores = onnx.node("Where", takes_part, ranks, zero)
        triples = onnx.node("NonMaxSuppression", boxes, scores, [limit], threshold, zero)
        pairs = onnx.node("Gather", triples, [0, 2], axis=1)  # (picture, box)
        marks = onnx.node("Expand", np.array(1), onnx.node("Shape", pairs, end=1))
        kept = onnx.node("ScatterND", onnx.node("Expand", np.array(0), [batch, count]), pairs, marks)
        return onnx.node("Cast", kept, to=BOOL)


def suppress(
    boxes: Symbol,
    scores: Symbol,
    threshold: float,
    count: DimSize,
    classes: Symbol | None = None,
    top: int | None = None,
    min_score: float | None = None,
) -> Symbol:
    """`nms` inside a rule, for `count` indices. With `top`, only that many of the highest scores are candidates."""
    if boxes.ndim < 2 or boxes.shape[-1] != 4:
        raise ShapeError("boxes need the shape (..., count, 4)")
    if not all(agree(x.shape, boxes.shape[:-1]) for x in (scores, classes) if x is not None):
        raise ShapeError(f"scores and classes need the shape {boxes.shape[:-1]}, with one number for each box")
    *batch, total = lengths(scores)
    if 0 in scores.shape:
        return broadcast_to(-1, [*batch, count])
    flat = [product(batch), total]
    scores, boxes = reshape(stop_gradient(scores), flat), reshape(cast(stop_gradient(boxes), FLOAT32), [*flat, 4])
    order = slice_axis(argsort(-scores), 1, 0, total if top is None else min_dim(total, top))
    scores, boxes = take_along_axis(scores, order), take_along_axis(boxes, order[..., None], 1)
    # ONNX would swap the corners of an inverted box, which `box_iou` takes as empty.
    boxes = _uninverted(boxes)
    eligible = scores >= -np.inf if min_score is None else scores > min_score
    ids = [] if classes is None else [take_along_axis(reshape(cast(stop_gradient(classes), INT64), flat), order)]
    return reshape(compact(order, Survivors(threshold)(boxes, eligible, count, *ids), count), [*batch, count])


class NonMaxSuppression(Op, kind="nms"):
    threshold: float
    max_boxes: int
    min_score: float | None = None
    operands, promoted = "float", slice(2)
    slots = (None, None, Slot("classes", Role.INDEX))

    def accepts(self, count: int) -> bool:
        return count in (2, 3)

    def expand(self, boxes: Symbol, scores: Symbol, classes: Symbol | None = None) -> Symbol:
        return suppress(boxes, scores, self.threshold, self.max_boxes, classes, min_score=self.min_score)


class RoiSampling(Op):
    """Base class for RoIAlign and its VJP, on channels-last images. The boxes are in the images' pixels.

    A box is cut into `size` bins. Each is the mean of `ratio` by `ratio` bilinear samples, or for a ratio of 0, of the
    fewest samples that are at most a pixel apart.
    """

    size: tuple[int, int]
    ratio: int
    aligned: bool


class RoiPool(RoiSampling):
    """RoIAlign from (batch, height, width, channels) to (boxes, *size, channels)."""

    def infer(self, x: Symbol, boxes: Symbol, rows: Symbol) -> TensorType:
        return TensorType((boxes.shape[0], *self.size, x.shape[3]), x.dtype)

    def emit(self, onnx: Emitter, x: Symbol, boxes: Symbol, rows: Symbol) -> str:
        settings = {"output_height": self.size[0], "output_width": self.size[1], "sampling_ratio": self.ratio}
        mode = "half_pixel" if self.aligned else "output_half_pixel"
        images = onnx.node("Transpose", x, perm=_CHANNELS_FIRST)
        pooled = onnx.node("RoiAlign", images, boxes, rows, coordinate_transformation_mode=mode, **settings)
        return onnx.node("Transpose", pooled, perm=_CHANNELS_LAST)

    def gradient(self, dy: Symbol, y: Symbol, x: Symbol, boxes: Symbol, rows: Symbol) -> Symbol:
        return RoiPoolGrad(self.size, self.ratio, self.aligned)(dy, boxes, rows, *lengths(x)[:3])


class RoiPoolGrad(RoiSampling):
    """The transpose of `RoiPool`. ONNX has none, but the sampling is separable, so it decomposes into two GEMMs."""

    def infer(self, dy: Symbol, boxes: Symbol, rows: Symbol, *sizes: Symbol) -> TensorType:
        return TensorType((*map(dim_of, sizes), dy.shape[3]), dy.dtype)

    def expand(self, dy: Symbol, boxes: Symbol, rows: Symbol, batch: Symbol, height: Symbol, width: Symbol) -> Symbol:
        bins, channels = length(dy, 0) * self.size[0], length(dy, 3)
        boxes = boxes - 0.5 if self.aligned else boxes
        down = self._weights(boxes[:, 1], boxes[:, 3], self.size[0], height)
        across = self._weights(boxes[:, 0], boxes[:, 2], self.size[1], width)
        down = where((rows[:, None] == Iota()(batch))[:, None, :, None], down[:, :, None], 0)
        lines = Gemm(transpose_a=True)(across[:, None], dy)  # (boxes, bins down, width, channels)
        dx = Gemm(transpose_a=True)(reshape(down, [bins, batch * height]), reshape(lines, [bins, width * channels]))
        return reshape(dx, [batch, height, width, channels])

    def _weights(self, low: Symbol, high: Symbol, bins: int, pixels: Symbol) -> Symbol:
        """Along one axis, the weight of each pixel in each bin: (boxes, bins, pixels)."""

        def indices(count: DimSize) -> Symbol:
            return cast(Iota()(count), low.dtype)

        low, high, pixel = low[:, None, None, None], high[:, None, None, None], indices(pixels)[:, None]
        extent = (high - low if self.aligned else maximum(high - low, 1)) / bins
        start = low + indices(bins)[:, None, None] * extent
        if self.ratio:
            count, sample = cast(self.ratio, low.dtype), indices(self.ratio)
        else:
            # A bin's samples are over half a pixel apart, so at most five in a row need be tried for each pixel.
            count = ceil(extent)
            sample = where(count > 1, maximum(floor((pixel - 1 - start) * count / extent - 0.5), 0), 0) + indices(5)
        place = start + (sample + 0.5) * extent / maximum(count, 1)
        tent = maximum(1 - abs(minimum(maximum(place, 0), pixels - 1) - pixel), 0)
        return where((sample < count) & (place >= -1) & (place <= pixels), tent / maximum(count, 1), 0).sum(-1)

    def gradient(self, cotangent: Symbol, dx: Symbol, dy: Symbol, boxes: Symbol, rows: Symbol, *_: Symbol) -> Symbol:
        return RoiPool(self.size, self.ratio, self.aligned)(cotangent, boxes, rows)


class RoiAlign(Op, kind="roi_align"):
    size: int | tuple[int, ...]
    scale: float = 1.0
    sampling_ratio: int = 0
    aligned: bool = False
    operands, promoted = "float", slice(1)
    slots = (None, None, Slot("rows", Role.INDEX))

    def expand(self, x: Symbol, boxes: Symbol, rows: Symbol) -> Symbol:
        if x.ndim != 4 or 0 in x.shape[1:]:
            raise ShapeError("the images need the shape (batch, channels, height, width)")
        if boxes.ndim != 2 or boxes.shape[1] != 4 or not agree(rows.shape, boxes.shape[:1]):
            raise ShapeError("the boxes need the shape (count, 4), and their rows (count,)")
        height, width = per_axis(self.size, 2, "size")
        if boxes.shape[0] == 0:
            return broadcast_to(cast(0, x.dtype), [0, length(x, 1), height, width])
        boxes = cast(stop_gradient(boxes), x.dtype) * self.scale
        if tracer().checked:
            tracer().check(~isfinite(boxes), boxes, "a box has the coordinate {}")
            boxes = where(isfinite(boxes), boxes, 0)
        if self.aligned and not self.sampling_ratio:
            boxes = _uninverted(boxes)  # ONNX Runtime fails on a negative number of samples
        pool = RoiPool((height, width), self.sampling_ratio, self.aligned)
        pooled = pool(transpose(x, _CHANNELS_LAST), boxes, checked_ids(rows, length(x, 0), wrap=False))
        return transpose(pooled, _CHANNELS_FIRST)


@function
def box_iou(a: Operand, b: Operand, *, name: str | None = None) -> Symbol:
    """The intersection over union of each box in a with each in b. An empty box gives 0.

    Args:
        a: (..., n, 4), as x1, y1, x2, y2.
        b: (..., m, 4). The leading axes broadcast.

    Returns:
        (..., n, m).

    Example:
        >>> fei.evaluate(lambda a: sym.box_iou(a, [[0, 0, 2, 2], [5, 5, 6, 6]]))(np.array([[0.0, 0, 1, 2]]))
        array([[0.5, 0. ]])
    """
    return BoxIoU()(a, b, name=name)


@function
def nms(
    boxes: Operand,
    scores: Operand,
    threshold: float,
    *,
    max_boxes: int,
    classes: Operand | None = None,
    min_score: float | None = None,
    name: str | None = None,
) -> Symbol:
    """Non-maximum suppression: in order of score, keep each box whose IoU with every kept box is at most `threshold`.

    Of equal scores, the first comes first. A box whose score is NaN is left out. IoUs are computed in float32.

    Args:
        boxes: (..., n, 4), as x1, y1, x2, y2. Leading axes hold separate pictures.
        scores: (..., n).
        threshold: From 0 to 1.
        max_boxes: How many indices to give for each picture.
        classes: (..., n) of integers. A box then suppresses only those of its own class.
        min_score: Boxes must score above this.

    Returns:
        (..., max_boxes): the indices of the kept boxes, from the highest score down, padded with -1.

    Example:
        >>> boxes = np.array([[0.0, 0, 4, 4], [1, 0, 4, 4], [5, 5, 6, 6]])
        >>> fei.evaluate(lambda boxes: sym.nms(boxes, [0.8, 0.9, 0.1], 0.5, max_boxes=3))(boxes)
        array([ 1,  2, -1])
    """
    lowest = None if min_score is None else check_number(min_score, "min_score")
    op = NonMaxSuppression(check_number(threshold, "threshold", 0, 1), check_int(max_boxes, "max_boxes", 1), lowest)
    return op(boxes, scores, *([] if classes is None else [classes]), name=name)


@function
def roi_align(
    x: Operand,
    boxes: Operand,
    rows: Operand,
    size: int | Sequence[int],
    *,
    scale: float = 1,
    sampling_ratio: int = 0,
    aligned: bool = False,
    name: str | None = None,
) -> Symbol:
    """RoIAlign: cut each box into a grid of bins, and average bilinear samples of its picture in each bin.

    A sample that is over a pixel outside the picture counts as 0. The boxes get no gradient.

    Args:
        x: (batch, channels, height, width).
        boxes: (n, 4), as x1, y1, x2, y2.
        rows: (n,): the index in the batch of each box's picture.
        size: The number of bins: one number, or (down, across).
        scale: Multiplies the boxes, such as 1 / 16 for features at a stride of 16.
        sampling_ratio: The samples along each side of a bin. 0 or less takes that side's length, rounded up.
        aligned: Whether the first pixel's centre is at 0.5. Otherwise it is at 0, and a box is at least a pixel wide
            and high, as in torchvision by default.

    Returns:
        (n, channels, *size).

    Example:
        >>> x = np.arange(16.0).reshape(1, 1, 4, 4)
        >>> fei.evaluate(lambda x: sym.roi_align(x, [[0, 0, 4, 2]], [0], (1, 2), aligned=True))(x)
        array([[[[2.5, 4.5]]]])
    """
    require(check_number(scale, "scale") > 0, f"scale must be above 0, not {scale}.")
    ratio = max(check_int(sampling_ratio, "sampling_ratio"), 0)
    return RoiAlign(check_ints(size, "size", 1), float(scale), ratio, bool(aligned))(x, boxes, rows, name=name)
