import json

import pytest

from fei import optim
from fei.errors import BadArgument
from fei.optim import Constant, Cosine, Factor, MultiFactor, OneCycle, Polynomial, Warmup, describe, rebuild

VALUES = [
    (Constant(2), [2, 2]),
    (Factor(8, 2, 0.5, floor=1.5), [8, 8, 4, 4, 2, 2, 1.5, 1.5, 1.5]),
    (MultiFactor(8, [1, 3], 0.5), [8, 4, 4, 2, 2]),
    (Polynomial(17, 4, power=2, floor=1), [17, 10, 5, 2, 1, 1]),
    (Cosine(5, 3, floor=1), [5, 4, 2, 1, 1]),
    (OneCycle(10, 6, pct_start=0.5, div_factor=5, final_div_factor=2), [2, 6, 10, 7.75, 3.25, 1, 1]),
    (Warmup(4, 4), [0, 1, 2, 3, 4, 4]),
    (Warmup(Cosine(5, 3, floor=1), 2, start=1), [1, 3, 5, 4, 2, 1]),
    (Warmup(4, 0), [4, 4]),
]


@pytest.mark.parametrize(("schedule", "values"), VALUES)
def test_values_before_and_after_json(schedule, values):
    again = rebuild(json.loads(json.dumps(describe(optim.SGD(schedule))))).lr
    assert again == schedule
    assert [schedule(i) for i in range(len(values))] == pytest.approx(values)


@pytest.mark.parametrize("steps", [1, 2, 3, 10])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.5, 1])
def test_a_short_cycle_stays_in_range(steps, fraction):
    assert all(0 < OneCycle(1, steps, pct_start=fraction)(i) <= 1 for i in range(12))


@pytest.mark.parametrize(
    "make",
    [lambda: Cosine(1, 0), lambda: Factor(1, 2, floor=3), lambda: MultiFactor(1, [3, 2]), lambda: Warmup("a", 2)],
)
def test_bad_arguments(make):
    with pytest.raises(BadArgument):
        make()
