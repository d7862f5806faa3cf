"""The small handwritten digits that ship with fei. Their credit, licence and format head uci_digits.txt."""

from importlib import resources

import numpy as np

from fei.data.dataset import SOURCES, Dataset
from fei.data.sources.common import LabelledImages, Split, check_split


@SOURCES.register("digits")
def digits(split: Split = "train", *, batch_size: int = 32, shuffle: bool = False, seed: int = 0) -> Dataset:
    """1,797 handwritten digits of shape (1, 8, 8): 1,442 in "train" and 355 in "test". Needs no network.

    By E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, under CC BY 4.0.
    """
    check_split(split)
    text = resources.files("fei.data.sources").joinpath("digits.txt").read_text(encoding="utf-8")
    lines = [line.replace(" ", "") for line in text.splitlines() if not line.startswith("#")]
    table = np.array([[int(character, 17) for character in line] for line in lines], np.uint8)
    labels, pixels = table[:, 0], table[:, 1:].reshape(-1, 8, 8)

    # Every fifth image of each class is for testing: stratified, and free of any random generator's version.
    in_test = np.zeros(len(labels), bool)
    for digit in range(10):
        in_test[np.flatnonzero(labels == digit)[4::5]] = True
    chosen = in_test if split == "test" else ~in_test
    images = LabelledImages(pixels[chosen], labels[chosen], brightest=16, source="digits")
    return images.rebatch(batch_size, shuffle=shuffle, seed=seed)
