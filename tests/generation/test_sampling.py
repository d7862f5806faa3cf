import numpy as np
import pytest

from fei.generation.sampling import Sampler

PROBABILITIES = np.array([0.15, 0.5, 0.05, 0.3, 0])


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (0, 0.9, [0, 1, 0, 0, 0]),
        (1e-310, 1, [0, 1, 0, 0, 0]),
        (1, 1, PROBABILITIES),
        (2, 1, PROBABILITIES**0.5),
        (1, 0.9, [0.15, 0.5, 0, 0.3, 0]),
        (1, 0.6, [0, 0.5, 0, 0.3, 0]),
        (0.5, 0.9, [0, 0.25, 0, 0.09, 0]),  # the temperature comes first
        (1, 0, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_have_the_right_distribution(temperature, top_p, expected):
    sample, expected = Sampler(temperature, top_p, 0), np.divide(expected, sum(expected))
    with np.errstate(divide="ignore"):
        logits = np.log(PROBABILITIES).astype(np.float32) + 100
    shares = np.bincount([sample(logits) for _ in range(4000)], minlength=5) / 4000
    assert (np.abs(shares - expected) <= 4 * np.sqrt(expected * (1 - expected) / 4000)).all()
