"""Read strings of handwritten digits with CTC, which needs no labels for where each digit is.

The strings, and the gaps between their digits, vary in length. Strings of similar width share a batch.
"""

import numpy as np

import fei
from fei import sym

LONGEST, BLANK, STRIDE = 5, 10, 2


def strings(split: str, count: int) -> fei.data.Dataset:
    """Each picture is a sequence of columns of 8 pixels. Its digits are padded with -1."""
    glyphs, random = next(fei.data.digits(split, batch_size=2000).batches()), np.random.default_rng(0)
    pictures, digits = [], np.full((count, LONGEST), -1)
    for row in digits:
        chosen = random.integers(len(glyphs["label"]), size=random.integers(1, LONGEST + 1))
        row[: len(chosen)] = glyphs["label"][chosen]
        spaced = [np.pad(glyphs["data"][i, 0].T, [random.integers(3, size=2), (0, 0)]) for i in chosen]
        pictures.append(np.vstack(spaced))
    columns = {"columns": pictures, "digits": digits}
    return fei.data.buckets(columns, [24, 44, 60], batch_size=16, shuffle=True, lengths="width")


def read_exactly(read: np.ndarray, digits: np.ndarray) -> np.ndarray:
    return np.array([np.array_equal(a[a >= 0], b[b >= 0]) for a, b in zip(read, digits, strict=True)])


def main(epochs: int = 4) -> fei.History:
    x = sym.swapaxes(sym.variable("columns"), 1, 2)
    for stride in 1, STRIDE, 1:
        x = sym.relu(sym.batch_norm(sym.convolution(x, 48, 5, stride=stride, pad=2)))
    logits = sym.fully_connected(sym.swapaxes(x, 1, 2), BLANK + 1)

    digits, steps = sym.variable("digits"), sym.variable("width") // STRIDE
    loss = sym.ctc_loss(logits, digits, steps, (digits >= 0).sum(1), blank=BLANK)
    read = sym.ctc_greedy_decode(logits, steps, blank=BLANK)

    data = {"columns": (None, None, 8), "width": (None,)}
    module = fei.Module(read, loss, data=data, labels={"digits": (None, LONGEST)})
    return module.fit_dataset(
        strings("train", 1500),
        strings("test", 400),
        optimizer=fei.optim.Adam(3e-3),
        metrics=[fei.metrics.Custom(read_exactly, per_batch=True)],
        epochs=epochs,
    )


if __name__ == "__main__":
    print(f"{main()[-1]['val_read_exactly']:.0%} of the held-out strings are read with no mistake.")
