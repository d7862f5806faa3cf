"""Chooses the next token from its logits."""

import numpy as np

from fei.errors import BadInput
from fei.graph.types import Array
from fei.graph.validation import check_int, check_number


class Sampler:
    """Greedy, temperature and top-p (nucleus) sampling, with a random number generator of its own."""

    def __init__(self, temperature: float, top_p: float, seed: int) -> None:
        self.temperature = check_number(temperature, "temperature", 0)
        self.top_p = check_number(top_p, "top_p", 0, 1)
        self.rng = np.random.default_rng(check_int(seed, "seed", 0))

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())  # the first NaN, if there is one
        if not np.isfinite(logits[best]):
            raise BadInput(f"the model gave a logit of {logits[best]}. Its weights may have diverged in training.")
        if not self.temperature:
            return best
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - logits[best]) / self.temperature)
        tokens = np.arange(len(weights)) if self.top_p == 1 else _nucleus(weights, self.top_p)
        totals = weights[tokens].cumsum()
        return int(tokens[totals.searchsorted(self.rng.random() * totals[-1], "right")])


def _nucleus(weights: Array, top_p: float) -> Array:
    """The fewest likeliest tokens that hold `top_p` of the weight."""
    total = weights.sum()
    # The tokens below this bound hold less than 1 - top_p together, so they need not be sorted.
    candidates = np.flatnonzero(weights >= min((1 - top_p) * total / len(weights), weights.max()))
    tokens = candidates[np.argsort(-weights[candidates], kind="stable")]
    return tokens[: weights[tokens].cumsum().searchsorted(top_p * total) + 1]
