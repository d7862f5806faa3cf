"""The GEMM kernels against float64 NumPy, over seeded random shapes and thread counts."""

import numpy as np
import pytest

from fei.backend.cpu.kernels.matmul import matmul
from fei.errors import BackendError
from tests.backend.cpu.kernel_runner import random_bounds, run
from tests.backend.cpu.kernels.random_cases import check, normal, pick

pytestmark = pytest.mark.usefixtures("every_width")


def check_matmul(rng, rows, columns, depth, a_batch=(), b_batch=(), poison=False, flips=None):
    a, b = normal(rng, (*a_batch, rows, depth), poison), normal(rng, (*b_batch, depth, columns), poison)
    (flip_a, flip_b, biased), bounds = map(bool, rng.integers(2, size=3)), random_bounds(rng)
    flip_a, flip_b = flips or (flip_a, flip_b)
    bias = [normal(rng, columns)] * biased
    with np.errstate(invalid="ignore"):
        expected = a.astype(float) @ b.astype(float) + sum(bias)
    a, b = a.mT.copy() if flip_a else a, b.mT.copy() if flip_b else b
    kernel = matmul(a.shape, b.shape, transpose_a=flip_a, transpose_b=flip_b, bias=biased, bounds=bounds)
    check(rng, kernel, [a, b, *bias], expected, bounds=bounds)


def test_matmul(rng):
    for case in range(120):
        check_matmul(rng, *(int(rng.integers(pick(rng, 4, 20, 70, 300))) for _ in range(3)), poison=case % 5 == 0)


@pytest.mark.parametrize(
    "sizes",
    [(420, 600, 300), (1, 1100, 700), (3, 9, 3000), (100, 700, 5), (9, 5, 60_000), (3000, 16, 24), (64, 128, 784)],
)
def test_matmul_in_many_blocks(rng, sizes):
    for _ in range(6):
        check_matmul(rng, *sizes)


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
def test_matmul_in_each_form(rng, flips):
    """Sizes on which packing, prefetching and dot products start."""
    for sizes in [(70, 260, 512), (290, 130, 330), (7, 21, 2300), (37, 10, 1030), (17, 40, 17_000)]:
        check_matmul(rng, *sizes, flips=flips, poison=sizes[0] > 20)
    for sizes in [
        (205, 650, 270),
        (13, 300, 250),
        (1400, 100, 20),
        (1700, 70, 130),
        (3, 2101, 531),
        (2, 130, 0),
        (101, 333, 1100),
        (101, 9, 15_000),
    ]:
        check_matmul(rng, *sizes, flips=flips)


def test_matmul_broadcasts(rng):
    batches = [((3,), ()), ((), (3,)), ((2, 1), (5,)), ((1, 1), (1,)), ((2, 1, 3), (4, 3)), ((0,), (1,)), ((2,), (2,))]
    for a_batch, b_batch in batches:
        for sizes in [(5, 7, 3), (40, 70, 90), (4, 4, 9000)]:
            check_matmul(rng, *sizes, a_batch, b_batch)


def test_more_tasks_than_a_queue_has_shards(rng):
    a, b = normal(rng, (2, 300, 30, 30))
    (actual,) = run(matmul(a.shape, b.shape), a, b, threads=45)
    np.testing.assert_allclose(actual, a.astype(float) @ b, atol=2e-5)


def test_shapes_that_do_not_fit_never_reach_the_c_code():
    with pytest.raises(BackendError, match="cannot be multiplied"):
        matmul((2, 3), (4, 5))
