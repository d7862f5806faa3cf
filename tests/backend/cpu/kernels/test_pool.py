"""The pooling kernels against float64 NumPy, over seeded random shapes and thread counts."""

import numpy as np
import pytest

from fei.backend.cpu.kernels.pool import pool
from tests.backend.cpu.kernels.random_cases import Windows, check, normal, pick, random_window, square

pytestmark = pytest.mark.usefixtures("every_width")


@np.errstate(invalid="ignore")
def check_pool(rng, batch, size, kernel, window, channels, poison=False):
    windows = Windows(size, kernel, **window)
    x = normal(rng, (batch, *size, channels), poison).round()  # many ties
    if poison:
        x[x < 1] = -np.inf  # ties with the padding
    dy = normal(rng, (batch, *windows.output, channels), poison)
    grads = dy.astype(float).reshape(batch, len(windows.index), 1, channels)
    window = window | {"kernel": kernel}

    patches = windows.gather(x, -np.inf)
    best = patches.max(axis=2, keepdims=True)
    check(rng, pool("max", x.shape, **window), [x], best.reshape(dy.shape), tolerance=0)
    wins = ((patches == best) | np.isnan(patches)) & (windows.index < windows.pixels)[..., None]
    dx = windows.scatter(np.where(wins & (wins.cumsum(axis=2) == 1), grads, 0))
    check(rng, pool("max_grad", x.shape, **window), [x, dy], dx)

    x = normal(rng, x.shape, poison) + 1
    check(rng, pool("sum", x.shape, **window), [x], windows.gather(x, 0).sum(axis=2).reshape(dy.shape))
    check(rng, pool("sum_grad", x.shape, **window), [dy], windows.scatter(np.broadcast_to(grads, patches.shape)))


def test_pool(rng):
    for case in range(50):
        check_pool(rng, pick(rng, 1, 2, 5), *random_window(rng), pick(rng, 1, 3, 16, 20, 50), poison=case % 3 == 0)


@pytest.mark.parametrize(
    "case",
    [
        (3, (24, 24), *square(2, 2), 20),
        (3, (9, 7), *square(2, 2), 20),
        (2, (9, 9), *square(3, 3, 2), 5),
        (1, (90, 90), *square(90), 5),
        (1, (90, 90), *square(3, 2, 1), 40),
        (0, (4, 4), *square(2, 2), 3),
    ],
)
def test_pool_at_the_extremes(rng, case):
    check_pool(rng, *case)
