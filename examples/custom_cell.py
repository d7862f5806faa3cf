"""Write a recurrent cell with `sym.scan`, and train it to add two marked numbers in sequences of any length."""

import numpy as np

import fei
from fei import sym

UNITS = 32


def minimal_gated_unit(h: sym.Symbol, x: sym.Symbol) -> tuple[sym.Symbol, None]:
    """One step. A single gate decides how much of the state to replace (Zhou et al., 2016)."""
    gate = sym.sigmoid(sym.fully_connected(sym.concatenate([x, h], 1), UNITS, name="gate") - 2)  # starts nearly shut
    candidate = sym.tanh(sym.fully_connected(sym.concatenate([x, gate * h], 1), UNITS, name="candidate"))
    return h + gate * (candidate - h), None


def adding_problem(batches: int, lengths: range, seed: int) -> list[dict[str, np.ndarray]]:
    """Each step has a number and a mark. The label is the sum of the two marked numbers."""
    rng, made = np.random.default_rng(seed), []
    for steps in rng.choice(lengths, batches):
        numbers = rng.random((64, steps), np.float32)
        marks = rng.random((64, steps)).argsort(axis=1) < 2
        made.append({"data": np.stack([numbers, marks], axis=2), "label": (numbers * marks).sum(1, keepdims=True)})
    return made


def main(epochs: int = 4) -> fei.History:
    data = sym.variable("data")  # (batch, time, 2), and scan runs over axis 0
    last, _ = sym.scan(minimal_gated_unit, sym.zeros((sym.size(data, 0), UNITS)), data.transpose(1, 0, 2))
    total = sym.fully_connected(last, 1, name="total")
    loss = sym.mean_squared_error(total, sym.variable("label"))

    module = fei.Module(total, loss, data={"data": (None, None, 2)}, labels=["label"])
    train, longer = adding_problem(300, range(5, 40), seed=0), adding_problem(10, range(40, 50), seed=1)
    return module.fit_dataset(train, longer, optimizer=fei.optim.Adam(1e-2), epochs=epochs)


if __name__ == "__main__":
    main()
