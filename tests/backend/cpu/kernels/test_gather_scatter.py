"""The kernels that look rows up by id and add them back, against NumPy."""

import numpy as np
import pytest

from fei.backend.cpu.kernel import Kernel
from tests.backend.cpu.kernel_runner import run

pytestmark = pytest.mark.usefixtures("every_width")


def gather(table, ids, threads=1):
    shape = (table.shape[0], len(ids), table.shape[2])
    return run(Kernel("gather_rows", (*table.shape, len(ids)), (shape,)), table, ids, threads=threads)[0]


def scatter(values, ids, rows, threads=1):
    shape = (values.shape[0], rows, values.shape[2])
    return run(Kernel("scatter_rows", (*shape, len(ids)), (shape,)), values, ids, threads=threads)[0]


def test_results_equal_numpy_bit_for_bit():
    rng = np.random.default_rng(0)
    for _ in range(16):
        tables, rows, width, count = map(rng.choice, ([1, 1, 5], [1, 7, 300], [1, 3, 16, 93], [1, 40, 2000]))
        table, ids = rng.standard_normal((tables, rows, width), np.float32), rng.integers(-rows, rows, count)
        values, threads = rng.standard_normal((tables, count, width), np.float32), int(rng.integers(1, 8))
        table.flat[0], values.flat[0], values.flat[-1] = np.nan, np.nan, np.inf
        np.testing.assert_array_equal(gather(table, ids, threads), table[:, ids])
        expected = np.zeros_like(table)
        np.add.at(expected, (slice(None), ids), values)
        np.testing.assert_array_equal(scatter(values, ids, rows, threads), expected)


def test_ids_out_of_range_touch_no_memory():
    ids, ones = np.array([2, 3, -4, 2**63 - 1, -(2**63)]), np.ones((2, 5, 9), np.float32)
    actual = gather(ones[:, :3].copy(), ids)
    assert (actual[:, 0] == 1).all() and np.isnan(actual[:, 1:]).all()
    np.testing.assert_array_equal(scatter(ones, ids, 3), ones[:, :3] * [[0], [0], [1]])
