import numpy as np
import pytest
from numpy.testing import assert_array_equal

import fei
from fei import sym
from tests.backend.cpu.kernel_runner import batch_tiling_at_any_size


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_concatenation_and_padding_match_numpy(axis, threads):
    rng = np.random.default_rng(0)
    shapes = [np.where(np.arange(3) == axis % 3, size, [50, 41, 37]).tolist() for size in (1, 19, 64)]
    arrays = {f"x{i}": rng.standard_normal(shape, np.float32) for i, shape in enumerate(shapes)}
    widths = [(2, 17) if i == axis % 3 else (0, 0) for i in range(3)]

    def build(ops, xs):
        return ops.pad(ops.concatenate([x * 2 for x in xs], axis), widths) + 1

    with batch_tiling_at_any_size():
        y = build(sym, map(sym.variable, arrays))
        found = fei.bind({"y": y}, dict(zip(arrays, shapes, strict=True)), threads=threads).forward(arrays)
    assert_array_equal(found["y"], build(np, arrays.values()))
