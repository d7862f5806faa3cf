import numpy as np

from fei import sym
from tests.ops.table import Row, normal


def regular(*shape):
    """Well-conditioned matrices whose rows are shuffled and negated, so that they need pivoting."""

    def make(rng):
        size = shape[-1]
        a = (rng.uniform(-1, 1, shape) + size * np.eye(size)) * rng.choice([-1, 1], (*shape[:-1], 1))
        return np.take_along_axis(a, rng.random(shape[:-1]).argsort()[..., None], -2)

    return make


def cholesky(name, upper, *shape):
    shift = 3 * np.eye(shape[-2])
    return Row(
        name,
        lambda x: sym.cholesky(x @ sym.swapaxes(x, -1, -2) + shift, upper=upper),
        lambda x: np.linalg.cholesky(x @ x.mT + shift, upper=upper),
        [normal(*shape)],
    )


ROWS = [
    Row("solve", sym.solve, np.linalg.solve, [regular(2, 1, 4, 4), normal(3, 4, 2)]),
    Row("solve for a vector", sym.solve, np.linalg.solve, [regular(3, 3, 3), normal(3)]),
    Row("slogdet", sym.slogdet, lambda a: tuple(np.linalg.slogdet(a)), [regular(5, 4, 4)]),
    cholesky("cholesky", False, 2, 4, 3),
    cholesky("upper cholesky", True, 3, 3),
]
