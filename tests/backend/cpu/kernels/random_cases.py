"""Random shapes and NumPy references that the kernels' tests share."""

import numpy as np

from tests.backend.cpu.kernel_runner import run

THREADS = (1, 2, 3, 7, 32)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def normal(rng, shape, poison=False):
    values = rng.standard_normal(shape, np.float32)
    if poison and values.size:
        values.flat[rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
    return values


def check(rng, kernel, inputs, expected, tolerance=2e-6, bounds=None):
    """Errors are measured against the largest result before any bounds, since a sum may cancel."""
    threads = pick(rng, *THREADS)
    (got,) = run(kernel, *inputs, threads=threads)
    assert got.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    expected = np.clip(expected, *bounds) if bounds else expected
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale, err_msg=f"{kernel}, {threads} threads")


class Windows:
    """Which input pixel lies under each tap of each window. One more pixel, the last, stands for all padding."""

    def __init__(self, size, kernel, strides, pads, dilations):
        self.size, self.pixels = size, int(np.prod(size))
        numbers = np.pad(np.arange(self.pixels).reshape(size), pads, constant_values=self.pixels)
        spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, dilations, strict=True)]
        views = np.lib.stride_tricks.sliding_window_view(numbers, spans)
        views = views[tuple(slice(None, None, step) for step in (*strides, *dilations))]
        self.output = views.shape[: len(size)]
        self.index = views.reshape(-1, np.prod(kernel))

    def gather(self, x, fill):
        """An array of (image, window, tap, channel)."""
        flat = x.astype(float).reshape(len(x), self.pixels, x.shape[-1])
        return np.pad(flat, [(0, 0), (0, 1), (0, 0)], constant_values=fill)[:, self.index]

    def scatter(self, patches):
        images, _, taps, channels = patches.shape
        total = np.zeros((images, self.pixels + 1, channels))
        for tap in range(taps):
            total[:, self.index[:, tap]] += patches[:, :, tap]
        return total[:, :-1].reshape(images, *self.size, channels)


def random_window(rng):
    rank = pick(rng, 1, 2, 2, 2, 3)
    largest = {1: 700, 2: 26, 3: 8}[rank]
    kernel = [pick(rng, 1, 2, 3, 3, 5 if rank < 3 else 1) for _ in range(rank)]
    strided, padded, dilated = rng.random(3) < (0.5, 0.7, 0.3)
    strides = [pick(rng, 1, 2, 3) if strided else 1 for _ in kernel]
    dilations = [pick(rng, 1, 2, 3) if dilated else 1 for _ in kernel]
    pads = [tuple(rng.integers(taps + 1, size=2).tolist()) if padded else (0, 0) for taps in kernel]
    smallest = [
        (taps - 1) * dilation + 1 - sum(pad) for taps, dilation, pad in zip(kernel, dilations, pads, strict=True)
    ]
    size = [max(int(rng.integers(1, largest)), minimum) for minimum in smallest]
    return size, kernel, {"strides": strides, "pads": pads, "dilations": dilations}


def square(taps, stride=1, pad=0):
    return (taps, taps), {"strides": (stride, stride), "pads": ((pad, pad), (pad, pad)), "dilations": (1, 1)}
