import numpy as np

from fei import sym
from tests.ops.rows.arithmetic import both
from tests.ops.table import Row, booleans, distinct, integers, normal, uniform

ZEROS = np.array([[2, 0, 3, -1, 0.5], [0, 1.5, 0, 2, -1], [0, 0, 0, 1, 2], [1, 2, -1, 0.5, 1.5]])
TIES_AND_NANS = np.array([[1, 3, 3, 0, 0], [1, np.inf, np.nan, -np.inf, np.nan], [np.nan, 1, 2, 3, 4]])


def norms(name, x, *settings):
    return Row(
        name,
        lambda x: [sym.norm(x, *args) for args in settings],
        lambda x: [np.linalg.norm(x, *args) for args in settings],
        [x],
    )


def positions(m, x):
    return [m.argmax(x, -1), m.argmin(x, 1), m.argmax(x, 0, keepdims=True), m.argmin(x), m.argmax(x, keepdims=True)]


def top_two(x):
    indices = np.argsort(-x, 1, kind="stable")[:, :2]
    return np.take_along_axis(x, indices, 1), indices


def ordered(m, x):
    stable = {"kind": "stable"} if m is np else {}
    return [m.sort(x), m.sort(x, 0), m.sort(x, None), m.argsort(x, **stable), m.argsort(x, 0, **stable)]


def segments(name, reduce, x, ids=(3, 0, 3, 1, 3, 0)):
    """`reduce` takes one segment's rows, of which there may be none."""
    return Row(
        name,
        lambda x, ids: getattr(sym, name.split()[0])(x, ids, 4),
        lambda x, ids: np.stack([reduce(x[ids == segment]) for segment in range(4)]),
        [x, np.array(ids)],
    )


def counted_iou(a, b):
    """By counting the unit squares that whole-numbered boxes cover."""
    a, b = ([{(x, y) for x in range(x1, x2) for y in range(y1, y2)} for x1, y1, x2, y2 in boxes] for boxes in (a, b))
    return np.array([[len(one & other) / max(len(one | other), 1) for other in b] for one in a])


def pairwise_iou(a, b):
    def iou(p, q):
        shared = np.prod([max(0, min(p[i + 2], q[i + 2]) - max(p[i], q[i])) for i in (0, 1)])
        return shared / (np.prod(p[2:] - p[:2]) + np.prod(q[2:] - q[:2]) - shared)

    return np.array([[[iou(p, q) for q in b] for p in picture] for picture in a])


def boxes(*shape):
    return lambda rng: distinct(*shape, 4)(rng) * 0.6 + [0, 0, 3, 3]


ROWS = [
    both("sort", ordered, distinct(3, 5)),
    both("sort of equal integers", ordered, integers(0, 3, 4, 9)),
    segments("segment_sum", lambda rows: rows.sum(0), normal(6, 2, 3)),
    segments("segment_mean", lambda rows: rows.sum(0) / max(len(rows), 1), normal(6, 3)),
    segments("segment_max", lambda rows: rows.max(0), distinct(6, 2, 3), ids=(3, 0, 3, 1, 2, 0)),
    Row("box_iou", sym.box_iou, pairwise_iou, [boxes(2, 3), lambda rng: boxes(2)(rng) + 0.013]),
    Row("box_iou of whole numbers", sym.box_iou, counted_iou, [integers(0, 5, 30, 4), integers(0, 5, 20, 4)]),
    both("min", lambda m, x: [m.min(x), m.min(x, (0, 2), keepdims=True)], distinct(3, 2, 5)),
    Row("ensemble_mean", sym.ensemble_mean, lambda x: x.mean(0), [normal(3, 7, 2)]),
    Row(
        "ensemble_inputs",
        lambda x, scale: sym.ensemble_inputs(x, 3, scale=scale),
        lambda x, scale: np.einsum("bf,mf->mbf", x, scale),
        [normal(7, 2), normal(3, 2)],
    ),
    Row("logsumexp", lambda x: sym.logsumexp(x, 1), lambda x: np.logaddexp.reduce(x, 1), [normal(3, 7, 2)]),
    both("prod", lambda m, x: m.prod(x, (0, 2), keepdims=True), uniform(0.5, 1.5, 3, 2, 2)),
    both("prod with zeros", lambda m, x: m.prod(x, -1), ZEROS),
    both("prod and cumsum of integers", lambda m, x: [m.prod(x), m.cumsum(x, 0)], integers(1, 5, 3, 3)),
    both("cumsum", lambda m, x: [m.cumsum(x, -2), m.cumsum(x)], normal(2, 5, 3)),
    both("var and std", lambda m, x: [m.var(x), m.std(x, 1, ddof=1, keepdims=True)], normal(3, 7)),
    norms("norm of everything", normal(2, 3, 5), ()),
    norms("norm of vectors", distinct(3, 5), (1, 0), (3, -1, True), (np.inf, 1), (-1, 1), (0, 1)),
    norms("norm of matrices", normal(3, 5), ("fro",), (1,), (-np.inf, (1, 0), True)),
    both(
        "large integers",
        lambda m, x: [m.max(x, 1), m.min(x, 0), m.max(x, keepdims=True), m.argmin(x, 1), m.clip(x, 0, 2**32)],
        integers(-(2**34), 2**34, 19, 33),
    ),
    both("argmax and argmin", positions, TIES_AND_NANS),
    both("argmax of integers", positions, integers(-3, 3, 3, 7)),
    both("any and all", lambda m, x: [m.any(x, 1), m.all(x, 1), m.any(x), m.all(x, keepdims=True)], booleans(19, 2)),
    Row("top_k", lambda x: sym.top_k(x, 2, 1), top_two, [distinct(2, 5, 3)]),
    Row("top_k of equal integers", lambda x: sym.top_k(x, 2), top_two, [integers(0, 3, 4, 9)]),
]
