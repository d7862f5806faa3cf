"""The transpose kernel against NumPy, over seeded random shapes and thread counts."""

import pytest

from fei.backend.cpu.kernels.transpose import transpose
from fei.errors import BackendError
from tests.backend.cpu.kernels.random_cases import check, normal, pick

pytestmark = pytest.mark.usefixtures("every_width")


def test_transpose(rng):
    shapes = [(), (0, 3), (3, 0, 2), (300, 211), (2, 3, 5000), (5000, 2, 3), (4, 64, 16, 16), (1, 1)]
    shapes += [tuple(pick(rng, 1, 2, 3, 7, 17) for _ in range(rng.integers(1, 6))) for _ in range(30)]
    for shape in shapes:
        x = normal(rng, shape)
        for _ in range(3):
            axes = rng.permutation(len(shape)).tolist()
            check(rng, transpose(shape, axes), [x], x.transpose(axes), tolerance=0)


def test_shapes_that_do_not_fit_never_reach_the_c_code():
    with pytest.raises(BackendError, match="permutation"):
        transpose((2, 3), (0, 0))
