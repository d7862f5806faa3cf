"""The kernels of a sparse update, against NumPy."""

import numpy as np
import pytest

from fei.backend.cpu.kernel import Kernel
from fei.backend.cpu.kernels.sparse_rows import write_rows
from tests.backend.cpu.kernel_runner import run

pytestmark = pytest.mark.usefixtures("every_width")


def test_rows_are_summed_into_the_first_with_their_id():
    rng = np.random.default_rng(0)
    for _ in range(16):
        count, width, spread = map(rng.choice, ([1, 2, 64, 3000], [1, 3, 16, 93], [1, 50, 10**4]))
        rows, ids = rng.standard_normal((count, width), np.float32), rng.integers(-1, spread, count) << rng.choice(40)
        kernel = Kernel("merge_rows", rows.shape, (rows.shape, ids.shape))
        sums, is_first = run(kernel, rows, ids, threads=int(rng.integers(1, 8)))
        _, firsts, inverse = np.unique(ids, return_index=True, return_inverse=True)
        expected = np.zeros_like(rows)
        np.add.at(expected, firsts[inverse], rows)
        np.testing.assert_array_equal(sums, expected)
        np.testing.assert_array_equal(np.flatnonzero(is_first), np.sort(firsts))


@pytest.mark.parametrize("guard", [0, 1])
def test_rows_are_written_if_the_guard_holds_and_their_ids_are_in_range(guard):
    rng, sizes = np.random.default_rng(0), [(900, 93, 600), (5, 1, 4)]
    inputs, expected = [np.array(guard, np.float32)], []
    for rows, width, count in sizes:
        table, values = (rng.standard_normal((n, width), np.float32) for n in (rows, count))
        ids = np.array([-1, rows, *rng.permutation(rows)[: count - 2]])
        inputs += [table, ids, values]
        expected.append(table.copy())
        if guard:
            expected[-1][ids[2:]] = values[2:]
    assert run(write_rows(sizes), *inputs, threads=3)[0] == guard
    np.testing.assert_equal(inputs[1::3], expected)
