"""The RoIAlign kernels at each SIMD width, on several threads, and on values that earlier checks would refuse."""

import numpy as np
import pytest

from fei.backend.cpu.kernel import Kernel
from tests.backend.cpu.kernel_runner import run
from tests.ops.rows.boxes import PICTURES, REGIONS, sampled

pytestmark = pytest.mark.usefixtures("every_width")


def forward_and_backward(x, dy, boxes, rows, threads):
    params = (*x.shape, *dy.shape[:3], 0, 1)
    (y,) = run(Kernel("roi_align", params, (dy.shape,)), x, boxes, rows, threads=threads)
    return y, run(Kernel("roi_align_grad", params, (x.shape,)), dy, boxes, rows, threads=threads)[0]


def test_threads_share_boxes_and_channels():
    rng = np.random.default_rng(0)
    x, dy = (rng.standard_normal(shape, np.float32) for shape in [(2, 9, 12, 301), (6, 4, 4, 301)])
    expected = np.moveaxis(sampled(np.moveaxis(x, -1, 1), REGIONS, PICTURES, (4, 4), aligned=True), 1, -1)
    y, dx = forward_and_backward(x, dy, REGIONS.astype("f4"), PICTURES, 3)
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose((dx * x).sum((0, 1, 2)), (expected * dy).sum((0, 1, 2)), atol=1e-4)


def test_wild_boxes_and_rows_add_nothing():
    boxes = np.float32([[np.nan] * 4, [-np.inf, 0, np.inf, 2], [-1e15, -1e15, 1e15, 1e15], [0, 0, 2, 2], [0, 0, 2, 2]])
    x, dy = np.ones((2, 3, 3, 5), "f4"), np.ones((5, 2, 2, 5), "f4")
    for result in forward_and_backward(x, dy, boxes, np.array([0, 0, 1, 2, -1]), 1):
        np.testing.assert_allclose(result, 0, atol=1e-20)
