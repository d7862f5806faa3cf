"""The UCI handwritten digits that ship with fei. The header of digits.txt gives their credit, licence and format."""

from importlib import resources

import numpy as np

from fei.data.dataset import SOURCES, Dataset
from fei.data.sources.common import LabelledImages, Split, check_split


@SOURCES.register("digits")
def digits(split: Split = "train", *, batch_size: int = 32, shuffle: bool = False, seed: int = 0) -> Dataset:
    """1,797 small handwritten digits, which ship with fei.

    By E. Alpaydin and C. Kaynak (1998), UCI Machine Learning Repository, under CC BY 4.0.

    Args:
        split: "train" (1,442 images) or "test" (355).
        batch_size, shuffle, seed: As for `Dataset`.

    Returns:
        A dataset of "data", float32 (N, 1, 8, 8) in [0, 1], and "label", int64 (N,).

    Example:
        >>> next(fei.data.digits("test", batch_size=16).batches())["data"].shape
        (16, 1, 8, 8)
    """
    check_split(split)
    text = resources.files("fei.data.sources").joinpath("digits.txt").read_text(encoding="utf-8")
    lines = [line.replace(" ", "") for line in text.splitlines() if not line.startswith("#")]
    table = np.array([[int(character, 17) for character in line] for line in lines], np.uint8)
    labels, pixels = table[:, 0], table[:, 1:].reshape(-1, 8, 8)

    # Every fifth image of each class is for testing: stratified, and independent of any RNG's version.
    in_test = np.zeros(len(labels), bool)
    for digit in range(10):
        in_test[np.flatnonzero(labels == digit)[4::5]] = True
    chosen = in_test if split == "test" else ~in_test
    images = LabelledImages(pixels[chosen], labels[chosen], brightest=16, source="digits")
    return images.rebatch(batch_size, shuffle=shuffle, seed=seed)
