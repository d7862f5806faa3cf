"""Operators on boxes, which are x1, y1, x2, y2."""

from fei.errors import ShapeError
from fei.graph.core import Op, Operand, Symbol, function
from fei.ops.math.arithmetic import maximum, minimum
from fei.ops.math.logic import where


def _area(low: Symbol, high: Symbol) -> Symbol:
    sides = maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]


class BoxIoU(Op, kind="box_iou"):
    operands = "float"

    def expand(self, a: Symbol, b: Symbol) -> Symbol:
        if any(boxes.ndim < 2 or boxes.shape[-1] != 4 for boxes in (a, b)):
            raise ShapeError("boxes need the shape (..., count, 4)")
        a_low, a_high, b_low, b_high = a[..., None, :2], a[..., None, 2:], b[..., None, :, :2], b[..., None, :, 2:]
        shared = _area(maximum(a_low, b_low), minimum(a_high, b_high))
        union = _area(a_low, a_high) + _area(b_low, b_high) - shared
        return shared / where(union == 0, 1, union)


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
