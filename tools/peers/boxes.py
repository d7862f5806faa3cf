"""`box_iou`, `nms` and `roi_align`, against ONNX's reference evaluator and plain formulas under PyTorch's autograd."""

import itertools
import math

import numpy as np
import torch
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch.nn import functional

import fei
from fei import sym


def random_boxes(rng, *shape, span=20):
    corners = rng.uniform(-3, span, (*shape, 2))
    return np.concatenate([corners, corners + rng.uniform(0.3, span, (*shape, 2))], -1).astype("float32")


def by_onnx(op_type, inputs, **attributes):
    feed = {f"x{i}": np.asarray(x) for i, x in enumerate(inputs)}
    return ReferenceEvaluator(helper.make_node(op_type, list(feed), ["y"], **attributes)).run(None, feed)[0]


def compare(label, ours, theirs, x, rng):
    """The values of two functions of x, and their gradients for one random cotangent."""
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor)
    dy = rng.standard_normal(expected.shape, "float32")
    expected.backward(torch.tensor(dy))
    y, dx = fei.evaluate(lambda x: (y := ours(x), sym.grad((y * dy).sum(), x)))(x)
    yield label, y, expected.detach().numpy()
    yield f"{label}, gradient", dx, tensor.grad.numpy()


def check_box_iou():
    rng = np.random.default_rng(0)
    a, b = random_boxes(rng, 30), random_boxes(rng, 20)

    def theirs(a, b=torch.tensor(b)):  # noqa: B008
        sides = torch.minimum(a[:, None, 2:], b[:, 2:]) - torch.maximum(a[:, None, :2], b[:, :2])
        shared = sides.clamp(min=0).prod(-1)
        return shared / ((a[:, None, 2:] - a[:, None, :2]).prod(-1) + (b[:, 2:] - b[:, :2]).prod(-1) - shared)

    yield from compare("box_iou", lambda a: sym.box_iou(a, b), theirs, a, rng)


def check_nms():
    rng = np.random.default_rng(1)
    boxes, scores = random_boxes(rng, 150), rng.standard_normal(150, "float32")
    for threshold, count in (0.1, 150), (0.5, 150), (0.7, 20):
        settings = np.array([count]), np.float32([threshold]), np.float32([-np.inf])
        kept = by_onnx("NonMaxSuppression", [boxes[None], scores[None, None], *settings])[:, 2]
        ours = fei.evaluate(lambda b, s, t=threshold, n=count: sym.nms(b, s, t, max_boxes=n))(boxes, scores)
        yield f"nms at {threshold}", ours, np.pad(kept, (0, count - len(kept)), constant_values=-1)


def sampled_by_torch(x, boxes, rows, size, scale, sampling_ratio, aligned):
    """RoIAlign as `grid_sample` followed by average pooling."""
    results = []
    for box, row in zip(torch.tensor(boxes) * scale - aligned / 2, rows, strict=True):
        sides = box[2:] - box[:2] if aligned else (box[2:] - box[:2]).clamp(min=1)
        counts = [sampling_ratio or math.ceil(side / bins) for side, bins in zip(sides, size[::-1], strict=True)]
        totals = [count * bins for count, bins in zip(counts, size[::-1], strict=True)]
        axes = [box[i] + (torch.arange(total) + 0.5) / total * sides[i] for i, total in enumerate(totals)]
        places, limits = torch.stack(torch.meshgrid(*axes, indexing="xy"), -1), torch.tensor(x.shape[:1:-1])
        grid = (places / (limits - 1) * 2 - 1)[None]
        samples = functional.grid_sample(x[row : row + 1], grid, padding_mode="border", align_corners=True)
        results.append(functional.avg_pool2d(samples * ((places >= -1) & (places <= limits)).all(-1), counts[::-1]))
    return torch.cat(results)


def check_roi_align():
    rng = np.random.default_rng(2)
    x, size = rng.standard_normal((3, 5, 13, 17), "float32"), (3, 2)
    boxes, rows = random_boxes(rng, 12, span=30), rng.integers(0, 3, 12)
    for ratio, aligned in itertools.product((0, 2), (False, True)):
        label = f"roi_align with sampling_ratio={ratio}, aligned={aligned}"
        settings = {"scale": 0.5, "sampling_ratio": ratio, "aligned": aligned}

        def ours(x, settings=settings):
            return sym.roi_align(x, boxes, rows, size, **settings)

        yield from compare(label, ours, lambda x, s=settings: sampled_by_torch(x, boxes, rows, size, **s), x, rng)
        attributes = {"output_height": size[0], "output_width": size[1], "spatial_scale": 0.5, "sampling_ratio": ratio}
        attributes["coordinate_transformation_mode"] = "half_pixel" if aligned else "output_half_pixel"
        yield f"{label}, by ONNX", fei.evaluate(ours)(x), by_onnx("RoiAlign", [x, boxes, rows], **attributes)
