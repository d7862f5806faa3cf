import numpy as np
import pytest

import fei
from fei import sym
from fei.errors import BadInput

X = np.array([[1, 3, 3, 0, 0], [1, np.nan, np.inf, -np.inf, np.nan], [np.nan, 1, 2, 3, 4]], "float32")


def test_nan_sorts_behind_infinity(path):
    values, order = fei.evaluate(lambda x: (sym.sort(x), sym.argsort(x)))(X)
    np.testing.assert_array_equal(values, np.sort(X))
    np.testing.assert_array_equal(order, np.argsort(X, kind="stable"))


def test_a_segments_maximum_keeps_nan_and_is_minus_infinity_if_it_is_empty(path):
    found = fei.evaluate(lambda x: sym.segment_max(x, [2, 0, 2], 3))(X)
    np.testing.assert_array_equal(found, [X[1], np.full(5, -np.inf), np.maximum(X[0], X[2])])


def test_sizes_may_vary_and_an_id_past_the_count_is_refused(path):
    x, ids = sym.variable("x"), sym.variable("ids")
    outputs = {"sums": sym.segment_sum(x, ids, sym.size(x, 0)), "sorted": sym.sort(x)}
    executor = fei.bind(outputs, data={"x": (None,), "ids": (None,)})
    for count in (3, 6):
        values, groups = -np.arange(count, dtype="f"), np.arange(count) % 2
        found = executor.forward({"x": values, "ids": groups})
        np.testing.assert_array_equal(found["sums"], np.bincount(groups, values, count))
        np.testing.assert_array_equal(found["sorted"], values[::-1])
    with pytest.raises(BadInput, match="the id 3"):
        executor.forward({"x": np.ones(3), "ids": [0, 3, 1]})
