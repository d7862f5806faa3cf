import numpy as np

from fei import sym
from fei.ops.nn.resize import Resize
from tests.ops.table import Row, distinct, normal


def per_axis(value, rank):
    return [value] * rank if isinstance(value, int) else list(value)


def pairs(pad, rank):
    return [tuple(per_axis(value, 2)) for value in per_axis(pad, rank)]


def convolve(x, w, b=0.0, stride=1, pad=0, dilation=1, groups=1):
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *pairs(pad, rank)])
    spans = [(k - 1) * d + 1 for k, d in zip(w.shape[2:], per_axis(dilation, rank), strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, tuple(range(2, x.ndim)))
    windows = windows[:, :, *(slice(None, None, s) for s in per_axis(stride, rank) + per_axis(dilation, rank))]
    axes = ([1, *range(2 + rank, 2 + 2 * rank)], list(range(1, w.ndim)))
    parts = [np.tensordot(a, b, axes) for a, b in zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)]
    return np.moveaxis(np.concatenate(parts, -1) + b, -1, 1)


def convolve_transposed(x, w, b, stride=1, pad=0, output_pad=0, dilation=1, groups=1):
    """Each input element stamps its kernel onto a canvas, whose edges are then cut."""
    rank = x.ndim - 2
    stride, dilation, extra = (np.array(per_axis(value, rank)) for value in (stride, dilation, output_pad))
    spans = (np.array(w.shape[2:]) - 1) * dilation + 1
    y = np.zeros((len(x), len(b), *((np.array(x.shape[2:]) - 1) * stride + spans + extra)))
    for place in np.ndindex(*x.shape[2:]):
        parts = zip(np.split(x[:, :, *place], groups, 1), np.split(w, groups), strict=True)
        stamp = np.concatenate([np.tensordot(values, kernels, 1) for values, kernels in parts], 1)
        y[:, :, *map(slice, place * stride, place * stride + spans, dilation)] += stamp
    y = y[:, :, *(slice(before, -after or None) for before, after in pairs(pad, rank))]
    return y + b.reshape(-1, *[1] * rank)


def pool(x, largest, kernel, stride=None, pad=0, ceil_mode=False, count_include_pad=True):
    rank = x.ndim - 2
    axes = zip(x.shape[2:], per_axis(kernel, rank), per_axis(stride or kernel, rank), pairs(pad, rank), strict=True)
    ranges = []
    for size, k, s, (before, after) in axes:
        last = size + after - k + (s - 1) * ceil_mode
        ranges.append([(start, min(start + k, size + after)) for start in range(-before, min(last + 1, size), s)])
    y = np.empty((*x.shape[:2], *map(len, ranges)))
    for place in np.ndindex(*y.shape[2:]):
        bounds = [windows[i] for windows, i in zip(ranges, place, strict=True)]
        seen = x[:, :, *(slice(max(a, 0), b) for a, b in bounds)].reshape(*x.shape[:2], -1)
        count = np.prod([b - a for a, b in bounds]) if count_include_pad else seen.shape[-1]
        y[:, :, *place] = seen.max(-1) if largest else seen.sum(-1) / count
    return y


def convolution(shape, filters, kernel, **settings):
    weight = (filters, shape[1] // settings.get("groups", 1), *per_axis(kernel, len(shape) - 2))
    return Row(
        f"convolution {shape} {filters} {kernel} {settings}",
        lambda x: sym.convolution(x, filters, kernel, name="c", **settings),
        lambda x, w, b: convolve(x, w, b, **settings),
        [normal(*shape)],
        {"c.weight": normal(*weight), "c.bias": normal(filters)},
    )


def conv_transpose(shape, filters, kernel, **settings):
    weight = (shape[1], filters // settings.get("groups", 1), *per_axis(kernel, len(shape) - 2))
    return Row(
        f"conv_transpose {shape} {filters} {kernel} {settings}",
        lambda x: sym.conv_transpose(x, filters, kernel, name="c", **settings),
        lambda x, w, b: convolve_transposed(x, w, b, **settings),
        [normal(*shape)],
        {"c.weight": normal(*weight), "c.bias": normal(filters)},
    )


def pooling(function, shape, kernel, **settings):
    return Row(
        f"{function.__name__} {shape} {kernel} {settings}",
        lambda x: function(x, kernel, **settings),
        lambda x: pool(x, function is sym.max_pool, kernel, **settings),
        [distinct(*shape)],
    )


def adaptive(function, shape, size):
    def reference(x):
        for axis, count in enumerate(per_axis(size, x.ndim - 2), 2):
            edges = np.arange(count + 1) * x.shape[axis] / count
            bins = [x.take(range(int(edges[i]), int(np.ceil(edges[i + 1]))), axis) for i in range(count)]
            x = np.stack(
                [part.max(axis) if function is sym.adaptive_max_pool else part.mean(axis) for part in bins], axis
            )
        return x

    return Row(f"{function.__name__} {shape} {size}", lambda x: function(x, size), reference, [distinct(*shape)])


def sampled(line, places, mode):
    """A line of values, read between its elements."""
    if mode == "linear":
        return np.interp(places, range(len(line)), line)
    if mode == "cubic":
        grid = np.arange(-3, len(line) + 3)
        d = abs(places[:, None] - grid)
        kernel = np.select([d <= 1, d < 2], [1.25 * d**3 - 2.25 * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2])
        return kernel @ line.take(grid, mode="clip")
    return line.take(mode(places).astype(int), mode="clip")


def resizing(name, build, shape, mode, *places):
    """`places` gives the source of each output element, for each spatial axis."""

    def reference(x):
        for axis, sources in enumerate(places, 2):
            x = np.apply_along_axis(sampled, axis, x, np.array(sources), mode)
        return x

    return Row(f"resize {name}", build, reference, [normal(*shape)])


def centers(count, scale):
    return (np.arange(count) + 0.5) / scale - 0.5


def block(x, w):
    y = sym.relu(sym.convolution(x, 3, 3, pad=1, weight=w, bias=False) + x)
    return sym.global_avg_pool(sym.concatenate([sym.max_pool(y, 2), sym.avg_pool(x, 2)], 1))


def block_reference(x, w):
    y = np.maximum(convolve(x, w, pad=1) + x, 0)
    return np.concatenate([pool(y, True, 2), pool(x, False, 2)], 1).mean((2, 3))


ROWS = [
    convolution((2, 3, 7, 6), 5, 3),
    convolution((1, 1, 9, 8), 19, (3, 2), stride=2, pad=1),
    convolution((2, 6, 8, 9), 9, 3, stride=(1, 3), pad=((0, 2), (1, 0)), dilation=(2, 1), groups=3),
    convolution((2, 11, 6, 5), 11, 3, stride=2, pad=1, groups=11),
    convolution((3, 17, 3, 4), 7, 1),
    convolution((1, 5, 5, 6), 3, 1, stride=2, pad=2),
    convolution((2, 3, 11), 4, 4, stride=2, pad=2),
    convolution((1, 2, 4, 5, 4), 3, 2, stride=(1, 2, 1), pad=1),
    conv_transpose((2, 4, 3, 5), 6, (3, 2), stride=(2, 3), pad=(1, (0, 1)), output_pad=(1, 2), groups=2),
    conv_transpose((2, 3, 5), 2, 3, pad=1, output_pad=2, dilation=3),
    conv_transpose((1, 2, 2, 3, 2), 3, (2, 1, 2), stride=2),
    *(
        pooling(function, shape, kernel, **settings)
        for function in (sym.max_pool, sym.avg_pool)
        for shape, kernel, settings in [
            ((2, 3, 7, 6), 2, {}),
            ((1, 19, 5, 6), (3, 2), {"stride": (2, 1), "pad": 1}),
            ((1, 2, 6, 7), 3, {"stride": 2, "pad": (1, 0), "ceil_mode": True}),
            ((2, 3, 5), 2, {"pad": 1, "ceil_mode": True}),
            ((1, 2, 4, 5, 3), 2, {"stride": 1}),
        ]
    ),
    pooling(sym.avg_pool, (1, 3, 6, 5), 3, stride=2, pad=1, count_include_pad=False),
    Row("global_avg_pool", sym.global_avg_pool, lambda x: x.mean((2, 3)), [normal(2, 5, 3, 4)]),
    Row("global_max_pool", sym.global_max_pool, lambda x: x.max((2, 3)), [distinct(2, 5, 3, 4)]),
    *(
        adaptive(function, shape, size)
        for function in (sym.adaptive_avg_pool, sym.adaptive_max_pool)
        for shape, size in [((2, 3, 7, 3), (3, 5)), ((1, 2, 6), 2)]
    ),
    resizing("nearest", lambda x: sym.resize(x, (4, 3)), (2, 3, 2, 5), np.floor, [0, 0, 1, 1], [0, 1, 3]),
    resizing(
        "to a size symbol",
        lambda x: sym.resize(x, sym.size(x, 1), mode="linear"),
        (2, 7, 4),
        "linear",
        centers(7, 7 / 4),
    ),
    resizing(
        "by scales",
        lambda x: sym.resize(x, scale=(1.7, 0.5), mode="bilinear"),
        (1, 2, 4, 5),
        "linear",
        centers(6, 1.7),
        centers(2, 0.5),
    ),
    resizing(
        "corners",
        lambda x: sym.resize(x, (3, 1, 4), mode="linear", align_corners=True),
        (1, 2, 2, 3, 3),
        "linear",
        [0, 0.5, 1],
        [0],
        np.linspace(0, 2, 4),
    ),
    resizing(
        "cubic", lambda x: Resize("cubic", "pytorch_half_pixel")(x, 7, 1), (1, 2, 4, 3), "cubic", centers(7, 7 / 4), [0]
    ),
    Row("a residual block", block, block_reference, [normal(2, 3, 4, 6), normal(3, 3, 3, 3)]),
    *(
        Row(
            f"fully_connected {shape}",
            lambda x: sym.relu(sym.fully_connected(x, 19, name="f")),
            lambda x, w, b: np.maximum(x @ w.T + b, 0),
            [normal(*shape)],
            {"f.weight": normal(19, 7), "f.bias": normal(19)},
        )
        for shape in [(5, 7), (1, 7), (2, 3, 7), (7,)]
    ),
]
