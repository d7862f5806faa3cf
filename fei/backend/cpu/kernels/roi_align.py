"""RoIAlign, forward and backward: the dispatch rules for `csrc/roi_align.c`."""

from fei.backend.cpu.kernel import Extent, Kernel, Sizes, floats
from fei.backend.cpu.registry import Selection, kernel_for
from fei.graph.core import Symbol
from fei.graph.symbolic_dim import is_known
from fei.graph.types import INT64
from fei.ops.nn.boxes import RoiPool, RoiPoolGrad, RoiSampling


@kernel_for(RoiPool)
def _forward(op: RoiPool, x: Symbol, boxes: Symbol, rows: Symbol) -> Selection:
    return _select("roi_align", op, x.shape, x, boxes, rows)


@kernel_for(RoiPoolGrad)
def _backward(op: RoiPoolGrad, dy: Symbol, boxes: Symbol, rows: Symbol, *sizes: Symbol) -> Selection | None:
    images = op.infer(dy, boxes, rows, *sizes).shape
    return _select("roi_align_grad", op, images, dy, boxes, rows) if all(map(is_known, images)) else None


def _select(function: str, op: RoiSampling, images: Sizes, *inputs: Symbol) -> Selection:
    count = inputs[1].shape[0]
    pooled = (count, *op.size, images[3])
    source, result = (images, pooled) if isinstance(op, RoiPool) else (pooled, images)
    params, extents = (*images, count, *op.size, op.ratio, op.aligned), floats(source, (count, 4))
    return Selection(lambda: Kernel(function, params, (result,), inputs=(*extents, Extent(count, INT64))), inputs)
