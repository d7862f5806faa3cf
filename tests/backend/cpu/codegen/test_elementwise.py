"""Generated loops against NumPy, over the shapes that change how they are tiled, folded and shared."""

import numpy as np
import pytest

import fei
from fei import sym

WIDTHS = [1, 3, 8, 20, 63, 64, 130, 1030, 9000]


def formulas(m, x, row, column):
    y = m.maximum(x * row + column, 0)
    return {"y": y, "down": y.sum(1), "all": (x * row).sum((0, 1)), "top": (x - row).max(1), "across": (y + 1).sum(2)}


@pytest.mark.parametrize("seed", range(2))
def test_broadcasts_and_reductions(seed, every_width):
    rng = np.random.default_rng(seed)
    for columns in WIDTHS:
        shape = (int(rng.integers(2, 4)), int(rng.integers(2, 150_000 // columns)), columns)
        arrays = {"x": shape, "row": (shape[0], 1, columns), "column": (1, 1, 1) if seed else (shape[1], 1)}
        arrays = {name: rng.standard_normal(dims, np.float32) for name, dims in arrays.items()}
        arrays["x"][0, -1, -1], arrays["x"][1, 0, 0] = np.nan, np.inf
        outputs = formulas(sym, *map(sym.variable, arrays))
        executor = fei.bind(outputs, data={k: x.shape for k, x in arrays.items()}, threads=int(rng.integers(1, 6)))
        actual = executor.forward(arrays)
        with np.errstate(invalid="ignore"):
            for name, expected in formulas(np, *(x.astype(float) for x in arrays.values())).items():
                np.testing.assert_allclose(
                    actual[name], expected, rtol=2e-6, atol=1e-6 * np.sqrt(arrays["x"].size / expected.size)
                )


@pytest.mark.parametrize("offset", [0, 1e3])
def test_batch_statistics_stay_accurate_far_from_zero_and_after_an_odd_first_image(offset):
    x = np.random.default_rng(0).standard_normal((32, 5, 9, 9)) + offset
    x[0] += 300
    x = x.astype(np.float32)
    executor = fei.bind(sym.batch_norm(sym.variable("x"), momentum=0, name="norm"), data={"x": x.shape})
    executor.forward({"x": x}, train=True)
    np.testing.assert_allclose(executor.parameters["norm.running_var"].value, x.var((0, 2, 3), dtype=float), rtol=1e-5)
